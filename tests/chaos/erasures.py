"""Texts that the load erases during the faults, and the search for them in every host's files."""

import contextlib
import re
import time
from collections import Counter

import evoke_dist
from evoke_dist.transport import inspection_pb2 as pb
from tests.remains import secret

ERASURE_SECONDS = 300
MARK = re.compile(rb"(?:TEXT|NAME)[0-9a-f]{16}")
BLOCK = re.compile(rb"EVKB.{12}(.{32})", re.DOTALL)  # a block's header, with its key


class Erasures:
    def __init__(self, operator):
        self._operator = operator
        self._marks, self._keys = set(), set()  # of the acknowledged erasures
        self._kinds = []

    @property
    def counts(self):
        return Counter(self._kinds) + Counter({"erased blocks sought": len(self._keys)})

    def add_and_erase(self, client, session, budget, chance):
        """Removes or replaces a new source of this session, or deletes a new session."""
        how, number = chance.choice(["removed", "replaced", "deleted"]), f"{chance.getrandbits(64):016x}"
        mark, name = f"TEXT{number}", f"NAME{number}"
        if how == "deleted":
            session = client.session(f"doomed {number}", budget)
        session.add(" ".join(f"{mark} {secret(chance.random(), 12)}" for _ in range(4)), name)
        keys = self._keys_of(session, name)
        if chance.random() < 0.3:
            session.release()  # so that another engine may do the erasing
        if how == "deleted":
            session.delete()
        elif how == "removed":
            session.remove(name)
        else:
            session.add("Nothing is left.", name)
        self._marks |= {mark.encode()} if how == "replaced" else {mark.encode(), name.encode()}
        self._keys |= keys
        self._kinds.append(f"texts {how}")

    def wait_until_gone(self, hosts):
        """Searches the data folders, and Ray's own files of every boot. Returns how many seconds it took."""
        began = time.monotonic()
        while left := {str(path): found for host in hosts for path in files(host) if (found := self._found_in(path))}:
            assert time.monotonic() - began < ERASURE_SECONDS, f"erased data is still in {left}"
            time.sleep(5)
        return time.monotonic() - began

    def _found_in(self, path):
        with contextlib.suppress(OSError):  # it may have gone
            content = path.read_bytes()
            return self._marks.intersection(MARK.findall(content)) | self._keys.intersection(BLOCK.findall(content))

    def _keys_of(self, session, source):
        with contextlib.suppress(evoke_dist.EvokeError):  # inspection is not retried, and the router may be down
            request = pb.BlocksRequest(session=self._operator.session(session.name))
            blocks = self._operator.call("ListBlocks", request, 3).blocks
            return {bytes.fromhex(block.key) for block in blocks if block.source == source}
        return set()


def files(host):
    folders = [host.home, *host.folder.glob("boot*/tmp/ray")]
    return [path for folder in folders for path in folder.rglob("*") if path.is_file()]
