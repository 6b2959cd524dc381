"""The two queues that a request passes before it runs: one for its session, and one for room in the hot tier."""

from collections import deque
from collections.abc import Hashable, Iterator

from evoke_dist.engine.scheduler.needs import Reserve
from evoke_dist.engine.scheduler.page_pool import Lease, PagePool
from evoke_dist.engine.scheduler.request import Request


class SessionLocks:
    def __init__(self) -> None:
        self._queues: dict[Hashable, deque[Request]] = {}  # the first of each holds the lock
        self.waiting = 0

    def acquire(self, request: Request, session: Hashable) -> bool:
        """Queues the request. Returns whether it holds the lock already."""
        request.session = session
        (queue := self._queues.setdefault(session, deque())).append(request)
        self.waiting += len(queue) > 1
        return len(queue) == 1

    def release(self, request: Request) -> Request | None:
        """Removes the request, whether it held the lock or waited. Returns the request that gets the lock, if any."""
        session, request.session = request.session, None
        if session is None:
            return None
        held = (queue := self._queues[session])[0] is request
        queue.remove(request)
        if not queue:
            del self._queues[session]
            return None
        self.waiting -= 1
        return queue[0] if held else None


class PageQueue:
    """Strictly first come, first served, so that small requests cannot starve a large one."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self.waiting: dict[Request, Reserve] = {}

    def admit(self) -> Iterator[tuple[Request, Lease]]:
        """Gives leases to the first requests, for as long as they fit.

        A lease that may grow is given only while all of it would fit, and growing goes before any new lease. So the
        newest of them can always grow once the others that run have ended, and they cannot wait for each other.
        """
        growing = [(request, need.extends, need.tokens) for request, need in self.waiting.items() if need.extends]
        for request, lease, tokens in growing:
            if lease.try_to_grow(tokens):
                del self.waiting[request]
                yield request, lease
        if any(request in self.waiting for request, _, _ in growing):
            return
        while self.waiting:
            request, need = next(iter(self.waiting.items()))
            if not self._pool.can_lease(need.tokens):
                return
            del self.waiting[request]
            yield request, self._pool.lease(need.account, need.first_tokens or need.tokens)
