"""Reads sessions and their blocks from the logs. It never becomes a log's writer, and does not count as a cache use."""

import bisect
import contextlib
import json
import re
import threading
from collections import OrderedDict
from collections.abc import Callable

from evoke_client.api.requests import Identity
from evoke_client.api.results import SessionSnapshot
from evoke_client.errors import EvokeError, InputError, NotFoundError, UnavailableError
from evoke_dist.blocks.keys import SPACE_BYTES
from evoke_dist.blocks.summary import Summary
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.serving.inspection.cluster import ANSWER_SECONDS, Cluster
from evoke_dist.serving.inspection.view import Stores, View, listed, scored
from evoke_dist.store import survey
from evoke_dist.transport import inspection_pb2 as pb
from evoke_dist.transport import store_pb2

_SESSIONS_PER_PAGE = 100  # at most, and by default
_KEPT_TRANSCRIPTS = 2  # so that each page of a long session does not read its log again
_NOWHERE = SessionSnapshot("", frozenset(), 0, 0, None)


class Catalog:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._lock = cluster, threading.Lock()
        self._transcripts: OrderedDict[tuple[Identity, int, int], Transcript] = OrderedDict()

    def stores(self) -> Stores:
        members = self._cluster.pool().members
        return Stores(members, list(members.reachable(ANSWER_SECONDS, retry=False)))

    def copies(self, identity: Identity, stores: Stores) -> survey.Copies:
        """Returns the headers of the session's replicas, or raises if it has none."""
        log = store_pb2.LogName(tenant=identity[0], name=identity[1])
        survey.recover(stores.members, log)
        copies = survey.copies_of(stores.members, log, stores.links)
        if copies and survey.newest(copies).length:
            return copies
        if (silent := stores.silent + len(stores.links) - len(copies)) >= stores.members.roster.fewest_copies:
            raise UnavailableError(
                f"session {identity[1]!r} may be on the {silent} stores that give no answer about it"
            )
        raise NotFoundError(f"there is no session {identity[1]!r}")

    def view(self, identity: Identity) -> View:
        copies = self.copies(identity, stores := self.stores())
        snapshot = self._snapshots([identity]).get(identity, _NOWHERE)
        return View(stores, survey.newest(copies), self._transcript(identity, stores, copies), snapshot)

    def forget(self) -> None:
        with self._lock:
            self._transcripts.clear()

    def sessions(self, shown: Callable[[str], bool], page_size: int, page_token: str) -> pb.Sessions:
        stores = self.stores()
        logs = self._logs(shown, stores)
        try:
            start = bisect.bisect(list(logs), tuple(json.loads(page_token))) if page_token else 0
        except (ValueError, TypeError, RecursionError):
            raise InputError("the page token is not one that this list gave") from None
        chosen = list(logs)[start:][: min(page_size or _SESSIONS_PER_PAGE, _SESSIONS_PER_PAGE)]
        snapshots, page = self._snapshots(chosen), pb.Sessions(silent_stores=stores.silent)
        for identity in chosen:
            try:
                transcript = self._transcript(identity, stores, logs[identity])
                view = View(stores, survey.newest(logs[identity]), transcript, snapshots.get(identity, _NOWHERE))
                page.sessions.append(listed(view))
            except EvokeError as error:
                page.sessions.add(tenant=identity[0], name=identity[1], error=str(error))
        if start + len(chosen) < len(logs):
            page.next_page_token = json.dumps(chosen[-1])
        return page

    def block(self, key: str, shown: Callable[[str], bool], identity: Identity | None) -> pb.Block:
        if not re.fullmatch(r"[0-9a-f]{4,64}", key := key.lower()):
            raise InputError(f"{key!r:.80} is not a key: `evoke inspect blocks` lists them")

        def matching(transcript: Transcript) -> dict[bytes, Summary]:
            keyed = {span.key: span for span in transcript.spans.values() if span.key and not span.framing}
            return {
                own: span for own, span in keyed.items() if own.hex() == key or own[SPACE_BYTES:].hex().startswith(key)
            }

        stores = self.stores()
        logs = {identity: self.copies(identity, stores)} if identity else self._logs(shown, stores)
        for each, copies in logs.items():
            with contextlib.suppress(UnavailableError):
                if matching(self._transcript(each, stores, copies)) and (
                    found := matching((view := self.view(each)).transcript)
                ):
                    if len(found) > 1:
                        raise InputError(f"{len(found)} keys begin with {key}: give more digits")
                    return scored(view, *found.values())
        raise NotFoundError(f"no session has a block {key}")

    def _logs(self, shown: Callable[[str], bool], stores: Stores) -> dict[Identity, survey.Copies]:
        """The sessions' logs, sorted. Jobs' logs, whose tenant contains a slash, are left out."""
        self._cluster.require_recovered(lambda log: shown(log.tenant))
        found = (
            (survey.newest(copies), copies) for copies in survey.log_copies(stores.members, stores.links)[0].values()
        )
        live = {(header.log.tenant, header.log.name): copies for header, copies in found if header.length}
        return {identity: live[identity] for identity in sorted(live) if "/" not in identity[0] and shown(identity[0])}

    def _transcript(self, identity: Identity, stores: Stores, copies: survey.Copies) -> Transcript:
        header = survey.newest(copies)
        if (transcript := self._transcripts.get(version := (identity, header.epoch, header.length))) is None:
            entries = survey.read_log(stores.members, *identity, copies)
            transcript = Transcript.replayed(entry.payload for entry in entries)
            with self._lock:
                self._transcripts[version] = transcript
                if len(self._transcripts) > _KEPT_TRANSCRIPTS:
                    self._transcripts.popitem(last=False)
        return transcript

    def _snapshots(self, identities: list[Identity]) -> dict[Identity, SessionSnapshot]:
        """Prefers the engine that a session is routed to, because one that it has left may still know of it."""
        answers, found = self._cluster.snapshots(identities), {}
        for identity in identities:
            known = {actor: snapshots[identity] for actor, snapshots in answers.items() if identity in snapshots}
            latest = max(known.values(), key=lambda each: (each.trace or {}).get("time", 0), default=_NOWHERE)
            found[identity] = known.get(self._cluster.engine_of(identity) or "", latest)
        return found
