"""The client, written once as coroutines. blocking.py runs the same code for callers without an event loop."""

import asyncio
import dataclasses
import os
import uuid
from collections.abc import Sequence
from typing import Any, Self

from evoke_client.api import calls, limits
from evoke_client.api.jobs import Document, JobSpec, JobStatus
from evoke_client.api.requests import (
    Prompts,
    Question,
    RawPrompt,
    SessionOptions,
    check_count,
    check_prompts,
    make_question,
    split_prompts,
)
from evoke_client.api.results import Reply, ServiceInfo
from evoke_client.connection import Connection, log
from evoke_client.files.folders import Reader
from evoke_client.job import AsyncJob, Documents, additions, uploads
from evoke_client.session import AsyncSession
from evoke_client.transport import Transport


class AsyncClient:
    """Use it from one event loop. Requests to one session run one at a time; different sessions are batched."""

    def __init__(
        self,
        address: str | Transport,
        api_key: str | None = None,
        *,
        tenant: str | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        budget: int | None = None,
        policy: str | None = None,
        codec: str | None = None,
    ) -> None:
        """`address` is `http://HOST:PORT` or `https://...`, and `api_key` defaults to `EVOKE_API_KEY`.

        The key decides the tenant; only an admin's may name another. The last three apply to all that it opens.
        """
        if isinstance(address, str):
            from evoke_client.http import HttpTransport  # the engines import this package too, and need no HTTP

            address = HttpTransport(address, api_key or os.getenv("EVOKE_API_KEY"), tenant, tls_ca)
        self._connection = Connection(address)
        self._defaults = {"budget": budget, "policy": policy, "codec": codec}

    async def tenant(self) -> str:
        """The tenant whose sessions and jobs this client uses."""
        return (await self._connection.profile()).tenant

    async def session(
        self,
        name: str,
        budget: int | None = None,
        policy: str | None = None,
        codec: str | None = None,
        system: str | None = None,
        ttl_seconds: int | None = None,
    ) -> AsyncSession:
        """Creates the session, or resumes it. What is not given stays as the session had it.

        With `ttl_seconds`, it is erased once it has not changed for that long. 0 keeps it for ever again.
        """
        options = await self._options(name, budget, policy, codec, system, may_exist=True)
        options = dataclasses.replace(options, ttl_seconds=ttl_seconds)
        info = await self._connection.transport.run(calls.Open(options))
        if info.notice:
            log.warning(info.notice)
        profile = await self._connection.profile()
        return AsyncSession(self._connection, SessionOptions(name, tenant=profile.tenant), profile.sampling)

    async def complete(
        self,
        /,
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
        options = await self._options("default", budget, None, None, None, may_exist=False)
        sampling = (await self._connection.profile()).sampling | sampling
        batch = []
        for text, ids in prompts:
            question = make_question(text, max_tokens, False, sampling)
            raw = RawPrompt(ids, bool(echo))
            routed = dataclasses.replace(options, name=raw.route(text))
            batch += [calls.Complete(routed, question.variant(index), raw) for index in range(n)]
        found = await self._complete_all(batch)
        replies = [
            dataclasses.replace(found[at], others=found[at + 1 : at + n] or None) for at in range(0, len(found), n)
        ]
        return replies if is_batch else replies[0]

    async def submit(
        self,
        /,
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
    ) -> AsyncJob:
        """Uploads the documents and queues the job. Its session is erased when it ends, unless `session` names one."""
        added = await self._connection.read_files(
            lambda decode: additions(documents, Reader(decode, log.warning, follow_links=follow_links))
        )
        profile = await self._connection.profile()
        texts = [questions] if isinstance(questions, str) else questions
        asked = tuple(make_question(text, max_tokens, remember, profile.sampling | sampling) for text in texts)
        id = uuid.uuid4().hex[:16]
        is_kept = session is not None
        options = await self._options(
            f"job-{id}" if session is None else session, budget, policy, codec, system, is_kept
        )
        described = tuple(Document(each.name, bool(each.pinned), each.priority, len(each.text)) for each in added)
        submission = calls.SubmitJob(profile.tenant, JobSpec(id, name, options, is_kept, described, asked))
        if options.policy:
            await self._connection.transport.run(calls.CheckPolicy(profile.tenant, options.policy))
        for upload in uploads(profile.tenant, id, added):
            await self._connection.transport.run(upload)
        await self._connection.transport.run(submission)
        return self.job(id)

    def job(self, id: str) -> AsyncJob:
        return AsyncJob(self._connection, id)

    async def jobs(self, ids: Sequence[str] | None = None) -> list[JobStatus]:
        """The statuses of these jobs, or of all jobs in order of submission."""
        call = calls.ListJobs(await self.tenant(), None if ids is None else list(ids))
        return await self._connection.transport.run(call)

    async def sessions(self) -> list[str]:
        """The names of the stored sessions."""
        return await self._connection.transport.run(calls.ListSessions(await self.tenant()))

    async def info(self) -> ServiceInfo:
        """With a tenant's key, it has the engines' models and sizes, but no stores and no usage."""
        return await self._connection.transport.run(calls.DescribeService(await self.tenant()))

    async def close(self) -> None:
        await self._connection.close()

    async def __aenter__(self) -> Self:
        """Checks the address and the key."""
        try:
            await self._connection.profile()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _options(
        self, name: str, budget: int | None, policy: str | None, codec: str | None, system: str | None, may_exist: bool
    ) -> SessionOptions:
        """The arguments come first, then this client's defaults, and for a new session then the service's."""
        profile = await self._connection.profile()
        given = {"budget": budget, "policy": policy or None, "codec": codec or None}
        chosen: dict[str, Any] = {key: self._defaults[key] if value is None else value for key, value in given.items()}
        options = SessionOptions(name, **chosen, system=system, tenant=profile.tenant)
        offered = {key: getattr(profile, key) for key in chosen if chosen[key] is None and getattr(profile, key)}
        if offered and may_exist and await self._connection.transport.run(calls.HasSession(profile.tenant, name)):
            return options
        return dataclasses.replace(options, **offered)

    async def _complete_all(self, batch: list[calls.Complete]) -> list[Reply]:
        """Runs the calls side by side. If one fails, the others are cancelled."""
        slots = asyncio.Semaphore(limits.CONCURRENT_CALLS)

        async def complete(call: calls.Complete) -> Reply:
            async with slots:
                counted = await self._connection.transport.run(call)
            return dataclasses.replace(counted.reply, prompt=counted.echo)

        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(complete(call)) for call in batch]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]
