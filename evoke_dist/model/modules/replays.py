"""Replays a function's operations on buffers that never move, as a CUDA graph does, but on a CPU.

That saves the Python around the kernels (modules, views, checks and allocations), which takes most of a decoding step.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from evoke_dist.model.modules.recording import Operation, Recorder, storage_of

MOST_ROWS = 8  # each batch size is recorded once. A larger batch hides the Python itself

Function = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class _Replay:
    inputs: Sequence[Tensor]
    calls: Sequence[Callable[[], object]]
    outputs: Sequence[Tensor]
    constants: Sequence[Tensor]  # a native call has only their addresses

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given)
        for call in self.calls:
            call()
        return [output.clone() for output in self.outputs]


class Replays:
    """Its replays share their buffers, so only one may run at a time."""

    def __init__(self) -> None:
        self._replays: dict[Hashable, _Replay | None] = {}  # None if the function cannot be replayed
        self._buffers = defaultdict[int, list[Tensor]](list)  # by their bytes

    def run(self, name: Hashable, function: Function, *inputs: Tensor) -> Sequence[Tensor]:
        """Outside its calls of `as_one`, the function may depend only on its name, its inputs and constants."""
        key = (name, *((each.shape, each.dtype) for each in inputs))
        if key in self._replays:
            return (self._replays[key] or function)(*inputs)
        recorder = Recorder()
        copies = [each.clone(memory_format=torch.contiguous_format) for each in inputs]
        outputs = recorder.record(function, copies)
        is_replayable = recorder.is_repeatable and not _changes_others(recorder.operations, copies)
        self._replays[key] = self._plan(recorder.operations, copies, outputs) if is_replayable else None
        return outputs

    def _plan(self, recorded: list[Operation], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> _Replay:
        """Tensors that are not needed at the same time share a buffer, which then stays in the CPU's cache."""
        operations = _needed(_varying(recorded, inputs), outputs)
        last_uses = {storage_of(each): operation for operation in operations for each in operation.tensors}
        kept = set(map(storage_of, outputs))
        free = defaultdict(list, {size: list(buffers) for size, buffers in self._buffers.items()})
        homes: dict[int, Tensor] = {}  # by the recorded storage

        def house(tensors: Sequence[Tensor]) -> None:
            for each in tensors:
                if each.numel() and storage_of(each) not in homes:
                    size = max(1 << (each.untyped_storage().nbytes() - 1).bit_length(), 64)
                    homes[storage_of(each)] = free[size].pop() if free[size] else self._new_buffer(size)

        def moved(tensor: Tensor) -> Tensor:
            home = homes.get(storage_of(tensor))
            if home is None:
                return tensor
            return home.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

        house(inputs)
        calls = []
        for operation in operations:
            house(operation.writes)
            arguments, named = tree_map_only(Tensor, moved, (operation.arguments, operation.named))
            calls.append(operation.bind(*arguments, **named))
            for storage in set(map(storage_of, operation.tensors)) & homes.keys() - kept:
                if last_uses[storage] is operation:
                    free[len(homes[storage])].append(homes[storage])
        constants = [each for operation in operations for each in operation.tensors if storage_of(each) not in homes]
        return _Replay(list(map(moved, inputs)), calls, list(map(moved, outputs)), constants)

    def _new_buffer(self, size_bytes: int) -> Tensor:
        self._buffers[size_bytes].append(torch.empty(size_bytes, dtype=torch.uint8))
        return self._buffers[size_bytes][-1]


def _changes_others(operations: list[Operation], inputs: Sequence[Tensor]) -> bool:
    """Whether one writes to a tensor that outlives the call, such as a module's buffer."""
    made = [each for operation in operations if not operation.is_in_place for each in operation.writes]
    own = set(map(storage_of, (*inputs, *made)))
    return not all(storage_of(each) in own for operation in operations for each in operation.writes)


def _varying(operations: list[Operation], inputs: Sequence[Tensor]) -> list[Operation]:
    """Leaves out those that compute a constant, which keeps its recorded value."""
    writers = Counter(storage_of(each) for operation in operations for each in operation.writes)
    varying = set(map(storage_of, inputs)) | {storage for storage, count in writers.items() if count > 1}
    found = []
    for operation in operations:
        if operation.is_opaque or not varying.isdisjoint(map(storage_of, operation.tensors)):
            varying.update(map(storage_of, operation.writes))
            found.append(operation)
    return found


def _needed(operations: list[Operation], outputs: Sequence[Tensor]) -> list[Operation]:
    """Leaves out those whose results nothing reads."""
    needed = set(map(storage_of, outputs))
    found = []
    for operation in reversed(operations):
        if operation.is_opaque or not needed.isdisjoint(map(storage_of, operation.writes)):
            needed.update(map(storage_of, operation.tensors))
            found.append(operation)
    return found[::-1]
