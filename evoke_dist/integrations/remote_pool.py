"""The client of the store pool for other engines' processes, which have no Ray."""

import json
import logging
import os
import threading
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence

from evoke_client.api.results import Tier
from evoke_client.errors import StoreError
from evoke_dist.blocks.format import HEADER_BYTES, write_header
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.engine.kv.write_behind import WriteBehindStore
from evoke_dist.store.members import Roster
from evoke_dist.store.pool import StorePool

Pieces = Sequence[memoryview]  # the runs of bytes in an engine's memory that make up one block's payload

DEFAULT_URL = "http://127.0.0.1:8000"

_REFRESH_SECONDS = 10.0
_ROSTER_SECONDS = 30.0  # only the start of an engine waits for it
# A call's deadline grows with its count of blocks, whatever their size. These keep it both short and long enough.
_BATCH_BLOCKS = 64
_BATCH_BYTES = 64 << 20
_log = logging.getLogger(__name__)


class RemotePool(WriteBehindStore):
    """The store pool behind an `evoke serve` URL. While that is unreachable, the last known stores are used."""

    def __init__(self, url: str) -> None:
        api_key = os.environ.get("EVOKE_API_KEY")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._url = url.rstrip("/")
        self._pool = StorePool(Roster({}))
        self._stop = threading.Event()
        super().__init__(self._pool, prefetch_bytes=0)
        self._refresh()
        threading.Thread(target=self._refresh_periodically, name="evoke-roster", daemon=True).start()

    def read_into(self, blocks: Mapping[BlockKey, Pieces]) -> set[BlockKey]:
        """Returns the keys whose pieces were filled. The pieces of a missing, late or damaged block are not touched."""
        filled = set()

        def fill(key: BlockKey, _: Tier, payload: memoryview) -> None:
            if len(payload) != _size_bytes(blocks[key]):
                return
            start = 0
            for piece in blocks[key]:
                piece[:] = payload[start : start + len(piece)]
                start += len(piece)
            filled.add(key)

        for batch in _batches(blocks):
            self.get(batch, fill)
        return filled

    def write_from(self, blocks: Mapping[BlockKey, Pieces]) -> set[BlockKey]:
        """Writes the blocks that the stores lack, and waits for that. Returns the keys that the stores now have."""
        stored = self._pool.has(list(blocks))
        try:
            for batch in _batches({key: pieces for key, pieces in blocks.items() if key not in stored}):
                self._pool.put([_pack(key, blocks[key]) for key in batch])
                stored.update(batch)
        except StoreError as error:
            _log.warning("%s; unstored blocks are recomputed when needed", error)
        return stored

    def close(self) -> None:
        self._stop.set()
        super().close()
        self._pool.close()

    def _refresh_periodically(self) -> None:
        while not self._stop.wait(_REFRESH_SECONDS):
            self._refresh()

    def _refresh(self) -> None:
        try:
            request = urllib.request.Request(f"{self._url}/stores", headers=self._headers)
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(request, timeout=_ROSTER_SECONDS) as reply:
                self._pool.update(Roster(**json.load(reply)))
        except (OSError, ValueError, TypeError) as error:
            cause = error.read().decode(errors="replace") if isinstance(error, urllib.error.HTTPError) else error
            _log.warning("cannot get the list of stores from EVOKE at %s: %s", self._url, cause)


def _batches(blocks: Mapping[BlockKey, Pieces]) -> Iterator[list[BlockKey]]:
    keys = list(blocks)
    largest_bytes = HEADER_BYTES + max(map(_size_bytes, blocks.values()), default=0)
    count = min(_BATCH_BLOCKS, max(1, _BATCH_BYTES // largest_bytes))
    return (keys[start : start + count] for start in range(0, len(keys), count))


def _pack(key: BlockKey, pieces: Pieces) -> bytearray:
    block = bytearray().join([bytes(HEADER_BYTES), *pieces])
    write_header(key, memoryview(block))
    return block


def _size_bytes(pieces: Pieces) -> int:
    return sum(map(len, pieces))
