"""Erases everything of one end user, or of one tenant."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from evoke_client.api.requests import SessionOptions
from evoke_client.errors import DamagedError, EvokeError, UnavailableError
from evoke_dist.api.internal import Erase
from evoke_dist.blocks.keys import SPACE_BYTES
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.serving.history import owner_of
from evoke_dist.serving.inspection.catalog import Catalog
from evoke_dist.serving.inspection.cluster import Cluster
from evoke_dist.store import collection, survey
from evoke_dist.store.members import Members
from evoke_dist.transport import inspection_pb2 as pb

_DELETIONS_AT_ONCE = 4


def erase_user(cluster: Cluster, catalog: Catalog, tenant: str, user: str) -> pb.Erased:
    members = cluster.pool().members
    own, unreadable = [], []
    for name in _session_names(cluster, catalog, tenant):
        try:
            if owner_of(user, None).user in _users(members, tenant, name):
                own.append(name)
        except DamagedError:
            unreadable.append(name)
    erased = _erase(cluster, catalog, tenant, own)
    if unreadable:
        raise DamagedError(
            f"{len(own)} sessions were erased, but {len(unreadable)} are damaged and may be the user's, such as "
            f"{unreadable[0]!r}: run `evoke admin repair` and this again, or delete them"
        )
    return erased


def erase_tenant(cluster: Cluster, catalog: Catalog, tenant: str) -> pb.Erased:
    cluster.require_recovered(lambda log: log.tenant.partition("/")[0] == tenant)
    jobs = cluster.delete_jobs(tenant)  # first, because a running job would create its session again
    erased = _erase(cluster, catalog, tenant, _session_names(cluster, catalog, tenant))
    erased.jobs = jobs
    return erased


def _session_names(cluster: Cluster, catalog: Catalog, tenant: str) -> list[str]:
    cluster.require_recovered(lambda log: log.tenant == tenant)
    stores = catalog.stores()
    if stores.silent >= stores.members.roster.fewest_copies:
        raise UnavailableError(f"{stores.silent} stores do not answer, and they may have sessions that the others lack")
    return survey.session_names(stores.members, tenant)


def _users(members: Members, tenant: str, name: str) -> set[str]:
    return Transcript.replayed(entry.payload for entry in survey.read_log(members, tenant, name)).users


def _erase(cluster: Cluster, catalog: Catalog, tenant: str, names: list[str]) -> pb.Erased:
    """Also erases the tenant's KV that no session refers to, since nothing says whose raw prompt it came from."""
    pool = cluster.pool()
    spaces = set(cluster.key_prefixes([tenant]))
    erased = pb.Erased(sessions=len(names), is_pending=True)
    deletions = (Erase(SessionOptions(name, tenant=tenant)) for name in names)
    with ThreadPoolExecutor(_DELETIONS_AT_ONCE) as threads:
        for keys in threads.map(cluster.call, deletions):
            erased.blocks += len(keys)
            spaces.update(key[:SPACE_BYTES] for key in keys)
    catalog.forget()
    reminder = pool.open_log(f"{tenant}/cache", "cache")
    reminder.delete()  # unless this erasure is confirmed below, the router does the purge
    with contextlib.suppress(EvokeError):
        has_all_engines = cluster.forget_stale()
        erased.blocks += collection.purge(pool.members, cluster.keys_in_use, spaces)
        reminder.erase((), confirms=has_all_engines)
        erased.is_pending = not has_all_engines
    return erased
