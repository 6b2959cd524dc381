"""Backups, on a real engine and stores."""

import contextlib
import threading
from types import SimpleNamespace

import pytest

from evoke_client.api.jobs import Document, JobSpec
from evoke_client.api.requests import Question, SessionOptions
from evoke_client.errors import InputError
from evoke_dist.jobs import records
from evoke_dist.jobs.board import JobBoard
from evoke_dist.serving.inspection import backup, integrity
from evoke_dist.store import survey
from evoke_dist.telemetry.counters import Counters
from tests.rig import Rig, until


def cluster_of(rig, find_jobs=lambda: None):
    return SimpleNamespace(
        pool=lambda: rig.pool,
        call=lambda call: rig.engine.submit(call).result(),
        require_recovered=lambda _: None,
        find_jobs=find_jobs,
    )


def board_of(rig):
    return JobBoard(rig.pool, lambda call, *_: rig.engine.submit(call), Counters())


def everyone(_):
    return True


def test_a_backup_under_load_restores_into_an_empty_service(rig, tmp_path, tiny_embedder):
    quiet = rig.session("quiet", tenant="acme")
    quiet.add("The harbour board signed it.", "lease")
    quiet.add("A secret that was removed.", "secret")
    quiet.remove("secret")
    job = records.JobKey("default", "j")
    board_of(rig).upload(job, 0, 0, "A document.")
    spec = JobSpec("j", None, SessionOptions("of the job"), False, (Document("d", False, 1.0),), (Question("a", 1),))
    board_of(rig).submit(spec)
    busy, stop = rig.session("busy"), threading.Event()

    def chat():
        while not stop.is_set():
            busy.ask("More?", 1)

    (talker := threading.Thread(target=chat)).start()
    try:
        before = until(lambda: busy.info().turns)
        content = b"".join(backup.write(cluster_of(rig), everyone))
    finally:
        stop.set()
        talker.join()
    assert b"harbour board" in content and b"A secret" not in content
    own = backup.read(backup.write(cluster_of(rig), "acme".__eq__))
    assert [(log.tenant, log.name) for log, _ in own] == [("acme", "quiet")]
    with contextlib.closing(Rig(tmp_path / "empty", rig.engine.model, tiny_embedder)) as new:
        board = board_of(new)
        cluster = cluster_of(new, board.load)
        assert backup.restore(cluster, [content], "acme".__eq__).sessions == 1
        pieces = [content[at : at + 1000] for at in range(0, len(content), 1000)]
        restored = backup.restore(cluster, pieces, everyone)
        assert (restored.sessions, restored.jobs, restored.skipped) == (1, 1, 1)
        assert before <= new.session("busy").info().turns <= busy.info().turns
        assert new.session("quiet", tenant="acme").ask("Who?").text == quiet.ask("Who?").text
        until(lambda: board.tend(1) or board.statuses("default", None)[0].ended)
        assert board.statuses("default", None)[0].state == "done"
        verified = integrity.verify(cluster)
        assert verified.logs == 3 and not verified.damage and not verified.unchecked_stores


def test_a_file_that_is_not_a_whole_backup_is_refused(rig):
    rig.session("s").add("Some text.")
    content = b"".join(backup.write(cluster_of(rig), everyone))
    rig.pool.erase_log("default", "s")
    for bad, cause in {
        b"": "not a backup",
        b"EVOKE backup 2\n": "newer format",
        content[:-50]: "truncated",
        content[:15] + b"\xff" * 8 + content[23:]: "truncated",
        content.replace(b"Some text", b"Same text"): "damaged",
    }.items():
        with pytest.raises(InputError, match=cause):
            backup.restore(cluster_of(rig), [bad], everyone)
    assert not survey.live_logs(rig.pool.members)
    with pytest.raises(InputError, match="truncated"):
        backup.restore(cluster_of(rig), [content[:-8]], everyone)
