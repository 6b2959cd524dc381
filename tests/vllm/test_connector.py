"""Real vLLM, in an environment without Ray, against a real service. `make test-vllm` runs this."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import psutil
import pytest

import evoke_dist
from tests import tiny
from tests.oracle import Oracle
from tests.rig import until

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.timeout(1200)


@contextlib.contextmanager
def vllm(model, url):
    command = [ROOT / ".venv-vllm/bin/python", "-P", Path(__file__).with_name("generate.py"), model, url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, env=os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""}, **pipes
    ) as process:

        def generate(prompt, **others):
            print(json.dumps({"prompt": prompt, **others}), file=process.stdin, flush=True)
            for line in process.stdout:
                if line.startswith(">"):
                    return tuple(json.loads(line[1:]))
                print(line, end="")
            pytest.fail("vLLM ended")

        yield generate
        process.communicate(timeout=60)


def test_a_second_vllm_loads_the_prefix_and_writes_the_same_text_whatever_befalls_the_store(tmp_path, tiny_embedder):
    model, prompt = tiny.checkpoint(tmp_path / "model", head_dim=64), tiny.text(1500)
    oracle = Oracle(model)
    tokens = oracle.tokenizer.encode(prompt)
    with evoke_dist.connect(
        model=model, embedder=tiny_embedder, data_dir=tmp_path / "data", warm_bytes="8MiB"
    ) as client:
        url = client.serve(port=0).url
        with vllm(model, url) as generate:
            text, cached = generate(prompt)
        assert (text, cached) == (oracle.greedy(tokens, 12), 0)
        until(lambda: client.info().stores[0].cold.blocks >= len(tokens) // 128)
        (store,) = [p for p in psutil.Process().children(recursive=True) if p.name().startswith("ray::StoreActor")]

        with vllm(model, url) as generate:
            again, cached = generate(prompt)
            assert again == text and cached > len(tokens) - 129

            (arena,) = [path for path in Path(f"/proc/{store.pid}/fd").iterdir() if "evoke-warm" in os.readlink(path)][
                :1
            ]
            with arena.open("r+b") as file:
                file.seek(client.info().stores[0].warm.used_bytes // 2)
                file.write(b"damage")
            assert generate(prompt)[0] == text
            assert generate(prompt) == (text, cached)  # the block has been stored anew

            assert generate(prompt, cache_salt="another tenant") == (text, 0)
            assert generate(prompt, reset=True) == (text, 0)
            until(lambda: generate(prompt) == (text, cached))
            store.kill()
            assert generate(prompt) == (text, 0)
