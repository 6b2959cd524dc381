"""Answers to random schemas, which `evoke bench schemas` also times."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai

from tests.clients.conftest import EVOKE
from tests.clients.task import KEY, MODEL

PROGRAM = """
import json, random
from evoke_dist.bench.serving.schemas import random_schema
print(json.dumps([random_schema(random.Random(seed)) for seed in range(100)]))
"""


def test_answers_obey_their_schemas_unless_they_are_marked_as_cut(url):
    schemas = json.loads(subprocess.check_output([EVOKE.with_name("python"), "-c", PROGRAM]))
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)

    def answer(schema):
        messages = [{"role": "user", "content": f"Describe a ship in JSON, with {', '.join(schema['properties'])}."}]
        form = {"type": "json_schema", "json_schema": {"name": "ship", "schema": schema}}
        response = client.chat.completions.create(model=MODEL, messages=messages, response_format=form, max_tokens=160)
        return response.choices[0]

    with ThreadPoolExecutor(16) as threads:
        answers = zip(schemas, threads.map(answer, schemas), strict=True)
    ended = [(schema, choice.message.content) for schema, choice in answers if choice.finish_reason == "stop"]
    assert len(ended) > 30
    for schema, text in ended:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
