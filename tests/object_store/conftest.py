import uuid

import pytest

from tests.object_store import s3_server
from tests.store.shipping.conftest import site  # noqa: F401


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with s3_server.running(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def url(s3):
    return f"s3://evoke/{uuid.uuid4().hex}"
