"""`evoke inspect`: read-only commands that show the state of a running service."""

import contextlib
import gc
import itertools
import json
import re
import shutil
import sys
import time
from collections.abc import Callable
from typing import Annotated, Any

import typer

from evoke_client.errors import InputError
from evoke_dist.cli import display
from evoke_dist.cli.remote import reports
from evoke_dist.cli.remote.connection import Remote, as_json, command, shared_flags
from evoke_dist.transport import inspection_pb2 as pb

Name = Annotated[str, typer.Argument(metavar="NAME", help="The session's name.")]
SessionFilter = Annotated[str | None, typer.Option("--session", metavar="NAME", help="Only look at this session.")]

_TOP_EVENTS = 8
_CLEAR = "\x1b[H\x1b[2J"

app = typer.Typer(help="Show the state of a running service.", no_args_is_help=True, rich_markup_mode=None)
app.callback(help=app.info.help)(shared_flags)


def show(remote: Remote, answer: Any, as_text: Callable[[Any], str]) -> None:
    if remote.as_json:
        print(json.dumps(list(map(as_json, answer)) if isinstance(answer, list) else as_json(answer)), flush=True)
    else:
        print(as_text(answer), flush=True)


def show_verification(remote: Remote, method: str) -> None:
    show(remote, result := remote.call(method, pb.Empty(), None), reports.verification)
    raise typer.Exit(bool(result.damage or result.unchecked_stores))


@command(app)
def cluster(remote: Remote) -> None:
    """Show nodes, engines, tiers, missing replicas, and the prefill time that the cache has saved."""
    show(remote, remote.call("GetCluster", pb.ClusterRequest()), reports.cluster)


@command(app)
def sessions(remote: Remote) -> None:
    """List every stored session."""
    pages = list(remote.pages("ListSessions", pb.SessionsRequest(tenant=remote.tenant)))
    show(remote, [session for page in pages for session in page.sessions], reports.sessions)
    if silent := max(page.silent_stores for page in pages):
        display.note(f"{silent} of the stores did not answer, so sessions stored only there are not listed.")


@command(app)
def session(remote: Remote, name: Name) -> None:
    """Draw a map of which parts of a session are hot, warm, cold or lost."""
    show(remote, remote.call("GetSession", remote.session(name)), reports.session)


@command(app)
def blocks(remote: Remote, name: Annotated[str, typer.Option("--session", metavar="NAME")]) -> None:
    """List a session's blocks in order."""
    gc.disable()  # a long listing allocates many objects, and none of them is garbage
    pages = remote.pages("ListBlocks", pb.BlocksRequest(session=remote.session(name)))
    show(remote, [block for page in pages for block in page.blocks], reports.blocks)


@command(app)
def block(remote: Remote, key: Annotated[str, typer.Argument(metavar="KEY")], name: SessionFilter = None) -> None:
    """Show one block's text, tier, replicas, codec and score."""
    show(remote, remote.call("GetBlock", pb.BlockRequest(key=key, session=remote.session(name))), reports.block)


@command(app)
def explain(
    remote: Remote,
    name: Name,
    turn: Annotated[
        str, typer.Argument(help="A turn's number, from 1, or its request id. The default is the last.")
    ] = "",
) -> None:
    """Explain a turn: its prompt, what was recalled, from where and why, what was evicted, and where the time went."""
    wanted = remote.session(name)
    if re.fullmatch(r"[1-9][0-9]{0,8}", turn):
        wanted.turn = int(turn)
    else:
        wanted.request_id = turn
    show(remote, remote.call("Explain", wanted), reports.explanation)


@command(app)
def events(
    remote: Remote,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new events.")] = False,
    name: SessionFilter = None,
    last: Annotated[int, typer.Option(min=0, max=10_000, help="How many past events to show.")] = 50,
) -> None:
    """Show recent events. With --follow and --json, it prints one object per line."""
    found = remote.stream("ListEvents", pb.EventsRequest(session=remote.session(name), last=last, follow=follow))
    if remote.as_json and not follow:
        return show(remote, list(found), str)
    with contextlib.suppress(KeyboardInterrupt):
        for event in found:
            show(remote, event, reports.event)


@command(app)
def top(
    remote: Remote,
    interval: Annotated[float, typer.Option(metavar="SECONDS")] = 2.0,
    count: Annotated[int | None, typer.Option(min=1, help="Stop after this many updates.")] = None,
) -> None:
    """Show the cluster, its token rates and its latest events, updated until interrupted."""
    if not 0 < interval <= 86_400:
        raise InputError(f"the interval must be above 0 and at most a day, not {interval}")
    before: tuple[float, pb.Cluster] | None = None
    with contextlib.suppress(KeyboardInterrupt):
        for frame in itertools.islice(itertools.count(), count):
            time.sleep(interval * bool(frame))
            now = time.monotonic(), remote.call("GetCluster", pb.ClusterRequest(brief=True))
            print(json.dumps(as_json(now[1])) if remote.as_json else _frame(remote, now, before or now), flush=True)
            before = now


@command(app)
def verify(remote: Remote) -> None:
    """Check every stored block and log. The exit status is 1 on damage, or if a store could not be checked."""
    show_verification(remote, "Verify")


def _frame(remote: Remote, now: tuple[float, pb.Cluster], before: tuple[float, pb.Cluster]) -> str:
    def rate(name: str) -> str:
        growth = now[1].counters.get(f"work/{name}_tokens", 0) - before[1].counters.get(f"work/{name}_tokens", 0)
        return f"{max(growth, 0) / (now[0] - before[0]):,.0f} {name}" if now is not before else f"- {name}"

    latest = remote.stream("ListEvents", pb.EventsRequest(last=_TOP_EVENTS))
    rates = "tokens a second: " + ", ".join(map(rate, ("generated", "prefilled", "restored")))
    lines = [f"{time.strftime('%H:%M:%S')}  {rates}", "", *reports.cluster(now[1], brief=True).split("\n"), ""]
    lines += map(reports.event, latest)
    if not sys.stdout.isatty():
        return "\n".join([*lines, ""])
    width, height = shutil.get_terminal_size()
    return _CLEAR + "\n".join(line[:width] for line in lines[: height - 1])
