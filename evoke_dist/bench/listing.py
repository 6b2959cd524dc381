"""How long `evoke inspect` takes to start, and to list the blocks of a very long session."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from evoke_client.api.results import Progress
from evoke_client.errors import EvokeError
from evoke_dist.bench import corpus, tiny_models
from evoke_dist.bench.report import Bar, Report, ShowProgress, spread, tokenizer_of
from evoke_dist.client import connect

_DOCUMENT_TOKENS = 50_000


def run(blocks: int, repeats: int, show: ShowProgress) -> Report:
    """Builds a real session with stored blocks. Tiny random models are enough, because a listing reads no KV."""
    tokenizer, seconds = tokenizer_of(tiny_models.TOKENIZER), defaultdict[str, list[float]](list)
    with tempfile.TemporaryDirectory(prefix="evoke-bench-") as folder:
        model, embedder = tiny_models.save(Path(folder))

        def inspect(*arguments: str) -> str:
            command = [sys.executable, "-m", "evoke_dist", "inspect", *arguments, "--data-dir", folder]
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise EvokeError(done.stderr.strip())
            return done.stdout

        with connect("", model=model, embedder=embedder, data_dir=folder, object_store="") as client:
            session, held = client.session("long", 1024), 0
            while held < blocks:
                show(Progress("Reading", held, blocks))
                session.add(corpus.exactly(held, _DOCUMENT_TOKENS, tokenizer), f"{held}.md")
                held = json.loads(inspect("session", "long", "--json"))["blocks"]
            cases = {"the table": ("blocks", "--session", "long"), "--json": ("blocks", "--session", "long", "--json")}
            for repeat in range(repeats):
                for case, arguments in (cases | {"`events`, which is all start-up": ("events",)}).items():
                    session.add(f"Note {repeat}, {case}.")  # forces the service to read the log again
                    started = time.perf_counter()
                    inspect(*arguments)
                    seconds[case].append(time.perf_counter() - started)
    *listings, start = map(statistics.median, seconds.values())
    rows = [{"command": case, "seconds": spread(runs, 2)} for case, runs in seconds.items()]
    bars = [Bar("seconds to list", max(listings), 2, at_least=False), Bar("seconds to start", start, 1, at_least=False)]
    title = f"`evoke inspect blocks` on a session of {held:,} blocks, from the command's start to its end"
    return Report(title, rows, bars)
