"""Settings: from arguments, then EVOKE_* variables, then one TOML file."""

import difflib
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from evoke_dist.errors import InputError
from evoke_dist.files import read_text

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


CLIENT_SETTINGS = frozenset({"address", "budget", "policy", "codec", "idle_seconds"})  # the others are the service's


def parse_bytes(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (match := _SIZE.fullmatch(value)):
        raise ValueError("write a size such as 8GiB or 500 MB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower()))


Count = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Bytes = Annotated[int, BeforeValidator(parse_bytes), Field(ge=1 << 16)]


def _user_folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default) / "evoke"


class Settings(BaseModel):
    """docs/reference.md says what each does. None leaves the choice to the machine that runs the service."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    address: str | None = None
    model: str | None = None
    embedder: str | None = None
    dtype: str | None = None
    device: str | None = None
    threads: Count | None = None
    data_dir: Path | None = None
    hot_bytes: Bytes | None = None
    warm_bytes: Bytes | None = None
    cold_bytes: Bytes = 16 << 30
    log_bytes: Bytes = 4 << 30
    prefetch_bytes: Annotated[int, BeforeValidator(parse_bytes), Field(ge=0)] = 256 << 20
    replicas: Count = 2
    transport: Literal["auto", "ucx", "grpc"] = "auto"
    repair_after_seconds: Seconds = 30
    collect_after_seconds: Seconds = 86_400
    idle_seconds: Seconds = 86_400
    budget: Count | None = None
    policy: str | None = None
    codec: str | None = None

    def data_folder(self) -> Path:
        return (self.data_dir or _user_folder("XDG_DATA_HOME", ".local/share")).expanduser().absolute()


def load_settings(**given: Any) -> Settings:
    """Arguments that are None count as not given."""
    named = os.environ.get("EVOKE_CONFIG")
    path = Path(named) if named else _user_folder("XDG_CONFIG_HOME", ".config") / "config.toml"
    try:
        from_file = tomllib.loads(read_text(path, may_be_empty=True)) if named or path.exists() else {}
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    for where, names in ((f" in {path}", from_file), ("", given)):
        for name in names.keys() - Settings.model_fields.keys():
            nearest = difflib.get_close_matches(name, Settings.model_fields, n=1, cutoff=0)[0]
            raise InputError(f"unknown setting {name!r}{where}: the nearest is {nearest!r}")
    from_variables = {
        name: value for name in Settings.model_fields if (value := os.environ.get(f"EVOKE_{name.upper()}"))
    }
    arguments = {
        name: str(value) if isinstance(value, Path) else value for name, value in given.items() if value is not None
    }
    try:
        return Settings.model_validate(from_file | from_variables | arguments)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        raise InputError(
            f"bad value {first['input']!r} for {first['loc'][0]}: {reason[0].lower()}{reason[1:]}"
        ) from None
