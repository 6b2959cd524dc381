"""Settings. Arguments override EVOKE_* environment variables, which override one TOML file."""

import difflib
import os
import re
import tomllib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from evoke_client.errors import InputError
from evoke_client.files.reading import read_text
from evoke_dist.api.internal import REPLAY_TOKENS

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
# On a cluster, the client chooses these settings. All others come from `evoke deploy`.
# HTTP replicas need the first few too.
HTTP_SETTINGS = frozenset({"budget", "policy", "codec", "default_max_tokens", "idle_seconds", "cors_origins"})
CLIENT_SETTINGS = HTTP_SETTINGS | {"address", "tenant", "api_key", "tls_ca"}
DEFAULT_MAX_TOKENS = 32_768
GRPC_PORT, HTTP_PORT = 50051, 8000
HTTP_SCHEMES = ("http://", "https://")
_PATHS = ("model", "embedder", "reranker", "keys_file", "tls_cert", "tls_key")


def parse_bytes(value: Any) -> Any:
    """Parses a size. pydantic's ByteSize does not fit: it rejects the Kubernetes spelling, such as `8Gi`."""
    if not isinstance(value, str):
        return value
    if not (match := _SIZE.fullmatch(value)):
        raise ValueError("write a size such as 8GiB or 500 MB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower()))


def _parse_origins(value: Any) -> Any:
    """A browser sends an origin in lower case, and without the slash that its address bar shows."""
    given = value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
    origins = [origin for each in given if (origin := str(each).strip().rstrip("/").lower())]
    if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin) for origin in origins):
        raise ValueError("write origins such as http://localhost:3000, with commas between them, or * for all")
    return origins


def _check_labels(value: str) -> str:
    if value and not all(re.fullmatch(r"\s*[^=\s]+\s*=\s*[^=\s]*\s*", pair) for pair in value.split(",")):
        raise ValueError("write labels such as team=search, with commas between them")
    return value


def _check_object_store(value: str) -> str:
    if value and not re.fullmatch(r"(s3|gs|az)://[^/\s@?#]+(/[^?#]*)?|file:///.*[^/]/*", value):
        raise ValueError("write s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH or file:///FOLDER")
    return value.rstrip("/")


Count = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Bytes = Annotated[int, BeforeValidator(parse_bytes), Field(ge=1 << 16)]


def _user_folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default) / "evoke"


class Settings(BaseModel):
    """docs/reference.md describes each setting. None means that the service picks a default for its machine."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    address: str | None = None
    model: str | None = None
    revision: str | None = None
    quantization: Literal["int8", "int4"] | None = None
    tensor_parallel_size: Count = 1
    model_sampling: bool = False
    draft_tokens: Annotated[int, Field(ge=0, le=63)] = 7
    replay_tokens: Annotated[int, Field(ge=0)] = REPLAY_TOKENS
    embedder: str | None = None
    reranker: str | None = None
    dtype: str | None = None
    device: str | None = None
    kernels: Literal["auto", "reference"] = "auto"
    threads: Count | None = None
    data_dir: Path | None = None
    hot_bytes: Bytes | None = None
    warm_bytes: Bytes | None = None
    cold_bytes: Bytes | None = None
    log_bytes: Bytes = 4 << 30
    object_store: Annotated[str, AfterValidator(_check_object_store)] | None = None
    object_store_bytes: Bytes = 256 << 30
    prefetch_bytes: Annotated[int, BeforeValidator(parse_bytes), Field(ge=0)] = 256 << 20
    replicas: Count = 2
    transport: Literal["auto", "ucx", "grpc"] = "auto"
    repair_after_seconds: Seconds = 30
    collect_after_seconds: Seconds = 86_400
    default_max_tokens: Count = DEFAULT_MAX_TOKENS
    idle_seconds: Seconds = 86_400
    cors_origins: Annotated[tuple[str, ...], BeforeValidator(_parse_origins)] = ()
    grpc_address: str | None = None
    http_address: str | None = None
    http_replicas: Count = 2
    store_port: Annotated[int, Field(ge=0, le=65535)] = 0
    node_labels: Annotated[str, AfterValidator(_check_labels)] = ""
    gpus_per_node: Count | None = None
    min_engines: Count | None = None
    max_engines: Count | None = None
    scale_down_seconds: Seconds = 300
    keys_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_ca: Path | None = None
    api_key: str | None = Field(default=None, repr=False)
    tenant: str | None = None
    budget: Count | None = None
    policy: str | None = None
    codec: str | None = None

    @property
    def labels(self) -> dict[str, str]:
        pairs = (pair.partition("=") for pair in self.node_labels.split(",") if pair)
        return {name.strip(): value.strip() for name, _, value in pairs}

    def data_folder(self) -> Path:
        return (self.data_dir or _user_folder("XDG_DATA_HOME", ".local/share")).expanduser().absolute()

    def on_this_machine(self) -> "Settings":
        """Returns a copy with absolute paths, for a service that runs on this machine."""
        update: dict[str, Any] = {"data_dir": Path(os.path.abspath(self.data_folder()))}
        for name in _PATHS:
            if (value := getattr(self, name)) and os.path.exists(path := Path(value).expanduser()):
                update[name] = type(value)(os.path.abspath(path))
        return self.model_copy(update=update)


def load_settings(**given: Any) -> Settings:
    """Merges the three sources of settings, and validates the result. An argument of None counts as not given."""
    named = os.environ.get("EVOKE_CONFIG")
    path = Path(named) if named else _user_folder("XDG_CONFIG_HOME", ".config") / "config.toml"
    from_file = read_toml(path) if named or path.exists() else {}
    check_names(from_file, Settings.model_fields, f" in {path}")
    check_names(given, Settings.model_fields, "")
    variables = [f"EVOKE_{name.upper()}" for name in (*Settings.model_fields, "config")]
    # Reject only likely typos. Kubernetes, for example, sets unrelated variables that start with a service's name.
    ours = [name for name in os.environ if name.startswith("EVOKE_")]
    suffixes = [name.removeprefix("EVOKE_") for name in variables]
    check_names([name for name in ours if difflib.get_close_matches(name[6:], suffixes, cutoff=0.8)], variables, "")
    values = from_file | {
        name: value for name in Settings.model_fields if (value := os.getenv(f"EVOKE_{name.upper()}"))
    }
    for name, value in given.items():
        if value is not None:
            values[name] = str(value) if isinstance(value, Path) else value
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        message = f"bad value {first['input']!r} for {first['loc'][0]}: {reason[0].lower()}{reason[1:]}"
        raise InputError(message) from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, may_be_empty=True))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def check_names(given: Iterable[str], known: Collection[str], where: str) -> None:
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise InputError(f"unknown setting {name!r}{where}: the nearest is {nearest!r}")


def split_address(address: str, default_port: int) -> tuple[str, int]:
    if not (match := re.fullmatch(r"(?:\[([^]]+)\]|([^:/\s]+))(?::(\d{1,5}))?", address)) or int(match[3] or 0) > 65535:
        raise InputError(f"{address!r} is not an address such as HOST:{default_port}")
    return match[1] or match[2], int(match[3] or default_port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
