import pytest
import torch

from evoke_client.errors import ModelError
from evoke_dist.model.devices import choose_device


@pytest.mark.parametrize(("cuda", "driver"), [("12.8", "driver 525"), ("13.0", "driver 580"), ("14.0", "supports it")])
def test_a_gpu_that_torch_cannot_use_is_refused_with_the_cause_and_the_driver_that_it_needs(monkeypatch, cuda, driver):
    def fail():
        raise RuntimeError("The NVIDIA driver on your system is too old.\nA second line")

    monkeypatch.setattr(torch.cuda, "_lazy_init", fail)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(ModelError, match=rf"too old\. torch .* CUDA {cuda}, .*{driver}.*EVOKE_DEVICE=cpu"):
        choose_device("cuda")
