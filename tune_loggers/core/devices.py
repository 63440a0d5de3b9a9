"""Tensors of torch, JAX, TensorFlow and CuPy that are on a GPU or another device.

Each copy to the host makes the training wait for the device. So scalars are stacked there, and copied together.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from tune_loggers.core.problems import ignoring
from tune_loggers.core.values import MAX_DEPTH, grouped, tensor_to_numpy

_MODULES = {"torch": "torch", "jax": "jax.numpy", "jaxlib": "jax.numpy", "tensorflow": "tensorflow", "cupy": "cupy"}


class Library(NamedTuple):
    """The functions that the four libraries spell differently. The others, such as ``stack``, are the module's."""

    module: Any
    #: ``detached(tensor)`` drops the graph of gradients.
    detached: Callable[[Any], Any]
    copy: Callable[[Any], Any]
    #: ``cast(tensor, "float32")`` converts to the dtype of that name.
    cast: Callable[[Any, str], Any]
    #: ``place(array, tensor)`` copies a numpy array to the tensor's device.
    place: Callable[[Any, Any], Any]
    #: Has ``isfinite``, ``bincount``, ``min``, ``max`` and ``sum``.
    math: Any


@cache
def _library_of_class(kind: type) -> Library | None:
    """None unless this is a class of tensors."""
    name = next(filter(None, (_MODULES.get(base.__module__.partition(".")[0]) for base in kind.__mro__)), None)
    if name is None or not (hasattr(kind, "device") and hasattr(kind, "shape")):
        return None
    module = importlib.import_module(name)  # The tensor's owner has loaded it.
    if name == "torch":
        return Library(
            module,
            lambda tensor: tensor.detach(),
            lambda tensor: tensor.detach().clone(),
            lambda tensor, dtype: tensor.to(getattr(module, dtype)),
            lambda array, beside: beside.new_tensor(array),
            module,
        )
    if name == "tensorflow":
        math = SimpleNamespace(isfinite=module.math.is_finite, bincount=module.math.bincount)
        math.min, math.max, math.sum = module.reduce_min, module.reduce_max, module.reduce_sum
        return Library(module, _same, module.identity, module.cast, _same, math)
    return Library(
        module,
        _same,
        module.copy,
        lambda tensor, dtype: tensor.astype(dtype),
        lambda array, beside: module.asarray(array),
        module,
    )


def _same(value: Any, *_: Any) -> Any:
    return value


def is_on_device(value: Any) -> bool:
    """Whether it is a tensor that is not on the CPU. torch's ``meta`` device does not count: it holds no values."""
    if _library_of_class(type(value)) is None:  # type: ignore[arg-type]
        return False
    device = str(getattr(value, "device", "cpu")).lower()  # A tensor that JAX is tracing has none.
    return "cpu" not in device and device != "meta"


def is_device_scalar(value: Any) -> bool:
    return is_on_device(value) and all(size == 1 for size in value.shape)


def library_for(tensor: Any) -> Library:
    library = _library_of_class(type(tensor))  # type: ignore[arg-type]
    assert library is not None
    return library


def scalars_to_host(tensors: Sequence[Any]) -> list[Any]:
    """Each as an exact Python number, in one transfer for each device and dtype. One that fails stays a tensor."""
    values = list(tensors)
    kinds = [(type(tensor), str(tensor.device), str(tensor.dtype)) for tensor in tensors]
    for indices in grouped(range(len(tensors)), kinds.__getitem__).values():
        library = library_for(tensors[indices[0]])
        with ignoring(Exception):
            scalars = [library.detached(tensors[index]) for index in indices]
            stacked = library.module.stack([library.module.reshape(one, ()) if one.shape else one for one in scalars])
            for index, number in zip(indices, tensor_to_numpy(stacked).tolist(), strict=True):
                values[index] = number
    return values


def scalars_from_any_stream(tensors: Sequence[Any]) -> list[Any]:
    """`scalars_to_host` for tensors of another thread, which may have used another CUDA stream, so wait for all."""
    for device, tensor in {one.device: one for one in tensors if getattr(one, "is_cuda", False)}.items():
        with ignoring(Exception):  # The transfer then fails too.
            library_for(tensor).module.cuda.synchronize(device)
    return scalars_to_host(tensors)


def begins_with_device_scalar(value: Any, depth: int = 0) -> bool:
    """Whether it is a scalar on a device, a dict with one, or a list that starts with one. Lists are not searched."""
    if isinstance(value, (list, tuple)):
        return bool(value) and depth < MAX_DEPTH and begins_with_device_scalar(value[0], depth + 1)
    if isinstance(value, Mapping):
        return isinstance(value, dict) and any(map(is_device_scalar, dict.values(value)))
    return is_device_scalar(value)


def with_scalars_on_host(result: Any) -> Any:
    """A copy of nested dicts and lists, with a number in place of each scalar that is on a device."""
    places: list[tuple[Any, Any]] = []
    copies: dict[int, Any] = {}  # by the original's id, which keeps a cycle a cycle

    def copied(value: Any, depth: int) -> Any:
        if id(value) in copies or depth > MAX_DEPTH or not isinstance(value, (dict, list, tuple)):
            return copies.get(id(value), value)
        copy: Any = dict(value) if isinstance(value, dict) else list(value)
        copies[id(value)] = copy
        for key in list(copy) if isinstance(value, dict) else range(len(copy)):
            if is_device_scalar(copy[key]):
                places.append((copy, key))
            else:
                copy[key] = copied(copy[key], depth + 1)
        return copy

    result = copied(result, 0)
    for (holder, key), number in zip(places, scalars_to_host([holder[key] for holder, key in places]), strict=True):
        holder[key] = number
    return result
