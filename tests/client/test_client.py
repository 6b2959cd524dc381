"""The Python client on a real embedded Ray, with a real model."""

import ipaddress
import os

import psutil
import pydantic
import pytest

import evoke_dist
from evoke_dist.bench import corpus
from evoke_dist.model import hub
from tests.command import evoke
from tests.oracle import Oracle

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def client(data_dir):
    before, home = set(psutil.Process().children(recursive=True)), os.environ["HOME"]
    with evoke_dist.connect(model=MODEL, data_dir=data_dir, dtype="float32") as client:
        assert os.environ["HOME"] == home
        client.processes = set(psutil.Process().children(recursive=True)) - before
        yield client
    assert not [p for p in client.processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    with pytest.raises(evoke_dist.EvokeError, match="closed"):
        client.session("late")


def test_greedy_text_equals_transformers_over_several_turns(client):
    oracle, session = Oracle(hub.fetch(MODEL)), client.session("exact", budget=1024)
    session.add(note := "Minutes: the harbour bridge reopens on 9 May. The ferry stops running a week later.")
    messages = [("user", note)]
    for question in ("When does the bridge reopen?", "Write a poem about it.", "Now in one word."):
        messages.append(("user", question))
        reply = session.ask(question, max_tokens=40)
        assert reply.text == oracle.greedy(oracle.prompt(*messages), 40)
        messages.append(("assistant", reply.text))


def test_a_fact_in_the_middle_of_a_message_of_ten_budgets_is_answered(client):
    halves = [corpus.prose(seed, 8000, len) for seed in (1, 2)]
    text = "\n\nThe access code for the north gate is 7319.\n\n".join(halves)
    session, question = client.session("long", budget=384), "What is the access code for the north gate?"
    reply = session.ask(f"{text}\n\n{question}", max_tokens=24)
    assert reply.stats.context_tokens > 3840
    assert any("7319" in block.text for block in reply.recalled)
    reply = session.ask(question, max_tokens=24)
    assert "7319" in reply.text
    assert reply.stats.peak_hot_tokens <= 384


def test_a_stream_gives_the_same_reply_and_closing_it_keeps_nothing(client):
    session = client.session("stream")
    stream = session.stream("Count to ten.", max_tokens=30, remember=False)
    pieces = list(stream)
    assert len(pieces) > 1
    assert "".join(pieces) == stream.reply.text == session.ask("Count to ten.", max_tokens=30, remember=False).text
    stream = session.stream("Count to ten.", max_tokens=5000, ignore_eos=True)
    next(stream)
    stream.close()
    assert (session.info().turns, client.info().engines[0].leases) == (0, 0)


def test_sessions_are_listed_resumed_and_deleted(client):
    steps = []
    client.session("kept", budget=300, policy="streaming").add(corpus.prose(3, 2500, len), "a", progress=steps.append)
    assert steps[-1].done == steps[-1].total > 300
    client.session("kept").release()
    info = client.session("kept").info()
    assert (info.budget, info.policy, info.sources, info.hot_tokens) == (300, "streaming", ["a"], 0)
    assert "kept" in client.sessions()
    (session := client.session("kept")).delete()
    for read in (session.info, session.files):
        with pytest.raises(evoke_dist.NotFoundError, match="no session 'kept'"):
            read()
    assert "kept" not in client.sessions()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda client: client.session("bad", policy="lru"), "unknown policy 'lru'"),
        (lambda client: client.session("bad", codec="zip"), "unknown codec 'zip'"),
        (lambda client: client.session("bad", budget=9000), "window of 8192"),
        (lambda client: client.session("fine").add(b"bytes"), "must be a str"),
        (lambda client: client.session("fine").add("x", priority=0), "priority"),
        (lambda client: client.session("fine").ask(" "), "question is empty"),
        (lambda client: client.session("fine").ask("Hi", max_tokens=0), "max_tokens"),
        (lambda client: client.session("fine").ask("Hi", top_p=1.5), "top_p"),
    ],
)
def test_bad_input_is_named(client, mistake, message):
    with pytest.raises(evoke_dist.InputError, match=message):
        mistake(client)
    assert "bad" not in client.sessions()


def test_a_command_attaches_and_gets_the_engines_refusal_as_one_clear_line(client, data_dir, tmp_path):
    (tmp_path / "notes.md").write_text(corpus.prose(4, 8000, len))
    done = evoke("ask", "--pin", tmp_path / "notes.md", "--budget", 500, "-q", "Why?", "--data-dir", data_dir, status=2)
    (line,) = done.stderr.splitlines()
    assert "budget of 500 tokens is too small" in line and not done.stdout


def test_everything_listens_on_loopback_only(client):
    sockets = [socket for process in client.processes if process.is_running() for socket in process.net_connections()]
    addresses = {end.ip.removeprefix("::ffff:") for socket in sockets for end in (socket.laddr, socket.raddr) if end}
    assert addresses
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses)


def test_python_has_schemas_choices_log_probabilities_and_raw_prompts(client):
    class Capital(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=20)
        in_europe: bool

    session, question = client.session("sampling"), "What is the capital of France?"
    assert Capital.model_validate_json(session.ask(question, schema=Capital, remember=False).text).city == "Paris"
    reply = session.ask("Count to ten.", 6, reply_start="One, two, three,", n=2, logprobs=2, top_k=2, temperature=0.01)
    assert "".join(token.text for token in reply.logprobs) == reply.text == reply.others[0].text
    assert reply.text.startswith(" four") and len(reply.logprobs[0].top) == 2 and session.info().turns == 1
    text = client.complete("The capital of France is", 3, echo=True, logprobs=0)
    ids = [token.id for token in text.prompt_logprobs]
    assert [each.text for each in client.complete([ids, ids], 3)] == [text.text] * 2 and "Paris" in text.text
    job = client.submit(questions=question, schema={"enum": ["Paris", "Rome"]}, logit_bias={7: -5}, logprobs=0)
    assert job.wait().state == "done" and job.results()[0]["answer"] == '"Paris"' and job.results()[0]["logprobs"]
    for bad in ({"schema": [1]}, {"logit_bias": {"a": 1}}, {"n": 0}, {"schema": {}, "regex": "a"}, {"regex": "("}):
        with pytest.raises(evoke_dist.InputError):
            session.ask(question, **bad)
