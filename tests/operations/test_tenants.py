"""Every route and RPC with no key, a wrong key and another tenant's key."""

import json
import re

import grpc
import pytest
from google.protobuf import message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import evoke_dist
from evoke_client.errors import AccessError, ForbiddenError, NotFoundError
from evoke_dist.serving import server
from evoke_dist.serving.access import Access
from evoke_dist.transport import inspection_pb2 as pb
from evoke_dist.transport import wire
from evoke_dist.transport.channel import Channel
from evoke_dist.transport.ucx import Ucx
from tests import tiny
from tests.command import evoke
from tests.operations.site import BUDGET, FACT, KEYS, QUESTION, QUOTA_BYTES, SHORT, fetch, printed, remote
from tests.remains import kinds_in, secret
from tests.rig import until

PROMPT = {"inputs": tiny.text(300), "parameters": {"max_new_tokens": 2}}
CHAT = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 2, "budget": BUDGET}
ROUTES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": "Once", "max_tokens": 2},
    **dict.fromkeys(("/", "/generate", "/generate_stream", "/tokenize"), PROMPT),
    **dict.fromkeys(("/v1/messages", "/v1/messages/count_tokens"), CHAT),
    "/v1/calls/profile": None,
    "/v1/responses": {"input": QUESTION, "max_output_tokens": 16, "budget": BUDGET},
    **dict.fromkeys(("/v1/models", "/v1/models/{name}", "/v1/sessions", "/info", "/stores", "/metrics")),
    **dict.fromkeys(("/health", "/ready")),
    **dict.fromkeys(("/v1/responses/{id}", "/v1/sessions/{name}", "/v1/sessions/{name}/sources/{source}")),
}
METHODS = {method.name: method for service in pb.DESCRIPTOR.services_by_name.values() for method in service.methods}
FOR_ADMINS = {"GetCluster", "Verify", "ImportSession", "Drain", "Repair", "EraseTenant", "Backup", "Restore"}
WRONG = "not-one-of-the-keys"


@pytest.fixture(scope="module")
def acme(site):
    with evoke_dist.connect(site.nodes.address, tenant="acme") as client:
        client.session("plans", BUDGET).add(tiny.with_fact(1500, FACT), "notes")
        client.session("plans").ask(QUESTION, **SHORT)
        yield client


def call(stub, method, request):
    sent = iter([request]) if method.client_streaming else request
    return (
        list(stub.stream(method.name, sent, *[5] * isinstance(stub, Channel)))
        if method.server_streaming
        else stub.call(method.name, sent, 60)
    )


def request_for(method, tenant, key):
    request, session = message_factory.GetMessageClass(method.input_type)(), pb.SessionName(tenant=tenant, name="plans")
    fields = {"tenant": tenant, "name": "plans", "session": session, "source": "notes", "key": key, "last": 100}
    return type(request)(**{name: value for name, value in fields.items() if name in request.DESCRIPTOR.fields_by_name})


def test_these_are_all_the_routes(site):
    app = server._app(
        site.client._service.submit, Access(), {}, server.Listening()
    )._app._app  # inside the metrics and the guard
    app.openapi_url = "/openapi.json"
    assert set(app.openapi()["paths"]) == {*ROUTES, "/v1/calls/text", "/v1/calls/{name}"}  # test_clients.py has these


@pytest.mark.parametrize("path", ROUTES)
def test_a_route_takes_only_the_keys_that_it_should(site, path):
    url = site.url + re.sub("{.*?}", "absent", path)
    statuses = [fetch(url, key, ROUTES[path])[0] for key in (None, WRONG, KEYS["zenith"], KEYS["admin"])]
    special = {
        "/health": [200] * 4,
        "/ready": [200] * 4,
        "/stores": [401, 401, 403, 200],
        "/metrics": [401, 401, 403, 200],
    }
    known = 404 if path.startswith(("/v1/responses/", "/v1/sessions/")) else 200
    assert statuses == special.get(path, [401, 401, known, known])


@pytest.mark.parametrize("method", list(METHODS.values()), ids=list(METHODS))
def test_an_rpc_shows_a_stranger_nothing_and_lets_it_change_nothing(site, acme, method):
    owner = remote(site, KEYS["acme"])
    before = owner.call("ListBlocks", pb.BlocksRequest(session=owner.session("plans")))
    named, unnamed = (request_for(method, tenant, before.blocks[0].key) for tenant in ("acme", ""))
    for key in ("", WRONG):
        with pytest.raises(AccessError, match="API key"):
            call(remote(site, key), method, named)
    with pytest.raises(ForbiddenError):
        call(stranger := remote(site, KEYS["zenith"]), method, named)
    if method.name in ("ListSessions", "ListEvents"):
        assert "acme" not in str(call(stranger, method, unnamed))
        until(lambda: "acme" in str(call(owner, method, unnamed)))
    elif method.name == "EraseUser":
        assert not call(stranger, method, unnamed).sessions
    else:
        with pytest.raises(ForbiddenError if method.name in FOR_ADMINS else NotFoundError):
            call(stranger, method, unnamed)
    after = owner.call("ListBlocks", pb.BlocksRequest(session=owner.session("plans")))
    assert after == before


def test_a_blocks_key_is_of_no_use_to_another_tenant(site, acme):
    key = printed("inspect", "blocks", "--session", "plans", "--tenant", "acme")[0]["key"]
    assert printed("inspect", "block", key, "--api-key", KEYS["acme"])["key"] == key
    assert "no session has" in evoke("inspect", "block", key, "--api-key", KEYS["zenith"], status=2).stderr
    assert "not known" in evoke("inspect", "sessions", "--api-key", WRONG, status=1).stderr


def test_reflection_and_watching_need_a_key_and_a_health_check_does_not(site):
    channel = grpc.insecure_channel(site.address)
    health, reflection = health_pb2_grpc.HealthStub(channel), reflection_pb2_grpc.ServerReflectionStub(channel)
    assert health.Check(health_pb2.HealthCheckRequest()).status == health_pb2.HealthCheckResponse.SERVING
    for metadata in ([], [("authorization", f"Bearer {WRONG}")]):
        listing = reflection.ServerReflectionInfo(
            iter([reflection_pb2.ServerReflectionRequest(list_services="")]), metadata=metadata
        )
        for responses in (listing, health.Watch(health_pb2.HealthCheckRequest(), metadata=metadata)):
            assert responses.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("method", list(wire.SERVICE.methods), ids=lambda method: method.name)
def test_a_store_takes_no_request_without_the_clusters_secret(site, method):
    request = message_factory.GetMessageClass(method.input_type)()
    for key in ("", WRONG, KEYS["acme"]):
        channel = Channel(site.client.info().stores[0].address, key)
        with pytest.raises(AccessError, match="cluster's secret"):
            call(channel, method, b"" if method.input_type.name == "Block" else request)
        channel.close()


def test_ucx_needs_the_secret_too(site):
    pytest.importorskip("libucx")
    stores = json.loads(fetch(f"{site.url}/stores", KEYS["admin"])[1])
    address = next(iter(stores["addresses"].values()))
    Ucx(Channel(address, stores["secret"])).read([bytes(32)], print, 10)
    with pytest.raises(AccessError):
        Ucx(Channel(address, WRONG))


def test_tenants_share_no_session_no_kv_and_no_job(site, acme):
    def chat(tenant, body, **headers):
        return json.loads(fetch(f"{site.url}/v1/chat/completions", KEYS[tenant], body, **headers)[1])

    assert "4711" in str(chat("acme", CHAT, X_Evoke_Session="plans")["evoke"]["recalled"])
    assert chat("small", CHAT, X_Evoke_Session="plans")["usage"]["prompt_tokens"] < 60
    long = CHAT | {"messages": [{"role": "user", "content": tiny.text(1500, 3)}]}
    prefilled = [chat(tenant, long)["evoke"]["prefilled_tokens"] for tenant in ("acme", "acme", "zenith")]
    assert prefilled[1] < 300 and min(prefilled[::2]) > 1400

    job = acme.submit("A private text.", "Well?", max_tokens=2)
    assert job.wait(60).state == "done" and site.client.jobs() == []
    for attempt in ("status", "results", "cancel", "delete"):
        with pytest.raises(NotFoundError):
            getattr(site.client.job(job.id), attempt)()
    assert len(job.results()) == 1


def test_a_quota_refuses_what_would_pass_it_until_a_session_is_deleted(site):
    def send(name, tokens):
        body = CHAT | {"messages": [{"role": "user", "content": tiny.text(tokens, 4)}]}
        return fetch(f"{site.url}/v1/chat/completions", KEYS["small"], body, X_Evoke_Session=name)

    assert send("first", 550)[0] == 200
    status, text, _ = send("second", 550)
    assert status == 429 and re.search("quota of 976.6 KiB.*delete a session", text)
    (small,) = [each for each in printed("inspect", "cluster")["tenants"] if each["name"] == "small"]
    own = printed("inspect", "sessions", "--api-key", KEYS["small"])
    assert small["stored_bytes"] == pytest.approx(sum(each["stored_bytes"] for each in own), abs=len(own))
    assert QUOTA_BYTES / 2 < small["stored_bytes"] < small["quota_bytes"] == QUOTA_BYTES
    evoke("admin", "delete", "first", "--api-key", KEYS["small"], status=0)
    assert send("second", 550)[0] == 200


def test_an_admin_erases_a_user_and_then_a_tenant_and_nobody_else(site, acme):
    def send(number, tenant, user, **headers):
        body = CHAT | {"messages": [{"role": "user", "content": secret(number, 20)}], "user": user}
        return json.loads(fetch(f"{site.url}/v1/chat/completions", KEYS[tenant], body, **headers)[1])["evoke"]

    def in_files(*numbers):
        return kinds_in(site.data, {number: [secret(number, 4)[:-1].encode()] for number in numbers})

    first = send(1, "zenith", "harriet")
    send(2, "zenith", "harriet", X_Evoke_Session="shared")
    send(3, "zenith", "omar", X_Evoke_Session="shared")
    others = send(4, "zenith", "omar"), send(5, "acme", "harriet")
    with evoke_dist.connect(site.nodes.address, tenant="zenith") as client:
        client.submit(secret(6, 20), secret(6, 4), max_tokens=2).wait(120)
        assert in_files(1, 2, 3, 4, 5, 6) == {1, 2, 3, 4, 5, 6}
        erased = printed("admin", "erase-user", "harriet", "--tenant", "zenith")
        assert (erased["sessions"], erased["is_pending"]) == (2, False)
        assert others[0]["session"] in client.sessions() and not {first["session"], "shared"} & {*client.sessions()}
        until(lambda: in_files(1, 2, 3, 4, 6) == {4, 6}, 30)
        assert send(1, "zenith", "omar")["prefilled_tokens"] > first["prefilled_tokens"] - 32
        assert "1 job" in evoke("admin", "erase-tenant", "zenith", status=0).stdout
        assert client.sessions() == client.jobs() == []
    until(lambda: in_files(1, 4, 5, 6) == {5}, 30)
    tenants = {each["name"]: each for each in printed("inspect", "cluster")["tenants"]}
    assert not tenants.get("zenith", {}).get("cold_bytes") and others[1]["session"] in acme.sessions()


def test_rays_own_token_is_still_needed(site, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "another")
    assert "cannot connect to Ray" in evoke("jobs", "--address", site.nodes.address, status=1).stderr
