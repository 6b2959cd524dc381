"""A real S3 server on loopback: seaweedfs, whose `weed` must be on the path. Run it under tests/isolated."""

import contextlib
import json
import os
import secrets
import subprocess
import time
import uuid
from pathlib import Path

import httpx2
import pytest

from evoke_dist.store.objects.bucket import Bucket, ObjectStoreError
from tests.rig import until

# seaweedfs names sockets in /tmp after its ports, so two servers with the same ports mix, even on separate networks.
_FIRST_PORT = 20_000 + 4 * secrets.randbelow(600)
_PORTS = {part: _FIRST_PORT + number for number, part in enumerate(("s3", "filer", "master", "volume"))}
PORT = _PORTS["s3"]
ENVIRONMENT = {
    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{PORT}",
    "AWS_REGION": "us-east-1",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "not a secret",
}


@contextlib.contextmanager
def running(folder):
    """Gives the server's process, and points this process's environment at it. Its bucket is `evoke`."""
    keys = {"accessKey": ENVIRONMENT["AWS_ACCESS_KEY_ID"], "secretKey": ENVIRONMENT["AWS_SECRET_ACCESS_KEY"]}
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = ["weed", "-logtostderr", "server", f"-dir={folder}", "-ip=127.0.0.1", "-master.telemetry=false"]
    command += ["-s3", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0"]
    command += ["-master.volumeSizeLimitMB=1024", "-volume.max=32", "-master.electionTimeout=1s"]
    command += [f"-{part}.port={port}" for part, port in _PORTS.items()]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            patch.delenv(name)
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
        try:
            until(_answers, 120, "the S3 server")
            yield server
        finally:
            server.kill()
            server.wait()
            for part, port in _PORTS.items():
                Path(f"/tmp/seaweedfs-{part}-grpc-{port + 10_000}.sock").unlink(missing_ok=True)


def _answers():
    with contextlib.suppress(ObjectStoreError, httpx2.TransportError):
        httpx2.post(f"http://127.0.0.1:{_PORTS['filer']}/buckets/evoke/", trust_env=False)
        for _ in range(3):  # a new server takes a first write, and then stalls for a while
            Bucket("s3://evoke").create(f"probes/{uuid.uuid4().hex}", b"x" * 4096)
            time.sleep(1)
        return True
