"""Runs a traced module's steps in place of its `forward`, with ndarrays between them.

On an in-order core each call into PyTorch costs thousands of cycles, and a layer's weights leave the caches
cold. So a program checks its tensors in full once, and after that only that they are still alike.
"""

import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, get_num_threads, is_grad_enabled, nn
from torch._C import _data_address, _is_cow_tensor  # type: ignore[attr-defined]
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from brgemm.arrays import Array
from brgemm.errors import InvalidArgumentError, UnsupportedError
from brgemm.frontends.torch import packed, rowwise, standins, tracing
from brgemm.frontends.torch.layers import PRODUCT
from brgemm.frontends.torch.operands import FLOAT_TYPES, PLAIN, is_transformed, new, read, read_contiguous
from brgemm.frontends.torch.released import Released
from brgemm.frontends.torch.sites import FUSION, Declined, Record, Site, site_of
from brgemm.frontends.torch.tracing import INPUT, Place, Step, Trace


class _Stale(Exception):
    """A weight has been written since the program was made."""


class _Instruction(NamedTuple):
    run: Callable[[list[Array], Array], None]  # takes the values so far, and the array for its own
    src: int  # among the values
    width: int  # of a product's result, or 0
    record: Record | None  # that counts a product's multiply-adds
    finished: list[int]  # the values that nothing later reads


def _guard(*tensors: Tensor, any_size: bool = False) -> Callable[..., bool]:
    """Tells tensors like these: in class, type, device and layout, and in PyTorch's state for this thread."""
    sizes: Any = [[None] * tensor.ndim for tensor in tensors] if any_size else None
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=sizes).check


class _Program:
    """A trace, made ready for inputs like some, and for the parameters where they now lie."""

    def __init__(self, site: Site, trace: Trace, modules: list[Any], inputs: tuple[Tensor, ...]) -> None:
        """Raises Declined, and packs nothing, if the call is for PyTorch."""
        self._dtype, self._numpy_type = inputs[0].dtype, read(inputs[0]).dtype
        self._places = [place for step in trace.steps for place in (step.weight, step.bias) if place]
        self._parameters = self._fetch(modules)
        for tensor in (*inputs, *self._parameters):
            if type(tensor) is not Released:
                read(tensor)
            if tensor.dtype is not self._dtype:
                raise Declined("its types differ")
        self._instructions = [
            self._instruction(site, trace.steps, step, modules) for step in trace.steps[len(inputs) :]
        ]
        self._is_formula = trace.spelt_out and len(self._instructions) == len(inputs) == 1
        self._unreported = foresee(site, trace, modules)

        # Packing may have moved the weights.
        self._distinct = list({id(x): x for x in self._parameters if type(x) is not Released}.values())
        self._check_parameters = _guard(*self._distinct)
        self._check_inputs = [_guard(input, any_size=True) for input in inputs]
        self._frozen = [x for x in self._parameters if type(x) is Released and not x.requires_grad]
        self._state = self._current_state()

    def _fetch(self, modules: list[Any]) -> list[Any]:
        return [modules[part]._parameters.get(name) for part, name in self._places]

    def _current_state(self) -> tuple[Any, ...]:
        tensors, gradients = self._distinct, is_grad_enabled()
        wanted = gradients and any(x.requires_grad for x in self._frozen)
        places = *map(_data_address, tensors), *map(Tensor.storage_offset, tensors)
        return gradients, wanted, forward_ad._current_level, get_num_threads(), places

    def suits(self, modules: list[Any], inputs: tuple[Any, ...]) -> bool:
        return (
            all(map(operator.call, self._check_inputs, inputs))
            and all(map(operator.is_, self._parameters, self._fetch(modules)))
            and self._check_parameters(*self._distinct)
            and self._current_state() == self._state
        )

    def run(self, inputs: tuple[Tensor, ...]) -> Tensor | None:
        dtype, last = self._numpy_type, self._instructions[-1]
        values: list[Any] = []
        for input in inputs:
            if (value := read_contiguous(input, dtype)) is None:
                return self._run_strided(input) if self._is_formula and input.numel() else None
            values.append(value)
        for instruction in self._instructions:
            run, src, width, record, finished = instruction
            shape = values[src].shape
            if width:
                shape = (*shape[:-1], width)
            if instruction is last:
                result, out = new(shape, self._dtype)
            else:
                out = np.empty(shape, dtype)
            run(values, out)
            if record:
                record.taken += values[src].size * width
            values.append(out)
            for index in finished:
                values[index] = None
        for record in self._unreported:
            record.ran = True
        self._unreported = []
        return result

    def _run_strided(self, input: Tensor) -> Tensor | None:
        """PyTorch's arithmetic would keep the input's layout, and the caller may count on that."""
        result = self.run((input.contiguous(),))
        return None if result is None else torch.empty_like(input).copy_(result)

    def _instruction(self, site: Site, steps: list[Step], step: Step, modules: list[Any]) -> _Instruction:
        def parameter(place: Place | None) -> Any:
            return None if place is None else modules[place[0]]._parameters[place[1]]

        def index(operand: Step | None) -> Any:
            return None if operand is None else steps.index(operand)

        weight, bias = parameter(step.weight), parameter(step.bias)
        src, other, mul, add = map(index, step.operands)
        later = {operand for then in steps[steps.index(step) + 1 :] for operand in then.operands}
        finished = [index(operand) for operand in step.operands if operand and operand not in later]
        shift = None if bias is None else read(bias)
        if step.operation != PRODUCT:
            rows = rowwise.rows_for(site, step.operation, step.eps, step.weight_offset)
            scale, width = None if weight is None else read(weight), step.width

            def run_rows(values: list[Array], out: Array) -> None:
                if width and out.shape[-1:] != (width,):
                    raise Declined("its shapes do not match")
                rows(values[src], scale if other is None else values[other], shift, out)

            return _Instruction(run_rows, src, 0, None, finished)

        assert step.weight
        module = modules[step.weight[0]]
        owner = site_of(module)
        use = packed.find(owner, weight, False, module) if owner and weight.ndim == 2 else None
        if not owner or not use:
            raise Declined("its weight is not packed")
        # The storage alone holds what was packed from it.
        still_packed, watched, activation = weakref.ref(use), type(weight) is not Released, step.activation

        def run_product(values: list[Array], out: Array) -> None:
            use = still_packed()
            if use is None or (watched and not _is_cow_tensor(weight)):
                raise _Stale
            layer = use.layer(owner, shift, activation)
            if mul is add is None:
                layer(values[src], out)
            else:
                factor, term = None if mul is None else values[mul], None if add is None else values[add]
                layer(values[src], out, mul=factor, add=term)

        return _Instruction(run_product, src, use.oc, use.record, finished)


def foresee(site: Site, trace: Trace, modules: list[Any]) -> list[Record]:
    """Fill in the records of what a trace's program will do, and give them."""
    found = []
    for step in trace.steps:
        if step.operation == PRODUCT:
            assert step.weight
            own = site_of(modules[step.weight[0]]) or site
            found.append((own.record(PRODUCT), ""))
            if step.absorbed:
                factor = step.mul and (trace.parts[step.mul.part].name or "its input")
                stages = step.activation, factor and f"* {factor}", step.add and "+ residual"
                what = " ".join(str(stage) for stage in stages if stage)
                found.append((own.record(f"{FUSION} {what}"), what))
            for absorbed in step.absorbed:
                if inner := site_of(modules[absorbed.part]):
                    inner.record(rowwise.name_of(absorbed.operation)).absorbed = True
        elif step.operation != INPUT:
            kind = rowwise.name_of(step.operation)
            found.append(((site_of(modules[step.part]) or site).record(kind), kind))
    for record, what in found:
        record.what = what or record.what
    return [record for record, _ in found]


def is_worthwhile(site: Site, trace: Trace) -> bool:
    """Where PyTorch has vector code, a lone norm or activation is as fast there."""
    products = any(step.operation == PRODUCT for step in trace.steps)
    return bool(trace.steps) and (site.scalar_peer or trace.spelt_out or products)


def is_hooked(modules: list[Any]) -> bool:
    """Whether anything expects to see one of the traced module's parts called."""
    for part in modules[1:]:
        if part._forward_hooks or part._forward_pre_hooks or "forward" in part.__dict__:
            return True
        if _global_forward_hooks or _global_forward_pre_hooks or part._compiled_call_impl:
            return True
    return False


class Runner:
    """Keeps one module's trace and program for one type of input, and renews each when it must."""

    def __init__(self, site: Site, module: nn.Module, dtype: torch.dtype) -> None:
        self.trace = tracing.trace(module, dtype)
        self.inputs = sum(step.operation == INPUT for step in self.trace.steps)  # 0 if it is not to be run
        if not is_worthwhile(site, self.trace):
            self.inputs = 0
        self.program: _Program | None = None

    def run(self, site: Site, modules: list[Any], inputs: tuple[Any, ...]) -> Tensor | None:
        program = self.program
        try:
            try:
                if program and program.suits(modules, inputs):
                    return program.run(inputs)
            except _Stale:
                pass
            if is_transformed():
                return None
            program = self.program = _Program(site, self.trace, modules, inputs)
            return program.run(inputs)
        except (Declined, _Stale):
            return None  # the module's own code meets the same obstacle, and there it is reported
        except (InvalidArgumentError, UnsupportedError):
            if len(modules) > 1:
                self.inputs = 0  # or every call might do its first steps twice
            return None


def run(site: Site, module: nn.Module, inputs: tuple[Any, ...]) -> Tensor | None:
    """The module's result, or None if its own `forward` must run. The function mode must be off."""
    input = inputs[0]
    if type(input) not in PLAIN or (dtype := input.dtype) not in FLOAT_TYPES:
        return None
    runner: Runner | None = site.runners.get(dtype)
    modules = runner and standins.locate(module, runner.trace.parts)
    if not runner or not modules:
        runner = site.runners[dtype] = Runner(site, module, dtype)
        modules = standins.locate(module, runner.trace.parts)
    if len(inputs) != runner.inputs or not modules or (len(modules) > 1 and is_hooked(modules)):
        return None
    return runner.run(site, modules, inputs)
