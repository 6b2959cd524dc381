import json

import numpy as np
import pytest

from evoke_client.errors import InputError
from evoke_dist.bench.quality import qa_chunks, qa_data, qa_report
from evoke_dist.bench.quality.qa_chunks import Chunk
from evoke_dist.bench.quality.qa_data import Query, QuestionSet
from evoke_dist.bench.quality.qa_report import OURS, RIVAL, Answer, SetResult
from evoke_dist.bench.quality.qa_rival import BM25, Retriever

TEXT = "The ferry leaves at noon. It calls at Orra and\nthen at Skell. Dogs travel free."
QUERY = Query("Where does the ferry call?", ("Orra and Skell", "two islands"), ("Orra and then at Skell",))
SET = {
    "documents": [{"name": "ferry.txt", "text": TEXT}],
    "questions": [{"question": "When?", "answers": ["noon"], "evidence": ["at noon"]}],
}


def test_replies_are_scored_against_the_closest_answer():
    assert qa_data.f1("The two islands.", QUERY) == 1
    assert qa_data.f1("Orra", QUERY) == 0.5
    assert qa_data.is_right("It calls at ORRA AND SKELL.", QUERY)
    assert not qa_data.is_right("Orra", QUERY)


@pytest.mark.parametrize(
    ("shown", "found"),
    [
        ([TEXT], 1),
        (["It calls at Orra and", "then at Skell."], 1),
        (["It calls at Orra and", "ferry.txt", "then at Skell."], 1),
        (["then at Skell.", "", "It calls at Orra and"], 1),
        (["It calls at Orra", "then at Skell."], 0),
        ([], 0),
    ],
)
def test_evidence_may_span_pieces_but_must_be_whole(shown, found):
    assert qa_data.evidence_found(shown, QUERY, [TEXT]) == found


def test_each_quotation_counts_for_its_share():
    assert qa_data.evidence_found(["Dogs travel free."], Query("", (), ("at noon", "travel free")), [TEXT]) == 0.5


def test_sets_are_chosen_by_name_and_english_comes_first(tmp_path):
    for name, extra in {"a-de": {}, "two-hop": {}, "q-it": {"language": "en"}}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(SET | extra))
    found = [(each.name, each.language) for each in qa_data.read_sets(tmp_path)]
    assert found == [("q-it", "en"), ("two-hop", "en"), ("a-de", "de")]
    assert [each.name for each in qa_data.read_sets(tmp_path, ["a-de"])] == ["a-de"]
    with pytest.raises(InputError, match="no set 'b'"):
        qa_data.read_sets(tmp_path, ["b"])


@pytest.mark.parametrize(
    "content",
    [[], {}, SET | {"questions": []}, SET | {"questions": [{"question": "When?", "answers": "noon", "evidence": []}]}],
)
def test_a_malformed_set_is_refused(tmp_path, content):
    (file := tmp_path / "bad.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match="is not a question set"):
        qa_data.read_sets(file)


def test_a_sample_asks_only_about_its_documents_and_grows_by_adding():
    documents = {f"{n}.txt": f"Pier {n} is closed." for n in range(9)}
    whole = QuestionSet("piers", "en", documents, [Query(name, ("closed",), (t,)) for name, t in documents.items()])
    sample = whole.sample(None, 3, seed=1)
    assert len(sample.documents) == 3
    assert {query.text for query in sample.queries} == set(sample.documents)
    assert whole.sample(2, None, seed=1).queries == whole.sample(5, None, seed=1).queries[:2]


@pytest.mark.parametrize("sentence", ["The tide turns\nat six. ", "\u6f6e\u6c34\u516d\u70b9\u8f6c\u5411\u3002", "x"])
def test_chunks_are_full_end_with_a_sentence_and_lose_nothing(sentence):
    chunks = qa_chunks.cut({"tide_table.txt": sentence * 700})
    assert all(550 < len(chunk.text) <= 600 and chunk.text.endswith(sentence.strip()) for chunk in chunks[:-1])
    assert qa_data.without_space("".join(chunk.text for chunk in chunks)) == qa_data.without_space(sentence * 700)
    assert {chunk.heading for chunk in chunks} == {"tide table"}


@pytest.mark.parametrize(
    ("text", "headings"),
    [
        ("# Orra\n\nAn island.\n\n# Skell\n\nA rock.", ["# Orra", "# Skell"]),
        ("DATE: 1 May\nAda: Hello.\n\nDATE: 2 May\nAda: Goodbye.", ["DATE: 1 May", "DATE: 2 May"]),
        ("On tides\n\nDate: 1 May\n\nThey turn.", ["On tides"]),
    ],
)
def test_a_chunk_stands_under_its_title_heading_or_date(text, headings):
    assert [chunk.heading for chunk in qa_chunks.cut({"1.txt": text})] == headings


def test_the_gold_chunks_hold_all_of_the_evidence():
    chunks = [Chunk("Ferry", text) for text in ("At noon.", "It calls at Orra and", "then at Skell.", "Dogs.")]
    assert qa_chunks.holding(QUERY.evidence, chunks) == chunks[1:3]


def test_bm25_stems_words_and_splits_chinese():
    assert BM25(["the dog sleeps", "the ferries sailed"], "en").scores("Is the ferry sailing?").argmax() == 1
    assert BM25(["\u72d7\u5728\u7761", "\u6e21\u8f6e\u5f00\u4e86"], "zh").scores("\u6e21\u8f6e\u5462").argmax() == 1


def test_the_rival_reranks_twenty_chunks_found_by_words_or_meaning_and_shows_the_best_last():
    texts = [f"filler {n}" for n in range(40)] + ["a boat", "the ferry"]

    def embed(batch):
        return np.array([[float("boat" in text or "?" in text)] for text in batch])

    def rerank(_, passages):
        assert len(passages) == 20
        return np.array([2 * ("boat" in text) + ("ferry" in text) for text in passages])

    found = Retriever([Chunk("", text) for text in texts], "en", embed, rerank).retrieve("ferry?")
    assert [chunk.text for chunk in found] == ["filler 0", "the ferry", "a boat"]


def test_an_interval_has_the_usual_width_and_weighs_sets_equally():
    assert qa_report.paired_interval([[1, -1] * 200]) == pytest.approx((0, -0.098, 0.098), abs=0.015)
    assert qa_report.paired_interval([[1] * 90, [0] * 10]) == (0.5, 0.5, 0.5)


def test_the_report_pairs_questions_and_keeps_other_languages_apart():
    def answers(scores, seconds):
        return [Answer(dict.fromkeys(("evidence", "F1", "right"), each), [], "", seconds) for each in scores]

    english = {OURS: answers([0.25, 0.75], 0.1), RIVAL: answers([0.5, 1], 0.5)}
    german = {OURS: [Answer({"evidence": 1}, [])], RIVAL: [Answer({"evidence": 0}, [])]}
    results = [SetResult("a", "en", english), SetResult("b", "en", english), SetResult("c-de", "de", german)]
    report = qa_report.report("", results)
    assert [row["F1"] for row in report.rows if row.get("set") == "all English"] == [
        "0.500",
        "0.750",
        "-0.250 (-0.250 to -0.250)",
    ]
    assert [bar.value for bar in report.bars] == pytest.approx([2 / 3] * 3 + [5] + [-0.25] * 3 + [0.5, 1])
    assert [bar.met for bar in report.bars] == [False] * 3 + [True] + [False] * 4 + [True]
