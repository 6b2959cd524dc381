import pytest

from evoke_dist.store.server import StoreServer
from tests.rig import LIMITS


@pytest.fixture
def stores(tmp_path):
    stores = [StoreServer(tmp_path / str(number), LIMITS) for number in range(4)]
    yield stores
    for store in stores:
        store.close()
