import threading

from evoke_client.errors import StoreError
from evoke_dist.engine.kv.write_behind import WriteBehindStore
from evoke_dist.store.server import StoreServer
from tests import tiny
from tests.rig import LIMITS, pool_of


def test_the_write_queue_pushes_back_and_serves_what_it_holds(tmp_path):
    store = StoreServer(tmp_path, LIMITS)
    backing, keys, got = WriteBehindStore(pool_of(store), 0, queue_bytes=2500), [bytes([n]) * 32 for n in range(3)], []
    writer = threading.Thread(target=lambda: [backing.save(key, memoryview(bytes(1000))) for key in keys])
    with store.tiers._lock:  # the store stalls
        writer.start()
        writer.join(0.3)
        assert writer.is_alive()
        assert 2000 < backing.queued_bytes <= 2500
        backing.get(keys[:2], lambda key, tier, payload: got.append((key, len(payload))))
        assert got == [(key, 1000) for key in keys[:2]]
    writer.join()
    backing.close()
    assert backing.storage.has(keys) == set(keys)
    store.close()


def test_a_store_that_takes_no_block_is_reported_and_fails_no_turn(rig, monkeypatch, caplog):
    def refuse(*_):
        raise StoreError("out of order")

    for name in ("put", "reserve"):
        monkeypatch.setattr(rig.store.tiers, name, refuse)
    session = rig.session(budget=300)
    session.add(tiny.with_fact(1000, "The zebra keeper's code is 4711."))
    assert session.ask("What is the zebra keeper's code?").stats.recomputed_tokens
    assert rig.info().counters["store/unstored_blocks"] > 10
    assert "out of order; unstored blocks are recomputed" in caplog.text
