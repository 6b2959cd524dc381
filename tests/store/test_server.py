import pytest

from evoke_client.errors import StoreError
from evoke_dist.store.server import StoreServer
from tests.rig import LIMITS


def test_a_second_owner_and_a_newer_format_are_refused(tmp_path):
    store = StoreServer(tmp_path, LIMITS)
    with pytest.raises(StoreError, match="in use"):
        StoreServer(tmp_path, LIMITS)
    store.close()
    (tmp_path / "store.json").write_text('{"format": 99}')
    with pytest.raises(StoreError, match="format 99"):
        StoreServer(tmp_path, LIMITS)


def test_only_the_owner_can_read_the_data_folder(tmp_path):
    StoreServer(tmp_path / "data", LIMITS).close()
    assert {(tmp_path / "data" / name).stat().st_mode & 0o777 for name in ("", "blocks", "logs")} == {0o700}


def test_a_store_will_not_listen_beyond_loopback_without_a_secret(tmp_path):
    with pytest.raises(StoreError, match="without the cluster's secret"):
        StoreServer(tmp_path, LIMITS, "0.0.0.0")
