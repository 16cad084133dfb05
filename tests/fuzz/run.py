"""Runs random programs, and prints each failure as a small case."""

import argparse
import contextlib
import itertools
import sys
import time
import traceback
from collections import Counter

import hypothesis
from fuzz.faults import FAULTS
from fuzz.gradients import check_case_gradient
from fuzz.oracle import check_case
from fuzz.reduce import failure_of, smallest
from fuzz.strategies import cases

DRAWS_IN_A_BATCH = 100
# A CUDA kernel takes a second to compile, and may run on an emulator.
LIMITS = {"cpu": {}, "cuda": {"max_size": 30_000, "max_calls": 2, "max_statements": 4}}
FOR_GRADIENTS = {"max_size": 300, "max_calls": 1}  # a larger sum would drown one element's slope


def different_cases(device, seed, **limits):
    """Without end."""
    seen = set()
    for batch in itertools.count():
        for case in _batch(LIMITS[device] | limits, f"{seed}.{batch}"):
            if case.source not in seen:
                seen.add(case.source)
                yield case


def _batch(limits, seed):
    drawn = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=DRAWS_IN_A_BATCH,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases(**limits))
    def draw(case):
        drawn.append(case)

    draw()
    return drawn


def report(case, error, device, check=check_case):
    case, error = smallest(case, error, device, check)
    return f"FAILED {case!r}\n{''.join(traceback.format_exception(error, limit=-5))}"


def main():
    parser = argparse.ArgumentParser(description="Compare random programs with NumPy.")
    parser.add_argument("--programs", type=int, default=20_000)
    parser.add_argument("--device", choices=list(LIMITS), default="cpu")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--plant", choices=list(FAULTS), help="break fusedsl, and stop when that is caught")
    parser.add_argument("--gradients", action="store_true", help="hold gradients to finite differences")
    options = parser.parse_args()
    check, limits = (check_case_gradient, FOR_GRADIENTS) if options.gradients else (check_case, {})
    outcomes, start = Counter(), time.monotonic()
    with FAULTS[options.plant]() if options.plant else contextlib.nullcontext():
        for case in different_cases(options.device, options.seed, **limits):
            error = failure_of(case, options.device, check)
            # An emulated driver may lack an instruction, so these do not count as run.
            outcome = (
                "refused" if "CUDA_ERROR_NOT_SUPPORTED" in str(error) else "failed" if error else "passed"
            )
            outcomes[outcome] += 1
            if outcome == "failed":
                print(report(case, error, options.device, check))
            count, failed = outcomes["passed"] + outcomes["failed"], outcomes["failed"]
            is_last = count == options.programs or (options.plant and failed)
            if is_last or error or count % 100 == 0:
                refused = f"; the driver refused {outcomes['refused']} more" * bool(outcomes["refused"])
                print(
                    f"{failed} of {count} programs failed, in {time.monotonic() - start:.0f} s{refused}",
                    flush=True,
                )
            if is_last:
                return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
