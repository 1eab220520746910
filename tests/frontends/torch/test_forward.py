"""The user's own `forward` runs on every call, in a module that keeps its class."""

import abc
import copy
import inspect
import pickle
import pickletools
import sys
import warnings
from contextlib import suppress

import pytest
from models import IC, RVV, Calling, close, mlp, nn, on_kernels, on_pytorch, pair, reloaded, torch
from support import needs_kernels
from torch.nn import functional

from brgemm import FallbackWarning, offload
from brgemm.frontends.torch import internals

pytestmark = needs_kernels


def branching(condition):
    model = Calling(lambda self, x, y: self.a(x) if condition(self, x, y) else self.a(x) + self.b(y).relu())
    model.a, model.b, model.empty = nn.Linear(IC, IC), nn.Linear(IC, IC), nn.Sequential()
    model.last = model.b
    return model


CONDITIONS = {
    "class": lambda self, x, y: self.a.__class__.__name__ == "Linear" and type(self.b) is nn.Linear,
    "class of an input": lambda self, x, y: type(x) is torch.Tensor,
    "empty container": lambda self, x, y: not self.empty,
    "same child": lambda self, x, y: self.last is self.b,
    "same input": lambda self, x, y: x is y,
    "random number": lambda self, x, y: torch.empty(1).uniform_() < 0.5,
    "values": lambda self, x, y: y.sum() > 0,
}


@pytest.mark.parametrize("condition", CONDITIONS)
def test_every_call_takes_its_own_branch(condition, x):
    model = branching(CONDITIONS[condition])
    stock, _ = pair(model)
    for seed, y in enumerate([x, -x, x, x.clone()] * 2):
        torch.manual_seed(seed)
        expected = stock(x, y)
        torch.manual_seed(seed)
        close(on_kernels(model, x, y), expected)


class Abstract(abc.ABC, nn.Sequential):
    pass


class Static(nn.Module):
    @staticmethod
    def forward(x):
        return x / (1 + x.abs())


class OfTheClass(nn.Module):
    @classmethod
    def forward(cls, x):
        return x * len(cls.__name__)


class NamesItsType(nn.Linear):
    def forward(self, x):
        return super(type(self), self).forward(x) * 2


class Final(nn.Linear):
    def __init_subclass__(cls):
        raise TypeError("it has no subclasses")


@pytest.mark.parametrize("target", [None, RVV])
def test_modules_keep_their_classes(target, x):
    model = Abstract(nn.Linear(IC, IC), Static(), OfTheClass(), NamesItsType(IC, IC), Final(IC, IC))
    stock, _ = pair(model, target=target)
    for each in (model, copy.copy(model), copy.deepcopy(model), reloaded(model)):
        assert list(map(type, each.modules())) == list(map(type, stock.modules()))
        assert inspect.signature(each[0].forward) == inspect.signature(stock[0].forward)
        close(on_kernels(each, x), stock(x))
    words = {argument for _, argument, _ in pickletools.genops(pickle.dumps(model))}
    assert {"Abstract", "NamesItsType", "Linear"} <= words


def test_undoing_leaves_no_trace(x):
    model = mlp()
    attributes = [set(vars(module)) for module in model.modules()]
    offload(model, "int8", RVV)
    model(x)
    offload(model, target="numpy")
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert b"brgemm" not in pickle.dumps(model)
    assert not internals.is_marked(model[0].weight)
    assert not vars(model[0].weight.untyped_storage())


def test_a_forward_that_is_lent_or_patched_is_the_one_that_runs(x, monkeypatch):
    model = nn.Sequential(nn.Linear(IC, IC), nn.Linear(IC, IC))
    stock, _ = pair(model)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x @ self.weight.T)
    close(on_kernels(model, x), stock(x))
    for each in (model, stock):
        each[0].forward = each[1].forward
    close(on_kernels(model, x), stock(x))


def test_a_replica_uses_its_own_weights(x):
    layer = nn.Linear(IC, IC)
    offload(layer)
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.eye(IC), None
    close(replica(x), x)


def test_a_callers_function_mode_sees_every_call(x):
    class Rounding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return result.round() if func is functional.linear else result

    model = mlp()
    stock, report = pair(model)
    with Rounding():
        close(on_pytorch(model, x), stock(x), 0)
    assert not report.taken
    assert "function mode" in str(report)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_tools_that_look_at_classes_see_the_stock_ones(x):
    model = nn.Sequential(nn.TransformerEncoderLayer(IC, 2, IC))
    stock, _ = pair(model)
    close(torch.fx.symbolic_trace(model)(x), stock(x))
    model = mlp()
    stock, _ = pair(model)
    close(torch.jit.script(model)(x), stock(x))
    assert type(torch.ao.quantization.quantize_dynamic(model, {nn.Linear})[0]) is not nn.Linear


def test_each_class_has_its_own_allowance_of_compilations(x):
    torch.compiler.reset()
    for index in range(3):
        names = {"nn": nn}
        exec(f"class Block(nn.Linear):\n def forward(self, x): return x @ self.weight + {index}", names)
        model = names["Block"](IC, IC)
        offload(model)
        with torch._dynamo.config.patch(cache_size_limit=2):
            close(torch.compile(model, backend="eager", fullgraph=True)(x), x @ model.weight + index)


@pytest.mark.parametrize("keep_weights", [True, False])
def test_eval_without_no_grad_warns_once(keep_weights, x):
    model = mlp().eval()
    offload(model, keep_weights=keep_weights)
    with torch.enable_grad(), pytest.warns(FallbackWarning, match=r"torch\.no_grad\(\)") as seen:
        model(model(x))
    assert len(seen) == 1
    assert ("dequantised" in str(seen[0].message)) != keep_weights


def test_training_does_not_warn(x):
    model = mlp()
    offload(model)
    with torch.enable_grad(), warnings.catch_warnings(action="error"):
        model(x)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_moment_leaves_the_mode_off(x):
    model = nn.Sequential(nn.Linear(IC, IC), nn.Tanh())
    stock, _ = pair(model)
    close(model(model(x)), stock(stock(x)))

    def interrupt(frame, event, argument):
        nonlocal countdown
        countdown -= 1
        if countdown == 0:
            raise KeyboardInterrupt

    for moment in range(1, 10_000):
        countdown = moment
        with suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)  # which an exception in it undoes
            model(x)
            sys.setprofile(None)
        assert not internals.mode_count(), moment
        if countdown > 0:
            break
    assert moment > 50
    close(on_kernels(model, x), stock(x))


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [("_missing", ["torch._lazy_clone"], "has no torch._lazy_clone"), ("is_marked", bool, "cannot work")],
)
def test_nothing_is_taken_if_pytorchs_private_names_have_changed(name, value, reason, x, monkeypatch):
    model = mlp()
    monkeypatch.setattr(internals, name, value)
    internals.self_test.cache_clear()
    with pytest.warns(FallbackWarning, match=reason):
        report = offload(model)
    on_pytorch(model, x)
    assert (report.taken, report.share) == ((), 0)
    assert reason in report.left[0].reason
