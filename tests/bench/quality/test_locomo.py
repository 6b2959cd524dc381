import contextlib
import json

import pytest

from evoke_client import Session
from evoke_client.errors import InputError
from evoke_dist.bench.quality import locomo
from evoke_dist.bench.quality.locomo_data import f1, read_conversations
from evoke_dist.bench.report import fresh_service


@pytest.fixture
def data(tmp_path):
    turns = [
        {"speaker": "AB"[n % 2], "dia_id": f"D1:{n}", "text": f"Crate {n} weighs {7 * n} kilos."} for n in range(40)
    ]
    asked = [
        {"question": f"Crate {n}?", "answer": 7 * n, "evidence": [f"D1:{n}"], "category": 1 + n % 5}
        for n in range(0, 40, 2)
    ]
    (path := tmp_path / "locomo.json").write_text(json.dumps([{"conversation": {"session_1": turns}, "qa": asked}]))
    return path


@pytest.fixture
def one_service(tiny_model, tiny_embedder, monkeypatch):
    """The runs of a test share a service, because starting it takes longer than a run."""
    with fresh_service(tiny_model, embedder=tiny_embedder) as client:
        monkeypatch.setattr(locomo, "fresh_service", lambda model: contextlib.nullcontext(client))
        yield


def test_f1_ignores_case_punctuation_and_articles():
    assert (f1("The Prius!", "a prius"), f1("red car", "red bus"), f1("", "the")) == (1, 0.5, 0)


def test_a_cut_keeps_only_questions_whose_evidence_is_left(data):
    (whole,) = read_conversations(data)
    cut = whole.cut(300, len)
    assert len(whole.queries) == 16
    assert 250 < len(cut.text) <= 300
    assert cut.queries and all(f"weighs {query.answer} kilos" in cut.text for query in cut.queries)
    data.write_text("{}")
    with pytest.raises(InputError, match="not in LoCoMo's format"):
        read_conversations(data)


def test_a_run_writes_its_table_json_and_plot_and_resumes(data, tmp_path, tiny_model, one_service, monkeypatch):
    asked, ask, output = [], Session.ask, tmp_path / "out"
    monkeypatch.setattr(Session, "ask", lambda *given, **named: asked.append(1) or ask(*given, **named))
    for questions in (2, 12):
        choices = locomo.Choices(tiny_model, ("evoke", "full", "retrieval"), (256,), ("raw",), None, questions, None, 0)
        report = locomo.run(data, output, choices, lambda _: None)
        with (output / "answers.jsonl").open("a") as journal:
            journal.write('\n{"id": "cut o')
    assert len(asked) == 3 * 12
    results = json.loads((output / "results.json").read_text())["results"]
    assert [row["policy"] for row in report.rows] == ["evoke", "full", "retrieval"]
    assert [each["f1"]["all"]["questions"] for each in results] == [12] * 3
    assert results[0]["peak_kv_bytes"] <= 256 * 1024 < results[1]["peak_kv_bytes"]
    assert (output / "quality.png").read_bytes().startswith(b"\x89PNG")
