"""How long `evoke ask` on a stored session takes to give its first token, from the command's start."""

import subprocess
import sys
import tempfile
import time
from collections import defaultdict

from evoke_client.api.results import Progress
from evoke_client.errors import EvokeError
from evoke_dist.bench import corpus
from evoke_dist.bench.report import Report, ShowProgress, setting, spread, token_counter
from evoke_dist.client import connect

_TOKENS, _BUDGET = 2000, 1024
_TRANSFORMERS = """
import sys, torch, transformers
tokens = transformers.AutoTokenizer.from_pretrained(sys.argv[1])("Hello", return_tensors="pt")
print(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])(**tokens).logits[0, -1].argmax(), flush=True)
"""


def run(model: str, repeats: int, show: ShowProgress) -> Report:
    (fact,), seconds = corpus.facts(0, 1), defaultdict[str, list[float]](list)
    with tempfile.TemporaryDirectory(prefix="evoke-bench-") as folder:
        ask = ["-m", "evoke_dist", "ask", "-q", fact.question, "--session", "stored", "--max-tokens", "4"]
        ask += ["--model", model, "--data-dir", folder, "--object-store", ""]
        with connect("", model=model, data_dir=folder, object_store="") as client:
            title = f"A stored session of {_TOKENS:,} tokens ({setting(client)})"
            client.session("stored", _BUDGET).add(corpus.prose(0, _TOKENS, token_counter(model), [fact.statement]))
            seconds["`evoke ask`, while a service runs"] = [_first_output(ask) for _ in range(repeats)]
        for repeat in range(repeats):
            show(Progress("Starting", repeat, repeats))
            seconds["`evoke ask`, which starts one"].append(_first_output(ask))
            seconds["transformers, with no document"].append(_first_output(["-c", _TRANSFORMERS, model]))
    return Report(title, [{"command": case, "first token, s": spread(runs)} for case, runs in seconds.items()])


def _first_output(arguments: list[str]) -> float:
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, stderr=log) as process:
            assert process.stdout
            process.stdout.read(1)
            seconds = time.perf_counter() - started
            process.communicate()
        if process.returncode:
            log.seek(0)
            raise EvokeError(log.read().strip()[-500:])
    return seconds
