"""What proxies, browsers and retry logic need."""

from evoke_client.api import limits
from evoke_dist.config import load_settings
from evoke_dist.serving import streams
from evoke_dist.serving.access import Access
from tests import tiny
from tests.rig import until
from tests.serving.test_openai import said

CHAT, KEY = {"messages": said("Hello."), "max_tokens": 2}, "a-key-of-sixteen-characters"


def test_a_stream_that_waits_gets_its_headers_and_comments_and_then_its_reply_or_error(serve, monkeypatch):
    monkeypatch.setattr(streams, "_REFUSAL_SECONDS", 0.05)
    monkeypatch.setattr(streams, "_KEEP_ALIVE_SECONDS", 0.05)
    served, named = serve(), {"X-Evoke-Session": "s"}
    for path, more, last in (
        ("chat/completions", {}, "data: [DONE]"),
        ("messages", {}, 'data: {"type": "message_stop"}'),
        ("messages", {"budget": 10}, 'data: {"type": "error", "error": {"type": "invalid_request_error"'),
    ):
        holder = served.rig.session().start_asking("Go on.", 10**7, remember=False)
        until(lambda: served.rig.info().leases)
        with served.http.stream("POST", f"/v1/{path}", json=CHAT | more | {"stream": True}, headers=named) as response:
            lines = filter(None, response.iter_lines())
            assert response.status_code == 200 and [next(lines), next(lines)] == [": keep-alive"] * 2
            holder.close()
            assert list(lines)[-1].startswith(last)


def test_cors_is_off_until_origins_are_set_and_a_preflight_needs_no_key(serve):
    asking = {"Origin": "http://localhost:3000", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in serve().http.options("/v1/messages", headers=asking).headers
    origins = load_settings(cors_origins="http://LocalHost:3000/, https://example.org").cors_origins
    http = serve(access=Access.for_admin(KEY), cors_origins=origins).http
    allowed = http.options("/v1/messages", headers=asking | {"Access-Control-Request-Headers": "x-api-key"})
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, asking["Origin"])
    assert http.options("/v1/messages", headers=asking | {"Origin": "http://other"}).status_code == 400
    refused = http.post("/v1/messages", json=CHAT, headers={"Origin": asking["Origin"], "x-api-key": "wrong"})
    assert (
        refused.json()["error"]["type"] == "authentication_error" and "access-control-allow-origin" in refused.headers
    )
    assert http.post("/v1/messages", json=CHAT, headers={"x-api-key": KEY}).status_code == 200


def test_a_server_without_keys_refuses_other_hosts_and_web_pages_on_every_route(serve):
    served = serve(cors_origins=("http://localhost:3000",))
    http, port = served.http, served.url.rpartition(":")[2]
    hosts = ["shop.example", f"shop.example:{port}", "localhost.shop.example", "127.0.0.1.shop.example", "[", ""]
    origins = ["http://shop.example", "null", "http://localhost:3001"]
    for headers in [{"Host": host} for host in hosts] + [{"Origin": origin} for origin in origins]:
        for path in ("/stores", "/v1/sessions", "/metrics", "/health", "/unknown"):
            assert http.get(path, headers=headers).status_code == 403, (headers, path)
        assert http.post("/v1/chat/completions", json=CHAT, headers=headers).status_code == 403
        assert http.put("/v1/sessions/s/sources/a", content="Text.", headers=headers).status_code == 403
    assert served.sessions() == []
    for host in ("localhost", f"LocalHost:{port}", f"127.0.0.1:{port}", "[::1]:9"):
        assert http.get("/v1/sessions", headers={"Host": host}).is_success
    for origin in ("http://localhost:3000", served.url):
        assert http.get("/v1/sessions", headers={"Origin": origin}).is_success
    proxied = {"Host": "shop.example", "Origin": "http://shop.example", "x-api-key": KEY}
    assert serve(access=Access.for_admin(KEY)).http.get("/v1/sessions", headers=proxied).is_success


def test_errors_have_the_codes_that_clients_act_on(serve, monkeypatch):
    http, long = serve().http, {"messages": said(tiny.text(3000)), "policy": "full", "stream": True}
    assert http.post("/v1/chat/completions", json=long).json()["error"]["code"] == "context_length_exceeded"
    assert http.post("/v1/messages", json=long).json()["error"]["message"].startswith("prompt is too long")
    assert http.post("/v1/chat/completions", json=CHAT | {"budget": 10}).json()["error"]["code"] is None
    monkeypatch.setattr(limits, "QUEUED_REQUESTS", 0)
    assert http.post("/generate", json={"inputs": "Hi"}).json()["error_type"] == "overloaded"
    assert http.post("/v1/chat/completions", json=CHAT).json()["error"]["code"] == "rate_limit_exceeded"
    assert http.post("/v1/messages", json=CHAT).json()["error"]["type"] == "rate_limit_error"


def test_an_unknown_field_is_ignored_and_logged_once(serve, caplog):
    http = serve().http
    for _ in range(2):
        assert http.post("/v1/chat/completions", json=CHAT | {"chat_mood": 1}).is_success
    assert sum("'chat_mood'" in message for message in caplog.messages) == 1
