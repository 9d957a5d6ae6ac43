"""A small table of NumPy backward rules, each verified with ``check_vjp``, and a tape that chains them.

python examples/numpy_rules.py
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import gradguard

Array = NDArray[Any]


def unbroadcast(grad: Array, shape: tuple[int, ...]) -> Array:
    """Sum over the axes that broadcasting added in front, and over those that it stretched from one."""
    grad = np.sum(grad, axis=tuple(range(np.ndim(grad) - len(shape))))
    return np.sum(grad, axis=tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def spread(reduced: Array, x: Array, axis: int | None) -> Array:
    """Give a reduction's result back the axis that it lost, at full length."""
    return np.broadcast_to(reduced if axis is None else np.expand_dims(reduced, axis), x.shape)


def max_rule(grad: Array, x: Array, axis: int | None = None) -> Array:
    winners = x == x.max(axis, keepdims=True)
    return spread(grad, x, axis) * winners / winners.sum(axis, keepdims=True)


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def cross_entropy(logits: Array, labels: Array) -> Array:
    return -log_softmax(logits)[np.arange(len(labels)), labels].mean()


def cross_entropy_rule(grad: Array, logits: Array, labels: Array) -> Array:
    return grad * (np.exp(log_softmax(logits)) - np.eye(logits.shape[1])[labels]) / len(labels)


class Op(NamedTuple):
    forward: Callable[..., Array]
    rules: tuple[Callable[..., Array], ...]
    """One for each differentiable argument. It takes the cotangent, then the forward's arguments."""


def elementwise(forward: Callable[..., Array], *slopes: Callable[..., Any]) -> Op:
    def rule(position: int) -> Callable[..., Array]:
        return lambda grad, *args, **options: unbroadcast(
            grad * slopes[position](*args, **options), args[position].shape
        )

    return Op(forward, tuple(rule(position) for position in range(len(slopes))))


OPS = {
    "add": elementwise(np.add, lambda a, b: 1, lambda a, b: 1),
    "subtract": elementwise(np.subtract, lambda a, b: 1, lambda a, b: -1),
    "multiply": elementwise(np.multiply, lambda a, b: b, lambda a, b: a),
    "divide": elementwise(np.divide, lambda a, b: 1 / b, lambda a, b: -a / b**2),
    "power": elementwise(np.power, lambda a, b: b * a ** (b - 1), lambda a, b: a**b * np.log(a)),
    "exp": elementwise(np.exp, np.exp),
    "log": elementwise(np.log, np.reciprocal),
    "sin": elementwise(np.sin, np.cos),
    "cos": elementwise(np.cos, lambda x: -np.sin(x)),
    "where": elementwise(lambda a, b, mask: np.where(mask, a, b), lambda a, b, mask: mask, lambda a, b, mask: ~mask),
    "transpose": Op(np.transpose, (lambda grad, x, axes: grad.transpose(np.argsort(axes)),)),
    "reshape": Op(lambda x, shape: x.reshape(shape), (lambda grad, x, shape: grad.reshape(x.shape),)),
    "squeeze": Op(np.squeeze, (lambda grad, x: grad.reshape(x.shape),)),
    "broadcast": Op(np.broadcast_to, (lambda grad, x, shape: unbroadcast(grad, x.shape),)),
    "sum": Op(np.sum, (lambda grad, x, axis=None: spread(grad, x, axis),)),
    "mean": Op(np.mean, (lambda grad, x, axis=None: spread(grad, x, axis) * np.size(grad) / x.size,)),
    "max": Op(np.max, (max_rule,)),
    "dot": Op(np.dot, (lambda grad, a, b: grad @ b.T, lambda grad, a, b: a.T @ grad)),
    "cross_entropy": Op(cross_entropy, (cross_entropy_rule,)),
}


def samples() -> list[tuple[str, list[Array], dict[str, Any]]]:
    random = np.random.default_rng(0)
    matrix, column, row = (random.uniform(0.5, 2, shape) for shape in ((3, 4), (3, 1), (4,)))
    tied = np.array([[2.0, 2.0, 2.0, 1.0], [0.0, 3.0, 1.0, 3.0]])
    return [
        *((name, [column, row], {}) for name in ("add", "subtract", "multiply", "divide", "power")),
        *((name, [matrix], {}) for name in ("exp", "log", "sin", "cos")),
        *((name, [matrix], {"axis": axis}) for name in ("sum", "mean", "max") for axis in (None, 0, 1)),
        ("max", [tied], {"axis": 1}),
        ("where", [matrix, row], {"mask": matrix > 1}),
        ("transpose", [matrix.reshape(2, 3, 2)], {"axes": (1, 2, 0)}),
        ("reshape", [matrix], {"shape": (2, 6)}),
        ("squeeze", [column], {}),
        ("broadcast", [column], {"shape": (2, 3, 4)}),
        ("dot", [matrix, random.normal(size=(4, 2))], {}),
        ("cross_entropy", [matrix], {"labels": np.array([0, 3, 1])}),
    ]


def check_rule(op: Op, position: int, args: list[Array], options: dict[str, Any]) -> gradguard.Report:
    def with_x(x: Array) -> list[Array]:
        return [*args[:position], x, *args[position + 1 :]]

    return gradguard.check_vjp(
        lambda x: op.forward(*with_x(x), **options),
        lambda grad, x: op.rules[position](grad, *with_x(x), **options),
        args[position],
    )


class Tape:
    """Just enough reverse mode to chain the rules. Values are known by their position on the tape."""

    def __init__(self, *inputs: Array) -> None:
        self.values = list(inputs)
        self._steps: list[tuple[int, Op, tuple[int, ...], dict[str, Any]]] = []

    def apply(self, name: str, *operands: int, **options: Any) -> int:
        self._steps.append((len(self.values), OPS[name], operands, options))
        self.values.append(OPS[name].forward(*(self.values[i] for i in operands), **options))
        return len(self.values) - 1

    def gradients(self) -> list[Array]:
        """Of the last value, for every value."""
        grads = [np.zeros_like(value) for value in self.values[:-1]] + [np.ones_like(self.values[-1])]
        for result, op, operands, options in reversed(self._steps):
            for operand, rule in zip(operands, op.rules, strict=True):
                grads[operand] = grads[operand] + rule(grads[result], *(self.values[i] for i in operands), **options)
        return grads


if __name__ == "__main__":
    for name, args, options in samples():
        for position in range(len(args)):
            print(f"{name:<14} argument {position}  {check_rule(OPS[name], position, args, options)}")
