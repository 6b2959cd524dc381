"""Three namespace hosts, two of which are lost for good. It needs sshd."""

import shutil
import tempfile

import httpx2

import evoke_dist
from evoke_dist.transport import inspection_pb2 as pb
from tests.chaos.site import Site
from tests.rig import until


def test_the_last_of_three_nodes_says_when_it_is_stuck_and_then_goes_on_with_every_session(monkeypatch):
    folder = tempfile.mkdtemp(dir="/var/tmp")  # which all hosts see
    settings = {"repair_after_seconds": 5, "max_engines": 1, "http_address": "0.0.0.0:8000", "http_replicas": 3}
    site = Site(monkeypatch, object_store=f"file://{folder}", **settings)

    def health():
        return httpx2.get(f"http://{site.head.address}:8000/health", trust_env=False, timeout=60)

    def lag_seconds():
        return site.operator.call("GetCluster", pb.ClusterRequest(brief=True)).object_store.log_lag_seconds

    try:
        site.start()
        with evoke_dist.connect(site.address) as client:
            until(lambda: len(client.info().stores) == 3 and client.info().whole, 240)
            names = [str(number) for number in range(6)]
            for name in names:
                client.session(name, 256).ask(f"Is this session {name}?", max_tokens=4)
            until(lambda: len(client.info().http_urls) == 3 and lag_seconds() < 2)
            assert health().status_code == 200
            for worker in site.workers:
                worker.kill()
            until(lambda: "2 of its 3 stores are absent" in health().text)
            until(lambda: health().status_code == 200, 120)
            client.session("new", 256).ask("Can a session start?", max_tokens=4)
            assert client.sessions() == [*names, "new"]
            assert [client.session(name).info().turns for name in names] == [1] * len(names)
    finally:
        site.close()
        shutil.rmtree(folder)
