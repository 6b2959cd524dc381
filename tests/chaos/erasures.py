"""Texts that the load erases during the faults, and the search for them in every host's files and in the bucket."""

import contextlib
import re
import time
from collections import Counter

import evoke_dist
from evoke_dist.store.objects.bucket import ObjectStoreError
from evoke_dist.transport import inspection_pb2 as pb
from tests.remains import secret

ERASURE_SECONDS = 300
MARK = re.compile(rb"(?:TEXT|NAME)[0-9a-f]{16}")
BLOCK = re.compile(rb"EVKB.{12}(.{32})", re.DOTALL)  # a block's header, with its key


class Erasures:
    def __init__(self, operator):
        self._operator = operator
        self._done = []  # of each acknowledged erasure: when it began and ended, and its marks and keys
        self._losses = []  # from when to when changes may have been lost
        self._kinds = []

    @property
    def counts(self):
        return Counter(self._kinds) + Counter({"erased blocks sought": sum(len(keys) for *_, keys in self._done)})

    def add_and_erase(self, client, session, budget, chance):
        """Removes or replaces a new source of this session, or deletes a new session."""
        how, number = chance.choice(["removed", "replaced", "deleted"]), f"{chance.getrandbits(64):016x}"
        began = time.monotonic()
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
        marks = {mark.encode()} if how == "replaced" else {mark.encode(), name.encode()}
        self._done.append((began, time.monotonic(), marks, keys))
        self._kinds.append(f"texts {how}")

    def may_be_lost(self, first, last):
        self._losses.append((first, last))

    def wait_until_gone(self, hosts, bucket):
        """Searches the data folders, Ray's own files of every boot, and the bucket. Returns the seconds it took."""
        sought = set()
        for began, ended, marks, keys in self._done:
            if not any(began < last and first < ended for first, last in self._losses):
                sought |= marks | keys
        started = time.monotonic()
        while left := {
            path: found for path, content in contents(hosts, bucket) if (found := sought & marks_in(content))
        }:
            assert time.monotonic() - started < ERASURE_SECONDS, f"erased data is still in {left}"
            time.sleep(5)
        return time.monotonic() - started

    def _keys_of(self, session, source):
        with contextlib.suppress(evoke_dist.EvokeError):  # inspection is not retried, and the router may be down
            request = pb.BlocksRequest(session=self._operator.session(session.name))
            blocks = self._operator.call("ListBlocks", request, 3).blocks
            return {bytes.fromhex(block.key) for block in blocks if block.source == source}
        return set()


def marks_in(content):
    return {*MARK.findall(content), *BLOCK.findall(content)}


def contents(hosts, bucket):
    for host in hosts:
        for path in files(host):
            with contextlib.suppress(OSError):  # it may have gone
                yield str(path), path.read_bytes()
    for path in bucket.sizes(""):
        with contextlib.suppress(ObjectStoreError):
            yield path, bucket.get(path)


def files(host):
    folders = [host.home, *host.folder.glob("boot*/tmp/ray")]
    return [path for folder in folders for path in folder.rglob("*") if path.is_file()]
