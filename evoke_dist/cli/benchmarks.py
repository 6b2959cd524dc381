"""`evoke bench`. Each benchmark is imported only when it runs, since some bring torch with them."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table

from evoke_dist.cli import display, options

if TYPE_CHECKING:
    from evoke_dist.bench.report import Report

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERING_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Model = Annotated[str, typer.Option(metavar="ID_OR_DIR")]
Count = Annotated[int, typer.Option(min=1)]

app = typer.Typer(help="Measure speed and recall against their bars.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def recall(
    model: Model = ANSWERING_MODEL,
    seed: Annotated[list[int] | None, typer.Option(help="May be given many times. [default: 0, 1 and 2]")] = None,
    tokens: Annotated[int, typer.Option(min=4000)] = 12_000,
    budget: Count = 1024,
    as_json: options.Json = False,
) -> None:
    """Find 20 look-alike facts planted in prose and in chat."""
    from evoke_dist.bench.recall import run

    _show(as_json, run, model, seed or (0, 1, 2), tokens, budget)


@app.command()
def restore(
    model: Model = SMALL_MODEL, tokens: Count = 1024, repeats: Count = 7, as_json: options.Json = False
) -> None:
    """Restore KV from the warm tier, against prefilling it."""
    from evoke_dist.bench.restore import run

    _show(as_json, run, model, tokens, repeats)


@app.command()
def engine(model: Model = SMALL_MODEL, tokens: Count = 512, repeats: Count = 5, as_json: options.Json = False) -> None:
    """Prefill and decode, against transformers."""
    from evoke_dist.bench.engine import run

    _show(as_json, run, model, tokens, repeats)


@app.command()
def read(
    model: Model = SMALL_MODEL,
    short: Count = 5000,
    long: Count = 50_000,
    budget: Count = 1024,
    as_json: options.Json = False,
) -> None:
    """Read a long text and a short one, and compare the cost of a token."""
    from evoke_dist.bench.read import run

    _show(as_json, run, model, short, long, budget)


@app.command()
def share(
    model: Model = SMALL_MODEL, tokens: Annotated[int, typer.Option(min=4000)] = 50_000, as_json: options.Json = False
) -> None:
    """Take in a document that another session has read, and edited copies of it."""
    from evoke_dist.bench.share import run

    _show(as_json, run, model, tokens)


@app.command()
def transfer(repeats: Count = 21, as_json: options.Json = False) -> None:
    """Read blocks over UCX and gRPC, against Valkey or Redis."""
    from evoke_dist.bench.transfer import run

    _show(as_json, run, repeats)


@app.command()
def prefetch(
    path: Annotated[Path, typer.Argument(help="LoCoMo's JSON file, or a folder of them.")],
    model: Model = SMALL_MODEL,
    turns: Annotated[int, typer.Option(min=1, help="How many are timed.")] = 100,
    as_json: options.Json = False,
) -> None:
    """Replay conversations with prefetch, against LRU and against none."""
    from evoke_dist.bench.prefetch import run

    _show(as_json, run, path, model, turns)


def _show(as_json: bool, run: Callable[..., "Report"], *arguments: object) -> None:
    with display.progress_bar() as show:
        report = run(*arguments, show)
    if as_json:
        bars = [dataclasses.asdict(bar) | {"met": bar.met} for bar in report.bars]
        return print(json.dumps({"title": report.title, "rows": report.rows, "bars": bars}))
    console, table = Console(markup=False, highlight=False), Table(*report.rows[0], box=None, pad_edge=False)
    for row in report.rows:
        table.add_row(*map(str, row.values()))
    console.print(report.title, soft_wrap=True)
    console.print(table)
    for bar in report.bars:
        wanted = f"at {'least' if bar.at_least else 'most'} {bar.limit:g}"
        console.print(f"{bar.name}: {bar.value:.4g} ({wanted}: {'met' if bar.met else 'NOT MET'})", soft_wrap=True)
