import ast

import pytest
from support.cuda_executor import run_in_python, run_on_device

from fusedsl.codegen.cuda.printer import Printer


@pytest.fixture(params=["python", pytest.param("device", marks=pytest.mark.gpu)])
def run(request):
    """Runs a nest's generated kernels on ndarrays."""
    return run_in_python if request.param == "python" else run_on_device


@pytest.fixture(autouse=True)
def every_name_is_reserved_and_used(monkeypatch):
    """Users' names go through `fresh`, so it must know every name in each kernel that these tests print."""
    print_module = Printer.module

    def checked(printer, *arguments):
        source = print_module(printer, *arguments)
        nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)]
        names = {node.id for node in nodes}
        assert not {name for name in names if printer.fresh(name) == name}
        read = {node.id for node in nodes if isinstance(node.ctx, ast.Load)}
        assert not (unused := {*names, *arguments[1]} - read - {"step", "lane"}), f"{unused} in\n{source}"
        return source

    monkeypatch.setattr(Printer, "module", checked)
