"""The entry point. Every expected failure becomes one line on standard error."""

import io
import signal
import sys

import typer

from evoke_dist.cli import admin, benchmarks, cluster, conversation, demo, inspection, jobs, plan, serve
from evoke_dist.cli.tables import shown
from evoke_dist.errors import EvokeError, InputError

app = typer.Typer(
    help="Contexts far longer than the KV budget, recalled without being recomputed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(conversation.ask)
app.command()(conversation.chat)
app.command()(serve.serve)
app.command()(cluster.deploy)
app.command()(jobs.submit)
app.command()(jobs.jobs)
app.command()(plan.plan)
app.command()(demo.demo)
app.add_typer(inspection.app, name="inspect")
app.add_typer(admin.app, name="admin")
app.add_typer(benchmarks.app, name="bench")


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that blocks are flushed and processes ended
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal need not have every character
    try:
        app(prog_name="evoke")
    except EvokeError as error:
        print(shown(f"evoke: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
