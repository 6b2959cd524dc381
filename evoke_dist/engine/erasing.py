"""Erases what sessions have deleted or removed: their text from the logs, and their KV from every tier and engine."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Collection
from typing import cast

from evoke_client.api.requests import Identity
from evoke_client.errors import CancelledError, EvokeError, FencedError, UnavailableError
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.engine.kv.manager import KVTiers
from evoke_dist.engine.kv.write_behind import WriteBehindStore
from evoke_dist.engine.open_sessions import OpenSessions
from evoke_dist.engine.scheduler.needs import Lane, Offload
from evoke_dist.engine.scheduler.page_pool import PagePool
from evoke_dist.engine.session.change import Change
from evoke_dist.engine.session.durable import DurableSession
from evoke_dist.engine.session.resent_history import turns_of
from evoke_dist.engine.session_handler import SessionHandler
from evoke_dist.store.interface import SessionLog
from evoke_dist.telemetry import journal

# Has every other engine drop its copy of a session, and these blocks. It blocks, and returns whether all have.
TellPeers = Callable[[Identity, list[BlockKey]], bool]

_log = logging.getLogger(__name__)


class Eraser:
    """The caller holds the session's lock. The methods that are not coroutines block, so they must run on a worker."""

    def __init__(
        self,
        store: WriteBehindStore,
        tiers: KVTiers,
        pool: PagePool,
        open_sessions: OpenSessions,
        tell_peers: TellPeers,
    ) -> None:
        self._store = store
        self._tiers = tiers
        self._pool = pool
        self._open_sessions = open_sessions
        self._tell_peers = tell_peers

    async def erase_removed(self, session: SessionHandler) -> None:
        """After a commit that may have removed text, erases its blocks. The log keeps the text until `settle`."""
        durable = session.durable
        if not durable.has_removed_text:
            return
        self._open_sessions.forget_trace(durable.identity)  # an unremembered reply may have quoted the text
        keys = durable.unused_keys()
        self._pool.evict(session.account, cast(set[BlockKey], keys))
        if keys:
            with contextlib.suppress(CancelledError):  # the removal is logged, and `settle` erases them too
                await Offload(Lane.STORE, lambda: self._erase_blocks(durable.log, durable.identity, keys))

    async def delete_attachment(self, session: SessionHandler, key: str, with_turns: bool, request_id: str) -> None:
        """With `with_turns`, the turns that led to a last reply go too, and so does a session that is left empty."""
        transcript = session.transcript
        if key not in transcript.attachments:
            return
        reply_id = transcript.attachments[key][0]
        other_replies = {id for other, (id, _) in transcript.attachments.items() if other != key}
        turn_ids = [turn.id for turn in turns_of(transcript)]
        removed = []
        if with_turns and turn_ids[-1:] == [reply_id]:
            removed = list(itertools.takewhile(lambda id: id not in other_replies, reversed(turn_ids)))
        if with_turns and len(removed) == len(turn_ids) and not other_replies and not transcript.named:
            await self.delete(session.durable.log, session.durable.identity)
        else:
            await session.durable.commit(request_id, Change(removed=removed, attachments={key: None}))
            await self.erase_removed(session)

    async def delete(
        self, log: SessionLog, identity: Identity, keeps_kv: bool = False, lane: Lane = Lane.STORE
    ) -> set[bytes]:
        """Returns the keys of the blocks that it erased or, with `keeps_kv`, of those that it left as a cache."""

        def delete() -> set[bytes]:
            log.delete()
            keys = log.unused_keys()
            if not keeps_kv:
                return self._erase_blocks(log, identity, keys)
            log.erase((), confirms=self._drop_copies(identity, keys))
            return keys

        self._open_sessions.close(identity)
        self._open_sessions.forget_trace(identity)
        keys = await Offload(lane, delete)
        journal.log_event("deleted", "the session was erased")
        return keys

    async def delete_unfinished(self, durable: DurableSession, is_cancelled: bool) -> None:
        """Deletes a session whose first request has failed. A client that gave up may try again, so its KV stays."""
        # Nobody waits for a cancelled request, so it stays out of the lane that commits use.
        lane = Lane.BULK if is_cancelled else Lane.STORE
        with contextlib.suppress(FencedError):  # a retry has taken the session over
            await self.delete(durable.log, durable.identity, is_cancelled, lane)

    def try_to_settle(self, durable: DurableSession) -> bool:
        """If it fails, the log must be reopened. Its header still tells of any removed text, so the router retries."""
        try:
            self.settle(durable)
        except EvokeError as error:
            _log.info("the log of %r was not compacted: %s", durable.name, error)
            return False
        return True

    def settle(self, durable: DurableSession) -> None:
        """Takes removed text out of the log and erases its blocks, or else logs the keys that only memory has."""
        if durable.has_removed_text:
            keys = durable.unused_keys()
            durable.compact(erases=True)
            self._erase_blocks(durable.log, durable.identity, keys)
        elif durable.log.has_unlogged_keys:
            durable.log_keys()
        durable.unsettled_at = None

    def drop_buffered(self, keys: Collection[bytes]) -> None:
        """Waits until these blocks have left the write queue, and drops them from the prefetch buffer."""
        unwanted = cast(set[BlockKey], set(keys))
        self._store.flush(unwanted)
        self._store.prefetcher.discard(unwanted.__contains__)

    def _erase_blocks(self, log: SessionLog, identity: Identity, keys: set[bytes]) -> set[bytes]:
        """A block that a running request has found stays. It is then among the keys of that request's session."""
        keys = keys.difference(self._tiers.keys_in_use())
        erased = log.erase(keys, confirms=self._drop_copies(identity, keys))
        self._store.prefetcher.discard(erased.__contains__)  # a prefetch that was under way may have staged one
        return erased

    def _drop_copies(self, identity: Identity, keys: set[bytes]) -> bool:
        """Returns whether no engine can still serve these blocks, or write them to a store."""
        try:
            self.drop_buffered(keys)
        except UnavailableError as error:
            _log.warning("the blocks of %r will be erased later: %s", identity[1], error)
            return False
        return self._tell_peers(identity, cast(list[BlockKey], list(keys)))
