import json

import pytest

from evoke_client.api.requests import Addition
from evoke_client.errors import InputError
from evoke_client.job import additions
from evoke_dist.documents.files import local_reader
from evoke_dist.jobs.file import job_lines, parse_job


def test_documents_are_paths_beside_the_job_file_or_texts(tmp_path):
    (tmp_path / "a.md").write_text("Text A")
    line = '{"id": 7, "files": ["a.md", {"text": "Text B", "pinned": true}], "question": "Why?", '
    line += '"budget": null, "seed": 3.0}'
    (tmp_path / "jobs").write_bytes(f"\r\n{line}\r\n".encode("utf-16"))
    ((number, read),) = job_lines(tmp_path / "jobs")
    documents = [Addition("Text A", "a.md"), Addition("Text B", pinned=True)]
    assert (number, parse_job(read, tmp_path)) == (
        2,
        {"name": "7", "documents": documents, "questions": "Why?", "seed": 3},
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("[1]", "must be a JSON object"),
        ("[" * 100_000, "nested deeper than the limit"),
        ('{"questons": []}', "nearest is 'questions'"),
        ('{"budget": "large"}', "'budget' must be a whole number"),
        ('{"budget": true}', "'budget' must be a whole number"),
        ('{"documents": [{"name": "x"}]}', 'either "path" or "text"'),
        ('{"documents": ["a\\u0000b"]}', "cannot read"),
        ('{"question": "a", "questions": ["b"]}', "twice"),
    ],
    ids=range(8),
)
def test_a_bad_line_names_its_fault(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        parse_job(line, tmp_path)


JOBS = [{"name": "a", "questions": ["Who?"]}, {"name": "b]", "questions": ["Why?"]}]


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        (json.dumps(JOBS), [1, 1]),
        (json.dumps(JOBS, indent=1) + "\n", [2, 8]),
        ("[" + ",\n".join(map(json.dumps, JOBS)) + "]", [1, 2]),
        ("\n".join(json.dumps(job, indent=1) for job in JOBS), [1, 7]),
    ],
    ids=range(4),
)
def test_jobs_may_be_a_json_array_or_spread_over_lines(tmp_path, text, numbers):
    (tmp_path / "jobs").write_text(text)
    assert [(number, json.loads(job)) for number, job in job_lines(tmp_path / "jobs")] == [
        *zip(numbers, JOBS, strict=True)
    ]


def test_a_broken_array_gets_one_error_but_a_bad_first_line_spoils_no_other(tmp_path):
    (tmp_path / "jobs").write_text('[\n{"name": "a"}\n{"name": "b"}]')
    with pytest.raises(InputError, match=r"nor valid JSON: .* line 3"):
        job_lines(tmp_path / "jobs")
    (tmp_path / "jobs").write_text('[1]\n{"name": "b"}')
    assert list(job_lines(tmp_path / "jobs")) == [(1, "[1]"), (2, '{"name": "b"}')]


def test_a_jobs_folders_are_read_by_the_usual_rules_and_each_file_once(tmp_path):
    (tmp_path / "d").mkdir()
    for name, text in {".gitignore": "*.log", "a.log": "Log", "b.md": "Grüße"}.items():
        (tmp_path / "d" / name).write_bytes(text.encode("mac_roman"))
    line = json.dumps({"documents": ["d", "./d/b.md"], "sources": "./d/b.md"})
    job = parse_job(line, tmp_path, local_reader(print, "mac_roman"))
    assert job == {"documents": [Addition("Grüße", "d/b.md")], "sources": ["d/b.md"]}
    assert [each.name for each in additions(tmp_path / "d", local_reader(print))] == [f"{tmp_path}/d/b.md"]
