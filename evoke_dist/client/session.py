"""A session, and a reply that is being streamed."""

import secrets
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from evoke_dist.actors.service import Service
from evoke_dist.api.requests import DEFAULT_TENANT, Addition, Question, SessionOptions, check_text
from evoke_dist.api.results import Added, Event, Progress, Reply, SessionInfo

OnProgress = Callable[[Progress], None]


class Session:
    def __init__(self, service: Callable[[], Service], name: str, tenant: str = DEFAULT_TENANT) -> None:
        self.name = name
        self._service = service
        self._options = SessionOptions(name, tenant=tenant)

    def add(
        self,
        text: str,
        name: str | None = None,
        pinned: bool = False,
        priority: float = 1.0,
        *,
        role: str | None = None,
        progress: OnProgress | None = None,
    ) -> Added:
        """Reads a document, superseding any of the same name. With a `role`, the text is a turn of the conversation."""
        added: Added = self._call("add", Addition(text, name, bool(pinned), priority, role), progress=progress)
        return added

    def remove(self, name: str) -> None:
        """The named source is never attended to again."""
        self._call("remove", name)

    def recall(self, name: str) -> None:
        """Brings a source back into the hot tier. Questions attend to it, up to the next one that is remembered."""
        self._call("recall", name)

    def prefetch(self, text_or_name: str) -> None:
        """Hints that a source, or whatever matches a text, will be needed soon. It changes no answer."""
        check_text(text_or_name, "the hint")
        self._call("prefetch", text_or_name)

    def ask(
        self, question: str, max_tokens: int = Question.max_tokens, remember: bool = True, **sampling: Any
    ) -> Reply:
        """Greedy by default. `sampling` takes temperature, top_p, seed, stop, ignore_eos, scope and sources."""
        reply: Reply = self._call("ask", make_question(question, max_tokens, remember, **sampling))
        return reply

    def stream(
        self,
        question: str,
        max_tokens: int = Question.max_tokens,
        remember: bool = True,
        *,
        progress: OnProgress | None = None,
        **sampling: Any,
    ) -> "Stream":
        """Like `ask`, but gives the reply in pieces."""
        asked = make_question(question, max_tokens, remember, **sampling)
        return Stream(self._service().stream("ask", self._options, asked), progress)

    def info(self) -> SessionInfo:
        info: SessionInfo = self._call("describe")
        return info

    def release(self) -> None:
        """Frees the session's hot blocks. Nothing is lost: its next request restores what it needs."""
        self._call("release")

    def delete(self) -> None:
        """Erases the session's log. Its blocks leave the stores in time."""
        self._call("delete")

    def _call(self, method: str, *arguments: Any, progress: OnProgress | None = None) -> Any:
        return self._service().call(method, self._options, *arguments, report=progress)


class Stream(Iterator[str]):
    """The pieces of a reply. `reply` is set after the last one. Closing it early cancels the turn."""

    def __init__(self, events: Generator[Event, None, Reply], progress: OnProgress | None) -> None:
        self.reply: Reply | None = None
        self._events, self._progress = events, progress

    def __next__(self) -> str:
        try:
            while not isinstance(event := next(self._events), str):
                if self._progress and isinstance(event, Progress):
                    self._progress(event)
        except StopIteration as end:
            self.reply = self.reply or end.value
            raise StopIteration from None
        return event

    def close(self) -> None:
        self._events.close()


def make_question(
    text: str,
    max_tokens: int,
    remember: bool,
    *,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int | None = None,
    stop: str | Sequence[str] | None = None,
    ignore_eos: bool = False,
    scope: str = "recall",
    sources: str | Sequence[str] | None = None,
) -> Question:
    stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
    named = None if sources is None else (sources,) if isinstance(sources, str) else tuple(sources)
    seed = secrets.randbits(63) if seed is None else seed  # chosen here, so that a retry samples the same reply
    return Question(text, max_tokens, bool(remember), temperature, top_p, seed, stops, ignore_eos, scope, named)
