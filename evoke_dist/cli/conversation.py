"""`evoke ask` and `evoke chat`."""

import contextlib
import dataclasses
import json
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from evoke_dist.api.requests import Addition, Question, SessionOptions
from evoke_dist.cli import display, options
from evoke_dist.cli.connecting import connected
from evoke_dist.config import load_settings
from evoke_dist.documents.files import read_documents
from evoke_dist.errors import BusyError, EvokeError, InputError, StoreFullError

if TYPE_CHECKING:
    from evoke_dist.client import Session

_CHAT_HELP = (
    "/add FILE reads a file, /remove NAME forgets one, /all QUESTION asks about everything, /quit or Ctrl-D leaves. "
    "Ctrl-C stops a reply."
)


def ask(
    files: options.Files = None,
    *,
    questions: Annotated[list[str], Option("--question", "-q", metavar="QUESTION", help="May be given many times.")],
    session: options.SessionName = None,
    budget: options.Budget = None,
    policy: options.PolicyName = None,
    codec: options.Codec = None,
    pin: options.Pinned = None,
    system: options.System = None,
    model: options.Model = None,
    dtype: options.DType = None,
    data_dir: options.DataDir = None,
    address: options.Address = None,
    max_tokens: options.MaxTokens = Question.max_tokens,
    temperature: options.Temperature = 0.0,
    top_p: options.TopP = 1.0,
    seed: options.Seed = None,
    stop: options.Stop = None,
    scope: options.Scope = "recall",
    source: options.Sources = None,
    remember: Annotated[bool, Option(help="Keep the questions and answers in the session.")] = True,
    as_json: options.Json = False,
) -> None:
    """Read files, and answer questions about them."""
    sampling, sources = (temperature, top_p, seed, tuple(stop or ())), tuple(source) if source else None
    asked = [Question(text, max_tokens, remember, *sampling, scope=scope, sources=sources) for text in questions]
    wanted = _options(session, budget, policy, codec, system)
    with _opened(
        wanted, session is None, _documents(files, pin), address, model=model, dtype=dtype, data_dir=data_dir
    ) as opened:
        for question in asked:
            if not as_json:
                _answer(opened, question)
                continue
            reply = opened.ask(question.text, **_arguments(question))
            print(json.dumps(reply.as_result(question.text)), flush=True)


def chat(
    files: options.Files = None,
    session: options.SessionName = None,
    budget: options.Budget = None,
    policy: options.PolicyName = None,
    codec: options.Codec = None,
    pin: options.Pinned = None,
    system: options.System = None,
    model: options.Model = None,
    dtype: options.DType = None,
    data_dir: options.DataDir = None,
    address: options.Address = None,
    max_tokens: options.MaxTokens = 512,
    temperature: options.Temperature = 0.0,
    top_p: options.TopP = 1.0,
    seed: options.Seed = None,
    stop: options.Stop = None,
) -> None:
    """Talk to the model for as long as you like."""
    pattern = Question("?", max_tokens, True, temperature, top_p, seed, tuple(stop or ()))
    wanted = _options(session, budget, policy, codec, system)
    with _opened(
        wanted,
        session is None,
        _documents(files, pin),
        address,
        finishes=False,
        model=model,
        dtype=dtype,
        data_dir=data_dir,
    ) as opened:
        display.note(_CHAT_HELP if session else f"{_CHAT_HELP} Without --session NAME, this chat is not kept.")
        for line in _typed_lines():
            command, _, argument = line.partition(" ")
            try:
                if command == "/add":
                    for document in _documents_at(Path(argument.strip()).expanduser()):
                        _read(opened, document)
                elif command == "/remove":
                    opened.remove(argument.strip())
                elif command == "/all":
                    _answer(opened, dataclasses.replace(pattern, text=argument, scope="all"))
                elif command == "/help":
                    display.note(_CHAT_HELP)
                else:
                    _answer(opened, dataclasses.replace(pattern, text=line))
            except KeyboardInterrupt:
                display.note("\nStopped.")
            except (InputError, StoreFullError, BusyError) as error:
                display.note(f"error: {error}")


def _typed_lines() -> Iterator[str]:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives input() editing and history)
    with contextlib.suppress(EOFError):
        while (line := input("> " if sys.stdin.isatty() else "").strip()) not in ("/quit", "/exit"):
            if line:
                yield line


def _options(
    name: str | None, budget: int | None, policy: str | None, codec: str | None, system: str | None
) -> SessionOptions:
    """Checked now, so that a mistake is reported before the model has loaded."""
    from evoke_dist.policies import DEFAULT_POLICY, check_policy  # imports numpy, which `evoke inspect` does without

    settings = load_settings(budget=budget, policy=policy, codec=codec)
    check_policy(settings.policy or DEFAULT_POLICY)
    name = f"temporary-{uuid.uuid4().hex}" if name is None else name
    return SessionOptions(name, settings.budget, settings.policy, settings.codec, system)


def _documents(files: list[Path] | None, pinned: list[Path] | None) -> list[Addition]:
    return [each for paths in (pinned, files) for path in paths or () for each in _documents_at(path, paths is pinned)]


def _documents_at(path: Path, pinned: bool = False) -> list[Addition]:
    texts = read_documents(path, display.skipped)
    return [Addition(text, None if name == "-" else name, pinned) for name, text in texts.items()]


@contextlib.contextmanager
def _opened(
    wanted: SessionOptions, temporary: bool, documents: list[Addition], address: str | None, **settings: Any
) -> Iterator["Session"]:
    with connected(address, **settings) as client:
        session = client.session(wanted.name, wanted.budget, wanted.policy, wanted.codec, wanted.system)
        try:
            for document in documents:
                _read(session, document)
            info = session.info()
            for engine in [engine for engine in client.info().engines if engine.name == info.engine]:
                display.note(
                    f"{engine.model} on {engine.device}, {engine.dtype}, kernels: {engine.kernels}; "
                    f"budget {info.budget:,} tokens, policy {info.policy}"
                )
                for transport in engine.moved_bytes:
                    if "(" in transport:  # it stands in for UCX
                        display.note(f"Blocks travel over {transport}")
            yield session
        finally:
            if temporary:
                with contextlib.suppress(EvokeError):
                    session.delete()


def _read(session: "Session", document: Addition) -> None:
    with display.progress_bar() as show:
        added = session.add(document.text, document.name, document.pinned, progress=show)
    reused = ", from the store" if not added.prefilled_tokens else ""
    display.note(f"Read {document.name or 'standard input'}: {added.tokens:,} tokens{reused}")


def _answer(session: "Session", question: Question) -> None:
    with (
        display.progress_bar() as show,
        contextlib.closing(session.stream(question.text, progress=show, **_arguments(question))) as stream,
    ):
        for piece in stream:
            show(None)
            display.write(piece)
    display.write("\n")
    if stream.reply:
        display.note(display.summary(stream.reply))


def _arguments(question: Question) -> dict[str, Any]:
    return {name: value for name, value in dataclasses.asdict(question).items() if name not in ("text", "tells_tokens")}
