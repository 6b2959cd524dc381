"""`evoke serve` itself, on Ray, with TGI's client and OpenAI's."""

import json
import os
import re
import urllib.request

import openai
import pytest
from huggingface_hub import InferenceClient, constants
from huggingface_hub.errors import ValidationError

from tests import tiny
from tests.command import serving
from tests.oracle import Oracle
from tests.rig import until

PROMPT = tiny.text(100)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def url(folder, tiny_model, tiny_embedder):
    flags = ["--port", 0, "--model", tiny_model, "--budget", 512, "--data-dir", folder]
    with serving(*flags, env=os.environ | {"EVOKE_EMBEDDER": tiny_embedder}) as server:
        yield server.url


def fetch(url, body=None):
    with urllib.request.urlopen(
        urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    ) as reply:
        return json.load(reply)


def test_tgis_client_gets_transformers_text_streamed_and_not(url, tiny_model, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)  # or it would not even call this machine
    client, oracle = InferenceClient(url), Oracle(tiny_model)
    tokens = oracle.tokenizer.encode(PROMPT)
    expected, logprobs = oracle.greedy(tokens, 12), oracle.logits(tokens)[-1].log_softmax(0)
    assert client.text_generation(PROMPT, max_new_tokens=12) == expected
    assert "".join(client.text_generation(PROMPT, max_new_tokens=12, stream=True)) == expected
    *_, last = client.text_generation(PROMPT, max_new_tokens=12, stream=True, details=True)
    assert (last.generated_text, last.details.finish_reason, last.details.generated_tokens) == (expected, "length", 12)
    first = client.text_generation(PROMPT, max_new_tokens=12, details=True).details.tokens[0]
    assert (first.id, first.logprob) == (logprobs.argmax(), pytest.approx(logprobs.max().item(), abs=1e-3))
    assert client.text_generation(PROMPT, max_new_tokens=12, do_sample=True, seed=1) != expected
    penalised = client.text_generation(PROMPT, max_new_tokens=12, repetition_penalty=1.5)
    assert penalised == oracle.greedy(tokens, 12, repetition_penalty=1.5) != expected
    assert client.text_generation(PROMPT, max_new_tokens=12, top_k=1, typical_p=0.9, seed=1) == expected
    scored = client.text_generation(PROMPT, max_new_tokens=2, details=True, decoder_input_details=True, top_n_tokens=3)
    assert [token.id for token in scored.details.prefill] == tokens and len(scored.details.top_tokens[0]) == 3
    best = client.text_generation(PROMPT, max_new_tokens=4, details=True, do_sample=True, best_of=3, seed=1).details
    likelihoods = [sum(token.logprob for token in each.tokens) for each in (best, *best.best_of_sequences)]
    assert len(set(likelihoods)) == 3 and likelihoods[0] == max(likelihoods)
    assert re.fullmatch(
        r"\d{3}/[a-c]", client.text_generation(PROMPT, grammar={"type": "regex", "value": r"[0-9]{3}/[a-c]"})
    )
    assert client.text_generation(PROMPT, grammar={"type": "json", "value": {"const": [1]}}) == "[1]"
    with pytest.raises(ValidationError, match="watermark"):
        client.text_generation(PROMPT, watermark=True)
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 12, "return_full_text": True}}
    assert fetch(f"{url}/generate", body) == {"generated_text": PROMPT + expected}
    assert [token["id"] for token in fetch(f"{url}/tokenize", body)] == tokens
    assert (fetch(f"{url}/info")["model_id"], fetch(f"{url}/health")) == (tiny_model, {"status": "ok"})


def test_an_ignored_field_is_among_the_services_events(url, folder):
    fetch(f"{url}/v1/completions", {"prompt": "Hi", "chat_mood": 1})
    until(lambda: "'chat_mood'" in (folder / "events.jsonl").read_text(), 20)


def test_openais_client_continues_a_history_longer_than_the_servers_budget(url):
    create, messages = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").chat.completions.create, []
    messages.append({"role": "user", "content": tiny.with_fact(3000, "The zebra keeper's code is 4711.")})
    text = "".join(
        chunk.choices[0].delta.content for chunk in create(model="any", messages=messages, max_tokens=8, stream=True)
    )
    messages += [
        {"role": "assistant", "content": text},
        {"role": "user", "content": "What is the zebra keeper's code?"},
    ]
    response = create(model="any", messages=messages, max_tokens=8)
    assert response.usage.prompt_tokens - response.usage.prompt_tokens_details.cached_tokens < 60
    assert any("4711" in block["text"] for block in response.evoke["recalled"])
