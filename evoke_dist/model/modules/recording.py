"""Records the operations that a function runs on tensors. It notices whatever would make another call run others."""

import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Bind = Callable[..., Callable[[], object]]  # from an operation's arguments and `out`, to a call that takes none

_aten = torch.ops.aten
_UNREPEATABLE = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.inplace_view,
    torch.Tag.nondeterministic_seeded,
}
_COPIES = (_aten.clone.default, _aten._to_copy.default)
_UNSEEN_READS = {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage"}  # they are not dispatched


@dataclass(frozen=True)
class Operation:
    bind: Bind
    arguments: Sequence[Any]
    named: dict[str, Any]  # with its new tensors as `out`
    writes: Sequence[Tensor]
    is_in_place: bool = False
    is_opaque: bool = False  # it may depend on anything, and change anything but the recorded tensors

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.arguments, self.named))


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations = list[Operation]()
        self.is_repeatable = True
        self.is_paused = False

    def record(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        token = _active.set(self)
        try:
            with _ReadWatcher(self), self:
                return function(*inputs)
        finally:
            _active.reset(token)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused or not self.is_repeatable or func is _aten.detach_.default:
            return func(*args, **kwargs)
        with self:
            simpler = _depthwise(*args) if func is _aten.conv1d.default else NotImplemented
            result = func.decompose(*args, **kwargs) if simpler is NotImplemented else simpler
        if result is not NotImplemented:
            return result
        if func is _aten.lift_fresh.default:  # a tensor made of Python's numbers, which may then be changed in place
            func = _aten.clone.default
        result = func(*args, **kwargs)
        if _is_repeatable(func, args, result):
            self.operations += _operations(func, args, kwargs, result)
        else:
            self.is_repeatable = False
        return result


class _ReadWatcher(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _UNSEEN_READS and not self._recorder.is_paused:
            self._recorder.is_repeatable = False
        return func(*args, **kwargs or {})


_active = contextvars.ContextVar[Recorder | None]("recorder", default=None)


def as_one(function: Callable[..., Tensor], *arguments: Any, bind: Bind | None = None) -> Tensor:
    """Calls the function. A recording calls it again at each replay, or what `bind` gives, and does not look inside."""
    recorder = _active.get()
    if recorder is None or recorder.is_paused:
        return function(*arguments)
    recorder.is_paused = True
    try:
        result = function(*arguments).clone()
    finally:
        recorder.is_paused = False
    bound = bind or functools.partial(_copying, function)
    recorder.operations.append(Operation(bound, arguments, {"out": result}, [result], is_opaque=bind is None))
    return result


def tensors_in(nested: Any) -> list[Tensor]:
    return [each for each in tree_leaves(nested) if isinstance(each, Tensor)]


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_repeatable(func: Any, args: Any, result: Any) -> bool:
    if func is _aten.index.Tensor:  # its shape depends only on masks
        return all(index.dtype in (torch.int32, torch.int64) for index in tensors_in(args[1]))
    return _UNREPEATABLE.isdisjoint(func.tags) and all(isinstance(each, Tensor) for each in tree_leaves(result))


def _operations(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Iterator[Operation]:
    """A view needs none, because a replay's tensors never move."""
    if func.is_view or func is _aten._unsafe_view.default:
        return
    results = tensors_in(result)
    if func._schema.is_mutable:
        method = Tensor.copy_ if func is _aten.copy_.default else func
        yield Operation(functools.partial(functools.partial, method), args, kwargs, results, is_in_place=True)
    elif func in _COPIES:
        yield Operation(lambda source, out: functools.partial(out.copy_, source), args[:1], {"out": result}, results)
    elif direct := _with_out(func, args, kwargs, results):
        yield Operation(functools.partial(functools.partial, direct), args, kwargs | {"out": result}, results)
    else:
        yield Operation(functools.partial(_copying, func), args, kwargs | {"out": result}, results)


def _with_out(func: Any, args: Any, kwargs: dict[str, Any], results: list[Tensor]) -> Callable[..., Any] | None:
    """The operation's function in torch, if a trial shows that it writes the same results to `out`."""
    name = func.overloadpacket.__name__
    function: Any = getattr(torch, name, None) or getattr(torch._C._nn, name, None)
    trials = tuple(torch.empty_strided(each.shape, each.stride(), dtype=each.dtype) for each in results)
    try:
        function(*args, **kwargs, out=trials[0] if len(trials) == 1 else trials)
    except (TypeError, RuntimeError):
        return None
    pairs = zip(trials, results, strict=True)
    return function if all(one.stride() == other.stride() and one.equal(other) for one, other in pairs) else None


def _copying(function: Callable[..., Any], *arguments: Any, out: Any, **named: Any) -> Callable[[], object]:
    if isinstance(out, Tensor):
        return lambda: out.copy_(function(*arguments, **named))
    return lambda: list(map(Tensor.copy_, out, function(*arguments, **named)))


def _depthwise(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Any:
    """Torch takes ten times as long to set up a recurrent layer's convolution as this takes to compute it."""
    if (*stride, *padding, *dilation) != (1, 0, 1) or not groups == len(weight) == x.shape[-2]:
        return NotImplemented
    mixed = (x.unfold(-1, weight.shape[2], 1) * weight).sum(dim=-1)
    return mixed if bias is None else mixed + bias[:, None]
