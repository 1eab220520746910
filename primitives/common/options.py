"""The checked settings of a call or a layer: all that is not an array."""

from dataclasses import dataclass

from brgemm import arrays
from brgemm.errors import choice, integer
from brgemm.isa.capabilities import COMPUTES
from brgemm.isa.targets import Target
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.activations import Activation
from brgemm.runtime import selection
from brgemm.runtime.limits import MAX_THREADS

PLAIN_IMPLS = ("numpy", "jit")


@dataclass(frozen=True)
class Options:
    target: Target
    named: str | None  # the target that was asked for. NumPy does not stand in when that one cannot run
    threads: int | None = None
    impl: str | None = None
    activation: Activation = None
    out_dtype: str | None = None
    out_zero_point: int = 0
    compute: str | None = None

    @classmethod
    def check(
        cls,
        *,
        target: object = None,
        threads: object = None,
        impl: object = None,
        impls: tuple[str, ...] = PLAIN_IMPLS,
        activation: object = None,
        out_dtype: object = None,
        out_zero_point: object = None,
        compute: object = None,
    ) -> "Options":
        resolved = selection.resolve(target)
        selection.check_runnable(resolved)
        return cls(
            target=resolved,
            named=selection.requested(target),
            threads=None if threads is None else integer("threads", threads, 1, MAX_THREADS),
            impl=None if impl is None else choice("impl", impl, impls),
            activation=activations.check(activation),
            out_dtype=None if out_dtype is None else arrays.parse_type("out_dtype", out_dtype),
            out_zero_point=zero_point("out_zero_point", out_zero_point),
            compute=None if compute is None else choice("compute", compute, COMPUTES),
        )


def zero_point(name: str, value: object) -> int:
    """One zero point of either 8-bit type. A call checks it against the type that it has."""
    if value is None or (type(value) is int and not value):
        return 0
    values = arrays.read(name, value)
    return integer(name, values.item() if values.size == 1 else value, -128, 255)
