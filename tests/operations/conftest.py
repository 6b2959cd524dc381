import pytest

pytest.register_assert_rewrite("tests.command")

from tests.operations.site import running  # noqa: E402


@pytest.fixture(scope="module")
def site(tmp_path_factory, tiny_model, tiny_embedder):
    with running(tmp_path_factory.mktemp("site"), tiny_model, tiny_embedder) as site:
        yield site
