import pytest
from support.cuda_executor import run_in_python, run_on_device


@pytest.fixture(params=["python", pytest.param("device", marks=pytest.mark.gpu)])
def run(request):
    """Runs a nest's generated kernels on ndarrays."""
    return run_in_python if request.param == "python" else run_on_device
