"""The service on several Ray nodes, through Ray Client. The tests share one cluster, and each leaves it whole."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import ray

import evoke_dist
from evoke_client import job as job_module
from evoke_dist.actors import watchdog
from evoke_dist.transport.ucx_connection import Connection
from tests import tiny
from tests.command import evoke
from tests.multinode import Nodes, wait_until_whole
from tests.rig import until

FACT, QUESTION = "The zebra keeper's code is 4711.", "What is the zebra keeper's code?"
BUDGET, TOKEN_BYTES = 256, 1024
SHORT = {"max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, tiny_model, tiny_embedder):
    with pytest.MonkeyPatch.context() as patch:
        nodes = Nodes(2, patch)
        try:
            patch.setenv("EVOKE_ADDRESS", nodes.address)
            settings = {"EMBEDDER": tiny_embedder, "HOT_BYTES": 8 * BUDGET * TOKEN_BYTES, "THREADS": 1}
            for name, value in (settings | {"REPAIR_AFTER_SECONDS": 5, "DEVICE": "cpu"}).items():
                patch.setenv(f"EVOKE_{name}", str(value))
            nodes.data_folder = tmp_path_factory.mktemp("data")
            done = evoke("deploy", "--address", nodes.address, "--model", tiny_model, "--data-dir", nodes.data_folder)
            assert done.returncode == 0, done.stderr
            nodes.tell("add")  # it joins a service that is already running
            yield nodes
        finally:
            nodes.close()


@pytest.fixture(scope="module")
def client(nodes):
    with evoke_dist.connect(nodes.address) as client:
        wait_until_whole(client, 3)
        yield client
        assert sum(engine.leases for engine in client.info().engines) == 0


def test_ray_client_offers_what_the_embedded_client_does(client, nodes):
    session, steps = client.session("surface", BUDGET), []
    session.add(tiny.with_fact(1000, FACT), "notes", progress=steps.append)
    session.prefetch("notes")
    session.recall("notes")
    stream = session.stream(QUESTION, remember=False, **SHORT)
    assert "".join(stream) == session.ask(QUESTION, **SHORT).text == stream.reply.text
    assert steps[-1].done == steps[-1].total
    with pytest.raises(evoke_dist.BudgetError):
        client.session("surface", 10)
    with pytest.raises(evoke_dist.InputError, match=r"has model .*, not another"):
        evoke_dist.connect(nodes.address, model="another")
    assert "surface" in client.sessions()


def test_a_users_own_policy_runs_on_the_cluster(client):
    session = client.session("own policy", BUDGET, "tests.policies.custom:BestFew")
    session.add(tiny.with_fact(1000, FACT))
    assert ["4711" in block.text for block in session.ask(QUESTION, **SHORT).recalled] == [True]


def test_idle_engines_each_read_a_share_of_a_document(client):
    before = {engine.name: engine.prefilled_tokens for engine in client.info().engines}
    session = client.session("shared", BUDGET)
    added = session.add(tiny.with_fact(30_000, FACT, start=1))
    shares = [engine.prefilled_tokens - before[engine.name] for engine in client.info().engines]
    assert sorted(shares)[1] > 1000
    assert added.tokens <= sum(shares) < 1.2 * added.tokens
    reply = session.ask(QUESTION, **SHORT)
    assert reply.stats.recomputed_tokens == 0
    assert any("4711" in block.text for block in reply.recalled)


def test_64_sessions_take_turns_on_engines_that_fit_8_and_answer_as_if_alone(client, rig):
    def text(number):
        return f"Session {number}. {tiny.TEXT[number * 900 :][:800]}"

    def alone(number):
        session = rig.session(str(number), budget=BUDGET)
        session.add(text(number))
        return [session.ask(question, **SHORT).text for question in ("What is this?", "And then?")]

    def begin(number):
        session = client.session(f"one of many {number}", BUDGET)
        session.add(text(number))
        return session

    with ThreadPoolExecutor(16) as threads:
        sessions = list(threads.map(begin, range(64)))
        first = list(threads.map(lambda session: session.ask("What is this?", **SHORT), sessions))
        second = list(threads.map(lambda session: session.ask("And then?", **SHORT), sessions))
        assert len(set(threads.map(lambda session: session.info().engine, sessions[:16]))) == 3
    assert [[a.text, b.text] for a, b in zip(first, second, strict=True)] == list(map(alone, range(64)))
    assert sum(reply.stats.restored_tokens > 0 for reply in second) > 48
    assert sum(reply.stats.recomputed_tokens for reply in first + second) == 0


def test_a_reply_goes_on_when_its_engine_is_killed_and_is_logged_once(client, nodes):
    session, long = client.session("killed", BUDGET), {"max_tokens": 1500, "ignore_eos": True}
    session.add(tiny.with_fact(1000, FACT))
    expected, engine = session.ask(QUESTION, remember=False, **long), session.info().engine
    stream = session.stream(QUESTION, **long)
    first = next(stream)
    next(process for process in nodes.actors("EngineActor") if engine.endswith(f":{process.pid}")).kill()
    assert first + "".join(stream) == expected.text
    assert stream.reply.stats.prefilled_tokens == expected.stats.prefilled_tokens
    assert (session.info().turns, session.info().engine != engine) == (1, True)
    wait_until_whole(client, 3)


def get_stuck_in_ucx(actor):
    watchdog._STUCK_SECONDS = 1
    threading.Thread(target=Connection("127.0.0.1").progress_until, args=[threading.Event().wait]).start()


def test_an_engine_or_a_store_with_a_thread_stuck_in_ucx_restarts_and_says_why(client, nodes):
    pytest.importorskip("libucx")
    session, before = client.session("stuck", BUDGET), {*nodes.actors("EngineActor"), *nodes.actors("StoreActor")}
    session.add(tiny.with_fact(1000, FACT, start=5))
    actors = ray.util.list_named_actors(all_namespaces=True)
    for kind in ("engine", "store"):
        actor = ray.get_actor(**next(each for each in actors if each["name"].startswith(kind)))
        ray.get(actor.__ray_call__.remote(get_stuck_in_ucx))
    until(lambda: len(before - {*nodes.actors("EngineActor"), *nodes.actors("StoreActor")}) == 2)
    assert session.ask(QUESTION, **SHORT).stats.recomputed_tokens == 0
    wait_until_whole(client, 3)
    events = nodes.data_folder.joinpath("events.jsonl").read_text().splitlines()
    assert len({json.loads(line)["process"] for line in events if "UCX has not returned" in line}) == 2


def test_a_frozen_store_delays_an_answer_only_by_its_deadline(client, nodes):
    session = client.session("frozen", BUDGET)
    session.add(tiny.with_fact(2000, FACT, start=3))
    expected = session.ask(QUESTION, remember=False, **SHORT)
    session.release()
    (store := nodes.actors("StoreActor")[0]).suspend()
    try:
        reply = session.ask(QUESTION, **SHORT)
    finally:
        store.resume()
    assert (reply.text, reply.stats.recomputed_tokens) == (expected.text, 0)
    wait_until_whole(client, 3)


def test_a_new_router_learns_sessions_and_jobs_from_the_stores(client, nodes, monkeypatch):
    monkeypatch.setattr(job_module, "_PIECE_CHARACTERS", 1000)
    questions = [f"{QUESTION} Try {number}." for number in range(12)]
    documents = {"a": tiny.with_fact(1500, FACT), "b": tiny.text(500, start=2)}
    job = client.submit(documents, questions, session="for a job", budget=BUDGET, max_tokens=100, ignore_eos=True)
    until(lambda: job.status().answers >= 2)
    sessions = client.sessions()
    (router,) = nodes.actors("Router")
    router.kill()
    psutil.wait_procs([router], 1)
    assert job.wait(120).state == "done"
    assert [result["question"] for result in job.results()] == questions
    assert client.sessions() == sessions
    info = client.session("for a job").info()
    assert (info.turns, info.sources, info.hot_tokens) == (12, ["a", "b"], 0)


def test_a_job_file_runs_its_good_lines_and_reports_the_bad_by_number(client, tmp_path):
    (tmp_path / "notes.md").write_text(tiny.with_fact(1000, FACT))
    good = {"documents": ["notes.md"], "questions": [QUESTION, "Why?"], "budget": BUDGET, "max_tokens": 4}
    jobs = [good | {"name": "first"}, good | {"documents": ["gone.md"]}, good | {"budget": 5}, good]
    lines = [json.dumps(job) for job in jobs]
    (tmp_path / "jobs.jsonl").write_text("\n".join([lines[0], "", "{not json", *lines[1:]]))
    done = evoke("submit", tmp_path / "jobs.jsonl")
    printed = [json.loads(line) for line in done.stdout.splitlines()]
    assert done.returncode == 1
    assert [(line["line"], line["question"]) for line in printed if "answer" in line] == [
        (number, question) for number in (1, 6) for question in good["questions"]
    ]
    for number, cause in ((3, "not valid JSON"), (4, "cannot read"), (5, "the budget of 5")):
        assert f"line {number}: {cause}" in done.stderr
    assert not [name for name in client.sessions() if name.startswith("job-")]
    assert [json.loads(line)["question"] for line in evoke("jobs", "first").stdout.splitlines()] == good["questions"]


def test_a_job_outlives_its_client_and_can_be_cancelled(client, tmp_path):
    (tmp_path / "jobs.jsonl").write_text(json.dumps({"questions": ["Go on."] * 2000, "budget": BUDGET}))
    job = client.job(json.loads(evoke("submit", tmp_path / "jobs.jsonl", "--detach").stdout)["job"])
    answers = until(lambda: job.status().answers)
    until(lambda: job.status().answers > answers)
    job.cancel()
    status = job.status()
    assert (status.state, len(job.results())) == ("cancelled", status.answers)
    assert f"job-{job.id}" not in client.sessions()
    job.delete()
    with pytest.raises(evoke_dist.InputError, match="no job"):
        job.status()


def test_after_a_node_is_lost_every_block_and_log_gets_its_second_copy_back(client, nodes):
    client.session("survivor", BUDGET).add(tiny.with_fact(2000, FACT, start=4))
    sessions = client.sessions()
    nodes.tell("kill")
    stores = wait_until_whole(client, 2).stores
    assert stores[0].warm.blocks > 100
    until(lambda: len({store.cold.blocks for store in client.info().stores}) == 1)
    assert client.sessions() == sessions
    assert client.session("survivor").ask(QUESTION, **SHORT).stats.recomputed_tokens == 0
