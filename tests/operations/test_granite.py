"""A real model of another family."""

import json

import openai

import evoke_dist
from evoke_dist.model import hub
from tests.oracle import Oracle

MODEL = "ibm-granite/granite-4.0-350m"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "description": "The weather now.", "parameters": CITY}}
]


def test_granite_gives_transformers_tokens_and_calls_a_tool_by_itself(tmp_path):
    oracle, question = Oracle(hub.fetch(MODEL)), "Why is the sky blue?"
    with evoke_dist.connect(model=MODEL, data_dir=tmp_path, dtype="float32") as client:
        assert client.session("s").ask(question, 32).text == oracle.greedy(oracle.prompt(("user", question)), 32)
        create = openai.OpenAI(base_url=f"{client.serve(port=0).url}/v1", api_key="unused").chat.completions.create
        messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
        messages.append(create(model="any", messages=messages, tools=TOOLS, max_tokens=64).choices[0].message)
        (call,) = messages[-1].tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
        messages.append({"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "fog"}'})
        answer = create(model="any", messages=messages, tools=TOOLS, max_tokens=64).choices[0]
        assert answer.finish_reason == "stop" and "17" in answer.message.content
