"""The libraries of the `notebook` extra, which are imported on first use."""

from __future__ import annotations

import importlib
from typing import Any

HOW_TO_INSTALL = "pip install '.[notebook]', in fusedsl's folder"


def optional(module: str) -> Any:
    """None if it is not installed."""
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


def required(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {module}, from the notebook extra: {HOW_TO_INSTALL}") from error
