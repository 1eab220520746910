"""An offloaded model as it is changed, copied, trained and transformed."""

import copy
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from models import (
    IC,
    RVV,
    by_hand,
    causal_lm,
    close,
    mlp,
    nn,
    on_kernels,
    on_pytorch,
    pair,
    reloaded,
    torch,
    watched,
)
from support import needs_kernels, run_python
from torch.utils.flop_counter import FlopCounterMode

from brgemm import offload
from brgemm.frontends.torch.layers import Recipe

pytestmark = needs_kernels


def test_parameters_and_state_dict_are_untouched():
    model = mlp()
    parameters = list(model.parameters())
    stock, _ = pair(model, quantize="int4")
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert isinstance(model[0], nn.Linear)
    close(model.state_dict(), stock.state_dict(), 0)


def test_threads_with_different_counts_share_one_packed_copy():
    layer, x = nn.Linear(1024, 1024), torch.randn(64, 1024)
    offload(layer)

    def call(count):
        torch.get_num_threads()  # or PyTorch would set this thread's count at its first operator
        torch.set_num_threads(count)
        with torch.no_grad():
            return layer(x)

    before = torch.get_num_threads()
    with mock.patch.object(Recipe, "pack", side_effect=AssertionError), watched() as (layers, _):
        with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
            results = [pool.submit(call, count).result() for pool, count in [(first, 1), (second, 2)] * 2]
        torch.set_num_threads(before)
    assert layers[:2] == layers[2:]
    assert layers[0].explain(x).threads == 1
    close(results[0], results[1], 0)


def test_the_child_of_a_fork_computes():
    code = """
        import signal, torch
        torch.set_num_threads(2)
        layer, x = torch.nn.Linear(2048, 2048).requires_grad_(False), torch.ones(1, 2048)
        brgemm.offload(layer)
        expected = layer(x)
        if not os.fork():
            signal.alarm(60)
            layer.weight.mul_(1)  # PyTorch's own threads must work too
            os._exit(not torch.equal(layer(x), expected))
        print(os.wait()[1], torch.equal(layer(x), expected))
    """
    assert run_python(code) == "0 True"


@pytest.mark.parametrize("target", [None, RVV])
def test_inputs_results_and_weights_can_still_be_resized(target, x):
    model = mlp()
    offload(model, target=target)
    for tensor in (model(x), model(x), x, model[0].weight.data, model[0].bias.data):
        assert tensor.resize_(10_000).numel() == 10_000


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="PyTorch has no OpenMP threads")
def test_threads_are_pytorchs_own():
    layer, x = nn.Linear(1024, 1024), torch.randn(64, 1024)
    stock, _ = pair(layer)
    with mock.patch("brgemm.runtime.native.Native.start_threads") as start, watched() as (layers, _):
        results = layer(x), layer(x)
    if layers[0].explain(x).threads == 1:
        pytest.skip("there is one CPU")
    assert not start.called
    close(results, (stock(x),) * 2)


def test_to_a_type_with_no_kernel_and_back(x):
    model = mlp()
    offload(model)
    close(on_pytorch(model.double(), x.double()), by_hand(model, x.double()))
    close(on_kernels(model.float(), x), by_hand(model, x))
    assert on_pytorch(model.to("meta"), x.to("meta")).is_meta


def test_offloading_again_starts_afresh(x):
    model = mlp()
    first = offload(model)
    offload(model, "int4")
    model[0].weight.data.mul_(2)
    assert offload(model) == first
    close(on_kernels(model, x), by_hand(model, x))
    assert not offload(model, target="numpy").taken
    assert [type(module) for module in model.modules()] == [nn.Sequential, nn.Linear, nn.GELU, nn.Linear]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_copies_are_offloaded_and_independent(duplicate, x):
    model = mlp()
    offload(model, "int8")
    expected, other = model(x), duplicate(model)
    model[0].weight.zero_()
    close(on_kernels(other, x), expected, 0)


def test_deleting_a_model_frees_it_at_once(x):
    model = mlp()
    offload(model)
    model(x)
    layer = weakref.ref(model[0])
    del model
    assert layer() is None


@pytest.mark.filterwarnings("ignore::brgemm.FallbackWarning")
def test_gradients_are_pytorchs(ids):
    model = causal_lm()
    stock, _ = pair(model, quantize="int4")
    with torch.enable_grad():
        for each in (model, stock):
            on_pytorch(each, ids).logits.square().sum().backward()
    close([p.grad for p in model.parameters()], [p.grad for p in stock.parameters()], 0)


@pytest.mark.filterwarnings("ignore::brgemm.FallbackWarning")
@pytest.mark.parametrize("trained", ["x", "up_proj", "gate_proj"])
def test_gradients_reach_through_frozen_layers(trained, x):
    model = causal_lm().model.layers[0].mlp.requires_grad_(False)
    stock, _ = pair(model)
    with torch.enable_grad():
        on_kernels(model, x)
        gradients = []
        for each in (model, stock):
            leaf = (x if trained == "x" else getattr(each, trained).weight).requires_grad_()
            gradients += torch.autograd.grad(each(x).sum(), leaf)
    close(*gradients, 1e-4)


def test_dropout_still_drops_in_training_mode(x):
    model = causal_lm("gpt2", resid_pdrop=0.5).transformer.h[0].mlp
    stock, _ = pair(model)
    torch.manual_seed(1)
    expected = stock.train()(x)
    torch.manual_seed(1)
    close(on_kernels(model.train(), x), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "transform",
    [
        lambda model: torch.autocast("cpu")(model.forward),
        lambda model: torch.jit.trace(model, torch.zeros(2, 5, IC), check_trace=False),
        lambda model: torch.compile(model, backend="eager", fullgraph=True),
        lambda model: torch.export.export(model, (torch.zeros(2, 5, IC),)).module(),
        lambda model: lambda x: torch.func.jvp(model, (x,), (x,)),
        torch.vmap,
    ],
    ids=["autocast", "trace", "compile", "export", "jvp", "vmap"],
)
def test_transforms_get_pytorchs_operators(transform, x):
    model = mlp()
    stock, _ = pair(model, quantize="int4")
    close(transform(model)(x), transform(stock)(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_layer_that_has_run_still_gives_way_to_transforms(mode, x):
    def under(context):
        with context:
            return model(x)

    model = mlp()
    stock, _ = pair(model, quantize="int4")
    with mode():
        expected = stock(x)
        for call in (
            lambda: under(FlopCounterMode(display=False)),
            lambda: under(torch.autograd.forward_ad.dual_level()),
            lambda: torch.vmap(lambda zero: model(x) + zero)(torch.zeros(1))[0],
        ):
            on_kernels(model, x)
            close(call(), expected)
        on_kernels(model, x)
        assert under(torch.autocast("cpu")).dtype is torch.bfloat16


def test_bad_input_gets_pytorchs_error(x):
    model = mlp()
    offload(model)
    for bad in (x[..., 1:], x.double(), x.long()):
        with pytest.raises(RuntimeError, match="mat1 and mat2"):
            model(bad)
    close(model[0](x[0].to_sparse()), model[0](x[0]))
