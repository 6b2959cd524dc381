"""What an object store costs a turn, how many objects it takes, and restoring from it against prefilling."""

import statistics
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable

from evoke_client import Client
from evoke_client.api.results import Progress
from evoke_client.errors import EvokeError
from evoke_dist.bench import corpus
from evoke_dist.bench.report import Bar, Report, setting, spread, tokenizer_of
from evoke_dist.client import connect
from evoke_dist.store.objects.bucket import Bucket

_TURNS_PER_REPEAT = 8
_PLAIN = "a turn without an object store"
_SHIPPED = "a turn with one"
_PREFILL = "prefill"
_RESTORE = "restore from the object store"


def run(model: str, tokens: int, repeats: int, object_store: str | None, show: Callable[[Progress], None]) -> Report:
    tokenizer = tokenizer_of(model)
    seconds = defaultdict[str, list[float]](list)
    names = [str(repeat) for repeat in range(repeats + 1)]  # the first round warms up
    with tempfile.TemporaryDirectory(prefix="evoke-bench-") as folder:
        url = f"{(object_store or f'file://{folder}').rstrip('/')}/bench-{uuid.uuid4().hex}"
        bucket = Bucket(url)

        def service(disk: str, url: str) -> Client:
            show(Progress(f"Running the {disk} service"))
            return connect("", model=model, data_dir=f"{folder}/{disk}", object_store=url, prefetch_bytes=0)

        try:
            with service("plain", "") as client:
                report = Report(f"{tokens:,} tokens ({setting(client)})", unit="milliseconds")
                seconds[_PLAIN] = _turns(client, repeats)
            with service("shipping", url) as client:
                seconds[_SHIPPED] = _turns(client, repeats)
                for seed, name in enumerate(names):
                    text = corpus.exactly(seed, tokens, tokenizer)
                    session = client.session(name, 2 * tokens)
                    computed = session.ask(text, max_tokens=1, remember=False).stats
                    seconds[_PREFILL].append(computed.prefill_seconds * tokens / computed.prefilled_tokens)
                    session.add(text)
            packs = bucket.sizes("blocks")
            with service("empty", url) as client:
                for name in names:
                    stats = client.session(name).ask("Why?", max_tokens=1, remember=False).stats
                    if stats.recomputed_tokens or stats.restored_tokens < tokens:
                        raise EvokeError("the object store did not keep the blocks: raise object_store_bytes")
                    seconds[_RESTORE].append(stats.restore_seconds * tokens / stats.restored_tokens)
        finally:
            for path in bucket.sizes(""):
                bucket.delete(path)
    report.plotted = {name: [1000 * each for each in runs[1:]] for name, runs in seconds.items()}
    report.rows = [{"step": name, "milliseconds": spread(runs)} for name, runs in report.plotted.items()]
    medians = {name: statistics.median(runs) for name, runs in report.plotted.items()}
    report.bars = [
        Bar("a turn with an object store / without", medians[_SHIPPED] / medians[_PLAIN], 1.05, at_least=False),
        Bar("packs written / MiB of KV", len(packs) * 2**20 / sum(packs.values()), 1, at_least=False),
        Bar("prefill / restore from the object store", medians[_PREFILL] / medians[_RESTORE], 5),
    ]
    return report


def _turns(client: Client, repeats: int) -> list[float]:
    session = client.session("chat")
    seconds = []
    for number in range(1 + repeats * _TURNS_PER_REPEAT):
        started = time.perf_counter()
        session.ask(f"Tell me about the number {number}.", max_tokens=16, ignore_eos=True)
        seconds.append(time.perf_counter() - started)
    return seconds
