import json

import pytest

from evoke_client.errors import InputError
from evoke_dist.bench.context import scores
from tests import tiny


def test_each_kind_of_set_is_scored_beside_its_rival(tmp_path):
    def said(role, content, **others):
        return {"role": role, "content": content, **others}

    call = {"id": "1", "function": {"name": "find", "arguments": "{}"}}
    messages = [said("user", "Move booking QX81ZT."), said("assistant", None, tool_calls=[call])]
    messages += [said("tool", tiny.text(900), tool_call_id="1")]
    documents = [{"name": "a.txt", "text": tiny.text(1500)}, {"name": "b.txt", "text": "Zebras eat oats at noon."}]
    conversation = {"messages": [said("user", "What do zebras eat?")], "answer": "Oats.", "sources": ["b.txt"]}
    sets = {
        "agents": [{"messages": messages, "steps": [{"at": 3, "needs": ["QX81ZT"]}]}],
        "code": {
            "package": "json",
            "questions": [{"question": "Explain py_scanstring", "evidence": ["def py_scanstring("]}],
        },
        "follow-ups": {"documents": documents, "conversations": [conversation]},
    }
    for name, content in sets.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    (code := tmp_path / "code").mkdir()
    (code / "scan.py").write_text("def py_scanstring(text):\n    return text\n")
    rows = scores.run(tmp_path, [400], "evoke", code, lambda _: None).rows
    assert [(row["set"], row["evoke"], row["its share"]) for row in rows] == [
        ("agents", 1, 0),
        ("code", 1, 1),
        ("follow-ups", 1, 1),
    ]


def test_another_file_is_refused_by_name(tmp_path):
    (tmp_path / "other.json").write_text('{"documents": 3}')
    with pytest.raises(InputError, match=r"other\.json is not a set of agent runs"):
        scores.run(tmp_path, [], "evoke", None, lambda _: None)
