"""A pool of real stores that is shipped to an object store. The test runs each of the shipper's tasks itself."""

from evoke_dist.bench.cluster.local_pool import LocalPool
from evoke_dist.store.server import Limits
from evoke_dist.store.shipping.shipper import Shipper

LIMITS = Limits(warm_bytes=32 << 20, cold_bytes=128 << 20, log_bytes=16 << 20)


class Site(LocalPool):
    def __init__(self, folder, url, count=1, limit_bytes=1 << 30, give_up_seconds=0):
        self.shipper, self._settings = None, (url, limit_bytes, give_up_seconds, "grpc")
        super().__init__(folder, count, LIMITS)
        self.restart_router()

    @property
    def roster(self):
        plain = super().roster
        return self.shipper.roster(self.membership, plain) if self.shipper else plain

    def revise(self, drains=None):
        super().revise(drains)
        if self.shipper:
            self.membership = self.shipper.revised(self.membership, self.roster.addresses)
            self.client.update(self.roster)

    def restart_router(self):
        self._end_router()
        self.shipper = Shipper(*self._settings)
        self.revise()

    def open(self):
        """Goes as far as a router does before it is ready."""
        for task in (self.shipper.own, self.shipper.ship_logs):
            task()
            self.revise()
        return self

    def ship(self):
        self.shipper.own()
        self.shipper.ship_logs()
        while self.shipper.ship_blocks(at_once=True):
            pass
        self.revise()

    def recover(self):
        self.open()
        while self.shipper.recover():
            pass
        self.revise()
        assert not self.roster.is_recovering
        return self

    def lose(self, count):
        for id in list(self.stores)[:count]:
            self.stores.pop(id).close()
        self.revise()

    def give_up(self):
        """As the router does once it has waited long enough for the absent stores."""
        waited_seconds, self.shipper._give_up_seconds = self.shipper._give_up_seconds, 0
        self.revise()
        self.shipper._give_up_seconds = waited_seconds

    def stop(self):
        self.shipper.own()
        self.shipper.close()
        self.close()

    def close(self):
        """By itself, this is a crash."""
        super().close()
        self.stores.clear()
        self._end_router()

    def _end_router(self):
        if self.shipper:
            self.shipper._pool.close()
