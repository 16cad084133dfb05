"""Calls on Dask arrays. Only this module and `reach` may be imported before one has appeared.

`host` gathers a call's programs into one `dataflow`, `chunking` gives each node its chunks, and `stages`
groups the nodes that one task can compute. `building` makes the Dask arrays: a stage runs as a `recipe`,
a reduction across chunks merges `states`, and the rest is a `handover` to dask.array.
"""

import sys
from typing import Any


def is_dask_array(leaf: Any) -> bool:
    kind = getattr(sys.modules.get("dask.array"), "Array", None)
    return kind is not None and issubclass(type(leaf), kind)
