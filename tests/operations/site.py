"""Three nodes with keys and tenants, and HTTP and gRPC in front of them."""

import contextlib
import json
import secrets
import shutil
import urllib.error
import urllib.request
from types import SimpleNamespace

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

import evoke_dist
from evoke_dist.cli.remote.connection import Remote
from evoke_dist.transport import rpc
from tests.command import evoke
from tests.multinode import Nodes, wait_until_whole

KEYS = {name: secrets.token_hex(12) for name in ("admin", "acme", "zenith", "small")}
FACT, QUESTION = "The zebra keeper's code is 4711.", "What is the zebra keeper's code?"
BUDGET, TOKEN_BYTES, QUOTA_BYTES = 400, 1024, 1_000_000
SHORT = {"max_tokens": 8, "ignore_eos": True}


def write_keys(folder):
    lines = [f'admin_keys = ["{KEYS["admin"]}"]']
    lines += [f'[tenants.{name}]\nkeys = ["{key}"]' for name, key in KEYS.items() if name != "admin"]
    (folder / "keys.toml").write_text("\n".join([*lines, 'quota = "1 MB"']))
    return folder / "keys.toml"


@contextlib.contextmanager
def running(folder, model, embedder):
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(Nodes(3, patch)) as nodes:
        settings = {"EMBEDDER": embedder, "THREADS": 1, "DEVICE": "cpu", "REPAIR_AFTER_SECONDS": 5}
        for name, value in (settings | {"API_KEY": KEYS["admin"]}).items():
            patch.setenv(f"EVOKE_{name}", str(value))
        flags = ["--model", model, "--data-dir", folder / "data", "--keys-file", write_keys(folder)]
        evoke("deploy", "--address", nodes.address, *flags, "--grpc-address", "127.0.0.1:0", status=0)
        with evoke_dist.connect(nodes.address) as client:
            address = wait_until_whole(client, 3).inspection_address
            patch.setenv("EVOKE_ADDRESS", address)
            url = client.serve(port=0).url
            yield SimpleNamespace(nodes=nodes, client=client, address=address, url=url, data=folder / "data")


def remote(site, key=KEYS["admin"], tenant=""):
    return Remote(grpc.insecure_channel(site.address, rpc.OPTIONS), site.address, key, tenant, as_json=False)


def printed(*arguments, status=0):
    return json.loads(evoke(*arguments, "--json", status=status).stdout)


def fetch(url, key=None, body=None, context=None, **headers):
    """The status, the text and the headers."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()} | {"Content-Type": "application/json"}
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    try:
        reply = urllib.request.urlopen(urllib.request.Request(url, data, headers), timeout=200, context=context)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.read().decode(), reply.headers


def samples(site):
    text = fetch(f"{site.url}/metrics", KEYS["admin"])[1]
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def total(found, name, **labels):
    return sum(each.value for each in found if each.name == f"evoke_{name}" and labels.items() <= each.labels.items())


def tool(name):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    return name
