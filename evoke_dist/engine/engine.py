"""An engine: one model on one device, and the sessions that are open on it. Every method is thread-safe."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from evoke_dist.api.requests import Addition, History, Question, SessionOptions
from evoke_dist.api.results import Added, Answered, EngineInfo, Progress, Reply, SessionInfo
from evoke_dist.blocks.keys import KeySpace
from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.engine import budgets
from evoke_dist.engine import history_sync as conversing
from evoke_dist.engine.executor.runner import Runner
from evoke_dist.engine.generate.prompt import Composer
from evoke_dist.engine.generate.raw_prompt import raw_prompt
from evoke_dist.engine.generate.turn import take_turn
from evoke_dist.engine.ingest.reader import read_segment
from evoke_dist.engine.ingest.segments import Segment
from evoke_dist.engine.inspector import Oversight
from evoke_dist.engine.kv.manager import Helper, Runtime, Workspace
from evoke_dist.engine.kv.write_behind import Backing
from evoke_dist.engine.live_session import Session
from evoke_dist.engine.open_sessions import TURN_SECONDS, Seats
from evoke_dist.engine.scheduler.call import Call
from evoke_dist.engine.scheduler.page_pool import Account, PagePool
from evoke_dist.engine.session.message import Drafter
from evoke_dist.engine.session.resent_history import Resent, read_transcript, turns_of
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.errors import AccessError, DamagedError, ModelError, StoreError, StoreFullError, UnavailableError
from evoke_dist.model import hub
from evoke_dist.model.loading import Model
from evoke_dist.policies import DEFAULT_POLICY, Policy, make_policy
from evoke_dist.recall.embedder import DEFAULT_EMBEDDER, Embedder
from evoke_dist.recall.index import SummaryIndex
from evoke_dist.store.interface import Storage
from evoke_dist.telemetry import journal
from evoke_dist.telemetry.counters import Tally
from evoke_dist.telemetry.machine import return_free_memory

_HELP_SECONDS = 0.1  # an engine that is busy does not help


class Engine:
    def __init__(
        self,
        model: Model,
        storage: Storage,
        embedder: str | None = None,
        report: Callable[[Progress], None] = lambda _: None,
        prefetch_bytes: int = 256 << 20,
        helpers: Callable[[], Sequence[Helper]] = list,
        quotas_bytes: Mapping[str, int] | None = None,
    ) -> None:
        name = embedder or DEFAULT_EMBEDDER
        folder = hub.fetch(name, lambda: report(Progress(f"Downloading {name}")))
        runner = Runner(model, Embedder(folder, model.decoder.kernels.device))
        pool = PagePool(model.hot_tokens, tally := Tally())
        self.runtime = Runtime(runner, pool, Backing(storage, prefetch_bytes), helpers, quotas_bytes or {}, tally)
        self._seats = Seats(pool)
        self.oversight = Oversight(self.runtime, self._seats)
        return_free_memory()

    def info(self) -> EngineInfo:
        return self.oversight.info()

    def open(self, options: SessionOptions, call: Call) -> SessionInfo:
        """Creates or resumes a session, and applies the options that are not None."""
        with self._session(options, call, configures=True) as session:
            if session.account.hot_tokens > session.budget_tokens:
                self.runtime.pool.release(session.account)
            session.account.peak_tokens = session.account.hot_tokens
            return session.info()

    def describe(self, options: SessionOptions, call: Call) -> SessionInfo:
        with self._session(options, call) as session:
            return session.info()

    def add(self, options: SessionOptions, addition: Addition, call: Call) -> Added:
        with self._session(options, call) as session:
            added = session.add(addition, call)
            journal.tell(
                "added", f"{addition.name or 'a text'}: {added.tokens} tokens, {added.prefilled_tokens} prefilled"
            )
            return added

    def remove(self, options: SessionOptions, name: str, call: Call) -> None:
        with self._session(options, call) as session:
            session.remove(name, call)

    def ask(self, options: SessionOptions, question: Question, call: Call) -> Reply:
        with self._session(options, call) as session:
            return session.ask(question, call)

    def converse(self, options: SessionOptions, history: History, question: Question, call: Call) -> Answered:
        """Answers the history's last message. `question` only says how."""
        resent = Resent(self.runtime.runner.model.template, history, question)
        with self._session(options, call, resent, configures=True) as session:
            conversing.inherit(session, resent, self.runtime.backing.storage, call)
            return conversing.converse(session, resent, call)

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
        with self._passing(space, budget, policy, call, TURN_SECONDS) as work:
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

    def pin(self, options: SessionOptions, name: str, pinned: bool, call: Call) -> None:
        with self._session(options, call) as session:
            session.pin(name, pinned, call)

    def evict(self, options: SessionOptions, name: str | None, call: Call) -> int:
        with self._session(options, call) as session:
            return session.evict(name)

    def release(self, options: SessionOptions, call: Call) -> None:
        """Takes a session out of the hot tier and out of memory. Its next request opens it again."""
        with self._seats.taken((options.tenant, options.name), call.tenure) as seat:
            self._seats.vacate(seat)

    def delete(self, options: SessionOptions, call: Call) -> None:
        with self._seats.taken(identity := (options.tenant, options.name), call.tenure) as seat:
            storage, session = self.runtime.backing.storage, seat.session
            self._seats.vacate(seat)
            try:
                log = session.record.log if session else storage.open_log(*identity)
                call.check()  # one that comes late must not erase a successor of the same name
                log.delete()
            except DamagedError:
                storage.erase_log(*identity)
            self.runtime.traces.keep(identity, None)
            journal.tell("deleted", "the session's log was erased")

    def close(self) -> None:
        """Sends the store the blocks that are still queued."""
        self.runtime.backing.close()
        self.runtime.runner.close()

    @contextmanager
    def _passing(
        self, space: KeySpace, budget: int, policy: Policy, call: Call, timeout_seconds: float
    ) -> Iterator[Workspace]:
        """For work that belongs to no session, and leaves nothing hot."""
        with (
            self.runtime.pool.lease(Account(), budget, timeout_seconds) as lease,
            Workspace(self.runtime, space, lease, Transcript(), policy, call, set()) as work,
        ):
            try:
                yield work
            finally:
                lease.leave([])

    @contextmanager
    def _session(
        self, options: SessionOptions, call: Call, resent: Resent | None = None, configures: bool = False
    ) -> Iterator[Session]:
        with self._seats.taken((options.tenant, options.name), call.tenure) as seat:
            call.check()
            try:
                session = seat.session or Session(self.runtime, options.tenant, options.name)
                if configures or seat.session is None:
                    session.configure(options, call, resent)
                seat.session = session
                yield session
            except (StoreError, UnavailableError, AccessError) as error:
                if not isinstance(error, StoreFullError):  # the log may hold more than this engine knows
                    self._seats.vacate(seat)
                raise
