"""Restoring a session's KV from the store's warm and cold tiers, and saving it, against prefilling the same tokens."""

import contextlib
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from evoke_client import Session
from evoke_client.api.results import Progress
from evoke_client.errors import EvokeError
from evoke_dist.bench import corpus, limits
from evoke_dist.bench.remote_store import separate_store
from evoke_dist.bench.report import Bar, Report, setting, spread, tokenizer_of
from evoke_dist.blocks.keys import KEY_BYTES, BlockKey
from evoke_dist.client import connect
from evoke_dist.engine.kv.hot_pages import HotPages
from evoke_dist.engine.kv.write_behind import WriteBehindStore
from evoke_dist.model.loading import load_model
from evoke_dist.store.members import Roster
from evoke_dist.store.pool import StorePool

_SETTLE_SECONDS = 1.0  # for the store to finish copying to disk, which would slow whichever side came next
_BLOCK_TOKENS = 48  # as in prose
_COPY = "limit: copying in memory"
_PREFILL, _WARM, _COLD, _SAVE = (
    "prefill",
    "restore from the warm tier",
    "restore from the cold tier",
    "save to the warm tier",
)


def run(model: str, tokens: int, repeats: int, show: Callable[[Progress], None]) -> Report:
    tokenizer, seconds = tokenizer_of(model), defaultdict[str, list[float]](list)
    with tempfile.TemporaryDirectory(prefix="evoke-bench-") as folder:
        with connect("", model=model, data_dir=folder, object_store="", prefetch_bytes=0) as client:
            report = Report(f"{tokens:,} tokens ({setting(client)})", unit="milliseconds")
            size_bytes = tokens * client.info().engines[0].kv_bytes_per_token
            for repeat in range(repeats + 1):  # the first round warms up
                show(Progress("Prefilling and restoring", repeat, repeats + 1))
                text, session = corpus.exactly(repeat, tokens, tokenizer), client.session(str(repeat), 2 * tokens)
                computed = session.ask(text, max_tokens=1, remember=False).stats
                seconds[_PREFILL].append(computed.prefill_seconds * tokens / computed.prefilled_tokens)
                session.add(text)
                session.release()
                time.sleep(_SETTLE_SECONDS)
                seconds[_WARM].append(_restore(session, tokens))
                seconds[_COPY].append(limits.copy_seconds(size_bytes))
                session.release()
        (file,) = Path(folder).glob("*/blocks/data.mdb")
        seconds["limit: reading the disk"] = [limits.disk_seconds(file, size_bytes) for _ in range(repeats + 1)]
        limits.drop_page_cache(file)
        with connect(
            "", model=model, data_dir=folder, object_store="", prefetch_bytes=0
        ) as client:  # its warm tier is empty
            for repeat in reversed(range(repeats + 1)):  # backwards, so that no round reads ahead for the next
                session = client.session(str(repeat))
                time.sleep(_SETTLE_SECONDS)
                limits.drop_page_cache(file)
                seconds[_COLD].append(_restore(session, tokens))
                session.release()
    show(Progress("Saving"))
    seconds[_SAVE] = list(_saves(model, tokens, repeats + 1))
    report.plotted = {name: [1000 * each for each in runs[1:]] for name, runs in seconds.items()}
    report.rows = [{"step": name, "milliseconds": spread(runs)} for name, runs in report.plotted.items()]
    medians = {name: statistics.median(runs) for name, runs in report.plotted.items()}
    report.bars = [
        Bar("prefill / restore from warm", medians[_PREFILL] / medians[_WARM], 80),
        Bar("prefill / restore from cold", medians[_PREFILL] / medians[_COLD], 30),
        Bar("prefill / save and restore", medians[_PREFILL] / (medians[_SAVE] + medians[_WARM]), 30),
        Bar("restore from warm / a copy", medians[_WARM] / medians[_COPY], 2.5, at_least=False),
        Bar("save / a copy", medians[_SAVE] / medians[_COPY], 4, at_least=False),
    ]
    return report


def _restore(session: Session, tokens: int) -> float:
    stats = session.ask("Why?", max_tokens=1, remember=False).stats
    if stats.recomputed_tokens or stats.restored_tokens < tokens:
        raise EvokeError("the store did not keep the blocks: raise warm_bytes and cold_bytes")
    return stats.restore_seconds * tokens / stats.restored_tokens


def _saves(model: str, tokens: int, repeats: int) -> Iterator[float]:
    """A client never waits for a save by itself, so this drives the engine's path to a store in another process."""
    loaded = load_model(model)
    (pages := HotPages(loaded)).tensor.fill_(1)
    blocks = np.array_split(np.arange(tokens, dtype=np.int32), -(-tokens // _BLOCK_TOKENS))
    with (
        separate_store() as store,
        contextlib.closing(StorePool(Roster({store.store_id: store.address}))) as pool,
        contextlib.closing(WriteBehindStore(pool, 0)) as writer,
    ):
        for _ in range(repeats):
            time.sleep(_SETTLE_SECONDS)
            keys, started = [BlockKey(os.urandom(KEY_BYTES)) for _ in blocks], time.perf_counter()
            for key, slots in zip(keys, blocks, strict=True):
                block = pages.to_block(key, pages.of(slots))
                while write := writer.offer(key, block):
                    write.result()
            writer.flush(keys)
            yield time.perf_counter() - started
