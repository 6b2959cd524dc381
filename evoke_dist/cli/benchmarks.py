"""`evoke bench`. Each benchmark is imported only when it runs, since some bring torch with them."""

import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from evoke_dist.bench.report import Report
from evoke_dist.cli import display, options, tables
from evoke_dist.errors import EvokeError, InputError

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
    hard: Annotated[bool, typer.Option(help="Also ask follow-ups and the like, from the first seed.")] = True,
    as_json: options.Json = False,
) -> Report:
    """Find 20 look-alike facts planted in prose and in chat."""
    from evoke_dist.bench.recall import run

    return _show(as_json, run, model, seed or (0, 1, 2), tokens, budget, hard)


@app.command()
def restore(
    model: Model = SMALL_MODEL, tokens: Count = 1024, repeats: Count = 7, as_json: options.Json = False
) -> Report:
    """Save KV and restore it from each tier, against prefilling it."""
    from evoke_dist.bench.restore import run

    return _show(as_json, run, model, tokens, repeats)


@app.command()
def engine(
    model: Model = SMALL_MODEL,
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, help="May be given many times. [default: 512 and 2048]")
    ] = None,
    repeats: Count = 3,
    as_json: options.Json = False,
) -> Report:
    """Prefill and decode, against transformers."""
    from evoke_dist.bench.engine import run

    return _show(as_json, run, model, tokens or (512, 2048), repeats)


@app.command()
def sessions(model: Model = SMALL_MODEL, repeats: Count = 5, as_json: options.Json = False) -> Report:
    """Decode eight sessions at once, beside a long read, and in a crowd."""
    from evoke_dist.bench.sessions import run

    return _show(as_json, run, model, repeats)


@app.command()
def full(model: Model = SMALL_MODEL, tokens: Count = 7000, repeats: Count = 3, as_json: options.Json = False) -> Report:
    """Decode eight long sessions at a budget of 1,024, against the policy `full`."""
    from evoke_dist.bench.sessions import against_full

    return _show(as_json, against_full, model, tokens, repeats)


@app.command()
def latency(
    model: Model = SMALL_MODEL,
    tokens: Annotated[int, typer.Option(min=20_000)] = 100_000,
    repeats: Count = 21,
    as_json: options.Json = False,
) -> Report:
    """Time the first token with remote blocks, in a very long session, and with nothing to reuse."""
    from evoke_dist.bench.latency import run

    return _show(as_json, run, model, tokens, repeats)


@app.command()
def chat(
    model: Model = SMALL_MODEL, turns: Annotated[int, typer.Option(min=40)] = 200, as_json: options.Json = False
) -> Report:
    """Hold long chats over HTTP, and time each first token."""
    from evoke_dist.bench.chat import run

    return _show(as_json, run, model, turns)


@app.command()
def search(model: Model = SMALL_MODEL, tokens: Count = 1_000_000, as_json: options.Json = False) -> Report:
    """Search the summaries of a million tokens."""
    from evoke_dist.bench.search import run

    return _show(as_json, run, model, tokens)


@app.command()
def listing(blocks: Count = 20_000, repeats: Count = 5, as_json: options.Json = False) -> Report:
    """Start `evoke inspect`, and list a session of many blocks with it."""
    from evoke_dist.bench.listing import run

    return _show(as_json, run, blocks, repeats)


@app.command()
def read(
    model: Model = SMALL_MODEL,
    short: Count = 5000,
    long: Count = 50_000,
    budget: Count = 1024,
    as_json: options.Json = False,
) -> Report:
    """Read a long text and a short one, and compare the cost of a token."""
    from evoke_dist.bench.read import run

    return _show(as_json, run, model, short, long, budget)


@app.command()
def share(
    model: Model = SMALL_MODEL, tokens: Annotated[int, typer.Option(min=4000)] = 50_000, as_json: options.Json = False
) -> Report:
    """Take in a document that another session has read, and edited copies of it."""
    from evoke_dist.bench.share import run

    return _show(as_json, run, model, tokens)


@app.command()
def transfer(repeats: Count = 21, as_json: options.Json = False) -> Report:
    """Read blocks over UCX and gRPC, against Valkey or Redis."""
    from evoke_dist.bench.transfer import run

    return _show(as_json, run, repeats)


@app.command()
def prefetch(
    path: Annotated[Path, typer.Argument(help="LoCoMo's JSON file, or a folder of them.")],
    model: Model = SMALL_MODEL,
    turns: Annotated[int, typer.Option(min=1, help="How many are timed.")] = 100,
    as_json: options.Json = False,
) -> Report:
    """Replay conversations with prefetch, against LRU and against none."""
    from evoke_dist.bench.prefetch import run

    return _show(as_json, run, path, model, turns)


@app.command()
def locomo(
    path: Annotated[Path, typer.Argument(help="LoCoMo's JSON file, or a folder of them.")],
    model: Model = ANSWERING_MODEL,
    policy: Annotated[
        list[str] | None, typer.Option(help="May be given many times; also `retrieval`. [default: all]")
    ] = None,
    budget: Annotated[list[int] | None, typer.Option(help="May be given many times. [default: 1024]")] = None,
    codec: Annotated[list[str] | None, typer.Option(help="May be given many times. [default: raw]")] = None,
    conversations: Annotated[int | None, typer.Option(min=1, help="Use only the first so many.")] = None,
    questions: Annotated[int | None, typer.Option(min=1, help="Sample so many in all.")] = None,
    cut: Annotated[
        int | None, typer.Option(min=500, metavar="TOKENS", help="Cut each conversation, so that `full` can run.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the sample.")] = 0,
    output: Annotated[
        Path, typer.Option(metavar="DIR", help="For the JSON and the plot. Answers found there are reused.")
    ] = Path("locomo-results"),
    as_json: options.Json = False,
) -> None:
    """Compare policies, budgets and codecs on real conversations."""
    from evoke_dist.bench.locomo import Choices, run

    choices = Choices(model, policy or (), budget or (1024,), codec or ("raw",), conversations, questions, cut, seed)
    _show(as_json, run, path, output, choices)
    display.note(f"Wrote {output / 'results.json'} and {output / 'quality.png'}")


@app.command("all")
def everything(
    only: Annotated[list[str] | None, typer.Option(metavar="NAME", help="May be given many times.")] = None,
    locomo_path: Annotated[
        Path | None, typer.Option("--locomo", metavar="PATH", help="Without it, `prefetch` is left out.")
    ] = None,
    output: Annotated[Path, typer.Option(metavar="PAGE")] = Path("docs/performance.md"),
) -> None:
    """Run every benchmark but `locomo` with its defaults, and write their tables and plots into a page."""
    from evoke_dist.bench import page

    plain = (engine, sessions, full, restore, latency, chat, search, listing, read, share, transfer, recall)
    known: dict[str, Callable[[], Report]] = {each.__name__: each for each in plain}
    if locomo_path:
        known["prefetch"] = lambda: prefetch(locomo_path)
    for name in set(only or ()) - known.keys():
        raise InputError(f"cannot run {name!r}: choose from {', '.join(known)}, or give --locomo for prefetch")
    failed = False
    for name in only or known:
        try:
            page.write(output, name, known[name]())
        except EvokeError as error:  # such as a missing Redis: the others can still run
            failed = True
            display.note(f"{name} did not run: {error}")
    raise typer.Exit(failed)


def _show(as_json: bool, run: Callable[..., Report], *arguments: object) -> Report:
    with display.progress_bar() as show:
        report = run(*arguments, show)
    if as_json:
        print(json.dumps(report.as_json()))
        return report
    print(report.title)
    for columns, rows in itertools.groupby(report.rows, tuple):
        print(tables.table(columns, (list(row.values()) for row in rows)))
    for bar in report.bars:
        print(f"{bar.name}: {bar.value:.4g} ({bar.verdict})")
    return report
