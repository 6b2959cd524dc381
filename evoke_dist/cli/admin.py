"""`evoke admin`."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from evoke_dist.cli import display
from evoke_dist.cli.inspection import Name, show, show_verification
from evoke_dist.cli.remote import Remote, command, shared_flags
from evoke_dist.cli.tables import shown
from evoke_dist.errors import InputError
from evoke_dist.telemetry.machine import format_count
from evoke_dist.transport import inspection_pb2 as pb

Source = Annotated[str, typer.Argument(metavar="SOURCE", help="A document's name.")]
AnySource = Annotated[str, typer.Argument(metavar="[SOURCE]", help="A document's name. [default: the whole session]")]

_PIECE_BYTES = 1 << 20
_TURN_SECONDS = 3600.0  # it waits for the session's turn

app = typer.Typer(help="Steer a running service.", no_args_is_help=True, rich_markup_mode=None)
app.callback(help=app.info.help)(shared_flags)


@command(app)
def pin(remote: Remote, name: Name, source: Source) -> None:
    """Keep a source hot, and in every answer's view."""
    _steer(remote, "Pin", pb.Target(session=remote.session(name), source=source), "Pinned {}.")


@command(app)
def unpin(remote: Remote, name: Name, source: Source) -> None:
    """Let a source be evicted and recalled like any other."""
    _steer(remote, "Unpin", pb.Target(session=remote.session(name), source=source), "Unpinned {}.")


@command(app)
def evict(
    remote: Remote,
    name: Name,
    source: AnySource = "",
    to_cold: Annotated[bool, typer.Option("--to-cold", help="Out of the warm tier too.")] = False,
) -> None:
    """Take blocks out of the hot tier. Nothing is lost, and pinned text stays."""
    _steer(remote, "Evict", pb.Target(session=remote.session(name), source=source, to_cold=to_cold), "Evicted {}.")


@command(app)
def prefetch(remote: Remote, name: Name, source: AnySource = "") -> None:
    """Bring blocks from disk into RAM. A source, or what matches any other text, is also staged at the engine."""
    _steer(remote, "Prefetch", pb.Target(session=remote.session(name), source=source), "Brought {} from disk.")


@command(app)
def delete(remote: Remote, name: Name) -> None:
    """Erase a session, and the blocks that no other needs, from every tier and replica."""
    _steer(remote, "DeleteSession", remote.session(name), "Erased the session, and {}.")


@command(app)
def drain(
    remote: Remote,
    node: Annotated[
        str, typer.Argument(metavar="NODE", help="Its host, or its id as `evoke inspect cluster` shows it.")
    ],
    undo: Annotated[bool, typer.Option("--undo", help="Put it to use again.")] = False,
) -> None:
    """Move a node's sessions, blocks and logs to the others. Returns when it may be switched off."""
    left = pb.DrainProgress()
    for left in remote.stream("Drain", pb.DrainRequest(node=node, undo=undo)):
        display.note(f"Left on the node: {left.blocks:,} blocks, {left.logs:,} logs, {left.requests:,} requests")
    show(remote, left, lambda _: "The node is in use again." if undo else "The node is drained.")


@command(app)
def export(remote: Remote, name: Name, file: Annotated[Path, typer.Argument(metavar="FILE", help="Or -.")]) -> None:
    """Write a session's log to a file. It holds all the text, and no KV."""
    with _replaced(file) as output:
        for piece in remote.stream("ExportSession", remote.session(name)):
            output.write(piece.data)
    if str(file) != "-":
        show(remote, remote.session(name), lambda _: shown(f"Exported {name} to {file}."))


@command(app, "import")
def import_(
    remote: Remote,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Or -.")],
    name: Annotated[str | None, typer.Option("--session", metavar="NAME", help="[default: the one it had]")] = None,
) -> None:
    """Make a session from an exported log. KV that the stores lack is computed as it is needed."""
    try:
        data = sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    session = remote.session(name)
    pieces = (pb.Piece(data=data[at : at + _PIECE_BYTES], session=session) for at in range(0, len(data), _PIECE_BYTES))
    show(remote, remote.call("ImportSession", pieces, _TURN_SECONDS), lambda made: shown(f"Imported {made.name}."))


@command(app)
def repair(remote: Remote) -> None:
    """Replace damaged copies from whole ones. The exit status is 1 if damage is left."""
    show_verification(remote, "Repair")


def _steer(remote: Remote, method: str, request: object, message: str) -> None:
    show(
        remote,
        remote.call(method, request, _TURN_SECONDS),
        lambda done: message.format(format_count(done.blocks, "block")),
    )


@contextlib.contextmanager
def _replaced(path: Path) -> Iterator[BinaryIO]:
    """An earlier file stays as it is until the new one is whole."""
    if str(path) == "-":
        yield sys.stdout.buffer
        return
    special = path.exists() and not path.is_file()  # such as a pipe
    draft = path if special else path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            yield file
            if not special:
                file.flush()
                os.fsync(file.fileno())
                draft.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if not special:
            with contextlib.suppress(OSError):
                draft.unlink()
