"""Documents over HTTP: as a session's sources, and as files in messages."""

import base64
import json
import time
from concurrent.futures import CancelledError
from http.client import HTTPConnection

import pytest

from evoke_dist.documents import bounded
from evoke_dist.sandbox import Bounds
from tests import tiny
from tests.documents import samples
from tests.serving.test_openai import FACT, QUESTION, prefilled, said

NOTES = f"# Zoo\n\n{tiny.text(700)}\n\n## Keepers\n\n{FACT}\n\n## Other\n\n{tiny.text(700, 1)}\n"


def cited(response):
    return {
        (block["name"], block["section"], block["page"])
        for block in response["evoke"]["recalled"]
        if "4711" in block["text"]
    }


def test_a_sessions_sources_are_put_asked_about_listed_and_deleted(serve):
    served, path = serve(), "/v1/sessions/a%2Fb"
    http, named = served.http, {"X-Evoke-Session": "a/b"}
    put = http.put(f"{path}/sources/src/sources/caf%C3%A9.md", content=NOTES.replace("\n", "\r\n").encode("utf-16"))
    assert put.json()["tokens"] > 1200
    assert http.put(f"{path}/sources/src/sources/caf%C3%A9.md", content=NOTES).json()["prefilled_tokens"] == 0
    http.put(f"{path}/sources/rules.txt?pinned=true&encoding=cp1251", content="\u0414\u0430".encode("cp1251"))
    served.chat(said("An unnamed one."))
    answer = http.post("/v1/messages", json={"messages": said(QUESTION), "max_tokens": 2, "budget": 512}, headers=named)
    assert cited(answer.json()) == {("src/sources/caf\u00e9.md", "Zoo > Keepers", None)}
    assert [each.text for each in served.rig.session("a/b").inner.transcript.pinned] == ["\u0414\u0430"]
    assert [each["name"] for each in http.get("/v1/sessions").json()["data"] if not each["automatic"]] == ["a/b"]
    assert http.delete(f"{path}/sources/rules.txt").json()["deleted"]
    assert http.get(path).json()["sources"] == ["src/sources/caf\u00e9.md"]
    for response, status, cause in (
        (http.delete(f"{path}/sources/rules.txt"), 404, "no source named"),
        (http.delete(f"{path}/sources/"), 400, "name is empty"),
        (http.get("/v1/sessions/other"), 404, "no session named"),
        (http.put("/v1/sessions/other/sources/x.bin", content=bytes(range(256))), 400, "x.bin"),
        (http.put("/v1/sessions/other/sources/x.txt", content=b""), 400, "is empty"),
        (http.put("/v1/sessions/other/sources/x.txt", files={"file": b"Text."}), 400, "not a form"),
    ):
        assert response.status_code == status and cause in response.json()["error"]["message"]
    assert http.delete(path).json()["deleted"] and "a/b" not in served.sessions()


def test_a_file_in_a_message_is_cited_in_every_dialect_and_read_once(serve):
    served, options = serve(), {"budget": 512, "max_tokens": 2}
    lines = [[(10, f"Crate {page}-{number} weighs {number * 7} kilos.") for number in range(40)] for page in (1, 3)]
    data = base64.b64encode(samples.pdf(lines[0], [(10, FACT)], lines[1])).decode()
    url, question = f"data:application/pdf;base64,{data}", {"type": "text", "text": QUESTION}
    messages = said([question, {"type": "file", "file": {"filename": "zoo.pdf", "file_data": url}}])
    first = served.chat(messages, 2, {"budget": 512})
    assert {(name, page) for name, _, page in cited(first.model_dump())} == {("zoo.pdf", 2)}
    assert prefilled(served.chat([*messages, first.choices[0].message, *said("And?")], 2, {"budget": 512})) < 60
    parts = [{"type": "input_file", "filename": "zoo.pdf", "file_data": url}, question | {"type": "input_text"}]
    response = served.http.post("/v1/responses", json={"input": said(parts), "budget": 512, "max_output_tokens": 2})
    source = {"type": "base64", "media_type": "application/pdf", "data": data}
    blocks = [{"type": "document", "title": "zoo", "source": source}, question]
    message = served.http.post("/v1/messages", json={"messages": said(blocks)} | options).json()
    assert (
        cited(response.json()) == cited(message) == cited(first.model_dump()) and message["usage"]["input_tokens"] < 60
    )
    blocks[0] = {"type": "document", "title": "zoo.md", "source": {"type": "text", "data": NOTES}}
    message = served.http.post("/v1/messages", json={"messages": said(blocks)} | options).json()
    assert cited(message) == {("zoo.md", "Zoo > Keepers", None)}
    assert all(each["automatic"] for each in served.http.get("/v1/sessions").json()["data"])


@pytest.mark.parametrize("in_message", [False, True])
def test_a_slow_file_delays_no_other_and_its_reading_ends_when_its_client_leaves(serve, monkeypatch, in_message):
    served = serve()
    readings = []
    decode = bounded.decode
    monkeypatch.setattr(bounded, "_bounds", lambda _: Bounds(512 << 20, 200))
    monkeypatch.setattr(bounded, "decode", lambda *given: readings.append(decode(*given)) or readings[-1])
    slow = samples.strokes(300_000, 2000)
    client = HTTPConnection(served.http.base_url.host, served.http.base_url.port)
    if in_message:
        part = {"type": "file", "file": {"filename": "a.pdf", "file_data": base64.b64encode(slow).decode()}}
        body = json.dumps({"messages": said([part])})
        client.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
    else:
        client.request("PUT", "/v1/sessions/slow/sources/a.pdf", slow)
    while not readings:
        time.sleep(0.01)
    assert served.http.put("/v1/sessions/quick/sources/b.pdf", content=samples.pdf([(10, FACT)])).json()["tokens"]
    assert not readings[0].done()
    client.close()
    with pytest.raises(CancelledError):
        readings[0].result(30)
    assert [each["name"] for each in served.http.get("/v1/sessions").json()["data"]] == ["quick"]
