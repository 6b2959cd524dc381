"""An engine as operators see it. Nothing here waits for a session, or opens one."""

from dataclasses import dataclass

import psutil

from evoke_dist.api.requests import CODECS, Identity
from evoke_dist.api.results import EngineInfo, Glimpse
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.engine.kv.manager import Runtime
from evoke_dist.engine.open_sessions import Seats
from evoke_dist.telemetry.machine import process_name


@dataclass(frozen=True)
class Oversight:
    runtime: Runtime
    seats: Seats

    def info(self) -> EngineInfo:
        runner, pool, backing = self.runtime.runner, self.runtime.pool, self.runtime.backing
        kernels, prefetcher = runner.model.decoder.kernels, backing.prefetcher
        counted = {
            "work/prefilled_tokens": runner.prefilled_tokens,
            "prefetch/staged": prefetcher.staged_blocks,
            "prefetch/used": prefetcher.used_blocks,
        }
        return EngineInfo(
            name=process_name(),
            model=runner.model.name,
            device=kernels.device.type,
            dtype=str(runner.model.dtype).removeprefix("torch."),
            kernels=kernels.name,
            moved_bytes=backing.storage.moved_bytes(),
            prefilled_tokens=runner.prefilled_tokens,
            window_tokens=runner.model.decoder.shape.window_tokens,
            kv_bytes_per_token=runner.token_bytes,
            hot_capacity_tokens=pool.capacity_tokens,
            hot_tokens=pool.hot_tokens,
            leases=pool.leases,
            resident_bytes=psutil.Process().memory_info().rss,
            queued_requests=pool.waiting + self.seats.waiting,
            counters=self.runtime.tally.counts() | counted,
        )

    def glimpses(self, identities: list[Identity]) -> dict[Identity, Glimpse]:
        """Of those sessions that this engine knows anything of."""
        sessions, found = self.seats.sessions(), {}
        for identity in identities:
            session, trace = sessions.get(identity), self.runtime.traces.last(identity)
            if session:
                hot = frozenset(session.account.blocks.copy())
                found[identity] = Glimpse(process_name(), hot, session.account.hot_tokens, session.budget_tokens, trace)
            elif trace:
                found[identity] = Glimpse("", frozenset(), 0, 0, trace)
        return found

    def forget(self, identity: Identity) -> list[bytes]:
        """Drops what is left here of a deleted session. Returns how its tenant's keys begin."""
        spaces = tuple(self.runtime.runner.model.key_space(identity[0], codec).mark for codec in CODECS)
        self.seats.close_if_idle(identity)
        self.runtime.traces.keep(identity, None)
        self.runtime.backing.prefetcher.discard(lambda key: key.startswith(spaces))
        self.runtime.backing.flush()
        return list(spaces)

    def keys_in_use(self) -> list[BlockKey]:
        """Those that a log may come to refer to without their being stored again."""
        keys = [key for work in self.runtime.working.copy() for key in work.saved + work.claimed]
        return keys + [key for session in self.seats.sessions().values() for key in session.account.blocks.copy()]
