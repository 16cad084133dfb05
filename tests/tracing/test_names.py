"""Nothing that a user writes becomes code of ours, and no repr stands in for a value."""

import enum
import keyword
import re
from types import SimpleNamespace

import numpy as np
import pytest
from support.compare import check, normal
from support.marks import heavy_on_cuda

import fusedsl
from fusedsl import fuse

X = normal(3, 8)
ODD = 'x"""); raise SystemExit #\n{0} %s\\\x00é'


def test_odd_function_file_variable_and_key_names(device):
    def template(x, **others):
        y = x * next(iter(others.values()))[ODD]
        return y - y.max(-1, keepdims=True)

    code = template.__code__
    variables = tuple(ODD + name for name in code.co_varnames)
    template.__code__ = code.replace(co_name=ODD, co_qualname=ODD, co_filename=ODD, co_varnames=variables)
    template.__name__ = template.__qualname__ = ODD.replace("\x00", "")
    f = fuse(template)
    for _ in range(2):
        plan = check(f, X, device=device, kernels=1, **{ODD: {ODD: X}})
    assert f.cache_info().traces == 1
    assert "raise SystemExit" not in plan.kernels[0].source


@pytest.mark.parametrize("name", [ODD, "class", "a.b", "\ufb01t", "given", "k0"], ids=ascii)
def test_odd_attribute_names_are_guarded(name):
    settings = SimpleNamespace(**{name: 2.0})
    f = fuse(lambda x: x * getattr(settings, name))
    for value in (2.0, 2.0, 3.0):
        setattr(settings, name, value)
        check(f, X, exact=True)
    assert f.cache_info().traces == 2


def test_a_name_that_prints_as_something_else():
    field = enum.Enum("Field", {"FIRST": "gain"}, type=str).FIRST  # it formats as "Field.FIRST"
    settings = SimpleNamespace(gain=2.0)
    f = fuse(lambda x: x * getattr(settings, field))
    check(f, X), check(f, X)
    assert f.cache_info().traces == 1


def test_variables_named_like_a_kernels_own(device):
    def chain(names):
        lines = [
            f"    {new} = {old} + {at}"
            for at, (old, new) in enumerate(zip(["x", *names], names, strict=False))
        ]
        space = {}
        exec("\n".join(["def f(x):", *lines, f"    return {names[-1]} - x.sum(-1, keepdims=True)"]), space)
        return space["f"]

    source = fuse(chain(["y"])).plan(fusedsl.spec(X.shape, X.dtype, device)).kernels[0].source
    ours = {*re.findall(r"%\"(\w+)\"" if device == "cpu" else r"(\w+)(?:\(|\[| = |,)", source)}
    names = sorted(name for name in ours - {"x"} if name.isidentifier() and not keyword.iskeyword(name))
    assert len(names) > 10
    check(chain(names), X, device=device, kernels=1)


class Hidden(float):
    def __repr__(self):
        return ODD


class Count(int):
    def __format__(self, spec=""):
        return ODD

    __repr__ = __str__ = __format__


@heavy_on_cuda
def test_numbers_with_a_repr_of_their_own(device):
    f = fuse(lambda x, gain, n: np.roll(x[:, n:], n, 1) ** n * gain + x.shape[0] * n)
    for gain, n in ((1.5, 2), (2.5, 2), (2.5, 3)):
        check(f, X, Hidden(gain), Count(n), device=device, kernels=1)


def test_a_number_that_carries_attributes_is_never_stale():
    class Length(float):
        pass

    f, length = fuse(lambda x, length: x * length * length.unit), Length(2)
    for length.unit in (1.0, 0.001):
        check(f, X, length, exact=True)


def test_print_options_do_not_merge_numbers():
    f = fuse(lambda x, s: x * 0 + s.item())
    with np.printoptions(legacy="1.13"):
        for s in (np.float32(1000.00006), np.float32(1000.0001)):
            check(f, X, s, exact=True)


def test_scalar_parameters_have_the_users_names_but_share_kernels():
    def body_of(function, *numbers):
        (segment,) = fuse(function).plan(X, *numbers).segments
        return segment._scheduled.nest.body

    def norm(x, eps, rate, shift):
        decay = 1 - rate
        return (x.mean(-1) + eps) * decay + shift

    def renamed(a, b, c, d):
        return (a.mean(-1) + b) * (1 - c) + d

    ours, theirs = (body_of(each, 1e-5, 0.25, np.ones((), np.float32)[()]) for each in (norm, renamed))
    assert [value.name for value in ours.values if value.op == "scalar"] == ["count", "eps", "decay", "shift"]
    assert ours.description == theirs.description


def test_a_host_array_that_goes_by_value_keeps_its_name():
    x, gain = fusedsl.spec(8, np.float32, "cuda"), np.ones((), np.float32)
    (segment,) = fuse(lambda x, gain: x * gain).plan(x, gain).segments
    assert [value.name for value in segment._scheduled.nest.body.values if value.op == "scalar"] == ["gain"]


def test_a_cpu_kernel_names_its_numbers_too():
    source = fuse(lambda x, rate: x * rate).plan(X, 0.5).kernels[0].source
    assert '"rate.given" = load' in source and "scalar" not in source
