"""Chooses the device, and explains why a GPU cannot be used."""

import torch

from evoke_client.errors import InputError, ModelError

_OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version
_USE_THE_CPU = "To run on the CPU instead, set EVOKE_DEVICE=cpu"


def choose_device(name: str | None) -> torch.device:
    if name not in (None, "cpu", "cuda"):
        raise InputError(f"unknown device {name!r}: choose from cpu, cuda")
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        try:
            torch.ones(1, device=device).item()  # this also fails if torch has no kernels for this GPU
        except (AssertionError, RuntimeError) as error:
            raise ModelError(f"the engine cannot use its GPU: {_explanation(error)}. {_USE_THE_CPU}") from None
    return device


def _explanation(error: Exception) -> str:
    cuda = torch.version.cuda
    if not cuda:
        drivers = ", and ".join(f"{driver} for CUDA {major}" for major, driver in _OLDEST_DRIVERS.items())
        return (
            f"torch {torch.__version__} was built without CUDA. Install a CUDA build, "
            f"which needs at least NVIDIA driver {drivers}"
        )
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    oldest = _OLDEST_DRIVERS.get(cuda.partition(".")[0])
    driver = f"NVIDIA driver {oldest} or later" if oldest else "an NVIDIA driver that supports it"
    return (
        f"{cause}. torch {torch.__version__} was built for CUDA {cuda}, which needs {driver}; nvidia-smi shows yours. "
        "In a container, LD_LIBRARY_PATH must have the driver's folder, which on GKE is /usr/local/nvidia/lib64"
    )
