import pytest

from evoke_dist.api.requests import Addition
from evoke_dist.errors import InputError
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
