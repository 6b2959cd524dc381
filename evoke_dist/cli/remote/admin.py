"""`evoke admin`: commands that change a running service."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, BinaryIO

from typer import Argument, Option, Typer

from evoke_client.errors import InputError
from evoke_client.units import format_count
from evoke_dist.cli import display
from evoke_dist.cli.remote.connection import Remote, command, shared_flags
from evoke_dist.cli.remote.inspection import Name, show, show_verification
from evoke_dist.cli.tables import escape
from evoke_dist.transport import inspection_pb2 as pb

Source = Annotated[str, Argument(metavar="SOURCE", help="A document's name.")]
File = Annotated[Path, Argument(metavar="FILE", help="A path, or - for standard input or output.")]
AnySource = Annotated[str, Argument(metavar="[SOURCE]", help="A document's name. [default: the whole session]")]
Node = Annotated[str, Argument(metavar="NODE", help="A host name, or a node id from `evoke inspect cluster`.")]
User = Annotated[str, Argument(metavar="USER", help="The `user` field of HTTP requests.")]
Tenant = Annotated[str, Argument(metavar="TENANT", help="A tenant's name.")]
NewName = Annotated[str | None, Option("--session", metavar="NAME", help="[default: its original name]")]
ToCold = Annotated[bool, Option("--to-cold", help="Also evict the blocks from the warm tier.")]
Undo = Annotated[bool, Option("--undo", help="Put the node back into service.")]

_CHUNK_BYTES = 1 << 20
_TIMEOUT_SECONDS = 3600.0  # a command may have to wait for the session's running request

app = Typer(help="Manage a running service.", no_args_is_help=True, rich_markup_mode=None)
app.callback(help=app.info.help)(shared_flags)


@command(app)
def pin(remote: Remote, name: Name, source: Source) -> None:
    """Keep a source in the hot tier, so that every answer attends to it."""
    _request(remote, "Pin", pb.Target(session=remote.session(name), source=source), "Pinned {}.")


@command(app)
def unpin(remote: Remote, name: Name, source: Source) -> None:
    """Let a source be evicted and recalled like any other."""
    _request(remote, "Unpin", pb.Target(session=remote.session(name), source=source), "Unpinned {}.")


@command(app)
def evict(remote: Remote, name: Name, source: AnySource = "", to_cold: ToCold = False) -> None:
    """Evict blocks from the hot tier. They stay stored, and pinned text is not evicted."""
    _request(remote, "Evict", pb.Target(session=remote.session(name), source=source, to_cold=to_cold), "Evicted {}.")


@command(app)
def prefetch(remote: Remote, name: Name, source: AnySource = "") -> None:
    """Load blocks from disk into RAM. Blocks of SOURCE (a name, or text to search for) also go to the engine."""
    _request(remote, "Prefetch", pb.Target(session=remote.session(name), source=source), "Brought {} from disk.")


@command(app)
def delete(remote: Remote, name: Name) -> None:
    """Delete a session from every tier and replica, with the blocks that no other session uses."""
    _request(remote, "DeleteSession", remote.session(name), "Erased the session, and {}.")


@command(app, "erase-user")
def erase_user(remote: Remote, user: User) -> None:
    """Delete every session in which a request had this `user`, and the tenant's KV that no session refers to."""
    request = pb.UserName(tenant=remote.tenant, name=user)
    show(remote, remote.call("EraseUser", request, _TIMEOUT_SECONDS), _describe_erased)


@command(app, "erase-tenant")
def erase_tenant(remote: Remote, name: Tenant) -> None:
    """Delete all of a tenant's sessions, jobs and KV. Its API keys keep working."""
    show(remote, remote.call("EraseTenant", pb.TenantName(name=name), _TIMEOUT_SECONDS), _describe_erased)


@command(app)
def drain(remote: Remote, node: Node, undo: Undo = False) -> None:
    """Move a node's sessions, blocks and logs to other nodes. Returns when the node can be switched off."""
    left = pb.DrainProgress()
    for left in remote.stream("Drain", pb.DrainRequest(node=node, undo=undo)):
        display.note(f"Left on the node: {left.blocks:,} blocks, {left.logs:,} logs, {left.requests:,} requests")
    show(remote, left, lambda _: "The node is in use again." if undo else "The node is drained.")


@command(app)
def export(remote: Remote, name: Name, file: File) -> None:
    """Write a session's log to a file. The file holds all the text, but no KV."""
    with _atomic_write(file) as output:
        for piece in remote.stream("ExportSession", remote.session(name)):
            output.write(piece.data)
    if str(file) != "-":
        show(remote, remote.session(name), lambda _: escape(f"Exported {name} to {file}."))


@command(app, "import")
def import_(remote: Remote, file: File, name: NewName = None) -> None:
    """Create a session from an exported log. KV that the stores lack is recomputed on demand."""
    try:
        data = sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    session = remote.session(name)
    pieces = (pb.Piece(data=data[at : at + _CHUNK_BYTES], session=session) for at in range(0, len(data), _CHUNK_BYTES))
    show(remote, remote.call("ImportSession", pieces, _TIMEOUT_SECONDS), lambda made: escape(f"Imported {made.name}."))


@command(app)
def backup(remote: Remote, file: File) -> None:
    """Write every session and job to a file, or with --tenant one tenant's. It holds all the text, but no KV."""
    with _atomic_write(file) as output:
        for piece in remote.stream("Backup", pb.TenantName(name=remote.tenant)):
            output.write(piece.data)
    if str(file) != "-":
        show(remote, pb.TenantName(name=remote.tenant), lambda _: escape(f"Wrote a backup to {file}."))


@command(app)
def restore(remote: Remote, file: File) -> None:
    """Create the sessions and jobs of a backup, or with --tenant one tenant's. Those that exist stay as they are."""
    try:
        source = sys.stdin.buffer if str(file) == "-" else file.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    with source:
        chunks = iter(lambda: source.read(_CHUNK_BYTES), b"")
        pieces = (pb.Piece(data=chunk, session=pb.SessionName(tenant=remote.tenant)) for chunk in chunks)
        show(remote, remote.call("Restore", pieces, None), _describe_restored)


@command(app)
def repair(remote: Remote) -> None:
    """Replace damaged copies from intact replicas. The exit status is 1 if damage remains."""
    show_verification(remote, "Repair")


def _request(remote: Remote, method: str, request: object, message: str) -> None:
    result = remote.call(method, request, _TIMEOUT_SECONDS)
    show(remote, result, lambda done: message.format(format_count(done.blocks, "block")))


def _describe_restored(restored: pb.Restored) -> str:
    skipped = f" Skipped {restored.skipped:,} that existed already." if restored.skipped else ""
    return f"Restored {format_count(restored.sessions, 'session')} and {format_count(restored.jobs, 'job')}.{skipped}"


def _describe_erased(erased: pb.Erased) -> str:
    sessions = format_count(erased.sessions, "session")
    jobs = f", {format_count(erased.jobs, 'job')}" if erased.jobs else ""
    pending = " A node does not answer: its part is erased when it returns." if erased.is_pending else ""
    return f"Erased {sessions}{jobs} and {format_count(erased.blocks, 'block')}.{pending}"


@contextlib.contextmanager
def _atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Opens a temporary file that replaces `path` only after it has been written completely."""
    if str(path) == "-":
        yield sys.stdout.buffer
        return
    special = path.exists() and not path.is_file()  # such as a pipe
    temporary = path if special else path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            yield file
            if not special:
                file.flush()
                os.fsync(file.fileno())
                temporary.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if not special:
            with contextlib.suppress(OSError):
                temporary.unlink()
