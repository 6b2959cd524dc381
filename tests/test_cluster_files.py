import inspect
import re
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from evoke_dist.cli.service import deploy
from evoke_dist.config import Settings

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("name", ["cluster.yaml", "aws.yaml"])
def test_a_cluster_file_passes_rays_schema_and_ends_by_deploying(name, monkeypatch):
    monkeypatch.chdir(ROOT)
    config = prepare_config(yaml.safe_load((ROOT / "cluster" / name).read_text()))
    validate_config(config)
    assert all(word in config["head_start_ray_commands"][-1] for word in ("evoke deploy", "--model", "--data-dir"))


def test_the_kuberay_manifest_deploys_with_real_flags_and_its_ports_and_sizes_agree():
    cluster, service, budget = yaml.safe_load_all((ROOT / "cluster/kuberay.yaml").read_text())
    (head,), (workers,) = (
        cluster["spec"]["headGroupSpec"]["template"]["spec"]["containers"],
        cluster["spec"]["workerGroupSpecs"],
    )
    flags = dict(re.findall(r"--([a-z-]+) ([^ ;]+)", head["command"][0]))
    settings = Settings(**{name.replace("-", "_"): value for name, value in flags.items()})
    assert {*settings.model_fields_set} <= {*inspect.signature(deploy).parameters}
    assert settings.http_address.endswith(f":{service['spec']['ports'][0]['port']}")
    assert (settings.min_engines, settings.max_engines) == (workers["minReplicas"], workers["maxReplicas"])
    assert settings.object_store and budget["spec"]["minAvailable"] == workers["minReplicas"]
    assert workers["template"]["spec"]["containers"][0]["envFrom"] == head["envFrom"]  # engines read the bucket
    assert settings.http_replicas > workers["maxReplicas"]  # a worker is ready only once it has a replica
    assert f"ray=={cluster['spec']['rayVersion']}" in (ROOT / "constraints.txt").read_text()
