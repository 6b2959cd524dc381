import itertools

import pytest

from tests.store.shipping.site import Site


@pytest.fixture
def url(tmp_path):
    return f"file://{tmp_path}/object store"


@pytest.fixture
def site(tmp_path, url):
    """Starts a pool on empty disks."""
    sites, numbers = [], itertools.count()

    def site(**settings):
        sites.append(Site(tmp_path / f"site-{next(numbers)}", url, **settings))
        return sites[-1]

    yield site
    for each in sites:
        each.close()
