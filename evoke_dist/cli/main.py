"""The entry point of the `evoke` command. It prints every expected failure as one line on standard error."""

import io
import signal
import sys
from typing import Annotated

import typer

from evoke_client.errors import EvokeError, InputError
from evoke_dist.cli import benchmarks, conversation, demo, jobs, plan, service
from evoke_dist.cli.remote import admin, inspection
from evoke_dist.cli.tables import escape

app = typer.Typer(
    help="Contexts far longer than the KV budget, recalled without being recomputed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (conversation.ask, conversation.chat, service.serve, service.deploy):
    app.command()(command)
for command in (jobs.submit, jobs.jobs, plan.plan, demo.demo):
    app.command()(command)
app.add_typer(inspection.app, name="inspect")
app.add_typer(admin.app, name="admin")
app.add_typer(benchmarks.app, name="bench")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version  # imported late, because it would slow every command

        print(f"evoke {version('evoke-dist')}")
        raise typer.Exit


@app.callback()
def _shared_flags(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    pass


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):  # exit normally, so that blocks are flushed and children stop
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may lack some characters
    try:
        app(prog_name="evoke")
    except EvokeError as error:
        print(escape(f"evoke: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
