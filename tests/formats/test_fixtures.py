"""What every earlier release stored opens, whole."""

import json
import tarfile
from pathlib import Path

import pytest

from evoke_client.errors import StoreError
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.jobs import records
from evoke_dist.serving.inspection import archive
from evoke_dist.store.folder import FORMAT
from evoke_dist.store.server import StoreServer
from tests.formats.make_fixture import QUESTION
from tests.rig import LIMITS, Rig


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path):
    with tarfile.open(Path(__file__).with_name(f"format-{request.param}.tar.xz")) as file:
        file.extractall(tmp_path, **{"filter": "data"} if hasattr(tarfile, "data_filter") else {})
    return tmp_path


def messages(transcript):
    return [[each.role, each.name, each.pinned, each.text] for each in transcript.in_order()]


def test_its_sessions_their_kv_its_jobs_and_its_exports_open(stored):
    expected = json.loads((stored / "expected.json").read_text())
    rig = Rig(stored / "data/store-0", str(stored / "model"), str(stored / "embedder"))
    try:
        assert rig.store.membership.stores == (rig.store.folder.store_id,)
        for name, was in expected.items():
            session = rig.session(name, tenant=was["tenant"])
            info = session.info()
            assert messages(session.inner.transcript) == was["messages"]
            assert (info.context_tokens, info.turns, info.budget, info.notice) == (was["context_tokens"], 1, 448, None)
            stats = session.ask(QUESTION).stats
            assert stats.recomputed_tokens == 0 < stats.restored_tokens
        job = records.JobKey("default", "job1")
        assert records.status(rig.pool, job)[0].state == "done"
        assert records.JobRecord(rig.pool, job).spec.questions[0].text == QUESTION
        results = records.results(rig.pool, job)
        assert [(each["question"], each["answer"]) for each in results] == [(QUESTION, "Gate 11.")]
    finally:
        rig.close()
    _, entries = archive.read((stored / "plain.evoke").read_bytes())
    assert messages(Transcript.replayed(entry.payload for entry in entries)) == expected["plain"]["messages"]


def test_a_newer_format_is_refused_untouched(stored):
    def state():
        return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in stored.rglob("*")}

    (stored / "data/store-0/store.json").write_text(json.dumps({"format": FORMAT + 1, "store_id": "x"}))
    before = state()
    with pytest.raises(StoreError, match="upgrade evoke-dist"):
        StoreServer(stored / "data/store-0", LIMITS)
    assert state() == before
