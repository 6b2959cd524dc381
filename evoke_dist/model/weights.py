"""Reads a checkpoint's tensors one at a time, and hashes each one for the model's fingerprint."""

from collections import deque
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from evoke_client.errors import ModelError
from evoke_dist.model import hub

_MOST_MAPPED_BYTES = 32 << 20


class Weights:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        self._digests: dict[str, bytes] = {}
        for path in hub.weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    self._files |= dict.fromkeys(file.keys(), path)
            except (SafetensorError, OSError) as error:
                raise ModelError(f"cannot read {path}: {error}") from None

    def _stored_name(self, name: str) -> str:
        """A checkpoint that was saved without its output layer has no prefix on its names."""
        return name if name in self._files else name.removeprefix("model.")

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self._files

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self:
            raise ModelError(f"the checkpoint in {self._folder} has no tensor {name}")
        stored_name = self._stored_name(name)
        with safe_open(self._files[stored_name], "pt") as file:
            tensor: Tensor = file.get_tensor(stored_name).clone()  # a view would change if the file were overwritten
        if tensor.shape != shape or not tensor.is_floating_point():
            found = f"{tensor.dtype} {tuple(tensor.shape)}"
            raise ModelError(f"tensor {name} in {self._folder} is {found}, but the config needs floats of {shape}")
        self._hash(name, tensor)
        return tensor

    def hash_all(self) -> None:
        """For weights that transformers reads. A file is closed now and then, to release the pages that were mapped."""
        unread = deque(self._files.items())
        while unread:
            path, mapped_bytes = unread[0][1], 0
            with safe_open(path, "pt") as file:
                while unread and unread[0][1] == path and mapped_bytes < _MOST_MAPPED_BYTES:
                    name, _ = unread.popleft()
                    tensor = file.get_tensor(name)
                    self._hash(name, tensor)
                    mapped_bytes += tensor.nbytes

    def _hash(self, name: str, tensor: Tensor) -> None:
        self._digests[f"{name} {tensor.dtype}"] = xxhash.xxh3_128_digest(
            tensor.flatten().view(torch.uint8).numpy().data
        )

    def fingerprint(self) -> str:
        """A hash of every tensor read so far. It does not depend on how the checkpoint is sharded."""
        parts = (name.encode() + hashed for name, hashed in sorted(self._digests.items()))
        return xxhash.xxh3_128_hexdigest(b"".join(parts))
