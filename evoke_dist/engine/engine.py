"""An engine: one model on one device, and the sessions that are open on it. Every method is thread-safe."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import psutil

from evoke_dist.blocks.cutting import BLOCK_TOKENS
from evoke_dist.blocks.keys import KeySpace
from evoke_dist.engine import budgets
from evoke_dist.engine.backing import Backing
from evoke_dist.engine.call import Call
from evoke_dist.engine.completion import raw_prompt
from evoke_dist.engine.history import Resent, read_transcript, turns_of
from evoke_dist.engine.message import Drafter
from evoke_dist.engine.pool import Account, PagePool
from evoke_dist.engine.prompt import Composer
from evoke_dist.engine.reading import read_segment
from evoke_dist.engine.runner import Runner
from evoke_dist.engine.segments import Segment
from evoke_dist.engine.session import Session
from evoke_dist.engine.transcript import Transcript
from evoke_dist.engine.turn import take_turn
from evoke_dist.engine.workspace import Helper, Runtime, Workspace
from evoke_dist.errors import ModelError, StoreError, StoreFullError, UnavailableError
from evoke_dist.machine import process_name, return_free_memory
from evoke_dist.model import hub
from evoke_dist.model.loading import Model
from evoke_dist.policies import DEFAULT_POLICY, Policy, make_policy
from evoke_dist.recall.embedder import DEFAULT_EMBEDDER, Embedder
from evoke_dist.recall.index import SummaryIndex
from evoke_dist.requests import Addition, History, Question, SessionOptions
from evoke_dist.results import Added, Answered, EngineInfo, Progress, Reply, SessionInfo
from evoke_dist.store.interface import Storage

_OPEN_SESSIONS = 256  # past this, the longest idle is closed; its log opens it again
_TURN_SECONDS = 3600.0
_HELP_SECONDS = 0.1  # an engine that is busy does not help


@dataclass
class _Seat:
    lock: threading.Lock = field(default_factory=threading.Lock)
    users: int = 0
    session: Session | None = None
    tenure: str = ""


class Engine:
    def __init__(
        self,
        model: Model,
        storage: Storage,
        embedder: str | None = None,
        report: Callable[[Progress], None] = lambda _: None,
        prefetch_bytes: int = 256 << 20,
        helpers: Callable[[], Sequence[Helper]] = list,
    ) -> None:
        name = embedder or DEFAULT_EMBEDDER
        folder = hub.fetch(name, lambda: report(Progress(f"Downloading {name}")))
        runner = Runner(model, Embedder(folder, model.decoder.kernels.device))
        self.runtime = Runtime(runner, PagePool(model.hot_tokens), Backing(storage, prefetch_bytes), helpers)
        self._lock = threading.Lock()
        self._seats: OrderedDict[tuple[str, str], _Seat] = OrderedDict()
        return_free_memory()

    def info(self) -> EngineInfo:
        runner, pool = self.runtime.runner, self.runtime.pool
        kernels = runner.model.decoder.kernels
        return EngineInfo(
            name=process_name(),
            model=runner.model.name,
            device=kernels.device.type,
            dtype=str(runner.model.dtype).removeprefix("torch."),
            kernels=kernels.name,
            moved_bytes=self.runtime.backing.storage.moved_bytes(),
            prefilled_tokens=runner.prefilled_tokens,
            window_tokens=runner.model.decoder.shape.window_tokens,
            kv_bytes_per_token=runner.token_bytes,
            hot_capacity_tokens=pool.capacity_tokens,
            hot_tokens=pool.hot_tokens,
            leases=pool.leases,
            resident_bytes=psutil.Process().memory_info().rss,
        )

    def open(self, options: SessionOptions, call: Call) -> SessionInfo:
        """Creates or resumes a session, and applies the options that are not None."""
        with self._session(options, call) as session:
            session.configure(options, call)
            if session.account.hot_tokens > session.info().budget:
                self.runtime.pool.release(session.account)
            session.account.peak_tokens = session.account.hot_tokens
            return session.info()

    def describe(self, options: SessionOptions, call: Call) -> SessionInfo:
        with self._session(options, call) as session:
            return session.info()

    def add(self, options: SessionOptions, addition: Addition, call: Call) -> Added:
        with self._session(options, call) as session:
            return session.add(addition, call)

    def remove(self, options: SessionOptions, name: str, call: Call) -> None:
        with self._session(options, call) as session:
            session.remove(name, call)

    def ask(self, options: SessionOptions, question: Question, call: Call) -> Reply:
        with self._session(options, call) as session:
            return session.ask(question, call)

    def converse(self, options: SessionOptions, history: History, question: Question, call: Call) -> Answered:
        """Answers the history's last message. `question` only says how."""
        resent = Resent(self.runtime.runner.model.template, history, question)
        with self._session(options, call, resent) as session:
            session.configure(options, call, resent)
            session.inherit(resent, call)
            return session.converse(resent, call)

    def outlines(self, options: SessionOptions, names: list[str], call: Call) -> list[list[tuple[str, str, bool]]]:
        """Each turn of these sessions: its role, its text, and whether it is a tool's call or result."""
        found = (read_transcript(self.runtime.backing.storage, options.tenant, name) for name in names)
        return [[(each.role, each.text, bool(each.mark)) for each in turns_of(transcript)] for transcript in found]

    def complete(self, options: SessionOptions, question: Question, call: Call) -> Answered:
        """Continues a raw prompt. No session is made: its name serves only to choose the engine."""
        model, policy = self.runtime.runner.model, make_policy(options.policy or DEFAULT_POLICY)
        drafter, index = Drafter(model.template, 0), SummaryIndex(self.runtime.runner.embedder.width)
        message = drafter.message("prompt", question.text, framed=model.template.marked(question.text, with_start=True))
        budget = min(
            budgets.resolve(options.budget, policy, 0, model), message.tokens + question.max_tokens + BLOCK_TOKENS
        )
        space = model.key_space(options.tenant, options.codec or "raw")
        with self._passing(space, budget, policy, call, _TURN_SECONDS) as work:
            composer = Composer(work, index, message, None)
            return Answered(take_turn(composer, question, drafter, raw_prompt(composer, index))[0], message.tokens)

    def tokenize(self, options: SessionOptions, text: str, call: Call) -> list[tuple[int, int, int, bool]]:
        """Each token's id, its start and end in the text, and whether it is special."""
        template = self.runtime.runner.model.template
        framed = template.marked(text, with_start=True)
        return [
            (id, start, end, template.is_special(id))
            for id, (start, end) in zip(framed.body.tolist(), framed.offsets.tolist(), strict=True)
        ]

    def recall(self, options: SessionOptions, name: str, call: Call) -> None:
        with self._session(options, call) as session:
            session.recall(name, call)

    def prefetch(self, options: SessionOptions, text_or_name: str, call: Call) -> None:
        with self._session(options, call) as session:
            session.prefetch(text_or_name)

    def help_read(self, space: KeySpace, segment: Segment, call: Call) -> int:
        """Reads a segment of another engine's document into the store. Returns the tokens that it prefilled."""
        runtime = self.runtime
        if space != runtime.runner.model.key_space(space.tenant, space.codec):
            raise ModelError("this engine runs another model, or another dtype")
        with self._passing(space, segment.window_tokens, Policy(), call, _HELP_SECONDS) as work:
            sum(read_segment(work, segment))
        runtime.backing.wait_for(work.saved)
        return work.meter.prefilled_tokens

    def release(self, options: SessionOptions, call: Call) -> None:
        """Takes a session out of the hot tier and out of memory. Its next request opens it again."""
        with self._seat(options, call) as seat:
            self._vacate(seat)

    def delete(self, options: SessionOptions, call: Call) -> None:
        with self._seat(options, call) as seat:
            log = (
                seat.session.log
                if seat.session
                else self.runtime.backing.storage.open_log(options.tenant, options.name)
            )
            self._vacate(seat)
            log.delete()

    def close(self) -> None:
        """Sends the store the blocks that are still queued."""
        self.runtime.backing.close()
        self.runtime.runner.close()

    @contextmanager
    def _passing(
        self, space: KeySpace, budget: int, policy: Policy, call: Call, timeout_seconds: float
    ) -> Iterator[Workspace]:
        """For work that belongs to no session, and leaves nothing hot."""
        with self.runtime.pool.lease(Account(), budget, timeout_seconds) as lease:
            try:
                yield Workspace(self.runtime, space, lease, Transcript(), policy, call, set())
            finally:
                lease.leave([])

    @contextmanager
    def _session(self, options: SessionOptions, call: Call, resent: Resent | None = None) -> Iterator[Session]:
        with self._seat(options, call) as seat:
            call.check()
            try:
                if seat.session is None:
                    session = Session(self.runtime, options.tenant, options.name)
                    session.configure(options, call, resent)
                    seat.session = session
                yield seat.session
            except (StoreError, UnavailableError) as error:
                if not isinstance(error, StoreFullError):  # the log may hold more than this engine knows
                    self._vacate(seat)
                raise

    @contextmanager
    def _seat(self, options: SessionOptions, call: Call) -> Iterator[_Seat]:
        identity = (options.tenant, options.name)
        with self._lock:
            seat = self._seats.setdefault(identity, _Seat())
            seat.users += 1
            self._seats.move_to_end(identity)
        acquired = seat.lock.acquire(timeout=_TURN_SECONDS)
        try:
            if not acquired:
                raise UnavailableError(f"session {options.name!r} has been busy for {_TURN_SECONDS:g} s")
            if seat.tenure != call.tenure:
                self._vacate(seat)
                seat.tenure = call.tenure
            yield seat
        finally:
            if acquired:
                seat.lock.release()
            with self._lock:
                seat.users -= 1
                if not seat.users and seat.session is None:
                    del self._seats[identity]
                if len(self._seats) > _OPEN_SESSIONS:
                    for idle in [identity for identity, other in self._seats.items() if not other.users][:1]:
                        self._vacate(self._seats.pop(idle))

    def _vacate(self, seat: _Seat) -> None:
        if seat.session is not None:
            self.runtime.pool.release(seat.session.account)
            seat.session = None
