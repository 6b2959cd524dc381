"""Erases blocks from the whole pool at once, unless another log refers to them."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from evoke_dist.store.link import BULK_SECONDS, QUICK_SECONDS, Link
from evoke_dist.store.members import CallResults, Members
from evoke_dist.transport import store_pb2 as pb
from evoke_dist.transport import wire


class Erased(NamedTuple):
    keys: set[bytes]  # of the blocks that some store had
    is_complete: bool  # whether every store took part


def erase_blocks(members: Members, log: pb.LogName, keys: Sequence[bytes]) -> Erased:
    """The log must no longer refer to the keys. Of two logs that give a block up at once, the later then erases it.

    It asks every store, because a block may be on any of them. If a silent store hides a log that needs one of the
    blocks, that only costs a recompute.
    """
    if not keys:
        return Erased(set(), True)
    links = list(members.reachable(QUICK_SECONDS, retry=False))

    def ask(method: str, request: pb.Erasure | pb.Keys) -> set[bytes]:
        call = functools.partial(Link.call, method=method, request=request, timeout_seconds=BULK_SECONDS)
        answers: CallResults[pb.Keys] = members.ask(links, call)
        links[:] = [link for link in links if link.store_id in answers.results]
        return {key for answer in answers.results.values() for key in answer.keys}

    erased: set[bytes] = set()
    for batch in wire.key_batches(keys):
        used = ask("FindReferences", pb.Erasure(log=log, keys=batch))
        erased |= ask("EraseBlocks", pb.Keys(keys=[key for key in batch if key not in used]))
    return Erased(erased, len(links) == len(members.links) and not members.roster.absent)
