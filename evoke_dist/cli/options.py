"""Command-line options that several commands share."""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

from evoke_client.api.requests import SAMPLING, SamplingOption
from evoke_client.files.encodings import check_encoding

Command = Callable[..., None]

Files = Annotated[list[Path] | None, Argument(metavar="[FILE]...", help="Files or folders; - is standard input.")]
Codec = Annotated[str | None, Option("--codec", metavar="NAME", help="How blocks are stored: raw, int8 or int4.")]
Model = Annotated[str | None, Option(metavar="ID_OR_DIR", help="A Hugging Face model id, or a folder.")]
DType = Annotated[str | None, Option("--dtype", metavar="DTYPE", help="float32, bfloat16 or float16.")]
Revision = Annotated[str | None, Option("--revision", metavar="REF", help="The model's branch, tag or commit.")]
Quantization = Annotated[str | None, Option(metavar="int8|int4", help="Quantize the weights as they are loaded.")]
TensorParallelSize = Annotated[int | None, Option(min=1, metavar="N", help="How many GPUs share one engine.")]
MaxTokens = Annotated[int, Option(metavar="N", help="The maximum length of a reply, in tokens.")]
Stop = Annotated[list[str] | None, Option(metavar="TEXT", help="End a reply before this text.")]
_ENCODING_HELP = "The encoding of files that are not UTF-8 and have no byte-order mark. [default: a guess]"
Encoding = Annotated[str | None, Option(metavar="NAME", help=_ENCODING_HELP, callback=check_encoding)]
FollowLinks = Annotated[bool, Option("--follow-links", help="In folders, follow the links that lead out of them.")]
Gitignore = Annotated[bool, Option(help="In folders, skip what .gitignore files list.")]
Json = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]

MODEL_FLAGS = ("model", "revision", "dtype", "quantization", "tensor_parallel_size", "model_sampling", "replay_tokens")
STORAGE_FLAGS = ("data_dir", "object_store", "object_store_bytes")
_POLICY_HELP = "evoke (default), window, streaming, h2o, epicache or full."
_FLAGS = {  # from "address" on, each has the name of its field in config.Settings
    "session": Annotated[str | None, Option(metavar="NAME", help="Create or resume a persistent session.")],
    "ttl_seconds": Annotated[
        int | None, Option(metavar="N", help="Erase the named session once it has not changed for so long. 0 is never.")
    ],
    "pin": Annotated[list[Path] | None, Option(metavar="FILE", help="A file that always stays in the hot tier.")],
    "system": Annotated[str | None, Option(metavar="TEXT", help="The system prompt.")],
    "address": Annotated[
        str | None, Option(metavar="URL", help="Use the service at ray://HOST:PORT or http://HOST:PORT.")
    ],
    "model": Model,
    "revision": Revision,
    "dtype": DType,
    "quantization": Quantization,
    "tensor_parallel_size": TensorParallelSize,
    "model_sampling": Annotated[bool | None, Option(help="Sample as the model's generation_config.json says.")],
    "replay_tokens": Annotated[
        int | None, Option(metavar="N", help="How much restored text a hybrid model runs again. [default: 256]")
    ],
    "data_dir": Annotated[Path | None, Option(metavar="DIR", help="Where each node stores sessions and blocks.")],
    "object_store": Annotated[
        str | None, Option(metavar="URL", help="Keep a copy of everything at s3://, gs://, az:// or file://.")
    ],
    "object_store_bytes": Annotated[
        str | None, Option(metavar="SIZE", help="The most KV to keep in the object store. [default: 256GiB]")
    ],
    "budget": Annotated[int | None, Option(metavar="TOKENS", help="The most tokens of KV that a session keeps hot.")],
    "policy": Annotated[str | None, Option(metavar="NAME", help=_POLICY_HELP)],
    "codec": Codec,
    "default_max_tokens": Annotated[
        int | None, Option(help="The limit on a chat's reply, if it sets none. [default: 32768]")
    ],
    "idle_seconds": Annotated[float | None, Option(help="How long an unused conversation is kept. [default: a day]")],
    "cors_origins": Annotated[str | None, Option(metavar="URL,...", help="Web pages that may call it; * is all.")],
    "replicas": Annotated[int | None, Option(help="Copies of each block and log. [default: 2]")],
    "http_address": Annotated[str | None, Option(metavar="HOST:PORT", help="Keep HTTP replicas listening here.")],
    "http_replicas": Annotated[int | None, Option(metavar="N", help="How many nodes serve HTTP. [default: 2]")],
    "store_port": Annotated[int | None, Option(metavar="PORT", help="The port of each store. [default: a free one]")],
    "node_labels": Annotated[str | None, Option(metavar="KEY=VALUE,...", help="Use only nodes with these Ray labels.")],
    "gpus_per_node": Annotated[int | None, Option(metavar="N", help="Use at most this many GPUs of each node.")],
    "min_engines": Annotated[int | None, Option(metavar="N", help="Follow the load with Ray's autoscaler, down to N.")],
    "max_engines": Annotated[int | None, Option(metavar="N", help="Run at most this many engines.")],
    "keys_file": Annotated[Path | None, Option(metavar="FILE", help="The file of API keys, tenants and quotas.")],
    "tls_cert": Annotated[Path | None, Option(metavar="FILE", help="A certificate, to serve HTTP and gRPC over TLS.")],
    "tls_key": Annotated[Path | None, Option(metavar="FILE", help="The certificate's private key.")],
}


def _sampling_flag(name: str, option: SamplingOption) -> Any:
    default = "" if option.default is None else f" [default: {option.default}]"
    return Annotated[option.kind | None, Option(f"--{name.replace('_', '-')}", help=option.help + default)]


_FLAGS |= {name: _sampling_flag(name, option) for name, option in SAMPLING.items()}


def with_flags(*names: str) -> Callable[[Command], Command]:
    """Adds the named flags to a command. It receives them in its `**` parameter, as None where not given."""

    def decorate(command: Command) -> Command:
        own = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
        keyword = inspect.Parameter.KEYWORD_ONLY
        added = [inspect.Parameter(name, keyword, default=None, annotation=_FLAGS[name]) for name in names]
        return set_parameters(command, [*own, *added])

    return decorate


def set_parameters(command: Any, parameters: Iterable[inspect.Parameter]) -> Command:
    """Replaces the signature from which Typer builds the command's arguments and flags."""
    command.__signature__ = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])
    command.__annotations__ = {name: each.annotation for name, each in command.__signature__.parameters.items()}
    return cast(Command, command)
