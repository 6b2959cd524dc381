"""The Python client. docs/reference.md describes it."""

import atexit
import contextlib
import secrets
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from evoke_dist.actors.service import Service, embedded_service
from evoke_dist.config import Settings, load_settings
from evoke_dist.errors import EvokeError, InputError
from evoke_dist.requests import DEFAULT_TENANT, Addition, Question, SessionOptions
from evoke_dist.results import Added, Progress, Reply, ServiceInfo, SessionInfo

OnProgress = Callable[[Progress], None]


def connect(
    address: str | None = None,
    *,
    model: str | Path | None = None,
    data_dir: str | Path | None = None,
    dtype: str | None = None,
    progress: OnProgress | None = None,
    **settings: Any,
) -> "Client":
    """Starts a private service on this machine, and returns once its model is loaded."""
    if address is not None:
        raise InputError(f"cannot connect to {address!r}: this release runs embedded only")
    loaded = load_settings(model=model, data_dir=data_dir, dtype=dtype, **settings)
    with contextlib.ExitStack() as opened:
        service = opened.enter_context(embedded_service(loaded))
        service.wait_until_ready(progress or (lambda _: None))
        return Client(service, loaded, opened.pop_all())


class Client:
    """Thread-safe. Requests to one session take turns; different sessions run side by side."""

    def __init__(self, service: Service, settings: Settings, opened: contextlib.ExitStack) -> None:
        self._open_service: Service | None = service
        self._settings, self._opened = settings, opened
        atexit.register(self.close)

    def session(
        self,
        name: str,
        budget: int | None = None,
        policy: str | None = None,
        codec: str | None = None,
        system: str | None = None,
    ) -> "Session":
        """Creates the session, or resumes it. What is not given stays as the session had it."""
        defaults = self._settings
        budget = defaults.budget if budget is None else budget
        options = SessionOptions(name, budget, policy or defaults.policy, codec or defaults.codec, system)
        self._service.call("open", options)
        return Session(self, name)

    def sessions(self) -> list[str]:
        """The names of the stored sessions."""
        return list(self._service.ask_router("sessions", DEFAULT_TENANT))

    def info(self) -> ServiceInfo:
        info: ServiceInfo = self._service.ask_router("info")
        return info

    def close(self) -> None:
        """Writes warm blocks to disk and ends every process that `connect` started."""
        atexit.unregister(self.close)
        self._open_service = None
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _service(self) -> Service:
        if self._open_service is None:
            raise EvokeError("the client is closed")
        return self._open_service


class Session:
    def __init__(self, client: Client, name: str) -> None:
        self.name = name
        self._client = client
        self._options = SessionOptions(name)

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

    def ask(
        self, question: str, max_tokens: int = Question.max_tokens, remember: bool = True, **sampling: Any
    ) -> Reply:
        """Greedy, unless `sampling` sets temperature, top_p, seed, stop or ignore_eos."""
        reply: Reply = self._call("ask", _question(question, max_tokens, remember, **sampling))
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
        asked = _question(question, max_tokens, remember, **sampling)
        return Stream(self._client._service.stream("ask", self._options, asked), progress)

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
        return self._client._service.call(method, self._options, *arguments, report=progress)


class Stream(Iterator[str]):
    """The pieces of a reply. `reply` is set after the last one. Closing it early cancels the turn."""

    def __init__(self, events: Generator[str | Progress, None, Reply], progress: OnProgress | None) -> None:
        self.reply: Reply | None = None
        self._events, self._progress = events, progress

    def __next__(self) -> str:
        try:
            while isinstance(event := next(self._events), Progress):
                if self._progress:
                    self._progress(event)
        except StopIteration as end:
            self.reply = self.reply or end.value
            raise StopIteration from None
        return event

    def close(self) -> None:
        self._events.close()


def _question(
    text: str,
    max_tokens: int,
    remember: bool,
    *,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int | None = None,
    stop: str | Sequence[str] | None = None,
    ignore_eos: bool = False,
) -> Question:
    stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
    seed = secrets.randbits(63) if seed is None else seed  # chosen here, so that a retry samples the same reply
    return Question(text, max_tokens, bool(remember), temperature, top_p, seed, stops, ignore_eos)
