"""HTTP callers find, list and erase their conversations."""

import json

import pytest

from evoke_client.errors import UnavailableError
from evoke_dist.api import internal
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.serving.running import Defaults
from tests.remains import KINDS, kinds_in, secret, traces
from tests.rig import until
from tests.serving.conftest import Direct
from tests.serving.test_openai import said

BODIES = {
    "/v1/chat/completions": {"messages": said("Hello."), "max_tokens": 2},
    "/v1/messages": {"messages": said("Hello."), "max_tokens": 2},
    "/v1/responses": {"input": "Hello.", "max_output_tokens": 2},
}


def named_sessions(response):
    """The session of each event that names one. A reply that is not streamed counts as one event."""
    lines = [line.removeprefix("data: ") for line in response.text.splitlines()]
    events = [json.loads(line) for line in lines if line.startswith("{")]
    holders = [event.get("message") or event.get("response") or event for event in events]
    return [holder["evoke"]["session"] for holder in holders if "evoke" in holder]


@pytest.mark.parametrize("stream", [False, True])
def test_each_reply_names_its_session(serve, stream):
    served = serve()
    for path, body in BODIES.items():
        before = set(served.sessions())
        names = named_sessions(served.http.post(path, json=body | {"stream": stream}))
        assert set(names) == set(served.sessions()) - before and len(names) >= 1 + stream
        named = served.http.post(path, json=body | {"stream": stream}, headers={"X-Evoke-Session": "mine"})
        assert set(named_sessions(named)) == {"mine"}


def respond(served, text, previous=None, **fields):
    body = {"input": text, "max_output_tokens": 4, "previous_response_id": previous and previous["id"]}
    return served.http.post("/v1/responses", json=body | fields).json()


def traces_of(served, response, text):
    served.rig.engine.store.flush()
    served.rig.store.tiers.flush()
    return traces(served.rig.pool, response["evoke"]["session"], lambda message: message.text == text)


def left_after_a_stop(served, folder, sought):
    served.rig.close()
    return kinds_in(folder, sought)


def test_a_conversation_and_its_fork_are_listed_and_each_is_erased_by_its_name(serve, tmp_path, monkeypatch):
    served = serve()
    first = respond(served, secret(1), user="harriet")
    respond(served, "Go on.", first)
    fork = respond(served, "Otherwise.", first)
    names = sorted(each["evoke"]["session"] for each in (first, fork))
    listed = served.http.get("/v1/sessions").json()["data"]
    assert listed == [{"object": "session", "name": name, "automatic": True} for name in names]
    assert all(Transcript.replayed(served.rig.pool.peek_log("default", name)).users == {"harriet"} for name in names)
    sought = traces_of(served, first, secret(1))
    assert kinds_in(tmp_path, sought) == KINDS
    monkeypatch.delattr(Direct, "sessions")  # only the list may need all names
    for gone in (first, fork):
        path = f"/v1/sessions/{gone['evoke']['session']}"
        assert served.http.get(path).json()["turns"] and served.http.delete(path).json()["deleted"]
        after = served.http.get(path), served.http.delete(path), served.http.get(f"/v1/responses/{gone['id']}")
        assert [each.status_code for each in after] == [404] * 3
        if gone is first:
            assert respond(served, "More.", fork)["evoke"]["prefilled_tokens"] < 30
    assert left_after_a_stop(served, tmp_path, sought) == set()


def test_deleting_a_stored_response_erases_its_turns_unless_a_later_one_builds_on_them(serve, tmp_path):
    served = serve()
    first = respond(served, secret(1))
    second = respond(served, secret(2), first)
    third = respond(served, secret(3), second)
    sought = [traces_of(served, third, secret(number)) for number in (1, 2, 3)]
    for gone in (first, third):
        assert served.http.delete(f"/v1/responses/{gone['id']}").json()["deleted"]
    assert [left_after_a_stop(served, tmp_path, each) for each in sought] == [KINDS, KINDS, set()]
    served = serve()
    fourth = respond(served, "More.", second)
    assert (
        fourth["usage"]["input_tokens"] > second["usage"]["input_tokens"] and fourth["evoke"]["prefilled_tokens"] < 30
    )
    for gone in (fourth, second):
        served.http.delete(f"/v1/responses/{gone['id']}")
    assert served.sessions() == [] and not any(left_after_a_stop(served, tmp_path, each) for each in sought)


def test_an_expiry_erases_a_conversation_and_is_tried_again_if_it_fails(serve, tmp_path, monkeypatch):
    def submit(backend, call, *others, submit=Direct.submit):
        if isinstance(call, internal.Erase) and not may_expire:
            failed.append(call)
            raise UnavailableError("no engine is running")
        return submit(backend, call, *others)

    may_expire, failed = False, []
    monkeypatch.setattr(Direct, "submit", submit)
    served = serve(idle_seconds=0.2)
    sought = traces_of(served, respond(served, secret(1)), secret(1))
    assert kinds_in(tmp_path, sought) == KINDS
    may_expire = until(lambda: failed)
    until(lambda: not served.sessions(), 20)
    assert left_after_a_stop(served, tmp_path, sought) == set()


def test_a_refused_request_leaves_no_session(serve):
    served = serve(defaults=Defaults(256))
    chat = {"messages": said(secret(1, 400)), "max_tokens": 2, "policy": "full"}
    refused = [
        served.http.post("/v1/chat/completions", json=chat),
        served.http.post("/v1/messages", json=chat, headers={"X-Evoke-Session": "named"}),
        served.http.put("/v1/sessions/put/sources/notes.txt?pinned=true", content=secret(1)),
        served.http.delete("/v1/sessions/other/sources/notes.txt"),
    ]
    assert [each.status_code for each in refused] == [400, 400, 400, 404] and served.sessions() == []
