"""Arrays that go in as views and come back as their own kind: tensors, CuPy arrays and memory maps."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from fusedsl.runtime.cuda.streams import Stream, chosen
from fusedsl.runtime.deferred import Deferred
from fusedsl.runtime.kinds.cupy_arrays import CUPY
from fusedsl.runtime.kinds.kind import MEMORY_MAPS, Kind

# By device, the kind that new results there have. None stands for ndarrays and DeviceArrays.
ResultKinds = dict[str, Kind | None]


def kind_of(value: object) -> Kind | None:
    """Subclasses have none: they may mean anything by an operator."""
    array_type: type = type(value)
    return kind_of_type(array_type)


@lru_cache(maxsize=1024)
def kind_of_type(array_type: type) -> Kind | None:
    if array_type is np.memmap:
        return MEMORY_MAPS
    package = str(array_type.__module__).partition(".")[0]
    is_array = (package, array_type.__name__) in {
        ("torch", "Tensor"),
        ("torch", "Parameter"),
        ("cupy", "ndarray"),
    }
    return kind_in(package) if is_array else None


def kind_in(package: str) -> Kind | None:
    """The kind of array that this package's functions take."""
    if package == "torch":
        from fusedsl.runtime.kinds.torch_tensors import TORCH  # It imports torch.

        return TORCH
    return CUPY if package in ("cupy", "cupyx") else None


def grad_mode_reader() -> Callable[[], bool] | None:
    """The function that tells whether PyTorch's autograd is recording, if PyTorch has been imported."""
    return getattr(sys.modules.get("torch"), "is_grad_enabled", None)


def result_kinds(arguments: Iterable[tuple[Any, Any]]) -> ResultKinds:
    """On each device, the first array whose library has results of its own decides.

    `arguments` holds each array with its view.
    """
    found: ResultKinds = {}
    for original, view in arguments:
        kind = kind_of(original)
        found[view.device] = found.get(view.device) or (None if kind is MEMORY_MAPS else kind)
    return found


def as_result(kinds: Mapping[str, Kind | None], array: Any) -> Any:
    kind = kinds.get(getattr(array, "device", "cpu"))  # NumPy 2.0's scalars have none
    return array if kind is None or type(array) is Deferred else kind.wrap(array)


def note_writes(arrays: Iterable[Any]) -> None:
    for array in arrays:
        if kind := kind_of(array):
            kind.note_write(array)


def _by_gpu(kinds: Mapping[str, Kind | None]) -> list[tuple[int, Kind]]:
    on_gpus = ((device, kind) for device, kind in kinds.items() if device != "cpu")
    return [(int(device.removeprefix("cuda:")), kind) for device, kind in on_gpus if kind]


def _with_libraries(chosen: Mapping[int, Stream], libraries: list[tuple[int, Kind]]) -> dict[int, Stream]:
    """Each library allocates. Work goes on its current stream too, unless the thread has chosen one."""
    found = {**chosen}
    for index, kind in libraries:
        stream = found[index] = kind.stream(index)
        if (own := chosen.get(index)) and (own.library is None or own.handle != own.home):
            found[index] = stream._replace(handle=own.handle, owner=(own.owner, stream.owner))
    return found


@contextmanager
def on_streams_of(kinds: Mapping[str, Kind | None]) -> Iterator[None]:
    before = chosen.by_device
    try:
        chosen.by_device = _with_libraries(before, _by_gpu(kinds))
        yield
    finally:
        chosen.by_device = before


def with_streams_of(kinds: Mapping[str, Kind | None], run: Callable[..., Any]) -> Callable[..., Any]:
    """`run` inside `on_streams_of`, written out, for a context manager costs as much as a launch."""
    libraries = _by_gpu(kinds)
    only = libraries[0] if len(libraries) == 1 else None

    def run_on_streams(inputs: Any) -> Any:
        before = chosen.by_device
        try:
            if only and not before:
                chosen.by_device = {only[0]: only[1].stream(only[0])}
            else:
                chosen.by_device = _with_libraries(before, libraries)
            return run(inputs)
        finally:
            chosen.by_device = before

    return run_on_streams if libraries else run
