"""The shipper's tests again, on the S3 server."""

from tests.store.shipping.test_shipping import *  # noqa: F403
