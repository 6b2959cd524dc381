"""OpenAI's routes, through OpenAI's own client."""

import json
import socket
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from evoke_client.api import limits
from tests import tiny
from tests.oracle import Oracle
from tests.rig import until

FACT, QUESTION = "The zebra keeper's code is 4711.", "What is the zebra keeper's code?"


def said(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def noted(turn):
    """A short reply that only its own client would know."""
    return " ".join(tiny.text(3000, 2)[turn * 60 :][:60].split())


def prefilled(response):
    return response.usage.prompt_tokens - response.usage.prompt_tokens_details.cached_tokens


def recalls(response):
    return any("4711" in block["text"] for block in response.evoke["recalled"])


def test_a_chat_is_transformers_own_whether_streamed_or_not(serve, tiny_model):
    served, oracle = serve(), Oracle(tiny_model)
    messages = [{"role": "system", "content": "Be kind."}, *said(tiny.text(90), "Yes.", "Why?")]
    prompt = oracle.prompt(*((each["role"], each["content"]) for each in messages))
    messages[-1]["content"] = [{"type": "text", "text": "Why?"}]
    whole, chunks = (
        served.chat(messages, 20),
        list(served.chat(messages, 20, stream=True, stream_options={"include_usage": True})),
    )
    text = whole.choices[0].message.content
    assert text == "".join(chunk.choices[0].delta.content for chunk in chunks[:-1]) == oracle.greedy(prompt, 20)
    assert (chunks[0].choices[0].delta.role, chunks[-2].choices[0].finish_reason) == ("assistant", "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), 20)
    assert prefilled(chunks[-1]) < 20 < prefilled(whole) == len(prompt)
    stopped = served.chat(messages, 20, stop=text[9:12]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (text.partition(text[9:12])[0], "stop")
    sampled = [served.chat(messages, temperature=1, seed=seed).choices[0].message.content for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]
    assert [model.id for model in served.client.models.list()] == [tiny_model]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_raw_prompt_is_continued_exactly_and_a_long_one_recalls_its_middle(serve, tiny_model):
    served, oracle, prompt = serve(), Oracle(tiny_model), tiny.text(300)
    complete = served.client.completions.create
    assert complete(model="any", prompt=prompt).choices[0].text == oracle.greedy(oracle.tokenizer.encode(prompt), 16)
    assert prefilled(complete(model="any", prompt=prompt + " And so")) < 130
    assert (
        "".join(chunk.choices[0].text for chunk in complete(model="any", prompt=prompt, stream=True))
        == complete(model="any", prompt=prompt).choices[0].text
    )
    long = complete(
        model="any",
        prompt=f"{tiny.with_fact(4000, FACT)}\n\n{QUESTION}",
        max_tokens=500,
        extra_body={"budget": 400, "ignore_eos": True},
    )
    assert recalls(long) and long.evoke["peak_hot_tokens"] <= 400
    assert (served.sessions(), served.rig.info().hot_tokens) == ([], 0)


def test_200_turns_pass_the_window_prefill_only_what_is_new_and_outlast_a_restart(serve, script):
    served, texts = serve(), []
    for turn in range(200):
        served = serve() if turn == 100 else served
        script("Noted.")
        texts.append(QUESTION if turn in (100, 199) else f"Crate {turn} weighs {turn * 7} kilos." if turn else FACT)
        response = served.chat(said(*texts), extra={"budget": 1024})
        texts.append(response.choices[0].message.content)
        assert prefilled(response) < 100, turn  # the message, its framing, and the labels of recalled turns
        assert turn not in (100, 199) or recalls(response)
    assert response.usage.prompt_tokens > 2 * 2048
    assert len(served.sessions()) == 1


def test_a_system_prompt_that_changes_in_its_last_line_has_only_the_first_turns_read_again(serve, script):
    served, texts, costs = serve(), [], []
    for turn in range(30):
        script(noted(turn))
        texts.append(f"Crate {turn}. {tiny.TEXT[turn * 100 :][:100]}")
        response = served.chat(
            [{"role": "system", "content": f"{tiny.text(1000, 1)}\nIt is {turn} past."}, *said(*texts)], 40
        )
        texts.append(response.choices[0].message.content)
        costs.append(prefilled(response))
    assert response.usage.prompt_tokens > 3000
    assert max(costs[1:]) < 400 and max(costs[4:]) < 200
    assert len(served.sessions()) <= 3


def test_edits_and_simultaneous_turns_fork_and_share_what_came_before(serve, tiny_model, sampled):
    served, oracle, history = serve(), Oracle(tiny_model), [tiny.text(300), "Yes.", tiny.text(100, 1), "No."]
    served.chat(said(*history, "Why?"))
    edited = said(*history[:2], "Something else.", "No.", "Why?")
    sampled.clear()
    assert prefilled(served.chat(edited)) < 70
    expected = oracle.logits(oracle.prompt(*((each["role"], each["content"]) for each in edited)))[-1]
    torch.testing.assert_close(sampled[0], expected, atol=1e-3, rtol=0)
    with ThreadPoolExecutor(4) as threads:
        branches = list(threads.map(lambda n: served.chat(said(*history, f"Branch {n}?"), 30), range(4)))
    assert max(map(prefilled, branches)) < 30
    for n, branch in enumerate(branches):
        assert prefilled(served.chat(said(*history, f"Branch {n}?", branch.choices[0].message.content, "And?"))) < 30
    assert len(served.sessions()) == 6


def test_a_regenerated_reply_replaces_the_last_one_and_either_can_be_continued(serve):
    served, history = serve(), [tiny.text(300)]
    for question in ("Who?", "Where?", "Why?"):
        history += [
            served.chat(said(*history), 40, temperature=1, seed=len(history)).choices[0].message.content,
            question,
        ]
    replies = [served.chat(said(*history), temperature=1, seed=seed).choices[0].message.content for seed in range(3)]
    assert len(set(replies)) == 3 and len(served.sessions()) == 1
    for reply in replies[::-1]:
        assert prefilled(served.chat(said(*history, reply, "And?"))) < 50
    assert len(served.sessions()) == 3


def test_regenerating_keeps_a_stored_response(serve):
    served, history = serve(), said(tiny.text(300), "Yes.", "Why?")
    first = served.client.responses.create(model="any", input=history, max_output_tokens=6)
    served.chat(history)
    later = served.client.responses.create(
        model="any", input="And?", previous_response_id=first.id, max_output_tokens=6
    )
    assert later.usage.input_tokens > first.usage.total_tokens


def test_a_long_message_that_is_regenerated_or_ends_differently_is_not_read_again(serve):
    served = serve()
    first, again, other = (
        served.chat(said(f"{tiny.text(900)}\n\n{question}")) for question in ("Why?", "Why?", "Who?")
    )
    assert again.choices[0].message.content == first.choices[0].message.content
    assert max(prefilled(again), prefilled(other)) < 80 < 700 < prefilled(first)


@pytest.mark.parametrize("resent", ["<think>Long thoughts.</think>Yes.", "Yes."])
def test_a_template_that_drops_earlier_thinking_still_reuses_the_history(serve, tmp_path, script, resent):
    template = tiny.CHATML.replace("{{ m.content }}", "{{ m.content.split('</think>')[-1] }}")
    served = serve(tiny.checkpoint(tmp_path / "model", template=template))
    script("<think>Long thoughts.</think>Yes.")
    served.chat(said(tiny.text(300)), 50)
    assert prefilled(served.chat(said(tiny.text(300), resent, "Why?"))) < 20
    assert len(served.sessions()) == 1


@pytest.mark.parametrize("form", ["{0}\n\n{1}", "{1}\n\n{0}"])
def test_the_question_of_one_huge_message_may_be_at_either_end(serve, form):
    assert recalls(serve().chat(said(form.format(tiny.with_fact(5000, FACT), QUESTION)), extra={"budget": 512}))


def test_a_header_names_a_session_whose_sources_stay_and_extra_fields_steer_it(serve):
    served, named = serve(), {"extra_headers": {"X-Evoke-Session": "review"}}
    served.rig.session("review").add(tiny.with_fact(2000, FACT), "notes")
    first = served.chat(said(QUESTION), extra={"budget": 400, "pin": True}, **named)
    assert recalls(first)
    served.chat(said("Only this one is sent."), **named)
    assert served.chat(said("Summarise."), extra={"scope": "all"}, **named).evoke["context_share"] == 1
    served.chat(
        said(QUESTION, first.choices[0].message.content, "An edit."),
        extra={"policy": "streaming", "priority": 2},
        **named,
    )
    session = served.rig.session("review")
    asked = [(each.text, each.pinned, each.priority) for each in session.inner.transcript.in_order()[2::2]]
    assert asked == [(QUESTION, True, 1), ("An edit.", False, 2)]
    assert (session.info().sources, session.info().budget, session.info().policy) == (["notes"], 400, "streaming")


def test_idle_conversations_expire_but_named_sessions_do_not(serve):
    served = serve(idle_seconds=0.5)
    served.chat(said("Hello."))
    served.chat(said("Hello."), extra_headers={"X-Evoke-Session": "kept"})
    until(lambda: served.sessions() == ["kept"])


def connect_and_ask(url, text, session=None, **fields):
    body = json.dumps({"messages": said(text), "max_tokens": 10**7, "ignore_eos": True, **fields})
    connection = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    head += f"\r\nX-Evoke-Session: {session}" * bool(session)
    connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_cancels_its_work_and_its_session_stays(serve, stream):
    served = serve()
    session = served.rig.session()
    with connect_and_ask(served.url, "Go on.", "s", stream=stream):
        until(lambda: served.rig.info().leases)
    until(lambda: not served.rig.info().leases, 10)
    assert (served.sessions(), session.info().turns) == (["s"], 0)


def test_50_clients_that_disconnect_while_waiting_cost_no_threads_no_work_and_no_sessions(serve, steps):
    served = serve(hot_bytes=600 * 1024)
    holder = served.rig.session("holder", budget=400).start_asking("Go on.", 10**7, remember=False)
    until(lambda: served.rig.info().leases)
    waiting = [
        connect_and_ask(
            served.url, f"Client {n}.", f"s{n}" * (n % 5 == 0), stream=n % 2 == 0, budget=400, temperature=1
        )
        for n in range(50)
    ]
    until(lambda: served.rig.info().queued_requests == 50)
    ours = [thread for thread in threading.enumerate() if thread.name.startswith(("evoke-http", "evoke-s", "AnyIO"))]
    assert len(ours) < 25
    for connection in waiting:
        connection.close()
    until(lambda: served.rig.info().counters.get("requests/cancelled") == 50)
    assert served.sessions() == ["holder"]
    assert served.chat(said("Hello."), extra={"budget": 200}).usage.completion_tokens == 6  # beside the holder
    holder.close()
    assert not any(each.sampling and each.sampling.temperature for step in steps for each in step)


def test_bad_requests_are_named_and_leave_the_session_unchanged(serve, monkeypatch):
    served, named = serve(), {"extra_headers": {"X-Evoke-Session": "s"}}
    served.chat(said("Hello."), **named)
    before = served.rig.session().info()
    for extra, cause in [
        ({"n": 0}, "n: "),
        ({"best_of": 2}, "best_of = 2 is not supported"),
        ({"presence_penalty": 5}, "presence_penalty"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "cannot be enforced"),
        ({"logit_bias": {"5000": 1}}, "token id 5000"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"min_tokens": 7}, "min_tokens"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "not among the tools"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"budget": 10}, "budget of 10"),
        ({"policy": "os:system"}, "unknown policy"),
        ({"sources": ["gone"], "budget": 300}, "no source named"),
        ({"messages": []}, "messages"),
        ({"messages": said(" ")}, "is empty"),
        ({"messages": said("Hello.", "Hi.")[1:]}, "must end with"),
        ({"messages": said("Other.", "Hi.", tiny.text(3000)), "pin": True}, "pinned text"),
        ({"messages": [{"role": "tool", "content": "1", "tool_call_id": "x"}]}, "answers no tool call"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "image_url"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause) as refused:
            served.chat(said("Hello."), extra=extra, **named)
        assert refused.value.type == "invalid_request_error"
    monkeypatch.setattr(limits, "BODY_BYTES", 1000)
    for body, status, cause in (
        (b"{", 400, "not valid JSON"),
        (b"[" * 2000, 413, "larger than"),
    ):
        with pytest.raises(urllib.error.HTTPError) as raised:
            urllib.request.urlopen(
                urllib.request.Request(f"{served.url}/v1/chat/completions", body, {"Content-Type": "application/json"})
            )
        assert raised.value.code == status and cause in json.load(raised.value)["error"]["message"]
    after = served.rig.session().info()
    assert (after.context_tokens, after.budget, after.turns) == (before.context_tokens, before.budget, 1)
