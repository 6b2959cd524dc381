import threading

from evoke_dist.engine.kv.write_behind import WriteBehindStore
from evoke_dist.store.server import StoreServer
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
