"""Install fusedsl as a user would, and run the demo outside the checkout.

With no options it checks a wheel, an sdist and `git+file://`, first with no extra and then with `cu13`.
The git route installs the last commit. All share one new environment, in which only fusedsl is replaced,
so each route must also ask for the same dependencies.
"""

import argparse
import configparser
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ROUTES, EXTRAS = ["wheel", "sdist", "git"], ["none", "cu13"]

# Tracing reads bytecode and follows NumPy's rules, so it is what another Python or NumPy would break.
QUICK_TESTS = [
    *(f"tracing/test_{name}.py" for name in ("breaks", "lists", "mutation", "python")),
    "tracing/rules/test_lines.py",
    "tracing/rules/test_op_table.py",
    "api/test_decorator.py",
    "driver/test_caches.py",
    "runtime/kinds",
]
TEST_PACKAGES = ["ml_dtypes", "pytest", "pytest-xdist", "scipy"]

DESCRIBE = """
import importlib.metadata, pathlib, fusedsl
home = pathlib.Path(fusedsl.__file__).parent
assert importlib.metadata.version("fusedsl") == fusedsl.__version__
print(home)
print(sorted(importlib.metadata.requires("fusedsl")))
"""


class Environment:
    """Its commands run in a folder that is outside the checkout, with nothing of it on the path."""

    def __init__(self, python, folder):
        self.folder, self.bin = folder, folder / "venv" / "bin"
        self.variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        self.variables["FUSEDSL_CACHE_DIR"] = str(folder / "kernels")
        subprocess.run([python, "-m", "venv", folder / "venv"], check=True)

    def run(self, program, *arguments):
        command = [self.bin / program, *arguments]
        run = subprocess.run(command, cwd=self.folder, env=self.variables, capture_output=True, text=True)
        require(run.returncode == 0, f"{' '.join(map(str, command))} failed:\n{run.stdout}{run.stderr}")
        return run.stdout

    def install(self, *requirements):
        self.run("pip", "install", "--no-compile", *requirements)


def require(condition, message):
    if not condition:
        sys.exit(message)


def built(folder):
    """Each route's address. The wheel is built from the sdist, so no stale build folder can get in."""
    command = [sys.executable, "-m", "build", "--outdir", folder, ROOT]
    run = subprocess.run(command, capture_output=True, text=True)
    require(run.returncode == 0, f"the build failed:\n{run.stdout}{run.stderr}")
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": f"git+{ROOT.as_uri()}"}


def lowest_versions(extras):
    """Each direct dependency, pinned to its lower bound."""
    setup = configparser.ConfigParser(interpolation=None)
    setup.read(ROOT / "setup.cfg")
    optional = (setup["options.extras_require"][extra] for extra in extras if extra != "none")
    wanted = "\n".join([setup["options"]["install_requires"], *optional])
    return [f"{name}=={bound}" for name, bound in re.findall(r"^(\S+)>=([\d.]+)", wanted, re.MULTILINE)]


def files_in(package):
    return {path.relative_to(package) for pattern in ("*.py", "py.typed") for path in package.rglob(pattern)}


def check(environment, address, extra):
    """Returns what the installed package requires."""
    environment.run("pip", "uninstall", "-y", "fusedsl")
    # After a name, pip 23 takes a git address only if it has a host.
    with_extra = f"fusedsl[{extra}] @ {address.replace('git+file:///', 'git+file://localhost/')}"
    environment.install(address if extra == "none" else with_extra)
    home, requirements = environment.run("python", "-c", DESCRIBE).splitlines()
    require(Path(home).is_relative_to(environment.folder), f"fusedsl was imported from {home}")
    differing = files_in(Path(home)) ^ files_in(ROOT / "fusedsl")
    require(not differing, f"the package and the checkout differ in {sorted(map(str, differing))}")
    environment.run("python", "-m", "fusedsl", "--clear-cache")
    require("matches NumPy" in environment.run("python", "demo.py"), "the demo compared nothing")
    report = environment.run("python", "-m", "fusedsl")
    expected = "numba-cuda. Run:" if extra == "none" else "CUDA kernels compile"
    require(expected in report, f"the report does not say {expected!r}:\n{report}")
    return requirements


def run_quick_tests(environment):
    environment.install(*TEST_PACKAGES)
    print(*environment.run("python", "-m", "fusedsl").splitlines()[1:3], sep="\n")
    tests = [ROOT / "tests" / name for name in QUICK_TESTS]
    # Not `python -m pytest` in the checkout, which would import fusedsl from there.
    output = environment.run("pytest", "-q", "-n", "2", "-m", "not gpu", "-p", "no:cacheprovider", *tests)
    print(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="the Python to install for")
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES)
    parser.add_argument("--extras", nargs="+", choices=EXTRAS, default=EXTRAS)
    parser.add_argument("--quick-tests", action="store_true", help="then test the last one installed")
    parser.add_argument(
        "--lowest", action="store_true", help="with the lowest versions that setup.cfg allows"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        addresses, environment = built(folder / "dist"), Environment(options.python, folder)
        shutil.copy(ROOT / "examples" / "demo.py", folder)
        requirements = set()
        for extra in sorted(options.extras, key=EXTRAS.index):  # An extra's packages stay once they are in.
            if options.lowest:
                print(*(pins := lowest_versions([extra])))
                environment.install(*pins)
            for route in options.routes:
                requirements.add(check(environment, addresses[route], extra))
                require(len(requirements) == 1, f"the routes ask for different packages: {requirements}")
                print(f"{route}, extra {extra}: the demo ran", flush=True)
        if options.quick_tests:
            run_quick_tests(environment)


if __name__ == "__main__":
    main()
