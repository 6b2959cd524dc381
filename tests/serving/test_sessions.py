"""HTTP callers find, list and erase their conversations."""

import json

import pytest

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
