"""Which products fuse, and the forms that the thinnest take."""

import numpy as np
import pytest
from support.compare import check, normal

import fusedsl
from fusedsl.support.trees import leaves_of


def test_the_moments_of_a_lattice_fuse_in_either_layout(device):
    directions = normal(9, 2)
    check(lambda f, c: np.einsum("qxy,qd->dxy", f, c), normal(9, 3, 70), directions, device=device, kernels=1)
    check(lambda f, c: f @ c, normal(3, 70, 9), directions, device=device, kernels=1)


@pytest.mark.parametrize(
    ("left", "right", "fuses"),
    [((9, 9), (9, 200), True), ((200, 9), (9, 9), False), ((12, 12), (12, 200), False)],
)
def test_a_wider_matrix_fuses_where_the_long_side_is_dense(left, right, fuses):
    product, a, b = fusedsl.fuse(np.matmul), normal(*left), normal(*right)
    assert bool(product.plan(a, b).fallbacks) != fuses
    np.testing.assert_allclose(product(a, b), a @ b, atol=1e-4)


@pytest.mark.parametrize("columns", [2, 3, 4])
@pytest.mark.parametrize("leading", [(), (1,), (1, 1)])
def test_few_long_columns_are_summed_in_one_pass(columns, leading):
    weights, points = normal(*leading, 20_000, dtype=float), normal(20_000, columns, dtype=float)
    centre = fusedsl.fuse(lambda w, x: (w * w) @ x)
    assert [segment.kind for segment in centre.plan(weights, points).segments] == ["reduction", "pointwise"]
    np.testing.assert_allclose(centre(weights, points), (weights * weights) @ points, atol=1e-9)


def test_a_written_out_sum_of_negative_zeros_is_zero():
    rows = np.full((5, 3), -0.0)
    assert not np.signbit(fusedsl.fuse(np.matmul)(rows, np.ones(3))).any()


def into(a, x, y):
    np.matmul(a, x, out=y)


@pytest.mark.parametrize(
    ("function", "by_blas"),
    [
        (lambda a, x, y: a @ x, True),
        (lambda a, x, y: y @ a, True),
        (lambda a, x, y: a.T.dot(y), True),
        (lambda a, x, y: np.inner(a, x), True),
        (lambda a, x, y: np.tensordot(y, a, 1), True),
        (lambda a, x, y: a @ x[:, None], True),
        (lambda a, x, y: (a @ x, np.sin(x)), True),
        (lambda a, x, y: a[None] @ x[None, :, None], True),
        (into, True),
        (lambda a, x, y: np.tanh(a @ x), False),
        (lambda a, x, y: (a + 1) @ x, False),
        (lambda a, x, y: a[:100] @ x, False),
        (lambda a, x, y: np.ones(3072) @ a.reshape(-1, 100), False),
        (lambda a, x, y: a[:, ::2] @ x[::2], False),
        (lambda a, x, y: a @ x.astype(np.float32), False),
        (lambda a, x, y: a.reshape(-1, 4) @ x[:4], False),
        (lambda a, x, y: np.vdot(a, a), False),
        (lambda a, x, y: (a @ x, np.sin(a.T[1:])), False),
    ],
)
def test_a_large_product_with_a_vector_goes_to_blas_if_nothing_fuses_with_it(function, by_blas):
    def arguments():
        rng = np.random.default_rng(0)
        return rng.random((1024, 300)), rng.random(300), rng.random(1024)

    fused, ours, theirs = fusedsl.fuse(function), arguments(), arguments()
    plan = fused.plan(*ours)
    assert ["BLAS is at least as quick" in each.reason for each in plan.fallbacks] == [True] * by_blas
    assert not plan.unsupported_ops()
    for got, wanted in zip(
        leaves_of((fused(*ours), ours)), leaves_of((function(*theirs), theirs)), strict=True
    ):
        if wanted is not None:
            np.testing.assert_allclose(got, wanted, rtol=1e-12, strict=True)


def test_strict_keeps_a_lone_product_in_a_kernel():
    product, a, x = fusedsl.fuse(np.matmul, strict=True), normal(1024, 300), normal(300)
    assert [segment.kind for segment in product.plan(a, x).segments] == ["reduction"]
    np.testing.assert_allclose(product(a, x), a @ x, atol=1e-4)


@pytest.mark.parametrize("order", "CF")
def test_products_from_both_sides_share_a_pass_over_the_matrix(order):
    def both(a, x, y):
        return (a @ x + 1, y @ a + 1) if order == "C" else (y @ a + 1, a @ x + 1)

    arguments = (
        np.asarray(normal(200, 300, dtype=float), order=order),
        normal(300, dtype=float),
        normal(200, dtype=float),
    )
    assert fusedsl.fuse(both).plan(*arguments).segments[0].ops.count("matmul") == 2
    for got, wanted in zip(fusedsl.fuse(both)(*arguments), both(*arguments), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-11)
