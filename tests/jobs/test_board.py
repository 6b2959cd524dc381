"""The job board, on a real engine and store."""

import pytest

from evoke_client.api import calls
from evoke_client.api.jobs import Document, JobSpec
from evoke_client.api.requests import Question, SessionOptions
from evoke_client.errors import AccessError, DiskError, QuotaError, StoreFullError, UnavailableError
from evoke_dist.jobs import board
from evoke_dist.jobs.records import JobKey
from evoke_dist.telemetry.counters import Counters
from tests.remains import kinds_in, secret, traces
from tests.rig import until


def run(rig, monkeypatch, failure):
    """Runs a job of three questions. `failure` gives the error, if any, that a call meets on its way to the engine."""

    def submit(call, emit=None, request_id=None):
        if error := failure(call):
            raise error
        return rig.engine.submit(call)

    monkeypatch.setattr(board, "_RETRY_SECONDS", 0)
    jobs = board.JobBoard(rig.pool, submit, counters := Counters())
    jobs.submit(JobSpec("j", None, SessionOptions("s"), False, (), tuple(Question(text, 1) for text in "abc")))
    until(lambda: jobs.tend(1) or jobs.statuses("default", None)[0].ended)
    jobs.close()
    (restarted := board.JobBoard(rig.pool, submit, Counters())).load()
    return restarted.statuses("default", None)[0], counters.counts()


@pytest.mark.parametrize(
    ("error", "cause"), [(KeyError("x"), "KeyError: 'x'"), (UnavailableError("it died"), "it died")]
)
def test_a_job_that_always_raises_ends_as_failed_with_its_cause(rig, monkeypatch, caplog, error, cause):
    monkeypatch.setattr(board, "_PATIENCE_SECONDS", 5 / 2**30)
    status, counts = run(rig, monkeypatch, lambda _: error)
    assert (status.state, status.error, counts) == ("failed", cause, {"jobs/retried": 4, "jobs/failed": 1})
    assert "job j failed" in caplog.text


def test_a_job_outlasts_an_outage_and_errors_that_are_far_between(rig, monkeypatch):
    errors = iter([UnavailableError("restarting")] * 50 + ([KeyError()] * 3 + [None]) * 3)
    status, counts = run(rig, monkeypatch, lambda call: isinstance(call, calls.Ask) and next(errors))
    assert (status.state, status.answers, counts) == ("done", 3, {"jobs/retried": 59, "jobs/done": 1})


def test_a_job_outlasts_a_store_that_refuses_for_a_while_but_not_its_quota(rig, monkeypatch):
    errors = iter(
        [DiskError("failing"), StoreFullError("full"), AccessError("an old secret"), None, QuotaError("used")]
    )
    status, counts = run(rig, monkeypatch, lambda call: isinstance(call, calls.Ask) and next(errors))
    assert (status.answers, status.error, counts) == (1, "used", {"jobs/retried": 3, "jobs/failed": 1})


def test_a_job_reads_again_the_documents_that_its_session_has_lost(rig, monkeypatch):
    def submit(call, emit=None, request_id=None):
        if isinstance(call, calls.Ask):
            sources.append(rig.engine.submit(calls.Describe(call.options)).result().sources)
            if len(sources) == 1:
                rig.engine.submit(calls.Remove(call.options, "second")).result()
                raise UnavailableError("the disks are lost")
        return rig.engine.submit(call)

    monkeypatch.setattr(board, "_RETRY_SECONDS", 0)
    sources, jobs, names = [], board.JobBoard(rig.pool, submit, Counters()), ["first", "second"]
    for number, name in enumerate(names):
        jobs.upload(JobKey("default", "j"), number, number, f"The {name} text.")
    documents = tuple(Document(name, False, 1.0) for name in names)
    jobs.submit(JobSpec("j", None, SessionOptions("s"), False, documents, (Question("a", 1),)))
    until(lambda: jobs.tend(1) or jobs.statuses("default", None)[0].ended)
    assert sources == [names, names] and jobs.statuses("default", None)[0].documents_read == 2


@pytest.mark.parametrize("pieces", [[], ["Only the first "]])
def test_a_job_whose_documents_were_not_all_shipped_fails_instead_of_reading_a_part(rig, pieces):
    jobs = board.JobBoard(rig.pool, lambda call, *_: rig.engine.submit(call), Counters())
    for number, piece in enumerate(pieces):
        jobs.upload(JobKey("default", "j"), number, 0, piece)
    documents = (Document("lease", False, 1.0, len("Only the first piece is there.")),)
    jobs.submit(JobSpec("j", None, SessionOptions("s"), False, documents, (Question("a", 1),)))
    until(lambda: jobs.tend(1) or jobs.statuses("default", None)[0].ended)
    (status,) = jobs.statuses("default", None)
    assert (status.state, status.documents_read) == ("failed", 0) and "submit it again" in status.error


def test_a_structured_answer_that_was_cut_fails_its_job_after_the_other_questions(rig):
    schema = '{"const": {"harbour": "North pontoon"}}'
    questions = (Question("a", 1), Question("b", 3, schema=schema), Question("c", 99, schema=schema))
    jobs = board.JobBoard(rig.pool, lambda call, *_: rig.engine.submit(call), Counters())
    jobs.submit(JobSpec("j", None, SessionOptions("s"), False, (), questions))
    until(lambda: jobs.tend(1) or jobs.statuses("default", None)[0].ended)
    jobs.close()
    (status,) = jobs.statuses("default", None)
    free, cut, whole = jobs.results(board.JobKey("default", "j"))
    assert (status.state, status.error) == ("failed", f"question 2: {cut['error']}")
    assert "cut after 3 tokens" in cut["error"] and whole["answer"].startswith(cut["answer"])
    assert "error" not in free and "error" not in whole


def test_a_jobs_kv_stays_a_cache_until_the_job_is_deleted_with_all_else_of_it(rig, tmp_path):
    def submit(call, emit=None, request_id=None):
        if isinstance(call, calls.Ask):
            sought.update(traces(rig.pool, "s"))
        return rig.engine.submit(call)

    sought, jobs, key = {}, board.JobBoard(rig.pool, submit, Counters()), JobKey("default", "j")
    jobs.upload(key, 0, 0, secret(1))
    documents, questions = (Document("harriet-voss.txt", False, 1.0),), (Question(secret(2, 5), 1),)
    jobs.submit(JobSpec("j", None, SessionOptions("s", 256), False, documents, questions))
    until(lambda: jobs.tend(1) or jobs.statuses("default", None)[0].ended)
    sought["question"] = [secret(2, 5).encode()]
    rig.store.tiers.flush()
    assert rig.store.logs.database.wipe() and kinds_in(tmp_path, sought) == sought.keys() - {"token ids"}
    jobs.delete(key)
    assert not rig.store.tiers.saved_keys() and not rig.store.logs.unerased_headers()
    rig.close()
    assert kinds_in(tmp_path, sought) == set()
