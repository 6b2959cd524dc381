"""A node's store. Ray only starts and stops it: blocks and logs go over its own port."""

import contextlib
import dataclasses
import json
import threading

import ray

from evoke_dist import machine
from evoke_dist.actors.protocol import Deployment, Membership, StoreState
from evoke_dist.errors import FolderInUseError, StoreError
from evoke_dist.store import upkeep
from evoke_dist.store.members import Members, Roster
from evoke_dist.store.server import Limits, StoreServer

_MEMBERSHIP = "membership.json"
_LARGEST_DEFAULT_WARM_BYTES = 32 << 30


class StoreActor:
    def __init__(self, deployment: Deployment) -> None:
        self._settings = deployment.settings
        self._server: StoreServer | None = None
        self._membership = Membership()
        self._syncing, self._rebalancing = threading.Lock(), threading.Lock()

    def sync(self, membership: Membership, nodes_on_host: int) -> StoreState:
        """Opens the store if it is not open, and keeps the membership if it is newer."""
        try:
            with self._syncing:
                self._server = self._server or self._open(nodes_on_host)
                if membership.version > self._membership.version:
                    self._server.folder.write(_MEMBERSHIP, json.dumps(dataclasses.asdict(membership)).encode())
                    self._membership = membership
        except (StoreError, OSError) as error:
            return StoreState(
                error=error if isinstance(error, StoreError) else StoreError(f"the store failed: {error}")
            )
        return StoreState(self._server.folder.store_id, self._server.address, self._membership)

    def rebalance(self, roster: Roster) -> bool:
        if self._server is None or not self._rebalancing.acquire(blocking=False):
            return False
        try:
            with contextlib.closing(Members(roster, self._settings.transport)) as members:
                return upkeep.rebalance_blocks(self._server.tiers, self._server.folder.store_id, members)
        finally:
            self._rebalancing.release()

    def close(self) -> None:
        if self._server:
            self._server.close()

    def _open(self, nodes_on_host: int) -> StoreServer:
        settings = self._settings
        warm_bytes = settings.warm_bytes or min(machine.available_bytes() // 8, _LARGEST_DEFAULT_WARM_BYTES)
        limits = Limits(warm_bytes, settings.cold_bytes, settings.log_bytes)
        for slot in range(nodes_on_host):  # nodes that share a host share the data folder, a subfolder each
            try:
                server = StoreServer(settings.data_folder() / f"store-{slot}", limits, ray.util.get_node_ip_address())
            except FolderInUseError:
                continue
            if kept := server.folder.read(_MEMBERSHIP):
                fields = json.loads(kept)
                self._membership = Membership(fields["version"], tuple(fields["stores"]), fields["log_copies"])
            return server
        raise FolderInUseError(
            f"the data folder {settings.data_folder()} is in use by another EVOKE: stop it, or use another"
        )
