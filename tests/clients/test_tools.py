"""Load generators and an evaluation harness, judged by the results that they report."""

import json
import subprocess
import sys
from pathlib import Path

import lm_eval
import pytest
from huggingface_hub import hf_hub_download
from lm_eval.tasks import TaskManager

from tests.clients.task import MODEL

REQUESTS, INPUT_TOKENS, OUTPUT_TOKENS = 6, 64, 16
QUESTIONS = [
    ("Which animal barks?", ["a dog", "a goldfish", "an owl"]),
    ("What is two plus three?", ["5", "23", "one hundred and six"]),
    ("What does water become when it freezes?", ["ice", "steam", "sand"]),
    ("Which city is in Switzerland?", ["Zürich", "São Paulo", "東京"]),
    ("Which day follows Monday?", ["Tuesday", "Sunday", "the day before Monday"]),
    ("Mia has a red hat and a blue coat. What colour is her coat?", ["blue", "red", "dark green"]),
]


def run(folder, tool, arguments):
    command = [Path(sys.executable).with_name(tool), *arguments.split()]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]


def test_aiperf_finishes_a_run_without_errors(url, tmp_path, monkeypatch):
    # Offline, it takes no folder, and wants every file of the model's repository in the cache.
    (tmp_path / "tokenizer").symlink_to(Path(hf_hub_download(MODEL, "tokenizer.json")).parent)
    monkeypatch.delenv("HF_HUB_OFFLINE")
    arguments = f"""profile --url {url} --model {MODEL} --endpoint-type chat --streaming --concurrency 2
        --request-count {REQUESTS} --isl {INPUT_TOKENS} --osl {OUTPUT_TOKENS}
        --tokenizer ./tokenizer --ui none --no-gpu-telemetry --artifact-dir results"""
    run(tmp_path, "aiperf", arguments)
    summary = json.loads((tmp_path / "results/profile_export_aiperf.json").read_text())
    assert summary["error_summary"] == []
    assert summary["request_count"]["avg"] == REQUESTS
    assert summary["time_to_first_token"]["min"] > 0


def test_guidellm_finishes_a_run_without_errors(url, tmp_path):
    arguments = f"""run --backend kind=openai_http,target={url} --profile kind=concurrent,streams=2
        --constraint kind=max_requests,count={REQUESTS} --output kind=json,path=results.json
        --data kind=synthetic_text,prompt_tokens={INPUT_TOKENS},output_tokens={OUTPUT_TOKENS}"""
    run(tmp_path, "guidellm", arguments)
    (benchmark,) = json.loads((tmp_path / "results.json").read_text())["benchmarks"]
    totals = benchmark["metrics"]["request_totals"]
    assert (totals["successful"], totals["errored"], totals["incomplete"]) == (REQUESTS, 0, 0)
    # It sends `ignore_eos`, and takes the lengths from the server's usage.
    assert {request["output_tokens"] for request in benchmark["requests"]["successful"]} == {OUTPUT_TOKENS}


def test_lm_eval_gets_the_log_likelihoods_of_its_own_back_end(url, tmp_path):
    (tmp_path / "quiz.jsonl").write_text("\n".join(json.dumps({"question": q, "choices": c}) for q, c in QUESTIONS))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "quiz.jsonl")}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "quiz.yaml").write_text(json.dumps(task))
    settings = {"tasks": ["quiz"], "task_manager": TaskManager(include_path=str(tmp_path), include_defaults=False)}

    def scores(back_end, options):
        results = lm_eval.simple_evaluate(back_end, options, device="cpu", batch_size=4, **settings)
        samples = sorted(results["samples"]["quiz"], key=lambda sample: sample["doc_id"])
        pairs = [pair for sample in samples for pair in sample["filtered_resps"]]
        return [score for score, _ in pairs], [greedy for _, greedy in pairs]

    served, served_greedy = scores("local-completions", f"model={MODEL},base_url={url}/v1/completions")
    expected, expected_greedy = scores("hf", f"pretrained={MODEL},dtype=float32")
    assert len(expected) == sum(len(choices) for _, choices in QUESTIONS)
    assert served == pytest.approx(expected, abs=1e-2)
    assert served_greedy == expected_greedy
