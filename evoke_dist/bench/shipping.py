"""What an object store costs a turn, how many requests it takes, and restoring from it against prefilling."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import httpx2
import psutil
from prometheus_client.parser import text_string_to_metric_families

import evoke_client
from evoke_client import Client
from evoke_client.api.results import Progress
from evoke_client.errors import EvokeError
from evoke_dist.bench import corpus
from evoke_dist.bench.report import Bar, Report, ShowProgress, setting, spread, tokenizer_of
from evoke_dist.store.objects.bucket import Bucket

_TURNS_PER_REPEAT = 20
_SHIPPING_SECONDS = 600.0
_ROUND_SECONDS = 2.0  # in which a change shows in the lag
_MIB = 1 << 20


@dataclass(frozen=True)
class _Server:
    client: Client
    url: str
    process: psutil.Process

    def metric(self, name: str) -> Counter[str]:
        """Its sums by the label `kind`."""
        sums = Counter[str]()
        for family in text_string_to_metric_families(httpx2.get(f"{self.url}/metrics", trust_env=False).text):
            for sample in family.samples:
                if sample.name == f"evoke_object_store_{name}":
                    sums[sample.labels.get("kind", "")] += int(sample.value)
        return sums

    def shipper_seconds(self) -> float:
        """The processor time of the processes that take part in shipping."""
        seconds = 0.0
        for child in self.process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if "".join(child.cmdline()).startswith(("ray::Router", "ray::StoreActor")):
                    seconds += sum(child.cpu_times()[:2])
        return seconds

    def wait_until_shipped(self) -> None:
        deadline = time.monotonic() + _SHIPPING_SECONDS
        quiet_rounds = 0
        while quiet_rounds < 2:
            if time.monotonic() > deadline:
                raise EvokeError(f"the blocks were not shipped in {_SHIPPING_SECONDS:g} s: {self.client.info().errors}")
            time.sleep(_ROUND_SECONDS)
            quiet_rounds = 0 if self.metric("lag_seconds")["blocks"] else quiet_rounds + 1


def run(model: str, tokens: int, repeats: int, object_store: str | None, show: ShowProgress) -> Report:
    tokenizer = tokenizer_of(model)
    texts = {str(seed): corpus.exactly(seed, tokens, tokenizer) for seed in range(repeats + 1)}  # the first warms up
    with tempfile.TemporaryDirectory(prefix="evoke-bench-") as folder, contextlib.ExitStack() as stack:
        url = f"{(object_store or f'file://{folder}').rstrip('/')}/bench-{uuid.uuid4().hex}"
        stack.callback(_empty, Bucket(url))
        show(Progress("Starting two services"))
        with _serving(model, f"{folder}/shipping", url) as shipping:
            with _serving(model, f"{folder}/plain", "") as plain:
                report = Report(f"{tokens:,} tokens ({setting(plain.client)})", unit="milliseconds")
                _compare_turns(report, plain, shipping, repeats * _TURNS_PER_REPEAT, show)
            show(Progress("Reading, and waiting for the last blocks to be shipped"))
            prefills = [_read(shipping.client, name, text, tokens) for name, text in texts.items()]
            shipping.wait_until_shipped()
            written = shipping.metric("requests_total")
            shipped_mib = shipping.metric("bytes")[""] / _MIB
        show(Progress("Restoring onto an empty disk"))
        with _serving(model, f"{folder}/empty", url) as empty:
            restores = [_restore(empty.client, name, tokens) for name in texts]
            read = empty.metric("requests_total")
            restored_mib = empty.client.info().engines[0].moved_bytes["object store"] / _MIB
    report.plotted = {**report.plotted, "prefill": prefills[1:], "restore from the object store": restores[1:]}
    report.rows = [{"step": name, "milliseconds": spread(runs)} for name, runs in report.plotted.items()]
    for name, requests, mib in (("shipping", written, shipped_mib), ("restoring", read, restored_mib)):
        counts = {f"requests for {kind}": requests[kind] for kind in ("blocks", "logs", "owners")}
        report.rows.append({"step": name, "MiB of KV": f"{mib:.1f}", **counts})
        report.bars.append(Bar(f"{name}: requests for blocks / MiB of KV", requests["blocks"] / mib, 1, at_least=False))
    speedup = statistics.median(prefills[1:]) / statistics.median(restores[1:])
    report.bars.append(Bar("prefill / restore from the object store", speedup, 5))
    return report


def _compare_turns(report: Report, plain: _Server, shipping: _Server, turns: int, show: ShowProgress) -> None:
    """The same chat runs on both, and they take turns at going first.

    Shipping works in the background, so it may slow the other side's turn too. Its processor time is therefore counted.
    """
    sides = [(plain, list[float]()), (shipping, list[float]())]
    for server, _ in sides:
        _turn(server.client, 0)
    extra_seconds = plain.shipper_seconds() - shipping.shipper_seconds()
    for number in range(1, turns + 1):
        show(Progress("Taking turns", number, turns))
        for server, milliseconds in sides if number % 2 else reversed(sides):
            milliseconds.append(_turn(server.client, number))
    extra_seconds += shipping.shipper_seconds() - plain.shipper_seconds()
    (_, without), (_, shipped) = sides
    report.plotted = {"a turn without an object store": without, "a turn with one": shipped}
    ratio = statistics.median(own / other for own, other in zip(shipped, without, strict=True))
    report.bars.append(Bar(f"a turn with an object store / without, median of {turns}", ratio, 1.05, at_least=False))
    share = 1000 * extra_seconds / sum(without)
    report.bars.append(Bar("shipping's processor time / the turns' time", share, 0.05, at_least=False))


def _turn(client: Client, number: int) -> float:
    """This and the next two return milliseconds."""
    session = client.session("chat")
    started = time.perf_counter()
    session.ask(f"Tell me about the number {number}.", max_tokens=16, ignore_eos=True)
    return 1000 * (time.perf_counter() - started)


def _read(client: Client, name: str, text: str, tokens: int) -> float:
    session = client.session(name, 2 * tokens)
    stats = session.ask(text, max_tokens=1, remember=False).stats
    session.add(text)
    return 1000 * stats.prefill_seconds * tokens / stats.prefilled_tokens


def _restore(client: Client, name: str, tokens: int) -> float:
    stats = client.session(name).ask("Why?", max_tokens=1, remember=False).stats
    if stats.recomputed_tokens or stats.restored_tokens < tokens:
        raise EvokeError("the object store did not keep the blocks: raise object_store_bytes")
    return 1000 * stats.restore_seconds * tokens / stats.restored_tokens


@contextlib.contextmanager
def _serving(model: str, folder: str, url: str) -> Iterator[_Server]:
    """A program can embed only one service, so each runs as `evoke serve`."""
    command = [sys.executable, "-m", "evoke_dist", "serve", "--port", "0", "--grpc-port", "0", "--address", ""]
    command += ["--model", model, "--data-dir", folder, "--object-store", url]
    environment = os.environ | {"EVOKE_PREFETCH_BYTES": "0", "EVOKE_DRAFT_TOKENS": "0"}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment, text=True) as process,
    ):
        try:
            assert process.stdout
            words = process.stdout.readline().split()
            if not words:
                log.seek(0)
                raise EvokeError(log.read().strip()[-500:])
            with evoke_client.connect(words[-1]) as client:
                yield _Server(client, words[-1], psutil.Process(process.pid))
        finally:
            process.terminate()


def _empty(bucket: Bucket) -> None:
    for path in bucket.sizes(""):
        bucket.delete(path)
