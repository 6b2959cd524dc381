"""The HTTP transport's retries, cancellation and refusals. tests/operations/test_clients.py compares it with Ray."""

import asyncio
import contextlib
import socket
import socketserver
import threading

import pytest

import evoke_client
from evoke_client import AsyncClient, InputError
from evoke_client.api import calls
from evoke_client.api.requests import Question, SessionOptions
from evoke_dist.serving.running import Defaults
from tests import tiny
from tests.rig import until

ENDLESS = {"max_tokens": 10**6, "ignore_eos": True}


@contextlib.contextmanager
def cutting_proxy(url, marks):
    """For each of `marks` in turn, it drops the connection in place of the first part of an answer that has it."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as server:
                threading.Thread(target=self.forward, args=(server,), daemon=True).start()
                while data := server.recv(1 << 16):
                    if marks and marks[0] in data:
                        self.request.sendall(data[: data.index(marks.pop(0))])
                        break
                    self.request.sendall(data)

        def forward(self, server):
            with contextlib.suppress(OSError):
                while data := self.request.recv(1 << 16):
                    server.sendall(data)
                server.shutdown(socket.SHUT_RDWR)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_address[1]}"
        proxy.shutdown()


def test_a_call_whose_answer_is_lost_is_applied_once_and_its_stream_repeats_nothing(served):
    marks, sampled = [], {"temperature": 1.0, "ignore_eos": True}
    with cutting_proxy(served.url, marks) as url, evoke_client.connect(url) as client:
        session = client.session("s")
        marks.append(b'{"result"')
        added = session.add("A text without a name.")
        assert not marks and added.context_tokens == session.info().context_tokens
        marks.append(b'{"result"')
        session.ask("Why?", 4, **sampled)
        stream = session.stream("And then?", 300, **sampled)
        pieces = [next(stream)]
        marks += [b'{"text"', b'{"result"']
        pieces += stream
        assert b'{"text"' not in marks and "".join(pieces) == stream.reply.text and session.info().turns == 2


@pytest.mark.parametrize("how", ["ask", "reading", "between pieces", "dropped", "closed"])
def test_cancelling_a_task_or_leaving_a_stream_cancels_the_turn(served, how):
    kept = []

    async def work(session):
        if how == "ask":
            await session.ask("Why?", **ENDLESS)
        stream = session.stream("Why?", **ENDLESS)
        if how != "dropped":
            kept.append(stream)
        async for _ in stream:
            if how == "between pieces":
                await asyncio.Event().wait()
            elif how == "closed":
                await stream.aclose()
            elif how == "dropped":
                break

    async def main():
        async with AsyncClient(served.url) as client:
            session = await client.session("s")
            task = asyncio.create_task(work(session))
            if how not in ("dropped", "closed"):
                await asyncio.to_thread(until, lambda: served.rig.info().leases)
                task.cancel()
            await asyncio.wait([task])
            assert (await session.info()).turns == 0  # it waits for the session's lock

    asyncio.run(main())
    assert served.rig.info().counters["requests/cancelled"] == 1


def test_200_streams_at_once_start_no_thread_in_the_client(served, monkeypatch):
    starters, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda it: starters.append(threading.current_thread()) or start(it))

    async def read(client, number):
        stream = (await client.session(f"s{number}", 256)).stream("Why?", 3, remember=False, ignore_eos=True)
        return "".join([piece async for piece in stream]), stream.reply.text

    async def main():
        async with AsyncClient(served.url) as client:
            return await asyncio.gather(*(read(client, number) for number in range(200)))

    texts = asyncio.run(main())
    assert len({text for pair in texts for text in pair}) == 1
    assert threading.current_thread() not in starters


def test_a_progress_callback_runs_on_the_callers_thread_and_its_error_cancels_the_call(served):
    def stop(_):
        assert threading.current_thread() is threading.main_thread() and client.sessions() == ["s"]
        raise KeyboardInterrupt

    with evoke_client.connect(served.url + "/v1/") as client:
        session = client.session("s", 256)
        with pytest.raises(KeyboardInterrupt):
            session.add(tiny.text(30_000), "long", progress=stop)
        assert session.info().sources == []
    with pytest.raises(evoke_client.EvokeError, match="closed"):
        session.info()


def test_a_new_session_gets_the_servers_defaults_and_a_stored_one_keeps_its_own(serve):
    served = serve(defaults=Defaults(300, "streaming"))
    served.rig.session("old", budget=500)
    with evoke_client.connect(served.url) as client:
        infos = [client.session(*given).info() for given in (["old"], ["new"], ["own", 400])]
    assert [(each.budget, each.policy) for each in infos] == [(500, "evoke"), (300, "streaming"), (400, "streaming")]


def test_a_raw_prompt_that_asks_to_be_remembered_is_refused():
    with pytest.raises(InputError, match="set remember to false"):
        calls.Complete(SessionOptions("s"), Question("Once", remember=True))


def test_a_wrong_address_fails_at_once(served):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(evoke_client.UnavailableError, match="nothing answers at"):
            evoke_client.connect(f"http://127.0.0.1:{unused.getsockname()[1]}")
    with pytest.raises(evoke_client.EvokeError, match="answered 404"):
        evoke_client.connect(f"{served.url}/elsewhere")
    with pytest.raises(InputError, match="not an address such as"):
        evoke_client.connect("ray://127.0.0.1:10001")


def test_the_server_takes_only_a_clients_calls_and_names_what_is_wrong_with_one(served):
    named = {"options": {"name": "s"}}
    for name, body, status, cause in [
        ("Evict", named | {"source": None}, 404, "does not know the call 'Evict'"),
        ("Open", [], 400, "Open must be of type Open"),
        ("Open", {}, 400, "lacks the field 'options'"),
        ("Open", {"options": {"name": "s", "budget": "many"}}, 400, "Open.options.budget must be of type int"),
        ("Open", {"options": {"name": "s", "policy": "os:getcwd"}}, 400, "unknown policy"),
        ("Ask", named | {"question": {"text": "Why?", "top_q": 1}}, 400, "'top_q', which this server does not know"),
        ("Ask", named | {"question": {"text": "Why?", "logit_bias": [[1]]}}, 400, "logit_bias must be of type tuple"),
        ("Ask", named | {"question": {"text": "Why?", "top_p": 2}}, 400, "top_p must be a number from 0 to 1"),
        ("ListSessions", {"tenant": ""}, 400, "a tenant's name"),
    ]:
        response = served.http.post(f"/v1/calls/{name}", json=body)
        assert response.status_code == status and cause in response.json()["error"]["message"]
    assert served.sessions() == []
    declared = {name for name, kind in vars(calls).items() if isinstance(kind, type) and issubclass(kind, calls.Call)}
    assert {name for name in declared if not name.endswith("Call")} == calls.BY_NAME.keys()
