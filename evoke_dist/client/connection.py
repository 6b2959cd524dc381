"""Connecting to a service."""

import atexit
import contextlib
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from evoke_dist.actors.connections import cluster_service, embedded_service
from evoke_dist.actors.service import Service
from evoke_dist.client.job import Documents, Job, additions, send
from evoke_dist.client.session import OnProgress, Session, make_question
from evoke_dist.config import CLIENT_SETTINGS, Settings, load_settings
from evoke_dist.errors import EvokeError, InputError
from evoke_dist.jobs.spec import Document, JobSpec, JobStatus
from evoke_dist.policies import check_policy
from evoke_dist.requests import DEFAULT_TENANT, Question, SessionOptions, check_text
from evoke_dist.results import ServiceInfo

if TYPE_CHECKING:
    from evoke_dist.actors.http_actor import Served


def connect(
    address: str | None = None,
    *,
    model: str | Path | None = None,
    data_dir: str | Path | None = None,
    dtype: str | None = None,
    progress: OnProgress | None = None,
    **settings: Any,
) -> "Client":
    """Connects to the service at `ray://HOST:PORT`, or starts a private one. Returns once it can answer."""
    given = {"address": address, "model": model, "data_dir": data_dir, "dtype": dtype, **settings}
    loaded = load_settings(**given)
    with contextlib.ExitStack() as opened:
        service = opened.enter_context(cluster_service(loaded.address) if loaded.address else embedded_service(loaded))
        service.wait_until_ready(progress or (lambda _: None))
        if loaded.address:
            _check_agreement(service, loaded, {name for name, value in given.items() if value is not None})
        return Client(service, loaded, opened.pop_all())


def _check_agreement(service: Service, wanted: Settings, given: set[str]) -> None:
    """A cluster's settings are its deployment's. Asking for others is an error, so that none is silently ignored."""
    if names := given - CLIENT_SETTINGS:
        engine = service.ask_router("info").engines[0]
        actual = service.ask_router("settings").model_copy(update={"model": engine.model, "dtype": engine.dtype})
        for name in sorted(names):
            if getattr(wanted, name) != getattr(actual, name):
                raise InputError(
                    f"the service at {wanted.address} has {name} {getattr(actual, name)}, not {getattr(wanted, name)}: "
                    "leave it out, or change it with `evoke deploy`"
                )


class Client:
    """Thread-safe. Requests to one session take turns; different sessions run side by side."""

    def __init__(self, service: Service, settings: Settings, opened: contextlib.ExitStack) -> None:
        self._open_service: Service | None = service
        self._settings, self._opened = settings, opened
        self.address = settings.address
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
        self._service().call("open", self._options(name, budget, policy, codec, system))
        return Session(self._service, name)

    def submit(
        self,
        documents: Documents = (),
        questions: str | Sequence[str] = (),
        *,
        name: str | None = None,
        session: str | None = None,
        budget: int | None = None,
        policy: str | None = None,
        codec: str | None = None,
        system: str | None = None,
        max_tokens: int = Question.max_tokens,
        remember: bool = True,
        **sampling: Any,
    ) -> Job:
        """Uploads the documents and queues the job. Its session is erased when it ends, unless `session` names one."""
        id, added = uuid.uuid4().hex[:16], additions(documents)
        texts = [questions] if isinstance(questions, str) else questions
        asked = tuple(make_question(text, max_tokens, remember, **sampling) for text in texts)
        if not asked and not (added and session):
            raise InputError("a job needs questions, or documents and a session to keep them in")
        if name is not None:
            check_text(name, "the job's name")
        options = self._options(f"job-{id}" if session is None else session, budget, policy, codec, system)
        described = tuple(Document(each.name, each.pinned, each.priority) for each in added)
        send(
            self._service(), JobSpec(id, name, options, session is not None, described, asked), [a.text for a in added]
        )
        return self.job(id)

    def job(self, id: str) -> Job:
        return Job(self._service, id)

    def jobs(self, ids: Sequence[str] | None = None) -> list[JobStatus]:
        """Of these jobs, or of all in the order of their submission."""
        return list(self._service().ask_router("jobs", "statuses", None if ids is None else list(ids)))

    def sessions(self) -> list[str]:
        """The names of the stored sessions."""
        return list(self._service().ask_router("sessions", DEFAULT_TENANT))

    def info(self) -> ServiceInfo:
        info: ServiceInfo = self._service().ask_router("info")
        return info

    def serve(self, host: str = "127.0.0.1", port: int = 8000) -> "Served":
        """Serves OpenAI's and TGI's routes at the result's `url`, from a cluster's head, until this client closes."""
        from evoke_dist.actors.http_actor import http_server  # imports FastAPI
        from evoke_dist.serving.backend import Defaults
        from evoke_dist.serving.server import Listening

        options = self._options("default", None, None, None, None)
        defaults = Defaults(options.budget, options.policy, options.codec)
        return self._opened.enter_context(
            http_server(self._service(), Listening(host, port, self._settings.idle_seconds, defaults))
        )

    def close(self) -> None:
        """Disconnects. An embedded service first writes its warm blocks to disk, and leaves no process behind."""
        atexit.unregister(self.close)
        self._open_service = None
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _options(
        self, name: str, budget: int | None, policy: str | None, codec: str | None, system: str | None
    ) -> SessionOptions:
        defaults = self._settings
        if policy := policy or defaults.policy:
            check_policy(policy)
        return SessionOptions(
            name, defaults.budget if budget is None else budget, policy, codec or defaults.codec, system
        )

    def _service(self) -> Service:
        if self._open_service is None:
            raise EvokeError("the client is closed")
        return self._open_service
