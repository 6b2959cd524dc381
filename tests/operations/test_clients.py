"""The same programs over Ray, over HTTP and async, on a real service. Each way has a tenant of its own."""

import asyncio
import dataclasses
import inspect
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

import evoke_client
import evoke_dist
from evoke_client import AsyncClient, EvokeError, ForbiddenError, NotFoundError
from evoke_client.api import calls, wire
from evoke_client.api.jobs import JobSpec
from evoke_client.api.requests import Addition, Question, SessionOptions
from tests import tiny
from tests.command import evoke
from tests.documents.samples import pdf
from tests.operations.site import BUDGET, FACT, KEYS, QUESTION, SHORT, fetch, write_keys

VARYING = {"engine", "tier", "submitted", "id", "hot_tokens", "peak_hot_tokens", "prefetched_tokens", "restored_tokens"}


@pytest.fixture(scope="module")
def site(tmp_path_factory, tiny_model, tiny_embedder):
    folder = tmp_path_factory.mktemp("clients")
    settings = {"embedder": tiny_embedder, "keys_file": write_keys(folder), "tenant": "over-ray"}
    with evoke_dist.connect(model=tiny_model, data_dir=folder / "data", **settings) as client:
        yield SimpleNamespace(client=client, url=client.serve(port=0).url)


async def got(result):
    return await result if inspect.isawaitable(result) else result


async def pieces(stream):
    return [piece async for piece in stream] if isinstance(stream, evoke_client.AsyncStream) else list(stream)


async def conversation(client):
    session, steps = await got(client.session("talk", BUDGET, system="Be brief.")), []
    yield await got(session.add(tiny.with_fact(1500, FACT), "notes \u00e9\U0001f993", progress=steps.append))
    yield steps[-1]
    yield await got(session.add("Hello.", role="user"))
    reply = await got(session.ask(QUESTION, **SHORT))
    assert any("4711" in block.text for block in reply.recalled)
    yield reply
    yield await got(session.ask("Why?", 4, n=2, logprobs=2, temperature=0.7, seed=5, logit_bias={7: -3}, stop="zz"))
    yield await got(session.ask("Why?", 20, remember=False, schema={"enum": ["a", "b"]}))
    stream = session.stream(QUESTION, **SHORT)
    assert "".join(await pieces(stream)) == stream.reply.text
    yield stream.reply
    for call in (session.prefetch, session.recall, session.remove):
        yield await got(call("notes \u00e9\U0001f993"))
    yield await got(session.release())
    yield await got(session.info())
    assert "talk" in await got(client.sessions())
    yield await got(session.delete())
    assert "talk" not in await got(client.sessions())


async def files(client):
    Path("d").mkdir(exist_ok=True)
    Path("d/a.md").write_text("# Rent\n\nIt is due on Monday.")
    Path("d/b.pdf").write_bytes(pdf([(10, "The second note.")]))
    Path("d/c.txt").write_bytes("Das Gepäck ist größer als früher, aber schön.".encode("cp1252"))
    Path("d/broken.pdf").write_bytes(b"%PDF-1.4 and no more")
    Path("d/.env").write_text("SECRET=1")
    session = await got(client.session("files", BUDGET))
    yield await got(session.add_file("d"))
    Path("d/a.md").unlink()
    yield await got(session.add_file("d"))
    assert list(await got(session.files())) == ["d/b.pdf", "d/c.txt"]
    yield await got(session.files())


async def raw_prompts(client):
    yield await got(client.complete("Once upon", 3, echo=True, logprobs=1))
    yield await got(client.complete([[5, 6], [7, 8]], 3))


async def jobs(client):
    job = await got(client.submit({"notes": tiny.with_fact(900, FACT)}, [QUESTION], name="j", budget=BUDGET, **SHORT))
    status = await got(job.wait(120))
    assert status.state == "done"
    yield status
    yield await got(job.results())
    endless = await got(client.submit(questions="Why?", budget=BUDGET, max_tokens=10**6, ignore_eos=True))
    yield await got(endless.cancel())
    yield await got(client.jobs())
    for each in (job, endless):
        yield await got(client.job(each.id).delete())
    yield await got(client.jobs())


async def mistakes(client):
    session, gone = await got(client.session("fine", BUDGET)), await got(client.session("gone"))
    await got(gone.delete())
    Path("broken.pdf").write_bytes(b"%PDF-1.4 and no more")
    for mistake in [
        lambda: client.session("bad", codec="zip"),
        lambda: client.session("bad", policy="evoke(colour=1)"),
        lambda: client.session("bad", budget=10**7),
        lambda: client.submit("Text.", "Why?", policy="h2o(colour=1)"),
        lambda: client.submit("Text."),
        lambda: client.job("absent").results(),
        lambda: client.complete([10**6]),
        lambda: session.add(tiny.text(900), pinned=True),
        lambda: session.add("\udc80"),
        lambda: session.add_file("broken.pdf"),
        lambda: session.add_file("absent.md"),
        lambda: session.remove("absent \udc80"),
        lambda: session.remove(7),
        lambda: session.ask("Why?", top_p=2),
        lambda: session.ask("Why?", regex="("),
        lambda: pieces(session.stream("Why?", sources="absent")),
        gone.info,
    ]:
        with pytest.raises(EvokeError) as caught:
            await got(mistake())
        yield type(caught.value), str(caught.value)


def steady(value):
    """Without what depends on timing or on the engine that was chosen."""
    if dataclasses.is_dataclass(value):
        return type(value), steady(vars(value))
    if isinstance(value, dict):
        is_token = "utf8" in value
        kept = (name for name in value if is_token or not (name in VARYING or name.endswith("_seconds")))
        return {name: steady(value[name]) for name in kept}
    return type(value)(map(steady, value)) if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("program", [conversation, files, raw_prompts, jobs, mistakes])
def test_a_program_gets_the_same_results_and_errors_over_ray_over_http_and_async(site, program, tmp_path, monkeypatch):
    async def run(client):
        return [steady(each) async for each in program(client)]

    async def run_async():
        async with AsyncClient(site.url, KEYS["zenith"]) as client:
            return await run(client)

    monkeypatch.chdir(tmp_path)
    over_ray = asyncio.run(run(site.client))
    with evoke_dist.connect(site.url, api_key=KEYS["acme"]) as client:
        assert asyncio.run(run(client)) == over_ray
    assert asyncio.run(run_async()) == over_ray


def test_a_tenants_key_reaches_nothing_of_anothers(site):
    options = SessionOptions("private", tenant="acme")
    with evoke_client.connect(site.url, KEYS["acme"]) as owner, evoke_client.connect(site.url, KEYS["zenith"]) as other:
        owner.session("private", BUDGET).add(FACT, "notes")
        job = owner.submit(FACT, QUESTION, budget=BUDGET, **SHORT)
        job.wait(120)
        spec = JobSpec("j", None, options, True, (), (Question("Why?"),))
        values = {"options": options, "tenant": "acme", "name": "private", "id": job.id, "spec": spec}
        values |= {"addition": Addition("Text."), "question": Question("Why?", remember=False)}
        values |= {"number": 0, "document": 0}
        values |= dict.fromkeys(("source", "text_or_name", "text"), "notes") | {"policy": "evoke"}
        for name, kind in calls.BY_NAME.items():
            call = kind(
                **{field.name: values[field.name] for field in dataclasses.fields(kind) if field.name in values}
            )
            url = f"{site.url}/v1/calls/{name}"
            assert [fetch(url, key, wire.as_body(call))[0] for key in (None, KEYS["zenith"])] == [401, 403]
        hidden = {"tenant": "zenith", "spec": wire.encode(spec)}
        assert fetch(f"{site.url}/v1/calls/SubmitJob", KEYS["zenith"], hidden)[0] == 400
        assert "private" not in other.sessions() and other.jobs() == []
        with pytest.raises(NotFoundError):
            other.job(job.id).delete()
        assert other.session("private").info().sources == []
        info = other.info()
        assert not info.stores and not any(engine.counters or engine.prefilled_tokens for engine in info.engines)
        assert owner.session("private").info().sources == ["notes"] and len(job.results()) == 1
    with pytest.raises(ForbiddenError):
        evoke_client.connect(site.url, KEYS["zenith"], tenant="acme")
    with pytest.raises(evoke_client.AccessError, match="not known"):
        evoke_client.connect(site.url, "not-one-of-the-keys")
    with evoke_client.connect(site.url, KEYS["admin"], tenant="acme") as admin:
        assert "private" in admin.sessions() and len(admin.info().stores) == 1


def test_a_jobs_documents_count_against_the_quota_as_they_arrive(site):
    with evoke_client.connect(site.url, KEYS["small"]) as client:
        with pytest.raises(evoke_client.QuotaError, match="this job needs"):
            client.submit(["word " * 150_000] * 2, QUESTION)
        assert client.jobs() == []
        assert client.submit(["word " * 150_000], QUESTION).delete() is None  # so the first left nothing behind


def test_the_commands_take_an_http_address(site, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EVOKE_API_KEY", KEYS["acme"])
    Path("notes.md").write_text(tiny.with_fact(1500, FACT))
    Path("jobs.jsonl").write_text(json.dumps({"name": "n", "session": "cli", "questions": QUESTION, "max_tokens": 2}))
    flags = ["--address", site.url, "--session", "cli", "--max-tokens", 2]
    asked = evoke("ask", "notes.md", "-q", QUESTION, "--budget", BUDGET, "--json", *flags, status=0)
    assert "4711" in str(json.loads(asked.stdout)["recalled"])
    assert "notes.md" in evoke("chat", *flags, typed=f"{QUESTION}\n", status=0).stderr
    answer = json.loads(evoke("submit", "jobs.jsonl", "--address", site.url, status=0).stdout)["answer"]
    assert json.loads(evoke("jobs", "n", "--address", site.url, status=0).stdout)["answer"] == answer
    assert "has its own model" in evoke("jobs", "--address", site.url, "--model", "other", status=2).stderr
