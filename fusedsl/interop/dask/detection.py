"""Recognises Dask's arrays without importing Dask."""

from __future__ import annotations

import sys
from typing import Any


def is_dask_array(leaf: Any) -> bool:
    kind = getattr(sys.modules.get("dask.array"), "Array", None)
    return kind is not None and issubclass(type(leaf), kind)
