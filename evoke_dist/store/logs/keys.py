"""Which blocks a log refers to, and which others were computed for its session."""

from collections.abc import Iterable

from evoke_dist.blocks.keys import KEY_BYTES
from evoke_dist.transport import store_pb2 as pb


class LogKeys:
    def __init__(self, entries: Iterable[pb.LogEntry] = ()) -> None:
        self.references: dict[int, bytes] = {}  # as in LogEntry
        self.known: set[bytes] = set()  # every key that an entry has named, and that has not been erased since
        for entry in entries:
            self.apply(entry)

    def apply(self, entry: pb.LogEntry) -> None:
        self.known.update(split_keys(entry.stray_keys))
        for id, keys in entry.references.items():
            if keys:
                self.references[id] = keys
                self.known.update(split_keys(keys))
            else:
                self.references.pop(id, None)

    def referenced(self) -> set[bytes]:
        return set(split_keys(b"".join(self.references.values())))


def split_keys(joined: bytes) -> list[bytes]:
    return [joined[at : at + KEY_BYTES] for at in range(0, len(joined), KEY_BYTES)]
