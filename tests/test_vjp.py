import numpy as np
import pytest
import torch

from examples.numpy_rules import OPS, Tape, check_rule, samples
from gradguard import check_vjp

X = np.random.default_rng(0).uniform(1, 2, (3, 4))
SQUARE, COLUMN = X[:, :3], X[:, :1]


def test_every_rule_of_the_example_is_right():
    assert {name for name, _, _ in samples()} == set(OPS)
    for name, args, options in samples():
        for position in range(len(OPS[name].rules)):
            assert check_rule(OPS[name], position, args, options), name


def test_a_diamond_of_those_rules_matches_pytorch():
    weight, labels = X.T[:, :2].copy(), np.array([0, 1, 1])
    tape = Tape(X, weight)
    top = tape.apply("dot", 0, 1)
    left, right = tape.apply("sin", top), tape.apply("mean", tape.apply("log", top), axis=0)
    tape.apply("cross_entropy", tape.apply("multiply", left, right), labels=labels)

    x, w = (torch.tensor(array, requires_grad=True) for array in (X, weight))
    torch.nn.functional.cross_entropy((x @ w).sin() * (x @ w).log().mean(0), torch.tensor(labels)).backward()
    for ours, theirs in zip(tape.gradients(), (x.grad, w.grad), strict=False):
        np.testing.assert_allclose(ours, theirs, rtol=1e-10)


@pytest.mark.parametrize(
    ("fn", "vjp", "x", "words"),
    [
        (np.mean, lambda g, x: g * x.mean() * np.ones_like(x), X, "wrong values: right direction"),
        (lambda x: x.sum(1), lambda g, x: g * np.ones_like(x), X, "wrong shape"),
        (lambda x: x.sum(1), lambda g, x: g * np.ones_like(x), SQUARE, "wrong values"),
        (lambda x: x.max(1), lambda g, x: g * (x == x.max(1)), SQUARE, "wrong values|all zero"),
        (
            lambda x: x + X,
            lambda g, x: g.sum(tuple(range(g.ndim - x.ndim))),
            COLUMN,
            "wrong shape.*sum over broadcast axes",
        ),
        (lambda x: x + X, lambda g, x: g.mean(1, keepdims=True), COLUMN, "sum over broadcast axes is wrong.*mean"),
        (lambda x: x + X, lambda g, x: g[:, :1], COLUMN, "sum over broadcast axes is missing or wrong"),
        (lambda x: x * X, lambda g, x: 2 * (g * X).sum(1, keepdims=True), COLUMN, "^wrong values"),
        (np.sin, lambda g, x: g * np.cos(x) + 1, X, "for a zero cotangent"),
        (np.sin, lambda g, x: np.abs(g) * np.cos(x), X, "^the rule does not scale with the cotangent"),
        (np.sin, lambda g, x: 0 * g, X, "^the rule is all zero"),
        (np.max, lambda g, x: g * (x == x.max()), [1.0, 1.0, 1.0], "wrong values"),
        (np.sin, lambda g, x: g * np.nan, X, "not finite"),
    ],
)
def test_classic_slips_are_called_by_their_names(fn, vjp, x, words):
    report = check_vjp(fn, vjp, x)
    assert report.verdict == "fail"
    with pytest.raises(AssertionError, match=words):
        raise AssertionError(report.reason)


def test_the_report_holds_the_jacobians_and_names_the_worst_entry():
    report = check_vjp(np.square, lambda g, x: g * 2 * x * [1, 1, 3], [1, 2, 3])
    np.testing.assert_allclose(report.jacobians.analytic, np.diag([2, 4, 18]))
    np.testing.assert_allclose(report.jacobians.numerical, np.diag([2, 4, 6]), atol=1e-8)
    np.testing.assert_allclose(report.jacobians.difference, np.diag([0, 0, 12]), atol=1e-8)
    assert "d out[2] / d x[2]: the rule gives 18, and differences 6" in str(report)


def test_a_number_and_a_constant_function():
    assert check_vjp(np.exp, lambda g, x: g * np.exp(x), 2)
    assert check_vjp(lambda x: np.ones(3), lambda g, x: 0 * x, X)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_large_input_needs_no_jacobian(dtype):
    x = np.random.default_rng(0).normal(size=(300, 300))
    assert check_vjp(lambda x: np.sin(x.astype(dtype)), lambda g, x: g * np.cos(x), x).verdict == "pass"
    report = check_vjp(lambda x: np.sin(x.astype(dtype)), lambda g, x: 1.01 * g * np.cos(x), x)
    assert (report.verdict, report.jacobians) == ("fail", None)
    assert "1.010 times" in report.reason


def test_x_is_never_modified():
    x = X.copy()
    assert check_vjp(lambda x: np.multiply(x, 2, out=x), lambda g, x: np.multiply(g, 2, out=x), x)
    assert np.array_equal(x, X)


@pytest.mark.parametrize(
    ("x", "error", "words"),
    [
        (np.arange(3), TypeError, "integers"),
        ([], ValueError, "empty"),
        ([np.nan], ValueError, "non-finite"),
        ([[1.0], []], ValueError, "rectangular"),
    ],
)
def test_bad_input(x, error, words):
    with pytest.raises(error, match=words):
        check_vjp(np.sin, lambda g, x: g, x)


def test_entries_of_very_different_sizes():
    assert check_vjp(np.log, lambda g, x: g / x, [1e-8, 1e-3, 5.0])
    assert check_vjp(np.exp, lambda g, x: g * np.exp(x) * (x > 0), [-5.0, -1.0, 30.0]).verdict == "fail"
