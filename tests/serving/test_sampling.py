"""Sampling, log-probabilities and structured output over HTTP, against transformers."""

import random

import openai
import pytest
import torch

from evoke_dist.bench.serving.schemas import is_valid, random_schema
from tests import tiny
from tests.oracle import Oracle

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
ASK = [{"role": "user", "content": tiny.text(40)}]


def text(response):
    return response.choices[0].message.content


def test_penalties_biases_and_a_least_length_act_as_defined(serve, tiny_model):
    served, oracle = serve(), Oracle(tiny_model)
    prompt = oracle.prompt(("user", ASK[0]["content"]))
    plain = text(served.chat(ASK, 30))
    assert (
        text(served.chat(ASK, 30, {"repetition_penalty": 1.4}))
        == oracle.greedy(prompt, 30, repetition_penalty=1.4)
        != plain
    )
    tokens = []
    for _ in range(30):
        counts = torch.bincount(torch.tensor(tokens, dtype=torch.long), minlength=1024)
        tokens.append(int((oracle.logits(prompt + tokens)[-1] + 0.5 * counts - 0.3 * (counts > 0)).argmax()))
    assert (
        text(served.chat(ASK, 30, frequency_penalty=-0.5, presence_penalty=0.3))
        == oracle.tokenizer.decode(tokens)
        != plain
    )
    ended = served.chat(ASK, 30, {"min_tokens": 5}, logit_bias={"2": 100})
    assert (ended.usage.completion_tokens, ended.choices[0].finish_reason) == (5, "stop")
    assert served.chat(ASK, 30, {"min_tokens": 20}, stop=plain[3:6]).usage.completion_tokens >= 20
    assert (
        text(served.chat(ASK, 30, temperature=1, top_p=0))
        == text(served.chat(ASK, 30, {"top_k": 1}, temperature=1))
        == plain
    )


def test_a_chats_log_probabilities_are_the_models_streamed_or_not(serve, tiny_model):
    served, oracle = serve(), Oracle(tiny_model)
    expected = oracle.logits(oracle.prompt(("user", ASK[0]["content"])))[-1].log_softmax(0).topk(3).values.tolist()
    options = {"logprobs": True, "top_logprobs": 3, "temperature": 0.5, "seed": 1}
    whole = served.chat(ASK, 8, **options)
    tokens = whole.choices[0].logprobs.content
    assert [each.logprob for each in tokens[0].top_logprobs] == pytest.approx(expected, abs=1e-3)
    assert b"".join(bytes(each.bytes) for each in tokens).decode(errors="replace") == text(whole)
    chunks = [chunk.choices[0].logprobs for chunk in served.chat(ASK, 8, stream=True, **options)]
    assert [it.bytes for chunk in chunks if chunk for it in chunk.content] == [it.bytes for it in tokens]


def test_a_batch_of_token_ids_is_scored_as_transformers_scores_it(serve, tiny_model):
    served, oracle = serve(), Oracle(tiny_model)
    prompts = [oracle.tokenizer.encode(tiny.text(700)), [1, 70, 2, 300], [5]]
    complete = served.client.completions.create
    complete(model="any", prompt=prompts[0])  # its KV is then cached, which must not spare it the scoring
    response = complete(model="any", prompt=prompts, echo=True, logprobs=2, max_tokens=1, logit_bias={"2": 100})
    for ids, choice in zip(prompts, response.choices, strict=True):
        logprobs = oracle.logits(ids).log_softmax(-1)
        assert choice.text == oracle.tokenizer.decode(ids) and choice.logprobs.token_logprobs[0] is None
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(
            logprobs[range(len(ids)), [*ids[1:], 2]].tolist(), abs=2e-3
        )
        assert [max(top.values()) for top in choice.logprobs.top_logprobs[1:]] == pytest.approx(
            logprobs.amax(-1).tolist(), abs=2e-3
        )
    assert response.usage.prompt_tokens == sum(map(len, prompts))
    echoed = complete(model="any", prompt="Some words", echo=True, logprobs=0, max_tokens=0)
    assert "".join(echoed.choices[0].logprobs.tokens) == echoed.choices[0].text == "Some words"
    for prompt, cause in (([9999], "token id 9999"), ([], "a prompt must be"), ([[]], "a prompt must be")):
        with pytest.raises(openai.BadRequestError, match=cause):
            complete(model="any", prompt=prompt)
    with pytest.raises(openai.BadRequestError) as refused:
        complete(model="any", prompt=prompts[0], echo=True, logprobs=1, extra_body={"budget": 300})
    assert refused.value.code == "context_length_exceeded"


def test_n_choices_differ_share_one_session_and_the_first_is_remembered(serve):
    served, options = serve(), {"n": 3, "temperature": 1, "seed": 4}
    whole = served.chat(ASK, 8, **options)
    texts = [choice.message.content for choice in whole.choices]
    assert len(set(texts)) == 3 and whole.usage.completion_tokens == 24 and len(served.sessions()) == 1
    served.chat([*ASK, whole.choices[0].message, {"role": "user", "content": "And?"}])
    assert len(served.sessions()) == 1
    with served.client.chat.completions.stream(model="any", messages=ASK, max_tokens=8, **options) as stream:
        assert [choice.message.content for choice in stream.until_done().current_completion_snapshot.choices] == texts
    raw = {"model": "any", "prompt": ["One", "Two"], **options}
    texts, streamed = [choice.text for choice in served.client.completions.create(**raw).choices], [""] * 6
    for chunk in served.client.completions.create(**raw, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts and len(set(texts)) == 6


def test_usage_can_come_with_every_chunk(serve):
    options = {"include_usage": True, "continuous_usage_stats": True}
    usages = [chunk.usage for chunk in serve().chat(ASK, 8, {"stream_options": options}, stream=True)]
    counts = [usage.completion_tokens for usage in usages]
    assert counts == sorted(counts) and counts[-2:] == [8, 8] and len({usage.prompt_tokens for usage in usages}) == 1


def test_an_assistants_last_message_is_continued_exactly_and_a_long_one_by_its_end(serve, tiny_model, sampled):
    served, oracle = serve(), Oracle(tiny_model)
    messages = [*ASK, {"role": "assistant", "content": "One, two, three,"}]
    more, prompt = served.chat(messages, 8), oracle.tokenizer.apply_chat_template(messages, continue_final_message=True)
    assert text(more) == oracle.greedy(prompt["input_ids"], 8) and more.usage.prompt_tokens == len(prompt["input_ids"])
    messages[-1]["content"] += text(more)
    served.chat([*messages, {"role": "user", "content": "And?"}])
    assert len(served.sessions()) == 1
    long = served.chat(
        [*ASK, {"role": "assistant", "content": tiny.text(3000)}], 300, {"budget": 400, "ignore_eos": True}
    )
    assert long.usage.completion_tokens == 300 and long.evoke["peak_hot_tokens"] <= 400


def test_a_random_models_answers_obey_random_schemas_unless_they_are_marked_as_cut(serve):
    served, rng, reasons = serve(), random.Random(7), set()
    for seed in range(25):
        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": (schema := random_schema(rng))}}
        response = served.chat(ASK, 220, response_format=form, temperature=1, seed=seed)
        reason = response.choices[0].finish_reason
        assert is_valid(text(response), schema) == (reason == "stop"), (schema, text(response))
        reasons.add(reason)
    assert reasons == {"stop", "length"}
    assert text(served.chat(ASK, 40, response_format={"type": "json_object"})).startswith("{")


def test_a_cut_answer_is_what_the_model_wrote_and_is_marked_in_every_dialect(serve):
    served = serve()
    fields = {"total": {"type": "integer", "minimum": 1000, "maximum": 9999}, "paid": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": ["total", "paid"]}
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    whole = served.chat(ASK, 99, response_format=form)
    assert is_valid(text(whole), schema)
    most = whole.usage.completion_tokens - 1

    cut = served.chat(ASK, most, response_format=form)
    assert cut.choices[0].finish_reason == "length"
    assert text(whole).startswith(text(cut)) and text(cut) != text(whole)

    format = {"type": "json_schema", "name": "x", "schema": schema}
    response = served.client.responses.create(model="any", input=ASK, text={"format": format}, max_output_tokens=most)
    assert (response.status, response.output_text) == ("incomplete", text(cut))

    config = {"format": {"type": "json_schema", "schema": schema}}
    body = {"model": "any", "messages": ASK, "max_tokens": most, "output_config": config}
    message = served.http.post("/v1/messages", json=body).json()
    assert (message["stop_reason"], message["content"][0]["text"]) == ("max_tokens", text(cut))

    parameters = {"grammar": {"type": "json", "value": schema}, "max_new_tokens": 8, "details": True}
    generated = served.http.post("/generate", json={"inputs": "Go.", "parameters": parameters}).json()
    assert generated["details"]["finish_reason"] == "length" and "}" not in generated["generated_text"]
