"""Seeded random graphs, in which patterns overlap, share values and are cut anywhere."""

import random

import numpy as np
import pytest
from graphs import compare, model_of
from support import floats, needs_kernels

pytestmark = needs_kernels
# Each keeps the shape (n, 4, 4). {y} is the result, {a} and {b} are earlier values, and {y}1 is a new one.
PIECES = [
    "{y} = MatMul({a}, w)",
    "{y} = MatMul(w, {a})",
    "{y} = MatMul({a}, {b})",
    "{y} = Conv<pads=[1, 1]>({a}, filters)",
    "{y} = Add({a}, row)",
    "{y} = Add(column, {a})",
    "{y} = Add({a}, {b})",
    "{y} = Mul({a}, {b})",
    "{y} = Mul({a}, half)",
    "{y} = Relu({a})",
    "{y} = Tanh({a})",
    "{y} = Sin({a})",
    "{y} = Softmax({a})",
    "{y} = Identity({a})",
    "{y}1 = Less({a}, {b}) {y} = Where({y}1, {a}, row)",
    "{y}1 = Transpose(x) {y}2 = Floor({y}1) {y}3 = Transpose({y}2) {y} = Add({a}, {y}3)",
    "{y}1 = Shape({a}) {y}2 = ConstantOfShape({y}1) {y}3 = Less({y}2, x) {y} = Where({y}3, {a}, {b})",
    "{y}1, {y}2 = Split<axis=1, num_outputs=2>({a}) {y} = Concat<axis=1>({y}2, {y}1)",
    "{y} = Transpose<perm=[0, 2, 1]>({a})",
    "{y} = LayerNormalization<epsilon=0.1>({a}, row)",
    "{y}1 = Sigmoid({a}) {y} = Mul({a}, {y}1)",
    "{y}1 = Shape({b}) {y}2 = Flatten({a}) {y} = Reshape({y}2, {y}1)",
    "{y}1 = MatMul({a}, {b}) {y}2 = Softmax({y}1) {y} = MatMul({y}2, {a})",
]


def random_model(seed):
    chance, values, lines = random.Random(seed), ["x"], []
    for number in range(14):
        a = values[-1] if chance.random() < 0.7 else chance.choice(values)
        lines.append(chance.choice(PIECES).format(y=f"v{number}_", a=a, b=chance.choice(values)))
        values.append(f"v{number}_")
        if f"Softmax({values[-1]}1)" in lines[-1] and chance.random() < 0.3:
            values.insert(-1, f"v{number}_2")
    outputs = ", ".join(f"float[] {name}" for name in dict.fromkeys([values[-1], *chance.sample(values, 2)]))
    constants = {
        "w": floats(4, 4) / 3,
        "filters": floats(4, 4, 3) / 4,
        "row": floats(4),
        "column": floats(4, 1),
    }
    return model_of(" ".join(lines), f"(float[n, 4, 4] x) => ({outputs})", half=0.5, **constants)


@pytest.mark.parametrize("seed", range(24))
def test_a_random_graph_gives_stocks_results(seed):
    feeds = ({"x": np.tanh(floats(rows, 4, 4))} for rows in (2, 1))
    compare(random_model(seed), *feeds, tolerance=1e-3, threads=1 + seed % 2)
