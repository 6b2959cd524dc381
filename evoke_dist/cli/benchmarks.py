"""`evoke bench`. Benchmarks are imported only when they run, because some of them import torch."""

import itertools
import json
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from evoke_client.errors import EvokeError, InputError
from evoke_dist.bench.report import Report, write_to_page
from evoke_dist.cli import display, tables
from evoke_dist.cli.options import Json

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERING_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_PEERS = Path(".venv-peers")

Model = Annotated[str, Option(metavar="ID_OR_DIR")]
Count = Annotated[int, Option(min=1)]
TextTokens = Annotated[int, Option(min=4000)]
Lengths = Annotated[list[int] | None, Option(min=1, help="Repeatable. [default: 512 and 2048]")]
TimedTurns = Annotated[int, Option(min=1, help="How many turns to time.")]
PeerFolder = Annotated[Path, Option(metavar="DIR", help="The folder that `make peers` has built.")]
LocomoPath = Annotated[Path, Argument(help="LoCoMo's JSON file, or a folder of such files.")]

app = Typer(help="Measure speed and recall against their targets.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def recall(
    model: Model = ANSWERING_MODEL,
    seed: Annotated[list[int] | None, Option(help="Repeatable. [default: 0, 1 and 2]")] = None,
    tokens: TextTokens = 12_000,
    budget: Count = 1024,
    hard: Annotated[bool, Option(help="Also ask about files, corrections and more (first seed only).")] = True,
    as_json: Json = False,
) -> Report:
    """Find 20 similar facts hidden in prose and in a chat."""
    return _run("quality.recall:run", as_json, model, seed or (0, 1, 2), tokens, budget, hard)


@app.command()
def weights(model: Model = ANSWERING_MODEL, tokens: TextTokens = 4096, as_json: Json = False) -> Report:
    """Compare the perplexity and the decoding rate of int8 and int4 weights with those of the stored ones."""
    return _run("quality.weights:run", as_json, model, tokens)


@app.command()
def restore(model: Model = SMALL_MODEL, tokens: Count = 1024, repeats: Count = 7, as_json: Json = False) -> Report:
    """Time saving KV and restoring it from each tier, compared with prefilling it."""
    return _run("restore:run", as_json, model, tokens, repeats)


@app.command()
def shipping(
    model: Model = SMALL_MODEL,
    tokens: Count = 1024,
    repeats: Count = 5,
    object_store: Annotated[str | None, Option(metavar="URL", help="[default: a temporary folder]")] = None,
    as_json: Json = False,
) -> Report:
    """Time turns with an object store and without, and restoring from it, compared with prefilling."""
    return _run("shipping:run", as_json, model, tokens, repeats, object_store)


@app.command()
def engine(
    model: Model = SMALL_MODEL,
    tokens: Lengths = None,
    repeats: Count = 3,
    modules: Annotated[bool, Option("--modules", help="Time a random hybrid and a random MoE instead.")] = False,
    as_json: Json = False,
) -> Report:
    """Time prefill and decode, compared with transformers."""
    if modules:
        return _run("engine:run_modules", as_json, tokens or (512, 2048), repeats)
    return _run("engine:run", as_json, model, tokens or (512, 2048), repeats)


@app.command()
def llama(
    peers: PeerFolder = _PEERS,
    model: Model = ANSWERING_MODEL,
    tokens: Lengths = None,
    repeats: Count = 3,
    as_json: Json = False,
) -> Report:
    """Time prefill, decode and a batch of eight, compared with llama.cpp."""
    return _run("peers.rates:run", as_json, peers, model, tokens or (512, 6000), repeats)


@app.command()
def turns(
    peers: PeerFolder = _PEERS,
    model: Model = ANSWERING_MODEL,
    sessions: Count = 16,
    tokens: Count = 7000,
    as_json: Json = False,
) -> Report:
    """Have long sessions take turns in KV memory that holds two of them, compared with llama.cpp's server."""
    return _run("peers.turns:run", as_json, peers, model, sessions, tokens)


@app.command()
def agents(
    path: Annotated[Path, Argument(help="A JSON file of agent runs, or a folder that has one.")],
    peers: PeerFolder = _PEERS,
    model: Model = ANSWERING_MODEL,
    agents: Count = 8,
    steps: Annotated[int, Option(min=1, help="How many steps of each agent to time.")] = 4,
    budget: Annotated[int, Option(min=512, help="Each agent's KV memory, in tokens.")] = 4096,
    llama_flags: Annotated[str, Option(metavar="FLAGS", help="More flags for llama.cpp's server.")] = "",
    as_json: Json = False,
) -> None:
    """Replay agents at once, past the end of their KV memory, compared with llama.cpp's server."""
    _run("peers.agents:run", as_json, path, peers, model, agents, steps, budget, llama_flags.split())


@app.command()
def drafts(model: Model = ANSWERING_MODEL, as_json: Json = False) -> Report:
    """Time quoting, code edits and free text, with drafts and without."""
    return _run("serving.drafts:run", as_json, model)


@app.command()
def sessions(model: Model = SMALL_MODEL, repeats: Count = 5, as_json: Json = False) -> Report:
    """Time decoding with eight sessions at once, during a long prefill, and with the hot tier oversubscribed."""
    return _run("sessions:run", as_json, model, repeats)


@app.command()
def streams(model: Model = SMALL_MODEL, repeats: Count = 3, as_json: Json = False) -> Report:
    """Time 64 streamed chats at once over HTTP, and a short request after 50 waiting clients disconnect."""
    return _run("serving.streams:run", as_json, model, repeats)


@app.command()
def client(model: Model = SMALL_MODEL, tokens: Count = 128, repeats: Count = 9, as_json: Json = False) -> Report:
    """Time a stream of the Python client over HTTP, compared with the same stream over Ray."""
    return _run("serving.clients:run", as_json, model, tokens, repeats)


@app.command()
def full(model: Model = SMALL_MODEL, tokens: Count = 7000, repeats: Count = 3, as_json: Json = False) -> Report:
    """Time decoding of eight long sessions at a budget of 1,024, compared with the `full` policy."""
    return _run("sessions:against_full", as_json, model, tokens, repeats)


@app.command()
def latency(
    model: Model = SMALL_MODEL,
    tokens: Annotated[int, Option(min=20_000)] = 100_000,
    repeats: Count = 21,
    as_json: Json = False,
) -> Report:
    """Time the first token with remote blocks, in a very long session, and with nothing to reuse."""
    return _run("latency:first_token", as_json, model, tokens, repeats)


@app.command()
def chat(
    model: Model = SMALL_MODEL,
    turns: Annotated[int, Option(min=40)] = 200,
    agent_turns: Annotated[int | None, Option(min=40, help="Of the agent with tools. [default: 5 x turns]")] = None,
    as_json: Json = False,
) -> Report:
    """Time the first token of each turn of a long chat and of two agents, over HTTP."""
    return _run("serving.chats:run", as_json, model, turns, agent_turns or 5 * turns)


@app.command()
def schemas(model: Model = SMALL_MODEL, count: Count = 100, seed: int = 0, as_json: Json = False) -> Report:
    """Check answers to random JSON schemas, and compare their decoding rate with that of free text."""
    return _run("serving.schemas:run", as_json, model, count, seed)


@app.command()
def search(model: Model = SMALL_MODEL, tokens: Count = 1_000_000, as_json: Json = False) -> Report:
    """Time searching the index of a session of a million tokens."""
    return _run("search:run", as_json, model, tokens)


@app.command()
def listing(blocks: Count = 20_000, repeats: Count = 5, as_json: Json = False) -> Report:
    """Time how long `evoke inspect` takes to start, and to list a session of many blocks."""
    return _run("listing:run", as_json, blocks, repeats)


@app.command()
def start(model: Model = ANSWERING_MODEL, repeats: Count = 3, as_json: Json = False) -> Report:
    """Time `evoke ask` on a stored session, from the command's start to its first token."""
    return _run("serving.start:run", as_json, model, repeats)


@app.command()
def read(
    model: Model = SMALL_MODEL, short: Count = 5000, long: Count = 50_000, budget: Count = 1024, as_json: Json = False
) -> Report:
    """Compare the cost per token of ingesting a long text and a short one."""
    return _run("ingest:cost_per_token", as_json, model, short, long, budget)


@app.command()
def share(model: Model = SMALL_MODEL, tokens: TextTokens = 50_000, as_json: Json = False) -> Report:
    """Time ingesting a document that another session has already read, and edited copies of it."""
    return _run("ingest:reuse", as_json, model, tokens)


@app.command()
def transfer(repeats: Count = 21, as_json: Json = False) -> Report:
    """Time reading blocks over UCX and gRPC, compared with Valkey or Redis."""
    return _run("transfer:run", as_json, repeats)


@app.command()
def prefetch(path: LocomoPath, model: Model = SMALL_MODEL, turns: TimedTurns = 100, as_json: Json = False) -> Report:
    """Replay conversations with prefetching, compared with LRU and with no prefetching."""
    return _run("prefetch:run", as_json, path, model, turns)


@app.command()
def scale(
    small: Annotated[int, Option(min=5, help="Stores in the small pool.")] = 10,
    large: Annotated[int, Option(min=5, help="Stores in the large pool.")] = 100,
    sessions: Annotated[int, Option(min=10)] = 1000,
    as_json: Json = False,
) -> Report:
    """Count the calls to the stores in a small pool and a large one, and try a join and silent stores."""
    return _run("cluster.scale:run", as_json, (small, large), sessions)


@app.command()
def age(repeats: Count = 5, as_json: Json = False) -> Report:
    """Time requests after many rewrites, deletions and turns, compared with the same requests at first."""
    return _run("cluster.age:run", as_json, repeats)


@app.command()
def trace(
    path: Annotated[Path, Argument(help="A trace in Mooncake's JSON Lines format, or a folder of such files.")],
    requests: Annotated[int | None, Option(min=1, help="Replay only this many.")] = None,
    as_json: Json = False,
) -> Report:
    """Replay a production trace on three engines, and compare hit rates with and without the store pool."""
    return _run("cluster.trace:run", as_json, path, requests)


@app.command()
def locomo(
    path: LocomoPath,
    model: Model = ANSWERING_MODEL,
    policy: Annotated[list[str] | None, Option(help="Repeatable. Also takes `retrieval`. [default: all]")] = None,
    budget: Annotated[list[int] | None, Option(help="Repeatable. [default: 1024]")] = None,
    codec: Annotated[list[str] | None, Option(help="Repeatable. [default: raw]")] = None,
    conversations: Annotated[int | None, Option(min=1, help="Use only this many conversations.")] = None,
    questions: Annotated[int | None, Option(min=1, help="Sample this many questions in total.")] = None,
    cut: Annotated[int | None, Option(min=500, metavar="TOKENS", help="Truncate each conversation for `full`.")] = None,
    seed: Annotated[int, Option(help="The seed for sampling questions.")] = 0,
    output: Annotated[
        Path, Option(metavar="DIR", help="Where the JSON and the plot go. Answers already there are reused.")
    ] = Path("locomo-results"),
    as_json: Json = False,
) -> None:
    """Compare policies, budgets and codecs on real conversations."""
    from evoke_dist.bench.quality.locomo import Choices

    choices = Choices(model, policy or (), budget or (1024,), codec or ("raw",), conversations, questions, cut, seed)
    _run("quality.locomo:run", as_json, path, output, choices)
    display.note(f"Wrote {output / 'results.json'} and {output / 'quality.png'}")


@app.command()
def qa(
    path: Annotated[Path, Argument(help="A question set's JSON file, or a folder of such files.")],
    model: Model = ANSWERING_MODEL,
    budget: Count = 1024,
    sets: Annotated[list[str] | None, Option("--set", metavar="NAME", help="Use only this set. Repeatable.")] = None,
    questions: Annotated[int | None, Option(min=1, help="Sample this many questions from each set.")] = None,
    documents: Annotated[int | None, Option(min=1, help="Sample this many documents, and ask only about them.")] = None,
    seed: Annotated[int, Option(help="The seed for sampling.")] = 0,
    skip: Annotated[int, Option(min=0, help="Leave out the questions that a sample of this size has.")] = 0,
    evidence_only: Annotated[
        bool, Option("--evidence-only", help="Score what is found, and write no replies.")
    ] = False,
    data_dir: Annotated[Path | None, Option(metavar="DIR", help="Keep the documents' KV here for later runs.")] = None,
    answers: Annotated[Path | None, Option(metavar="FILE", help="Write every answer here, as JSON lines.")] = None,
    combining: Annotated[
        bool,
        Option("--combining", help="Compare stored KV with fresh instead, on int8 weights."),
    ] = False,
    as_json: Json = False,
) -> None:
    """Compare answers about real documents with those of a retrieval pipeline."""
    from evoke_dist.bench.quality.qa import Choices

    choices = Choices(model, budget, sets or (), questions, documents, seed, evidence_only, data_dir, answers, skip)
    if combining:
        _run("quality.combining:run", as_json, path, choices, "int8")
        return
    _run("quality.qa:run", as_json, path, choices, lambda part: print(_as_text(part), file=sys.stderr, flush=True))


@app.command()
def context(
    path: Annotated[
        Path, Argument(help="A JSON file of agent runs, follow-ups or code questions, or a folder of them.")
    ],
    budget: Annotated[list[int] | None, Option(min=256, help="Repeatable. [default: each set's own]")] = None,
    policy: Annotated[str, Option(help="Such as 'evoke(ids=false)', to see what a rule gains.")] = "evoke",
    code: Annotated[
        Path | None, Option(metavar="DIR", help="The package to ask about, if not the installed one.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Score what stands in the prompt, beside truncation and plain search."""
    _run("context.scores:run", as_json, path, budget or (), policy, code)


@app.command("all")
def everything(
    only: Annotated[list[str] | None, Option(metavar="NAME", help="Run only this one. Repeatable.")] = None,
    locomo_path: Annotated[Path | None, Option("--locomo", metavar="PATH", help="Needed for `prefetch`.")] = None,
    trace_path: Annotated[Path | None, Option("--trace", metavar="PATH", help="Needed for `trace`.")] = None,
    output: Annotated[Path, Option(metavar="PAGE")] = Path("build/benchmarks.md"),
    peers: PeerFolder = _PEERS,
) -> None:
    """Run all but `agents`, `locomo`, `qa` and `context` with their defaults, and write a Markdown page."""
    standalone: list[Callable[[], Report]] = [engine, sessions, streams, full, restore, latency, chat, schemas]
    standalone += [search, listing, start, read, share, transfer, recall, weights, scale, age, drafts, client]
    known: dict[str, Callable[[], Report]] = {each.__name__: each for each in standalone}
    if peers.exists():
        known |= {"llama": lambda: llama(peers), "turns": lambda: turns(peers)}
    if locomo_path:
        known["prefetch"] = lambda: prefetch(locomo_path)
    if trace_path:
        known["trace"] = lambda: trace(trace_path)
    for name in set(only or ()) - known.keys():
        needs = "`prefetch` needs --locomo, `trace` needs --trace, and `llama` and `turns` need `make peers`"
        raise InputError(f"cannot run {name!r}: choose from {', '.join(known)}; {needs}")
    failed = False
    for name in only or known:
        try:
            write_to_page(output, name, known[name]())
        except EvokeError as error:  # for example, Redis is missing; the other benchmarks can still run
            failed = True
            display.note(f"{name} did not run: {error}")
    raise Exit(failed)


def _run(function: str, as_json: bool, *arguments: object) -> Report:
    """Runs `module:function` from evoke_dist.bench with a progress bar, and prints its report."""
    with display.progress_bar() as show:
        report: Report = pkgutil.resolve_name(f"evoke_dist.bench.{function}")(*arguments, show)
    print(json.dumps(report.as_json()) if as_json else _as_text(report))
    return report


def _as_text(report: Report) -> str:
    lines = [report.title]
    for columns, rows in itertools.groupby(report.rows, tuple):
        lines.append(tables.table(columns, (list(row.values()) for row in rows)))
    return "\n".join(lines + [f"{bar.name}: {bar.value:.4g} ({bar.verdict})" for bar in report.bars])
