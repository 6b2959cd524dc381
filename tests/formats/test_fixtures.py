"""What every earlier release stored opens, whole."""

import contextlib
import json
import tarfile
from pathlib import Path

import pytest

from evoke_client.errors import StoreError
from evoke_dist.engine.engine import Engine
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.jobs import records
from evoke_dist.model.loading import load_model
from evoke_dist.serving.inspection import archive, backup
from evoke_dist.store.folder import FORMAT
from evoke_dist.store.server import StoreServer
from tests.formats.make_fixture import QUESTION
from tests.local import LocalSession
from tests.rig import LIMITS, Rig
from tests.store.shipping.site import Site


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path):
    return extracted(f"format-{request.param}", tmp_path)


def extracted(name, folder):
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as file:
        file.extractall(folder, **{"filter": "data"} if hasattr(tarfile, "data_filter") else {})
    return folder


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


def test_an_object_store_opens_on_empty_disks(tmp_path):
    extracted("object-store-1", extracted("format-2", tmp_path))
    with contextlib.closing(Site(tmp_path / "new", f"file://{tmp_path}/object-store").open()) as site:
        model = load_model(str(tmp_path / "model"), None, "cpu", None)
        with contextlib.closing(Engine(model, site.client, str(tmp_path / "embedder"))) as engine:
            for name, was in json.loads((tmp_path / "expected.json").read_text()).items():
                session = LocalSession(engine, name, tenant=was["tenant"])
                assert messages(session.inner.transcript) == was["messages"]
                stats = session.ask(QUESTION).stats
                assert stats.recomputed_tokens == 0 < stats.restored_tokens
        assert records.status(site.client, records.JobKey("default", "job1"))[0].state == "done"


def test_a_backup_opens(tmp_path):
    extracted("object-store-1", extracted("format-2", tmp_path))
    logs = {log.name: entries for log, entries in backup.read([(tmp_path / "all.evoke").read_bytes()])}
    for name, was in json.loads((tmp_path / "expected.json").read_text()).items():
        assert messages(Transcript.replayed(entry.payload for entry in logs.pop(name))) == was["messages"]
    assert list(logs) == ["job1"]


def test_a_newer_format_is_refused_untouched(stored):
    def state():
        return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in stored.rglob("*")}

    (stored / "data/store-0/store.json").write_text(json.dumps({"format": FORMAT + 1, "store_id": "x"}))
    before = state()
    with pytest.raises(StoreError, match="upgrade evoke-dist"):
        StoreServer(stored / "data/store-0", LIMITS)
    assert state() == before
