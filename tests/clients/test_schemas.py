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


def test_100_of_100_answers_obey_their_schemas(url):
    schemas = json.loads(subprocess.check_output([EVOKE.with_name("python"), "-c", PROGRAM]))
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)

    def answer(schema):
        messages = [{"role": "user", "content": f"Describe a ship in JSON, with {', '.join(schema['properties'])}."}]
        form = {"type": "json_schema", "json_schema": {"name": "ship", "schema": schema}}
        response = client.chat.completions.create(model=MODEL, messages=messages, response_format=form, max_tokens=160)
        return response.choices[0].message.content

    with ThreadPoolExecutor(16) as threads:
        for schema, text in zip(schemas, threads.map(answer, schemas), strict=True):
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
