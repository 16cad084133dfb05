"""Old names that a release's pickles or manual use, and where each leads now. Nothing else forwards."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

# A package takes its modules along.
MODULES = {
    "fusedsl.chunked": "fusedsl.interop.dask",
    "fusedsl.function": "fusedsl.api.function",
    "fusedsl.pickling": "fusedsl.api.pickling",
    "fusedsl.plan": "fusedsl.api.plan",
    "fusedsl.codegen.cuda.twin": "fusedsl.codegen.cuda.simulator",
}

# For a name that left a module which is still there.
NAMES = {
    ("fusedsl.runtime.cuda.array", "to_device"): "fusedsl.runtime.cuda.foreign",
}


def _new_name(module: str) -> str | None:
    found = (old for old in MODULES if f"{module}.".startswith(f"{old}."))
    return next((MODULES[old] + module.removeprefix(old) for old in found), None)


class _Forwarder(Loader):
    """Importing an old name gives the very module that has the new one."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, loader_state=new) if (new := _new_name(name)) else None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        sys.modules[module.__name__] = import_module(module.__spec__.loader_state)


def forward_old_names() -> None:
    sys.meta_path.insert(0, _Forwarder())
    for (old, name), new in NAMES.items():
        setattr(import_module(old), name, getattr(import_module(new), name))
