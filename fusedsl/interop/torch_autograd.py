"""Makes a fused call one node of PyTorch's autograd graph, with a fused backward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fusedsl.support.trees import leaves_of, map_leaves
from fusedsl.tracing.gradients.autograd import Recorded


class FusedCall(torch.autograd.Function):  # type: ignore[misc]
    """The kernels have run by now. Autograd gives each tensor that `forward` returns its history, in place.

    The arrays that were kept for the backward pass count as results too, so that it has a gradient itself.
    """

    @staticmethod
    def forward(ctx: Any, recorded: Recorded, run_backward: Callable[..., Any], *tensors: Any) -> Any:
        kept = [array for record in recorded.records for array in record.kept]
        given = set(map(id, tensors))
        arrays = leaves_of((recorded.result, recorded.stored, kept))
        labelled = zip(arrays, (*recorded.labels, *recorded.kept_labels), strict=True)
        outputs = {
            id(array): (array, label)
            for array, label in labelled
            if label is not None and id(array) not in given and isinstance(array, torch.Tensor)
        }
        pairs = [*zip(recorded.written, recorded.written_labels, strict=True), *outputs.values()]
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(*recorded.written)
        ctx.save_for_backward(*(array if isinstance(array, torch.Tensor) else None for array in kept))
        ctx.others = [None if isinstance(array, torch.Tensor) else array for array in kept]
        ctx.records = [record._replace(kept=(None,) * len(record.kept)) for record in recorded.records]
        ctx.labels, ctx.inputs, ctx.run = [label for _, label in pairs], recorded.inputs, run_backward
        return tuple(array for array, _ in pairs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        kept = (
            other if saved is None else saved
            for saved, other in zip(ctx.saved_tensors, ctx.others, strict=True)
        )
        records = tuple(
            record._replace(kept=tuple(next(kept) for _ in record.kept)) for record in ctx.records
        )
        seeds = tuple(
            pair for pair in zip(ctx.labels, cotangents, strict=True) if all(x is not None for x in pair)
        )
        gradients = ctx.run(records, ctx.inputs, seeds) if seeds else ()
        return None, None, *gradients, *[None] * (len(ctx.needs_input_grad) - 2 - len(gradients))


def attached(recorded: Recorded, run_backward: Callable[..., Any]) -> Any:
    """The function's own result."""
    if recorded.sharing:
        # Autograd refuses a write to a view that a Function returns. It could not tell the others.
        leaves = leaves_of(recorded.result)
        views = {id(leaves[at]): leaves[at][...] for at in recorded.sharing}
        recorded = recorded._replace(result=map_leaves(lambda x: views.get(id(x), x), recorded.result))
    others = [tensor for tensor in recorded.written if not any(tensor is each for each in recorded.tensors)]
    FusedCall.apply(recorded, run_backward, *recorded.tensors, *others)
    return recorded.result
