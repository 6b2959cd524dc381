"""Many jobs at once, on a service whose store is small and slow."""

import threading
import time

import psutil
import pytest

import evoke_dist
from tests import tiny


@pytest.mark.timeout(1500)
def test_250_jobs_finish_on_a_slow_tiny_store_in_bounded_memory_while_a_chat_goes_on(
    tmp_path, tiny_model, tiny_embedder
):
    limits = {"warm_bytes": "256KiB", "cold_bytes": "512KiB", "hot_bytes": "1MiB", "prefetch_bytes": "1MiB"}
    with evoke_dist.connect(model=tiny_model, embedder=tiny_embedder, data_dir=tmp_path, threads=1, **limits) as client:
        actors = {
            kind: process
            for process in psutil.Process().children(recursive=True)
            for kind in ("StoreActor", "EngineActor", "Router")
            if process.status() != psutil.STATUS_ZOMBIE and "".join(process.cmdline()[:1]).startswith(f"ray::{kind}")
        }
        finished = threading.Event()

        def slow_the_store():
            while not finished.wait(0.02):
                actors["StoreActor"].suspend()
                time.sleep(0.02)
                actors["StoreActor"].resume()

        (slower := threading.Thread(target=slow_the_store)).start()
        try:
            jobs = [
                client.submit(f"Job {n}. {tiny.TEXT[n * 500 :][:2000]}", "What is this?", budget=256, max_tokens=4)
                for n in range(250)
            ]
            chat, turns, memory = client.session("chat", 256), 0, []
            while (ended := sum(status.ended for status in client.jobs())) < 250:
                turns += chat.ask("Still there?", max_tokens=4, ignore_eos=True).stats.generated_tokens == 4
                memory.append((ended, sum(process.memory_info().rss for process in actors.values())))
        finally:
            finished.set()
            slower.join()
        assert [(status.state, status.answers) for status in client.jobs()] == [("done", 1)] * 250
        assert len(jobs[-1].results()) == 1
        assert client.sessions() == ["chat"]
        assert turns == chat.info().turns == len(memory) > 20
        (store,) = client.info().stores
        assert store.warm.used_bytes <= 256 << 10 and store.cold.used_bytes <= 512 << 10
        settled = next(used for ended, used in memory if ended >= 50)
        assert max(used for _, used in memory) - settled < 64 << 20  # the jobs' KV comes to 175 MiB
