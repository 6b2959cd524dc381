"""A real HTTP server on a real engine and store, all in the test's process so that it can script the model."""

from types import SimpleNamespace

import httpx2
import openai
import pytest

from evoke_dist.engine.scheduler.request import RequestInfo
from evoke_dist.serving.access import Access
from evoke_dist.serving.server import HttpServer, Listening
from evoke_dist.store import survey
from evoke_dist.transport import store_pb2 as pb


class Direct:
    """Stands between server and engine in place of the Ray actors. tests/serving/test_serve.py goes through those."""

    def __init__(self, rig):
        self.rig, self.access, self.readiness = rig, Access, lambda: None

    def submit(self, call, emit=None, request_id=None):
        return self.rig.engine.submit(call, emit or (lambda _: None), request_id and RequestInfo(request_id))

    def metrics(self):
        return b""

    def info(self):
        return SimpleNamespace(engines=[self.rig.info()])

    def sessions(self, tenant=None):
        return [header.log.name for header in survey.live_logs(self.rig.pool.members)]

    def has_session(self, tenant, name):
        return survey.has_log(self.rig.pool.members, pb.LogName(tenant=tenant, name=name))

    def routed_sessions(self, tenant, folder):
        return []


@pytest.fixture
def serve(start):
    """Starts a server, after closing the last."""
    servers = []

    def serve(*model, hot_bytes=None, access=None, **listening):
        if servers:
            servers[-1].close()
        backend = Direct(start(*model, hot_bytes=hot_bytes))
        backend.access = lambda: access or Access()
        servers.append(HttpServer(backend, Listening(port=0, **listening)))
        client = openai.OpenAI(base_url=f"{servers[-1].url}/v1", api_key="unused", max_retries=0)

        def chat(messages, max_tokens=6, extra=None, **named):
            return client.chat.completions.create(
                model="any", messages=messages, max_tokens=max_tokens, extra_body=extra, **named
            )

        http = httpx2.Client(base_url=servers[-1].url, timeout=60, trust_env=False)
        return SimpleNamespace(
            rig=backend.rig, url=servers[-1].url, client=client, chat=chat, sessions=backend.sessions, http=http
        )

    yield serve
    servers[-1].close()
