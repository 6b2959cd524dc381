"""A node's store as a Ray actor. Ray only starts and stops it: blocks and logs go through its own port."""

import contextlib
import socket
import threading
import time

import ray

from evoke_client.errors import FolderInUseError, StoreError
from evoke_dist.actors.protocol import Deployment, StoreState
from evoke_dist.actors.remote import remote_method
from evoke_dist.actors.tier_sizes import store_limits
from evoke_dist.actors.watchdog import restart_if_stuck
from evoke_dist.store import upkeep
from evoke_dist.store.folder import folder_of_host
from evoke_dist.store.members import Members, Roster
from evoke_dist.store.membership import Membership
from evoke_dist.store.server import StoreServer
from evoke_dist.telemetry import machine
from evoke_dist.telemetry.journal import Journal

_SCRUB_SECONDS = 24 * 3600.0


class StoreActor:
    def __init__(self, deployment: Deployment) -> None:
        deployment.set_up_hub()
        self._settings, self._is_in_cluster = deployment.settings, not deployment.only_node
        self._journal = Journal()
        self._server: StoreServer | None = None
        self._syncing, self._rebalancing = threading.Lock(), threading.Lock()

    @remote_method
    def sync(self, membership: Membership, nodes_on_host: int, secret: str) -> StoreState:
        """Opens the store if it is not open, and keeps the membership if it is newer."""
        restart_if_stuck()
        with self._syncing:
            try:
                if self._server and self._server.needs_restart:
                    broken, self._server = self._server, None
                    broken.close()
                server = self._server = self._server or self._open(nodes_on_host, secret)
            except (StoreError, OSError) as error:
                failure = error if isinstance(error, StoreError) else StoreError(f"the store failed: {error}")
                return StoreState(error=failure, entries=self._journal.take())
            server.secret = secret  # it changes when the service is deployed again
            server.adopt(membership)
        machine.return_free_memory()
        return StoreState(server.folder.store_id, server.address, server.membership, entries=self._journal.take())

    @remote_method
    def rebalance(self, roster: Roster) -> bool:
        if (server := self._server) is None or not self._rebalancing.acquire(blocking=False):
            return False
        try:
            if len(roster.addresses) == 1:
                server.remove_needless_files()
                return True
            with contextlib.closing(Members(roster, self._settings.transport)) as members:
                scrubbed = self._scrub(server, members)
                server.remove_needless_files()
                return upkeep.rebalance_blocks(server.tiers, server.folder.store_id, members) and scrubbed
        finally:
            self._rebalancing.release()

    @remote_method
    def close(self) -> None:
        if self._server:
            self._server.close()

    def _scrub(self, server: StoreServer, members: Members) -> bool:
        """Checks all logs daily, and after each start, because a start may have rebuilt them with entries missing."""
        if time.monotonic() >= server.scrub_at:
            if not upkeep.scrub_logs(server.logs, members):
                return False
            server.scrub_at = time.monotonic() + _SCRUB_SECONDS
        return True

    def _open(self, nodes_on_host: int, secret: str) -> StoreServer:
        settings, host = self._settings, ray.util.get_node_ip_address()
        for slot in range(nodes_on_host):  # nodes that share a host share the data folder, a subfolder each
            path, port = settings.data_folder() / f"store-{slot}", settings.store_port and settings.store_port + slot
            if self._is_in_cluster and machine.is_on_network(path):
                path = folder_of_host(path, socket.gethostname())
            with contextlib.suppress(FolderInUseError):
                return StoreServer(path, store_limits(settings, path, nodes_on_host), host, secret, port)
        raise FolderInUseError(
            f"the data folder {settings.data_folder()} is in use by another EVOKE: stop it, or use another"
        )
