"""Connecting to a service."""

import atexit
import contextlib
import dataclasses
import logging
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from evoke_dist.actors import instance
from evoke_dist.actors.connections import attached_service, cluster_service, embedded_service
from evoke_dist.actors.service import Service
from evoke_dist.api import limits
from evoke_dist.api.requests import (
    DEFAULT_TENANT,
    Prompts,
    Question,
    RawPrompt,
    SessionOptions,
    check_count,
    check_name,
    check_prompts,
    check_tenant,
    split_prompts,
)
from evoke_dist.api.results import ServiceInfo
from evoke_dist.client.job import Documents, Job, additions, send
from evoke_dist.client.session import OnProgress, Session, make_question
from evoke_dist.config import CLIENT_SETTINGS, Settings, load_settings
from evoke_dist.engine.calls import Complete, Open
from evoke_dist.errors import EvokeError, FolderInUseError, InputError
from evoke_dist.jobs.spec import Document, JobSpec, JobStatus
from evoke_dist.policies import check_policy

if TYPE_CHECKING:
    from evoke_dist.actors.http.client_server import Served

_SESSION_SETTINGS = ("budget", "policy", "codec")
_log = logging.getLogger(__name__)


def connect(
    address: str | None = None,
    *,
    model: str | Path | None = None,
    data_dir: str | Path | None = None,
    dtype: str | None = None,
    progress: OnProgress | None = None,
    attach: bool = False,
    **settings: Any,
) -> "Client":
    """Connects to the service at `ray://HOST:PORT`, or starts a private one. Returns once it can answer.

    With `attach`, a service that already owns the data folder is used, for as long as its own program lets it run.
    """
    given = {"address": address, "model": model, "data_dir": data_dir, "dtype": dtype, **settings}
    loaded, named = load_settings(**given), {name for name, value in given.items() if value is not None}
    check_tenant(loaded.tenant or DEFAULT_TENANT)
    if loaded.address:
        return _connected(cluster_service(loaded.address), loaded, named, progress)
    loaded, folder = loaded.on_this_machine(), loaded.data_folder()
    if not (attach and (owner := instance.find(folder))):
        try:
            return _connected(embedded_service(loaded), loaded, set(), progress)
        except FolderInUseError:  # another command was quicker, and has announced itself by now
            if not (attach and (owner := instance.find(folder))):
                raise
    client = _connected(attached_service(folder, owner), loaded, named - {"data_dir"}, progress)
    client.attached, client._owner_settings = True, client._service().settings()
    return client


def _connected(
    way: contextlib.AbstractContextManager[Service], settings: Settings, checked: set[str], progress: OnProgress | None
) -> "Client":
    with contextlib.ExitStack() as opened:
        service = opened.enter_context(way)
        service.wait_until_ready(progress or (lambda _: None))
        _check_agreement(service, settings, checked)
        return Client(service, settings, opened.pop_all())


def _check_agreement(service: Service, wanted: Settings, given: set[str]) -> None:
    """A running service has its own settings. Asking for others is an error, so that none is silently ignored."""
    if names := given - CLIENT_SETTINGS:
        engine = service.info().engines[0]
        actual = service.settings().model_copy(update={"model": engine.model, "dtype": engine.dtype})
        place, remedy = (
            wanted.address or wanted.data_folder(),
            "`evoke deploy`" if wanted.address else "its own command",
        )
        for name in sorted(names):
            if getattr(wanted, name) != getattr(actual, name):
                raise InputError(
                    f"the service at {place} has {name} {getattr(actual, name)}, not {getattr(wanted, name)}: "
                    f"leave it out, or change it with {remedy}"
                )


class Client:
    """Thread-safe. Requests to one session run one at a time; different sessions are batched together."""

    def __init__(self, service: Service, settings: Settings, opened: contextlib.ExitStack) -> None:
        self._open_service: Service | None = service
        self._settings, self._opened = settings, opened
        self.address, self.tenant = settings.address, settings.tenant or DEFAULT_TENANT
        self.attached = False  # to a service that another process owns
        self._owner_settings = Settings()  # that process's; they apply where this client's say nothing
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
        if notice := self._service().call(Open(self._options(name, budget, policy, codec, system))).notice:
            _log.warning(notice)
        return Session(self._service, name, self.tenant)

    def complete(
        self,
        prompt: Prompts,
        max_tokens: int = 16,
        *,
        n: int = 1,
        echo: bool = False,
        budget: int | None = None,
        **sampling: Any,
    ) -> Any:
        """Continues a raw prompt, which is text or token ids, and returns a `Reply`. A list of prompts gives a list."""
        check_count(n, "n", most=limits.CHOICES)
        prompts, is_batch = split_prompts(prompt)
        check_prompts(len(prompts) * n)
        options, calls = self._options("default", budget, None, None, None, is_new=True), list[Complete]()
        for text, ids in prompts:
            question, raw = (
                make_question(text, max_tokens, False, **self._service().sampling_defaults | sampling),
                RawPrompt(ids, echo),
            )
            if question.reply_start or question.sources or question.scope != "recall":
                raise InputError("reply_start, sources and scope need a session, and a raw prompt has none")
            calls += [
                Complete(dataclasses.replace(options, name=raw.route(text)), question.variant(at), raw)
                for at in range(n)
            ]
        found = [dataclasses.replace(counted.reply, prompt=counted.echo) for counted in self._service().call_all(calls)]
        replies = [
            dataclasses.replace(found[at], others=found[at + 1 : at + n] or None) for at in range(0, len(found), n)
        ]
        return replies if is_batch else replies[0]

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
        follow_links: bool = False,
        **sampling: Any,
    ) -> Job:
        """Uploads the documents and queues the job. Its session is erased when it ends, unless `session` names one."""
        id, added = uuid.uuid4().hex[:16], additions(documents, follow_links)
        texts = [questions] if isinstance(questions, str) else questions
        asked = tuple(
            make_question(text, max_tokens, remember, **self._service().sampling_defaults | sampling) for text in texts
        )
        if not asked and not (added and session):
            raise InputError("a job needs questions, or documents and a session to keep them in")
        if name is not None:
            check_name(name, "the job's name")
        own = f"job-{id}" if session is None else session
        options = self._options(own, budget, policy, codec, system, is_new=session is None)
        described = tuple(Document(each.name, each.pinned, each.priority) for each in added)
        send(
            self._service(), JobSpec(id, name, options, session is not None, described, asked), [a.text for a in added]
        )
        return self.job(id)

    def job(self, id: str) -> Job:
        return Job(self._service, id, self.tenant)

    def jobs(self, ids: Sequence[str] | None = None) -> list[JobStatus]:
        """The statuses of these jobs, or of all jobs in order of submission."""
        return self._service().job_statuses(self.tenant, None if ids is None else list(ids))

    def sessions(self) -> list[str]:
        """The names of the stored sessions."""
        return self._service().sessions(self.tenant)

    def info(self) -> ServiceInfo:
        return self._service().info()

    def serve(self, host: str = "127.0.0.1", port: int = 8000, grpc_port: int | Sequence[int] = ()) -> "Served":
        """Serves HTTP at the result's `url`, from a cluster's head, until this client closes.

        With a `grpc_port`, or several to try in turn, it serves inspection at the result's `grpc_address` too.
        """
        from evoke_dist.actors.http.client_server import http_server  # imports FastAPI
        from evoke_dist.serving.backend import Defaults
        from evoke_dist.serving.server import Listening

        options = self._options("default", None, None, None, None, is_new=True)
        chooser = self._settings if "idle_seconds" in self._settings.model_fields_set else self._owner_settings
        defaults = Defaults(options.budget, options.policy, options.codec, self._service().sampling_defaults)
        return self._opened.enter_context(
            http_server(
                self._service(),
                Listening(host, port, chooser.idle_seconds, defaults, self._settings.cors_origins),
                [grpc_port] if isinstance(grpc_port, int) else grpc_port,
            )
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
        self,
        name: str,
        budget: int | None,
        policy: str | None,
        codec: str | None,
        system: str | None,
        is_new: bool = False,
    ) -> SessionOptions:
        defaults, owner = self._settings, self._owner_settings
        offered = {key: getattr(owner, key) for key in _SESSION_SETTINGS if getattr(defaults, key) is None}
        if any(offered.values()) and (
            is_new or not self._service().has_session(self.tenant, name)
        ):  # a stored one keeps its own
            defaults = defaults.model_copy(update=offered)
        if policy := policy or defaults.policy:
            check_policy(policy)
        return SessionOptions(
            name, defaults.budget if budget is None else budget, policy, codec or defaults.codec, system, self.tenant
        )

    def _service(self) -> Service:
        if self._open_service is None:
            raise EvokeError("the client is closed")
        return self._open_service
