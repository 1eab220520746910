"""Whole models under `torch.compile(backend="brgemm")`: their weights, shapes, aliases and gradients."""

import copy
import gc
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest
from models import (
    ARITHMETIC,
    IC,
    OC,
    PRODUCTS,
    Calling,
    aten,
    by_hand,
    causal_lm,
    close,
    compiled,
    mlp,
    nn,
    operators_of,
    torch,
    transformers,
)
from support import needs_kernels
from test_architectures import ARCHITECTURES, TINY
from test_weight_changes import CHANGES, no_packing

import brgemm
from brgemm.frontends.torch import packed
from brgemm.frontends.torch.compiled.stretch import Stretch

pytestmark = needs_kernels


def on_kernels(call, *args, **kwargs):
    result, operators = operators_of(call, *args, **kwargs)
    assert not operators & (ARITHMETIC | aten("bmm matmul"))
    return result


def builds():
    return mock.patch.object(Stretch, "_build", autospec=True, side_effect=Stretch._build)


def test_it_is_found_by_its_name(x):
    model = mlp()
    close(on_kernels(torch.compile(model, backend="brgemm", mode="reduce-overhead"), x), model(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["bert", "gpt2", "resnet"])
def test_tiny_model(kind):
    make_inputs, options = ARCHITECTURES[kind]
    config = transformers.AutoConfig.for_model(kind, **TINY | options)
    model, inputs = transformers.AutoModel.from_config(config).eval(), make_inputs()
    close(on_kernels(compiled(model), **inputs)[0], model(**inputs)[0], 1e-4)


def test_a_growing_past_builds_no_more_programs(ids):
    model = causal_lm()
    expected = model.generate(ids, max_new_tokens=12, do_sample=False)
    model.forward = compiled(model.forward)
    model.generate(ids, max_new_tokens=4, do_sample=False)
    with builds() as build, torch.autograd.profiler.profile() as profile:
        assert torch.equal(model.generate(ids, max_new_tokens=12, do_sample=False), expected)
    assert not PRODUCTS & {event.name for event in profile.function_events}
    assert build.call_count <= model.config.num_hidden_layers  # for the one length that came a second time


def test_dynamic_shapes_get_a_program_when_they_come_again():
    def forward(self, x):
        y = self.norm(self.layers(x))
        return y.view(y.size(0), y.shape[1] * 2, -1)[:, : y.shape[1] - 1].softmax(-1)

    model = Calling(forward)
    model.layers, model.norm = mlp(), nn.LayerNorm(IC)
    run = compiled(model, dynamic=True)
    with builds() as build:
        for shape, total in ((2, 5), 1), ((3, 7), 1), ((4, 9), 1), ((3, 7), 2), ((2, 5), 2):
            x = torch.randn(*shape, IC)
            close(run(x), model(x))
            assert build.call_count == total
    model.norm.eps = 0.5
    close(on_kernels(run, x), model(x))


def test_the_next_call_follows_every_change_of_a_weight(x):
    model = mlp()
    run = compiled(model)
    for change in sorted(CHANGES, key=lambda name: name in ("fewer rows", "same data, other strides")):
        before = on_kernels(run, x)
        CHANGES[change](model)
        model.zero_grad()
        after = run(x)
        assert not torch.equal(after, before), change
        close(after, by_hand(model, x), 1e-4)
        with no_packing():
            close(on_kernels(run, x), after)


def test_a_folded_batch_norm_follows_its_statistics():
    model, image = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8)), torch.randn(2, 4, 6, 6)
    run = compiled(model.eval())
    for _ in range(packed.MOST_COPIES + 3):
        model.train()(3 * image)
        model[1].weight.data.mul_(1.5)
        model.eval()
        close(run(image), model(image), 1e-4)
        close(on_kernels(run, image), model(image), 1e-4)


def test_a_weight_that_numpy_holds_is_read_as_it_lies(x):
    model = mlp()
    view, run = model[0].weight.detach().numpy(), compiled(model)
    for value in (0.5, np.float32(-0.25)):
        view[...] = value
        close(on_kernels(run, x), by_hand(model, x), 1e-4)


def test_layers_that_share_a_graph_use_their_own_weights(x):
    layers = [mlp() for _ in range(3)]
    run = compiled(lambda layer, x: layer(x))
    with builds() as build:
        for layer in layers * 3:
            close(run(layer, x), layer(x))
    assert build.call_count == len(layers)


@pytest.mark.parametrize("compute", [None, "int8"])
def test_it_shares_the_weights_that_offload_packed(compute, x):
    model = Calling(lambda self, x: self.lm_head(self.body(x)))
    model.body, model.lm_head = nn.Linear(IC, IC), nn.Linear(IC, OC)
    exact = model(x)
    brgemm.offload(model, "int4", compute=compute)
    with no_packing():
        run = compiled(model, quantize="int4", compute=compute)
        close(on_kernels(run, x), model(x))
    assert 1e-3 < (run(x) - exact).norm() / exact.norm() < 0.3
    model.body.weight = nn.Parameter(torch.randn(IC, IC))
    close(run(x), model(x))


@pytest.mark.parametrize("options", [{"quantise": "int8"}, {"quantize": "int3"}, {"compute": "int8"}])
def test_bad_options_are_refused(options, x):
    with pytest.raises(RuntimeError, match="InvalidArgumentError"):
        compiled(mlp(), **options)(x)


def test_an_offloaded_model_is_compiled_anew_when_a_part_is_replaced(x):
    model = nn.Sequential(mlp(), nn.Linear(IC, IC))
    brgemm.offload(model)
    run = compiled(model)
    on_kernels(run, x)
    model[0][0].weight = nn.Parameter(torch.randn(OC, IC))
    close(on_kernels(run, x), model(x), 1e-4)
    model[0][1] = nn.Tanh()
    close(on_kernels(run, x), model(x), 1e-4)


def test_gradients_are_pytorchs(x):
    model = mlp()
    stock, run = copy.deepcopy(model), compiled(model, quantize="int4")
    on_kernels(run, x)
    with torch.enable_grad(), pytest.warns(brgemm.FallbackWarning, match="no_grad"):
        ours, theirs = run(x), stock(x)
    close(ours, theirs, 0)
    torch.autograd.backward([ours, theirs], [x, x])
    close(model[0].weight.grad, stock[0].weight.grad, 0)


def test_frozen_weights_need_no_gradients_until_they_are_thawed(x):
    model = mlp().requires_grad_(False)
    run = compiled(model)
    with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        on_kernels(run, x)
        model[0].weight.requires_grad_()
        assert run(x).grad_fn


def test_a_model_of_integers_follows_a_change_of_type(ids):
    model = nn.Sequential(nn.Embedding(96, IC), mlp())
    run = compiled(model)
    for dtype in (torch.float32, torch.bfloat16):
        model.to(dtype)
        close(run(ids), model(ids), 0.05)


def test_autocast_gets_pytorchs_result(x):
    model = mlp()
    with torch.autocast("cpu"):
        close(compiled(model)(x), model(x), 0)


def writes_through_a_view(self, x):
    y = self.layer(x)
    first = y[0]
    y.relu_()
    first.mul_(2)
    return y + first, y, y.T


def writes_its_input(self, x):
    y = self.layer(x)
    x += y
    x[0] = 1
    return self.layer(x), y, x


def writes_after_dropout(self, x):
    y = self.layer(x)
    z = nn.functional.dropout(y, 0.5, training=False)
    z *= 2
    return y.tanh(), z


def writes_inside_a_pattern(self, x):
    y = self.layer(x)
    gate = torch.sigmoid(y)
    y.clamp_(min=0)
    return (y * gate,)


def changes_a_shape(self, x):
    y = self.layer(x).relu()
    return self.layer(y), y.t_()


def draws(self, x):
    return (self.layer(nn.functional.dropout(self.layer(x) + torch.rand_like(x))),)


@pytest.mark.parametrize(
    "forward",
    [
        writes_through_a_view,
        writes_its_input,
        writes_after_dropout,
        writes_inside_a_pattern,
        changes_a_shape,
        draws,
    ],
)
def test_writes_aliases_and_random_numbers_are_as_in_eager_mode(forward):
    model, outcomes = Calling(forward), []
    model.layer = nn.Linear(IC, IC)
    for run in (model, compiled(model)):
        torch.manual_seed(1)
        x = torch.randn(5, IC)
        results = *run(x), x
        outcomes.append((results, [[a.data_ptr() == b.data_ptr() for a in results] for b in results]))
    close(*outcomes)


def test_results_are_new_tensors_that_can_be_resized(x):
    model = mlp()
    run, inputs = compiled(model), [x * step for step in range(5)]  # later calls take a shortcut
    results = list(map(run, inputs))
    run(x).resize_(10_000)
    close(results, list(map(model, inputs)))


def test_a_deleted_models_packed_weights_are_freed(x):
    model, run = mlp(), compiled(lambda layer, x: layer(x))
    run(model, x)
    (layer,) = packed.copies_of(model[0].weight).layers.values()
    memory = weakref.ref(layer._weights.data)
    del model, layer
    gc.collect()
    assert memory() is None
