"""A real HTTP server on a real engine and store, all in the test's process so that it can script the model."""

import queue
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest

from evoke_dist.engine.scheduler.call import Call
from evoke_dist.serving.access import Access
from evoke_dist.serving.server import HttpServer, Listening
from evoke_dist.store import survey


class Direct:
    """What the Ray actors do between server and engine. tests/serving/test_serve.py goes through them."""

    def __init__(self, rig):
        self.rig = rig

    def ask_router(self, method, *_):
        names = [header.log.name for header in survey.live_logs(self.rig.pool.members)]
        return {
            "sessions": names,
            "info": SimpleNamespace(engines=[self.rig.engine.info()]),
            "readiness": None,
            "access": Access(),
        }[method]

    def call(self, method, *arguments):
        return getattr(self.rig.engine, method)(*arguments, Call())

    def stream(self, method, *arguments, request_id, stopping):
        events = queue.SimpleQueue()
        with ThreadPoolExecutor(1) as threads:
            done = threads.submit(
                getattr(self.rig.engine, method), *arguments, Call(events.put, request_id, cancelled=stopping)
            )
            done.add_done_callback(lambda _: events.put(None))
            yield from iter(events.get, None)
            return done.result()


@pytest.fixture
def serve(start):
    """Starts a server, after closing the last."""
    servers = []

    def serve(*model, **listening):
        if servers:
            servers[-1].close()
        backend = Direct(start(*model))
        servers.append(HttpServer(backend, Listening(port=0, **listening)))
        client = openai.OpenAI(base_url=f"{servers[-1].url}/v1", api_key="unused", max_retries=0)

        def chat(messages, max_tokens=6, extra=None, **named):
            return client.chat.completions.create(
                model="any", messages=messages, max_tokens=max_tokens, extra_body=extra, **named
            )

        sessions = lambda: backend.ask_router("sessions")  # noqa: E731
        return SimpleNamespace(rig=backend.rig, url=servers[-1].url, client=client, chat=chat, sessions=sessions)

    yield serve
    servers[-1].close()
