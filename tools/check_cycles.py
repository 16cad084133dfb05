"""Fails if any modules import each other in a ring.

import-linter's contract compares siblings, so it misses a ring through a package's own `__init__`.
"""

from __future__ import annotations

import graphlib
import sys

import grimp


def main() -> None:
    graph = grimp.build_graph("fusedsl", cache_dir=None)
    importers = {module: graph.find_modules_that_directly_import(module) for module in graph.modules}
    try:
        graphlib.TopologicalSorter(importers).prepare()
    except graphlib.CycleError as error:
        sys.exit("Import cycle: " + " -> ".join(error.args[1]))
    print(f"No import cycle among {len(importers)} modules.")


if __name__ == "__main__":
    main()
