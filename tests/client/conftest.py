import pytest

from tests.serving.conftest import serve  # noqa: F401  (a fixture)


@pytest.fixture
def served(serve):  # noqa: F811
    return serve()
