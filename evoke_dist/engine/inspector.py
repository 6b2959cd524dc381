"""Reports an engine's state to operators. Any thread may call it, and it never waits for a session or opens one."""

import psutil

from evoke_client.api.requests import Identity
from evoke_client.api.results import EngineInfo, SessionSnapshot
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.engine.engine import Engine
from evoke_dist.engine.executor.fast_paths import warning
from evoke_dist.telemetry.machine import process_name


class EngineInspector:
    def __init__(self, engine: Engine) -> None:
        self.engine, self._open, self._store = engine, engine.open_sessions, engine.store

    def info(self) -> EngineInfo:
        engine, prefetcher = self.engine, self._store.prefetcher
        model, pool, prefilled_tokens = engine.model, engine.pool, engine.executor.prefilled_tokens
        counted = {
            "work/prefilled_tokens": prefilled_tokens,
            "store/unstored_blocks": self._store.unstored_blocks,
            "prefetch/staged": prefetcher.staged_blocks,
            "prefetch/used": prefetcher.used_blocks,
        }
        disabled = engine.executor.disabled_paths
        counted |= {f"disabled/{path}": 1 for path in disabled}
        return EngineInfo(
            name=process_name(),
            model=model.name,
            device=model.decoder.kernels.device.type,
            dtype=str(model.dtype).removeprefix("torch."),
            kernels=model.decoder.kernels.name,
            moved_bytes=self._store.storage.moved_bytes(),
            prefilled_tokens=prefilled_tokens,
            window_tokens=model.decoder.shape.window_tokens,
            kv_bytes_per_token=engine.pages.token_bytes,
            hot_capacity_tokens=pool.capacity_tokens,
            hot_tokens=pool.hot_tokens,
            leases=pool.leases,
            resident_bytes=psutil.Process().memory_info().rss,
            queued_requests=engine.scheduler.waiting,
            counters=engine.tiers.counters.counts() | counted,
            sampling_defaults=dict(model.sampling_defaults),
            warnings=[warning(path, reason) for path, reason in disabled.items()],
        )

    def snapshots(self, identities: list[Identity]) -> dict[Identity, SessionSnapshot]:
        """Leaves out the sessions that this engine knows nothing about."""
        found = {}
        for identity in identities:
            session, trace = self._open.sessions.get(identity), self._open.traces.get(identity)
            if session:
                hot, tokens = frozenset(session.account.blocks.copy()), session.account.hot_tokens
                found[identity] = SessionSnapshot(
                    process_name(), hot, tokens, session.budget_tokens, session.last_trace or trace
                )
            elif trace:
                found[identity] = SessionSnapshot("", frozenset(), 0, 0, trace)
        return found

    def forget(self, identity: Identity, keys: list[BlockKey]) -> bool:
        """Drops what is left here of a session that another engine is erasing from. Returns whether it could."""

        async def on_scheduler() -> bool:
            return self._open.forget(identity)

        is_forgotten = self.engine.start(on_scheduler()).result()
        self.engine.eraser.drop_buffered(keys)
        return is_forgotten

    def forget_stale(self) -> bool:
        """Like `forget`, when it is not known what was erased."""
        sessions = self._open.sessions.copy()
        stale = [identity for identity, session in sessions.items() if not session.durable.log.is_current()]

        async def on_scheduler() -> bool:
            self._open.traces.clear()
            forgotten = [self._open.forget(each) for each in stale if self._open.sessions.get(each) is sessions[each]]
            return all(forgotten)

        is_forgotten = self.engine.start(on_scheduler()).result()
        self._store.flush()
        self._store.prefetcher.discard(lambda _: True)
        return is_forgotten

    def keys_in_use(self) -> list[BlockKey]:
        """Keys of hot and in-flight blocks.

        Garbage collection must keep them: a later turn may log one without saving it again.
        """
        keys = self.engine.tiers.keys_in_use()
        return keys + [key for each in self._open.sessions.copy().values() for key in each.account.blocks.copy()]
