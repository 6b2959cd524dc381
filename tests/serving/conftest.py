"""A real HTTP server on a real engine and store, all in the test's process so that it can script the model."""

from concurrent.futures import Future
from types import SimpleNamespace

import httpx2
import openai
import pytest

from evoke_client.api import calls
from evoke_client.api.results import ServiceInfo
from evoke_client.background import RequestHandle
from evoke_dist.api import internal
from evoke_dist.engine.kv.working_set import WorkingSet
from evoke_dist.engine.scheduler.request import RequestInfo
from evoke_dist.serving.access import Access
from evoke_dist.serving.server import HttpServer, Listening
from evoke_dist.store import survey
from evoke_dist.transport import store_pb2 as pb
from tests import tiny


class Direct:
    """Stands between server and engine in place of the Ray actors. tests/operations goes through those."""

    def __init__(self, rig):
        self.rig = rig

    def submit(self, call, emit=None, request_id=None):
        if isinstance(call, calls.EngineCall):
            return self.rig.engine.submit(call, emit or (lambda _: None), request_id and RequestInfo(request_id))
        future = Future()
        future.set_result(self._as_the_router(call))
        return RequestHandle(future, lambda: None)

    def sessions(self):
        return [header.log.name for header in survey.live_logs(self.rig.pool.members)]

    def _as_the_router(self, call):
        return {
            calls.DescribeService: lambda: ServiceInfo([self.rig.info()], [], [], True, []),
            calls.ListSessions: lambda: self.sessions(),
            calls.HasSession: lambda: survey.has_log(
                self.rig.pool.members, pb.LogName(tenant=call.tenant, name=call.name)
            ),
            internal.FoundSessions: lambda: self.sessions(),
            internal.CheckHealth: lambda: internal.Health(True, True),
            internal.Metrics: lambda: b"",
            internal.RoutedSessions: list,
        }[type(call)]()


def openai_client(url):
    """It loads no certificates, which would take longer than most tests."""
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, http_client=httpx2.Client(verify=False))


@pytest.fixture
def serve(start):
    """Starts a server, after closing the last."""
    servers = []

    def serve(*model, hot_bytes=None, access=None, **listening):
        if servers:
            servers[-1].close()
        backend = Direct(start(*model, hot_bytes=hot_bytes))
        servers.append(HttpServer(backend.submit, access or Access(), Listening(port=0, **listening)))
        client = openai_client(servers[-1].url)

        def chat(messages, max_tokens=6, extra=None, **named):
            return client.chat.completions.create(
                model="any", messages=messages, max_tokens=max_tokens, extra_body=extra, **named
            )

        http = httpx2.Client(base_url=servers[-1].url, timeout=60, trust_env=False, verify=False)
        return SimpleNamespace(
            rig=backend.rig, url=servers[-1].url, client=client, chat=chat, sessions=backend.sessions, http=http
        )

    yield serve
    servers[-1].close()


@pytest.fixture
def shown(monkeypatch):
    """Gives the text of the last prompt that a reply was generated from."""
    prompts, extend = [], WorkingSet.extend

    def recorded(attended, new, sampling=None, **named):
        prompts.extend([[token for part in new for token in part.span.tokens.tolist()]] * bool(sampling))
        return extend(attended, new, sampling, **named)

    monkeypatch.setattr(WorkingSet, "extend", recorded)
    return lambda: tiny.tokenizer().decode(prompts[-1])
