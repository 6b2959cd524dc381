"""The flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Files = Annotated[
    list[Path] | None, Argument(metavar="[FILE]...", help="Text files, or folders of them; - is standard input.")
]
Pinned = Annotated[list[Path] | None, Option("--pin", metavar="FILE", help="A file that always stays hot.")]
SessionName = Annotated[str | None, Option("--session", metavar="NAME", help="Create or resume a lasting session.")]
Budget = Annotated[int | None, Option(metavar="TOKENS", help="The most tokens of KV that may be hot.")]
PolicyName = Annotated[
    str | None, Option("--policy", metavar="NAME", help="evoke (default), window, streaming, h2o, epicache or full.")
]
Codec = Annotated[str | None, Option("--codec", metavar="NAME", help="How blocks are stored: raw, int8 or int4.")]
System = Annotated[str | None, Option(metavar="TEXT", help="The system prompt.")]
Model = Annotated[str | None, Option(metavar="ID_OR_DIR", help="A hub name or a folder.")]
DType = Annotated[str | None, Option("--dtype", metavar="DTYPE", help="float32, bfloat16 or float16.")]
DataDir = Annotated[Path | None, Option(metavar="DIR", help="Where sessions and blocks are kept.")]
Address = Annotated[str | None, Option(metavar="ray://HOST:PORT", help="A cluster to use, in place of this machine.")]
Tenant = Annotated[str | None, Option(metavar="NAME", help="Whose sessions, if not the default tenant's or your own.")]
KeysFile = Annotated[Path | None, Option(metavar="FILE", help="The API keys, tenants and quotas.")]
TlsCert = Annotated[Path | None, Option(metavar="FILE", help="Serve HTTP and gRPC over TLS, with this certificate.")]
TlsKey = Annotated[Path | None, Option(metavar="FILE", help="Its private key.")]
MaxTokens = Annotated[int, Option(metavar="N", help="The longest reply.")]
Temperature = Annotated[float, Option(help="0 is greedy.")]
TopP = Annotated[float, Option(help="Sample from the likeliest tokens that add up to this.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, Option(metavar="TEXT", help="End a reply before this text.")]
Scope = Annotated[str, Option(metavar="recall|all", help="Answer from the blocks that match, or sweep them all.")]
Sources = Annotated[list[str] | None, Option("--source", metavar="NAME", help="Answer from these sources only.")]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]
