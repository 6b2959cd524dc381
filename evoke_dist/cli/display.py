"""Terminal output. Answers go to standard output; progress and notes go to standard error."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from evoke_client.api.results import Progress, Reply, ServiceInfo

if TYPE_CHECKING:
    from rich.console import Console

_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {9, 10})


@cache
def _stderr_console() -> "Console":
    from rich.console import Console  # imported late, so that `evoke inspect` starts faster

    return Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


def note(text: str) -> None:
    _stderr_console().print(strip_controls(text), style="dim")


def engine_warnings(info: ServiceInfo) -> None:
    for engine in info.engines:
        for warning in engine.warnings:
            note(f"warning from engine {engine.name}: {warning}")


def strip_controls(text: str) -> str:
    """Removes control characters, so that documents and replies cannot send escape sequences to the terminal."""
    return text.translate(_CONTROLS)


def write(piece: str) -> None:
    sys.stdout.write(strip_controls(piece) if sys.stdout.isatty() else piece)
    sys.stdout.flush()


@contextmanager
def progress_bar() -> Iterator[Callable[[Progress | None], None]]:
    """Yields a function that shows a step's progress on a terminal. Calling it with None hides the bar."""
    from rich import progress

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=_stderr_console(),
        transient=True,
        redirect_stdout=False,
        disable=not _stderr_console().is_terminal,
    )

    def show(step: Progress | None) -> None:
        if step is None:
            if bar.live.is_started:
                bar.stop()
            return
        if not bar.tasks or bar.tasks[0].description != strip_controls(step.step):
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task(strip_controls(step.step), total=step.total or None)
        bar.update(bar.task_ids[0], completed=step.done)
        bar.start()

    try:
        yield show
    finally:
        show(None)


def summary(reply: Reply) -> str:
    stats, tiers = reply.stats, Counter(block.tier for block in reply.recalled)
    recalled = ", ".join(f"{count} {tier}" for tier, count in tiers.items()) or "none"
    return (
        f"[context {stats.context_tokens:,} tokens, {stats.context_share:.0%} seen; blocks recalled: {recalled}; "
        f"restored {stats.restored_tokens}, prefilled {stats.prefilled_tokens}; "
        f"first token in {stats.first_token_seconds:.2f} s]"
    )
