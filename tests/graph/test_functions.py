"""Programs give what their functions give, in one native call."""

import copy
import pickle
from collections import namedtuple

import numpy as np
import pytest
from support import (
    ACTIVATIONS,
    BOTH,
    EVERYWHERE,
    assert_exact,
    assert_same_bits,
    assert_within,
    floats,
    ints,
    misaligned,
    needs_kernels,
    product,
    wide,
)

import brgemm
from brgemm import InnerProduct, InvalidArgumentError, program
from brgemm.primitives.common.operation import Operation


def steps(function, *arguments):
    return ["+".join([step.name, *step.fused]) for step in program(function).explain(*arguments).steps]


class Block:
    """A gated feed-forward block."""

    def __init__(self, width=24, inner=40, **options):
        self.gain = floats(width)
        self.weights = [floats(inner, width) / 4, floats(inner, width) / 4, floats(width, inner) / 4]
        self.gate, self.up, self.down = (InnerProduct(wei, **options) for wei in self.weights)

    def __call__(self, x):
        h = brgemm.rms_norm(x, self.gain)
        return x + self.down(brgemm.activate(self.gate(h), "silu") * self.up(h))

    def exact(self, x):
        gate, up, down = self.weights
        h = wide(x) * self.gain / np.sqrt((wide(x) ** 2).mean(-1, keepdims=True) + 1e-6)
        return x + product(ACTIVATIONS["silu"](product(h, gate)) * product(h, up), down)


@pytest.mark.parametrize("target", EVERYWHERE)
def test_a_block_agrees_with_float64(target):
    block, x = Block(), floats(2, 5, 24)
    run = program(block, target=target)
    assert_within(run(x), block.exact(x), 1e-4)
    assert all(bool(step.reason) == (target == "numpy") for step in run.explain(x).steps)


@needs_kernels
def test_a_repeated_call_never_enters_an_operation(monkeypatch):
    block, x = Block(), floats(5, 24)
    run = program(block)
    expected = block(x)
    run(x)
    monkeypatch.setattr(Operation, "run", None)
    assert_same_bits(run(x), expected)


def test_a_program_takes_the_target_that_its_layers_name():
    block, x = Block(target="rvv256"), floats(5, 24)
    assert not any(step.reason for step in program(block).explain(x).steps)
    assert_within(program(block)(x), block.exact(x), 1e-4)


@needs_kernels
def test_layers_of_two_targets_keep_them():
    first, second = (InnerProduct(ints(8, 8), target=name) for name in ("rvv256", brgemm.host().name))
    x = ints(3, 8)
    assert_exact(program(lambda x: second(first(x)) * 2)(x), second(first(x)) * 2)


@pytest.mark.parametrize("target", BOTH)
def test_bits_do_not_depend_on_threads_or_slices(target, variant, short_slices):
    block, x = Block(96, 200, target=variant(target, tiny=True)), floats(37, 96)
    one, three = (program(block, threads=threads) for threads in (1, 3))
    assert [max(step.threads for step in run.explain(x).steps) for run in (one, three)] == [1, 3]
    assert_same_bits(three(x), one(x))
    assert_within(one(x), block.exact(x), 1e-3)


def test_what_follows_a_product_goes_into_it():
    wei, bias, x, gate = floats(16, 16), floats(16), floats(4, 16), floats(4, 16)
    layer = InnerProduct(wei)
    for multiply, name in [
        (layer, "inner_product"),
        (lambda x: brgemm.inner_product(x, wei), "inner_product"),
        (lambda x: x @ wei.T, "matmul"),
    ]:

        def function(x, gate, multiply=multiply):
            return x + gate * brgemm.activate(multiply(x) + bias, "tanh")

        assert steps(function, x, gate) == [f"{name}+bias+tanh+gate+residual"]
        assert_within(program(function)(x, gate), x + gate * np.tanh(product(x, wei, bias)), 1e-4)


@pytest.mark.parametrize("order", ["amr", "arm", "mar", "mra", "ram", "rma", "aa", "rr", "mm"])
def test_an_epilogue_in_any_order(order):
    wei, x, side = ints(8, 8), ints(3, 8), ints(3, 8)
    layer = InnerProduct(wei)
    actions = {"a": lambda y, _: brgemm.activate(y, brgemm.LeakyRelu(0.5)), "m": np.multiply, "r": np.add}

    def function(x, side):
        y = layer(x)
        for letter in order:
            y = actions[letter](y, side)
        return y

    assert_exact(program(function)(x, side), function(x, side))


def test_a_result_with_two_uses_is_not_fused_and_says_so():
    layer, x = InnerProduct(ints(8, 8)), ints(3, 8)

    def function(x):
        y = layer(x)
        return y, brgemm.activate(y, "relu")

    assert "other uses" in str(program(function).explain(x))
    for got, expected in zip(program(function)(x), function(x), strict=True):
        assert_exact(got, expected)


def test_views_and_concatenations_copy_nothing():
    layers, x = [InnerProduct(floats(32, 32) / 6) for _ in range(4)], floats(7, 32)

    def attend(x):
        q, k, v = (layer(x).reshape(7, -1, 8).transpose(1, 0, 2) for layer in layers[:3])
        return layers[3](brgemm.attention(q, k, v).swapaxes(0, 1).reshape(7, 32))

    def join(x):
        return np.concatenate([layer(x) for layer in layers], axis=1)

    for function in (attend, join):
        assert "copy" not in steps(function, x)
        assert_same_bits(program(function)(x), function(x))


def test_the_pieces_of_a_split_are_not_copied_to_be_joined_again():
    first, second, x = InnerProduct(ints(12, 5)), InnerProduct(ints(3, 4)), ints(4, 5)

    def join(x, order):
        pieces = np.split(first(x), 3, axis=1)
        return np.concatenate([*(pieces[index] for index in order), second(pieces[2])], axis=1)

    for order, copies in ((0, 1, 2), 0), ((1, 0, 2), 3), ((0, 1), 2), ((0, 0, 2), 3), ((0, 1, 2, 2), 4):
        assert steps(join, x, order).count("copy") == copies
        assert_exact(program(join)(x, order), join(x, order))
    for crosswise in (
        lambda y: [y.T[:2], y.T[2:]],
        lambda y: [y[:2, ::-1], y[2:]],
        lambda y: [y[:2], y[:1:-1]],
    ):
        square = ints(4, 4)
        assert_exact(
            program(lambda y, cut: np.concatenate(cut(y)))(square, crosswise),
            np.concatenate(crosswise(square)),
        )


def test_a_concatenation_that_grows_copies_nothing():
    layers, x = [InnerProduct(ints(3, 3 * max(1, count)) / np.float32(8)) for count in range(4)], ints(4, 3)

    def grow(x):
        parts = [layers[0](x)]
        for layer in layers[1:]:
            parts.append(layer(np.concatenate(parts, axis=1)))
        return np.concatenate(parts, axis=1)

    assert "copy" not in steps(grow, x)
    assert_same_bits(program(grow)(x), grow(x))


def test_images_keep_their_channels_last_through_a_shuffle_and_a_border():
    conv, x = brgemm.Convolution(ints(6, 3, 1, 1)), ints(2, 3, 4, 5)

    def function(x):
        y = conv(x).reshape(2, 2, 3, 4, 5).swapaxes(1, 2).reshape(2, 6, 4, 5)
        return brgemm.max_pool(np.concatenate([np.zeros((2, 6, 1, 5), "f"), y[..., ::-1]], axis=2), 2)

    *_, pooling = program(function).executable(x)._steps
    assert pooling.given[1].strides[1] == x.itemsize
    assert_exact(program(function)(x), function(x))


def test_the_arena_is_reused_from_layer_to_layer():
    block, x = Block(), floats(16, 24)

    def stack(x, depth):
        for _ in range(depth):
            x = block(x)
        return x

    assert program(stack).explain(x, 20).arena <= 1.5 * program(stack).explain(x, 2).arena


def test_arguments_in_any_layout_share_one_trace():
    layer, x, traces = InnerProduct(ints(5, 6)), ints(4, 6), []

    @program
    def function(a, b):
        traces.append(a.shape)
        return layer(a) + layer(b[::-1])

    expected = layer(x) + layer(x[::-1])
    spaced = np.repeat(x, 2, axis=1)[:, ::2]
    for given in (x, np.asfortranarray(x), spaced, x[::-1].copy()[::-1], misaligned(x), x.astype(">f4")):
        assert_exact(function(given, given), expected)
    assert function(x[:0], x[:0]).shape == (0, 5)
    assert traces == [(4, 6), (0, 6)]


def test_results_are_new_arrays_in_the_function_s_structure():
    Pair, table, x = namedtuple("Pair", "first second"), ints(3), ints(2, 3)
    run = program(lambda x, *, scale: [x, Pair(y := x * scale, y), {"table": table, "view": x.T}, None, 3])
    same, pair, named, nothing, number = run(x, scale=2)
    results = [same, *pair, *named.values()]
    for got, expected in zip(results, [x, 2 * x, 2 * x, table, x.T], strict=True):
        assert_exact(got, expected)
        assert got.flags.c_contiguous
        assert sum(np.shares_memory(got, other) for other in (x, table, *results)) == 1
    assert (type(pair), nothing, number) == (Pair, None, 3)
    run(-x, scale=2)
    assert_exact(same, x)


def test_constants_tell_traces_apart():
    run, x = program(lambda x, number: x / number), np.ones(2, np.float32)
    assert [run(x, number)[0] for number in (0.0, -0.0, 2, True)] == [np.inf, -np.inf, 0.5, 1]
    with pytest.raises(InvalidArgumentError, match="hashed"):
        run(x, {1})


@pytest.mark.fallback
def test_a_step_with_no_kernel_runs_between_the_others():
    layer, wei, x = InnerProduct(ints(6, 6)), ints(6, 6, dtype=np.float64), ints(3, 6)

    def function(x):
        return layer(brgemm.inner_product(layer(x).astype(np.float64), wei).astype(np.float32))

    assert_exact(program(function)(x), function(x))
    assert "in Python" in str(program(function).explain(x))


def test_a_bad_index_raises_and_the_next_call_is_right():
    table = ints(9, 8)
    layer = InnerProduct(table)
    run = program(lambda ids: layer(layer.lookup(ids)))
    for bad in (9, -1):
        with pytest.raises(InvalidArgumentError, match="indices"):
            run(np.array([3, bad]))
    assert_exact(run(np.array([3, 8])), product(table[[3, 8]], table))


def test_an_int32_bias_is_checked_on_every_call():
    wei, bias, x = ints(4, 8, dtype=np.int8), np.zeros(4, np.int32), ints(2, 8, dtype=np.int8)
    run = program(lambda x: brgemm.inner_product(x, wei, bias))
    assert_exact(run(x), product(x, wei))
    bias[:] = 2**31 - 1
    with pytest.raises(InvalidArgumentError, match="overflow"):
        run(x)


def test_tensors_give_tensors():
    torch = pytest.importorskip("torch")
    gain = torch.ones(4, dtype=torch.bfloat16)
    run = program(lambda x: x * gain)
    x = torch.arange(4, dtype=torch.bfloat16)
    assert torch.equal(run(x), x)
    gain.data = gain * 2
    assert torch.equal(run(x), 2 * x)


@program
def doubled(x):
    return x * 2


class Model:
    offset = np.ones(3, np.float32)

    @program(threads=1)
    def forward(self, x):
        return doubled(x) + self.offset


def test_programs_nest_and_may_be_methods_and_copied():
    x = ints(3)
    assert_exact(Model().forward(x), 2 * x + 1)
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    block = program(Block(3))
    assert_same_bits(copy.deepcopy(block)(x), block(x))


def test_a_last_convolution_writes_as_its_residual_and_the_result_lie():
    first, second = (brgemm.Convolution(floats(16, 16, 3, 3) / 8, padding=1) for _ in range(2))

    def block(x):
        return second(first(x)) + x

    x, program = floats(1, 16, 6, 7), brgemm.program(block)
    assert [step.name for step in program.explain(x).steps] == ["convolution"] * 2
    np.testing.assert_allclose(program(x), block(x), atol=1e-4)
