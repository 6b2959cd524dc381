"""Writers that change a few logs at random, and the model of what those logs may hold. Each is a list of numbers."""

import contextlib
import itertools
import random
import re
from collections import Counter, defaultdict

from evoke_client.errors import EvokeError
from evoke_dist.blocks.format import pack
from evoke_dist.store.pool import StorePool

NAMES = [str(number) for number in range(5)]


def payload_of(numbers):
    return b"".join(b"<%d=%d>" % (number, number) for number in numbers)


def numbers_in(content):
    return [int(number) for number in re.findall(rb"<(\d+)=\1>", content)]


def key_of(number):
    return random.Random(number).randbytes(32)


def _empty_logs():
    return defaultdict(lambda: {()})


class Writers:
    def __init__(self, roster, chance):
        self.chance, self.numbers, self.counts = chance, itertools.count(), Counter()
        self.pools = [StorePool(roster, "grpc") for _ in range(3)]  # each hears of changes when it happens to
        self.names = list(NAMES)  # those in use
        self.possible = _empty_logs()  # by name: the lists that it may hold, given what was acknowledged
        self.recent = _empty_logs()  # all that it may have held since its last acknowledged change
        self.unshipped = _empty_logs()  # all that it may hold after a loss of every copy
        self.changes = Counter()  # by name: the acknowledged operations
        self.deleted = set()  # the numbers of acknowledged deletions
        self.handles = {}
        self.contested = NAMES[0]

    def work(self, roster):
        for pool in self.pools:
            if self.chance.random() < 0.4:
                pool.update(roster)
        for _ in range(2):
            self.operate(self.chance.choice(self.names), self.chance.choice([0, 0, 0, 1, 2]))

    def update(self, roster):
        for pool in self.pools:
            pool.update(roster)

    def cut_in(self):
        self.operate(self.contested, self.chance.choice([0, 1, 2]))

    def operate(self, name, writer):
        self.contested = name
        with contextlib.suppress(EvokeError):
            log, state = self.handles.pop((name, writer), None) or self.open(name, writer)
            kind = self.chance.choices(["append", "compact", "delete"], [12, 3, 1])[0]
            new = {"append": (*state, next(self.numbers)), "compact": state, "delete": ()}[kind]
            was_current, changes = state in self.possible[name], self.changes[name]
            if was_current:
                for states in (self.possible, self.recent, self.unshipped):
                    states[name].add(new)
            if kind == "append":
                log.append("", payload_of(new[-1:]), self._store_block(new[-1], writer))
            elif kind == "compact":
                log.replace([payload_of(state)])
            else:
                log.delete()
            assert was_current, f"a writer of {name} that had missed a change was acknowledged"
            if changes == self.changes[name]:
                self.possible[name] = {new}
                self.recent[name] = {new}
            elif kind == "append":  # a rival took over meanwhile, so it must have seen this
                assert new[-1] in self.last_read
            self.changes[name] += 1
            self.counts[f"acknowledged {kind}"] += 1
            self.counts["acknowledged in an interim's log"] += name not in NAMES
            if kind == "delete":
                self.deleted.update(state)
                log.erase(log.unused_keys())
            else:
                self.handles[name, writer] = log, new

    def open(self, name, writer):
        before, changes = set(self.possible[name]), self.changes[name]
        log = self.pools[writer].open_log("t", name)
        state = self.last_read = tuple(number for _, payload in log.read() for number in numbers_in(payload))
        assert state in before | self.possible[name], f"{name} has {state}, not one of {self.possible[name]}"
        if changes == self.changes[name]:
            self.possible[name] = {state}
        self.changes[name] += 1
        return log, state

    @contextlib.contextmanager
    def shipping(self):
        """If it ends without an error, all that was acknowledged before it began is shipped."""
        earlier = self.unshipped
        self.unshipped = _empty_logs()
        self.unshipped.update({name: set(states) for name, states in self.recent.items()})
        try:
            yield
        except EvokeError:
            for name, states in earlier.items():
                self.unshipped[name] |= states
            raise

    def lose_copies(self, left_over):
        """`left_over` gives a log's copies on the other stores. If one has missed a deletion, the log comes back."""
        for name in list(self.possible):
            if () in self.unshipped[name]:
                self.unshipped[name] |= left_over(name)
            self.possible[name] = set(self.unshipped[name])
            self.recent[name] = set(self.unshipped[name])
            self.deleted.difference_update(*self.unshipped[name])

    def close(self):
        for pool in self.pools:
            pool.close()

    def _store_block(self, number, writer):
        """Returns the references of the entry that has this number."""
        if number % 4:
            return {}
        self.pools[writer].put([pack(key_of(number), payload_of([number]))])
        return {number: key_of(number)}
