"""A real S3 server on loopback: seaweedfs, whose `weed` must be on the path. Run these under tests/isolated."""

import contextlib
import json
import os
import subprocess
import time
import uuid

import httpx2
import pytest

from evoke_dist.store.objects.bucket import Bucket, ObjectStoreError
from tests.rig import until
from tests.store.shipping.conftest import site  # noqa: F401

ENVIRONMENT = {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:8333",
    "AWS_REGION": "us-east-1",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "not a secret",
}


def answers():
    with contextlib.suppress(ObjectStoreError, httpx2.TransportError):
        httpx2.post("http://127.0.0.1:8888/buckets/evoke/", trust_env=False)
        for _ in range(3):  # a new server takes a first write, and then stalls for a while
            Bucket("s3://evoke").create(f"probes/{uuid.uuid4().hex}", b"x" * 4096)
            time.sleep(1)
        return True


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    keys = {"accessKey": ENVIRONMENT["AWS_ACCESS_KEY_ID"], "secretKey": ENVIRONMENT["AWS_SECRET_ACCESS_KEY"]}
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-s3", f"-s3.config={folder}/s3.json"]
    command += ["-master.volumeSizeLimitMB=1024", "-volume.max=32", "-master.telemetry=false"]
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            patch.delenv(name)
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
        try:
            until(answers, 120, "the S3 server")
            yield server
        finally:
            server.kill()
            server.wait()


@pytest.fixture
def url(s3):
    return f"s3://evoke/{uuid.uuid4().hex}"
