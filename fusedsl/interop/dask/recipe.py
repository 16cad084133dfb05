"""A stage as a small description that pickles, and the fused task that a worker makes of it."""

from __future__ import annotations

import functools
import hashlib
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedsl.driver.caches import Caches
from fusedsl.driver.options import Options
from fusedsl.driver.pipeline import KernelExecutor
from fusedsl.graph.builder import Builder, strides
from fusedsl.graph.dtypes import DType
from fusedsl.graph.node import Node, Operation
from fusedsl.graph.program import InputArray, Program
from fusedsl.graph.symbolic import call, given, item
from fusedsl.graph.views import Order
from fusedsl.interop.dask import devices
from fusedsl.schedule.fusion.controls import Controls

MAX_RECIPES = 256


class Along(NamedTuple):
    """The length of a task's chunk along one axis of the grid."""

    axis: int


def in_chunk(shape: Sequence[int | Along], lengths: Sequence[int]) -> tuple[int, ...]:
    return tuple(lengths[n.axis] if isinstance(n, Along) else n for n in shape)


class Step(NamedTuple):
    """A node, which names its operands by position.

    An input's `attr` is its number and its chunks' device. A scalar's is ("length", axis of the grid),
    ("start", axis of the grid) or ("number", position).
    """

    op: str
    args: tuple[int, ...]
    shape: tuple[int | Along, ...]
    dtype: DType
    attr: Any
    device: str | None  # "cpu" or "cuda": which GPU is the worker's business
    origin: tuple[int, str, str] | None  # the user's op: its index, name and line


class Recipe(NamedTuple):
    """It holds no scalar argument, and no size of an axis that is cut, so one plan serves them all."""

    steps: tuple[Step, ...]
    results: tuple[tuple[int, Order], ...]
    rank: int  # of the grid
    default_device: str
    options: tuple[tuple[str, Any], ...]

    @property
    def inputs(self) -> list[Step]:
        return [step for step in self.steps if step.op == "input"]

    def program(self, gpu: str) -> Program:
        """Its inputs are the chunks, their lengths and their starts in the grid, and the numbers."""
        builder, count = Builder(), len(self.inputs)
        first = {"length": count, "start": count + self.rank, "number": count + 2 * self.rank}
        origins = {step.origin: Operation(*step.origin) for step in self.steps if step.origin}
        nodes: list[Node] = []
        graph, arrays = builder.graph, builder.arrays
        for op, args, extents, dtype, attr, device, origin in self.steps:
            shape = tuple(given(count + n.axis) if isinstance(n, Along) else n for n in extents)
            if op == "input":
                slot, place = attr
                layout = tuple(item(call(strides, given(slot)), axis) for axis in range(len(shape)))
                arrays[slot] = InputArray("chunk", shape, layout, dtype, gpu if place == "cuda" else place)
                attr = slot, 0
            elif op == "scalar":
                attr = given(first[attr[0]] + attr[1])
            graph.recording = origins[origin] if origin else None
            operands = tuple(nodes[at] for at in args)
            nodes.append(graph.add(op, operands, shape, dtype, attr, gpu if device == "cuda" else device))
        graph.recording = None
        builder.end_piece((nodes[at], order) for at, order in self.results)
        return builder.finish(gpu if self.default_device == "cuda" else "cpu")


class LoadedRecipe:
    """A recipe with its plans. Each process keeps one, however many tasks bring the recipe."""

    def __init__(self, recipe: Recipe) -> None:
        self.inputs = recipe.inputs
        self.uses_gpu = recipe.default_device == "cuda" or any(s.device == "cuda" for s in recipe.steps)
        values = dict(recipe.options)
        controls = Controls(max_segment_size=values.pop("max_segment_size"), fastmath=values.pop("fastmath"))
        self.options = Options(controls, **values)
        self.caches = Caches(self.options)
        self.program = functools.cache(recipe.program)

    def run(self, chunks: Sequence[Any], place: Sequence[slice], numbers: Sequence[Any]) -> Sequence[Any]:
        gpu = devices.gpu_of(chunks) if self.uses_gpu else "cpu"
        lengths, starts = [int(each.stop - each.start) for each in place], [int(each.start) for each in place]
        arrays = [
            _checked(devices.placed(chunk, gpu if step.attr[1] == "cuda" else "cpu"), step, lengths)
            for chunk, step in zip(chunks, self.inputs, strict=True)
        ]
        executor = KernelExecutor(self.options, self.caches)
        return executor.run(self.program(gpu), [*arrays, *lengths, *starts, *numbers])


def _checked(chunk: Any, step: Step, lengths: Sequence[int]) -> Any:
    """Dask takes an array's shape and dtype on trust, and a kernel must not."""
    shape = in_chunk(step.shape, lengths)
    is_host = type(chunk) is np.ndarray
    fits = chunk.dtype == step.dtype or (is_host and np.can_cast(chunk.dtype, step.dtype))
    if chunk.shape != shape or not fits:
        raise ValueError(
            f"a Dask array declares a chunk of {step.dtype}{shape}, but it holds {chunk.dtype}{chunk.shape}; "
            "give map_blocks or from_delayed the true dtype and chunks"
        )
    if is_host and (chunk.dtype != step.dtype or any(s % chunk.itemsize for s in chunk.strides)):
        return chunk.astype(step.dtype)
    return chunk


@functools.lru_cache(maxsize=MAX_RECIPES)
def loaded(pickled: bytes) -> LoadedRecipe:
    return LoadedRecipe(pickle.loads(pickled))


class Task:
    """What Dask calls for each chunk. It gives one array, or a tuple that ends in the chunk's lengths.

    The recipe stays pickled, for a worker needs to read it only once.
    """

    def __init__(self, recipe: Recipe, numbers: Sequence[Any], kind: str, is_single: bool) -> None:
        self.pickled, self.numbers = pickle.dumps(recipe), tuple(numbers)
        self.rank, self.kind, self.is_single = recipe.rank, kind, is_single
        # Equal recipes may pickle differently, and numbers that differ in a NaN's sign print alike.
        bits = [np.asarray(number).tobytes() for number in numbers]
        self.token = hashlib.sha256(repr((recipe, numbers, bits, kind, is_single)).encode()).hexdigest()

    def __dask_tokenize__(self) -> str:
        return self.token

    def __call__(self, *args: Any) -> Any:
        place, chunks = (args[0], args[1:]) if self.rank else ((), args)
        made = loaded(self.pickled).run([only_block(chunk) for chunk in chunks], place, self.numbers)
        results = tuple(devices.as_chunk(array, self.kind) for array in made)
        return results[0] if self.is_single else (*results, tuple(each.stop - each.start for each in place))


def blocks_in(nested: Any) -> list[Any]:
    """Dask wraps blocks in a list for each of their axes that the result lacks."""
    return [block for each in nested for block in blocks_in(each)] if type(nested) is list else [nested]


def only_block(nested: Any) -> Any:
    (block,) = blocks_in(nested)
    return block
