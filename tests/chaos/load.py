"""Sessions that go on through the faults, a record of all that they were told, and the checker of that record."""

import contextlib
import itertools
import random
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

import evoke_dist
from evoke_dist.engine.session.resent_history import turns_of
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.serving.inspection import archive
from tests import tiny
from tests.rig import until

DEADLINE_SECONDS = 180  # a run of failures is given up after 120, and its last attempt may take 30 more
UNSHIPPED_SECONDS = 5
SHORT = {"max_tokens": 12, "ignore_eos": True}
EXACT, OVERFLOWING = 2000, 256  # budgets
TURNS = 16  # of a session; so many fit the larger budget


@dataclass
class Request:
    session: str
    text: str
    is_question: bool
    began: float
    ended: float | None = None
    reply: str | None = None
    error: str | None = None
    excused: bool = False  # it was under way when the head went
    may_be_lost: bool = False  # it came just before a loss of every copy


class Load:
    def __init__(self, address, seed, erasures, workers=4):
        self.erasures = erasures
        self.requests, self._address, self._seed = [], address, seed
        self._steps = [itertools.count() for _ in range(workers)]
        self._last_done = [0.0] * workers
        self._head_is_down = False
        self.resume()

    def resume(self):
        self.client, self._stopping, self._head_is_down = evoke_dist.connect(self._address), threading.Event(), False
        self._threads = [threading.Thread(target=self._work, args=(n,), daemon=True) for n in range(len(self._steps))]
        for thread in self._threads:
            thread.start()

    def stop(self):
        self._stopping.set()
        for thread in self._threads:
            thread.join(DEADLINE_SECONDS)
            assert not thread.is_alive(), "a request hangs"

    @contextlib.contextmanager
    def interrupted(self):
        self._head_is_down = True
        yield
        self.stop()
        self.client.close()

    @contextlib.contextmanager
    def losing_last_seconds(self):
        """Requests that are under way may then fail too, as when they remove a source that was lost."""
        since = time.monotonic() - UNSHIPPED_SECONDS
        yield
        for request in self.requests.copy():
            request.may_be_lost |= request.ended is None or request.ended > since
        self.erasures.may_be_lost(since, time.monotonic())

    def failures(self):
        return [each for each in self.requests if each.error and not (each.excused or each.may_be_lost)]

    def wait_for_every_session(self):
        now = time.monotonic()
        until(lambda: min(self._last_done) > now, DEADLINE_SECONDS, "every session to go on")

    def longest_wait(self, since):
        return max(
            (each.ended or time.monotonic()) - each.began for each in self.requests if (each.ended or since) >= since
        )

    def _work(self, worker):
        budget = (EXACT, OVERFLOWING)[worker % 2]
        while not self._stopping.wait(0.25):
            step = next(self._steps[worker])
            chance, name = random.Random(f"{self._seed} {worker} {step}"), f"{budget} {worker} {step // TURNS}"
            is_question, start = chance.random() < 0.7, chance.randrange(200_000)
            length = 60 if is_question else 150 if budget == EXACT else chance.choice([300, 3000])
            request = Request(name, f"Step {step}: {tiny.TEXT[start : start + length]}.", is_question, time.monotonic())
            self.requests.append(request)
            try:
                session = self.client.session(name, budget)
                if budget == OVERFLOWING and chance.random() < 0.4:
                    session.add(f"Draft {step}.", "draft")  # the release below then compacts the log
                if budget == OVERFLOWING and chance.random() < 0.5:
                    self.erasures.add_and_erase(self.client, session, budget, chance)
                if chance.random() < 0.5:
                    session.release()  # so that it comes back from the stores, on any engine
                if is_question:
                    request.reply = "".join(session.stream(request.text, **SHORT))
                else:
                    session.add(request.text)
                self._last_done[worker] = request.began
            except Exception as error:
                request.error, request.excused = repr(error), self._head_is_down
            request.ended = time.monotonic()


def check(requests, operator, reference):
    """Returns how many of each kind of thing it has checked."""
    by_session, counts = defaultdict(list), Counter()
    for request in requests:
        by_session[request.session].append(request)
    for name, own in by_session.items():
        logged = turns_in_log(operator, name)
        alone = reference.session(name, budget=EXACT) if name.startswith(str(EXACT)) else None
        for request in own:
            if request.may_be_lost:
                alone = None  # so may its blocks, and one that is recomputed has less context
            if not logged or logged[0] != request.text:
                is_excused = request.error or request.may_be_lost
                assert is_excused, f"{request} was acknowledged, and the log has {logged[:1]} in its place"
                counts["turns lost with two nodes"] += not request.error
                continue
            del logged[0]
            reply = logged.pop(0) if request.is_question else None
            counts["acknowledged turns"] += not request.error
            assert request.error or reply == request.reply, f"{request} was told other than the log's {reply!r}"
            if alone and request.is_question:
                assert alone.ask(request.text, **SHORT).text == reply, f"{request} differs from an undisturbed run"
                counts["replies equal to an undisturbed run's"] += 1
            elif alone:
                alone.add(request.text)
        assert not logged, f"the log of {name} has {logged} twice, or was never sent it"
    return counts


def turns_in_log(operator, name):
    try:
        exported = b"".join(piece.data for piece in operator.stream("ExportSession", operator.session(name)))
    except evoke_dist.NotFoundError:
        return []
    return [turn.text for turn in turns_of(Transcript.replayed(entry.payload for entry in archive.read(exported)[1]))]
