"""`evoke ask` and `evoke chat`."""

import contextlib
import difflib
import json
import math
import sys
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from evoke_client import Session
from evoke_client.api.requests import SAMPLING, Addition, Question, SessionOptions
from evoke_client.api.results import Reply
from evoke_client.errors import BusyError, EvokeError, InputError, StoreFullError
from evoke_client.files.folders import Contents, Reader
from evoke_client.files.sync import SyncPlan, source_name
from evoke_dist.cli import display, options
from evoke_dist.cli.citations import citation_lines
from evoke_dist.cli.connecting import connected
from evoke_dist.config import load_settings
from evoke_dist.documents.files import local_reader

_SESSION_FLAGS = (
    "session",
    "ttl_seconds",
    "budget",
    "policy",
    "codec",
    "pin",
    "system",
    *options.MODEL_FLAGS,
    *options.STORAGE_FLAGS,
    "address",
)
_CHAT_HELP = (
    "/add PATH reads a file or folder, /remove NAME forgets a file, /all QUESTION asks about everything, "
    "/quit or Ctrl-D leaves. Ctrl-C stops a reply."
)


@options.with_flags(*SAMPLING, *_SESSION_FLAGS)
def ask(
    files: options.Files = None,
    *,
    questions: Annotated[list[str], Option("--question", "-q", metavar="QUESTION", help="Repeatable.")],
    max_tokens: options.MaxTokens = Question.max_tokens,
    stop: options.Stop = None,
    scope: Annotated[str, Option(metavar="recall|all", help="Use the matching blocks, or all of them.")] = "recall",
    source: Annotated[list[str] | None, Option(metavar="NAME", help="Answer from these sources only.")] = None,
    remember: Annotated[bool, Option(help="Keep the questions and answers in the session.")] = True,
    show_prompt: Annotated[bool, Option("--show-prompt", help="Print all that the model attended to.")] = False,
    encoding: options.Encoding = None,
    gitignore: options.Gitignore = True,
    follow_links: options.FollowLinks = False,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Read files, and answer questions about them."""
    given = _given(max_tokens, stop, flags)
    given.update(remember=remember, scope=scope, echo=show_prompt)
    for text in questions:  # so that a mistake is reported before the model loads
        Question(text, **given, sources=tuple(source) if source else None)
    with _open_session(files, local_reader(display.note, encoding, gitignore, follow_links), **flags) as opened:
        if source:
            stored = opened.files()
            given["sources"] = [source_name(typed, stored) for typed in source]
        for text in questions:
            if as_json:
                reply = opened.ask(text, **given)
                print(json.dumps(reply.as_result(text)), flush=True)
                _note_limits(reply, max_tokens)
            else:
                _stream_answer(opened, text, given)


@options.with_flags(*SAMPLING, *_SESSION_FLAGS)
def chat(
    files: options.Files = None,
    max_tokens: options.MaxTokens = 512,
    stop: options.Stop = None,
    encoding: options.Encoding = None,
    gitignore: options.Gitignore = True,
    follow_links: options.FollowLinks = False,
    **flags: Any,
) -> None:
    """Chat with the model. The conversation may grow past the model's context window."""
    Question("?", **(given := _given(max_tokens, stop, flags)))  # checks them
    reader = local_reader(display.note, encoding, gitignore, follow_links)
    with _open_session(files, reader, finishes=False, **flags) as opened:
        display.note(_CHAT_HELP if flags["session"] else f"{_CHAT_HELP} Without --session NAME, this chat is not kept.")
        for line in _input_lines():
            command, _, argument = line.partition(" ")
            try:
                if command == "/add":
                    if not argument.strip():  # an empty path would mean the whole working directory
                        raise InputError("/add needs a file or a folder")
                    sync_files(opened, [(reader.read(Path(argument.strip()).expanduser()), False)])
                elif command == "/remove":
                    opened.remove(source_name(argument.strip(), opened.files()))
                elif command == "/all":
                    _stream_answer(opened, argument, given | {"scope": "all"})
                elif command == "/help":
                    display.note(_CHAT_HELP)
                else:
                    _stream_answer(opened, line, given)
            except KeyboardInterrupt:
                display.note("\nStopped.")
            except (InputError, StoreFullError, BusyError) as error:
                display.note(f"error: {error}")


def _input_lines() -> Iterator[str]:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives input() editing and history)
    with contextlib.suppress(EOFError):
        while (line := input("> " if sys.stdin.isatty() else "").strip()) not in ("/quit", "/exit"):
            if line:
                yield line


@contextlib.contextmanager
def _open_session(files: list[Path] | None, reader: Reader, **flags: Any) -> Iterator[Session]:
    """Connects, opens the session and adds the files. A session without a name is deleted afterwards."""
    from evoke_dist.policies import DEFAULT_POLICY, check_policy  # imports numpy, which would slow other commands

    # Check the options and read the files first, so that a mistake is reported before the model loads.
    name, system, pinned = (flags.pop(key) for key in ("session", "system", "pin"))
    ttl_seconds = flags.pop("ttl_seconds")
    if ttl_seconds is not None and name is None:
        raise InputError("--ttl-seconds needs --session NAME: a session without a name ends with the command")
    chosen = load_settings(**{key: flags.pop(key) for key in ("budget", "policy", "codec")})
    check_policy(chosen.policy or DEFAULT_POLICY)
    session_name = f"temporary-{uuid.uuid4().hex}" if name is None else name
    wanted = SessionOptions(session_name, chosen.budget, chosen.policy, chosen.codec, system, ttl_seconds=ttl_seconds)
    read = [(reader.read(path), pin) for paths, pin in ((pinned, True), (files, False)) for path in paths or ()]
    for contents, _ in read if name is None else ():  # in a named session, an emptied folder has sources to remove
        contents.check_not_empty()
    with connected(**flags) as client:
        if name is None:
            session_name += client.info().new_name_suffix
        else:
            note_if_new(name, client.sessions())
        session = client.session(session_name, wanted.budget, wanted.policy, wanted.codec, wanted.system, ttl_seconds)
        try:
            if read:
                sync_files(session, read)
            info = session.info()
            for engine in [engine for engine in client.info().engines if engine.name == info.engine]:
                display.note(
                    f"{engine.model} on {engine.device}, {engine.dtype}, kernels: {engine.kernels}; "
                    f"budget {info.budget:,} tokens, policy {info.policy}"
                )
                for transport in engine.moved_bytes:
                    if "(" in transport:  # a fallback from UCX has its reason in parentheses
                        display.note(f"Blocks travel over {transport}")
            yield session
        finally:
            if name is None:
                with contextlib.suppress(EvokeError):
                    session.delete(keep_kv=True)


def note_if_new(name: str, stored: Sequence[str]) -> None:
    """A mistyped name would otherwise start an empty session unnoticed."""
    if name not in stored:
        similar = "".join(f" A stored one is named {each!r}." for each in difflib.get_close_matches(name, stored, n=1))
        display.note(f"The session {name!r} is new.{similar}")


def sync_files(session: Session, read: Sequence[tuple[Contents, bool]]) -> None:
    """Makes the session match what was read."""
    plan = SyncPlan(session.files(), read)
    for document in plan.additions.values():
        _add_document(session, document)
    for name in plan.removals:
        session.remove(name)
    for note in plan.notes:
        display.note(note)


def _add_document(session: Session, document: Addition) -> None:
    with display.progress_bar() as show:
        added = session.add(document.text, document.name, document.pinned, progress=show, file=document.file)
    reused = ", from the store" if not added.prefilled_tokens else ""
    display.note(f"Read {document.name or 'standard input'}: {added.tokens:,} tokens{reused}")


def _stream_answer(session: Session, question: str, given: dict[str, Any]) -> None:
    with (
        display.progress_bar() as show,
        contextlib.closing(session.stream(question, progress=show, **given)) as stream,
    ):
        for piece in stream:
            show(None)
            display.write(piece)
    display.write("\n")
    if stream.reply:
        if stream.reply.prompt is not None:
            display.note(f"Prompt:\n{stream.reply.prompt}")
        _note_limits(stream.reply, given["max_tokens"])
        for line in citation_lines(stream.reply.recalled):
            display.note(line)
        display.note(display.summary(stream.reply))


def _note_limits(reply: Reply, max_tokens: int) -> None:
    if reply.finish_reason == "length":
        setting = "--max-tokens" if reply.stats.generated_tokens >= max_tokens else "--budget"
        display.note(f"The reply was cut after {reply.stats.generated_tokens:,} tokens: raise {setting} for more.")
    if reply.stats.named_share < 1:
        display.note(
            f"The model saw only {math.floor(100 * reply.stats.named_share)}% of the text that the question names: "
            "raise --budget, or ask about all of it with --scope all (/all in a chat)."
        )


def _given(max_tokens: int, stop: list[str] | None, flags: dict[str, Any]) -> dict[str, Any]:
    """Takes the sampling options out of `flags`. What is left out may get the model's own default."""
    named = {"max_tokens": max_tokens} | {name: flags.pop(name) for name in SAMPLING}
    return {name: value for name, value in named.items() if value is not None} | {"stop": tuple(stop or ())}
