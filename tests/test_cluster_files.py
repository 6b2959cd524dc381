from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("name", ["cluster.yaml", "aws.yaml"])
def test_a_cluster_file_passes_rays_schema_and_ends_by_deploying(name, monkeypatch):
    monkeypatch.chdir(ROOT)
    config = prepare_config(yaml.safe_load((ROOT / "cluster" / name).read_text()))
    validate_config(config)
    assert all(word in config["head_start_ray_commands"][-1] for word in ("evoke deploy", "--model", "--data-dir"))
