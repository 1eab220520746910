"""What the layers that own packed weights share: files, pickles, variants and their printed form."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from brgemm import arrays
from brgemm.arrays import Array, ArrayLike
from brgemm.errors import BrgemmError, flag
from brgemm.kernels.micro.activations import Activation
from brgemm.primitives.common.options import PLAIN_IMPLS, Options
from brgemm.primitives.weights import archive


class Packed(Protocol):
    """A layer's weights, with their bias."""

    @property
    def nbytes(self) -> int: ...
    def dequantize(self) -> Array: ...
    def with_bias(self, bias: Any, /) -> Self: ...


W = TypeVar("W", bound=Packed)


class PackedLayer(ABC, Generic[W]):
    _IMPLS: ClassVar[tuple[str, ...]] = PLAIN_IMPLS
    _weights: W
    _options: Options

    @abstractmethod
    def _adopt(self, weights: W, options: Options) -> None:
        """Take weights that nobody will write to, and repack them if the target wants another layout."""

    @abstractmethod
    def _to_records(self) -> list[Array]: ...

    @staticmethod
    @abstractmethod
    def _from_records(records: Iterable[Array]) -> tuple[W, dict[str, Any]]:
        """The weights, and the options that were stored with them."""

    @abstractmethod
    def _summary(self) -> list[str]:
        """The sizes and types, for the repr."""

    @abstractmethod
    def _runs_on(self) -> str:
        """What would compute the smallest src of the weights' type."""

    @classmethod
    def _of(cls, weights: W, options: Options) -> Self:
        layer = cls.__new__(cls)
        layer._adopt(weights, options)
        return layer

    def variant(self, *, bias: ArrayLike | None, threads: int | None, activation: Activation) -> Self:
        """A layer that shares these packed weights, with another `bias`, `threads` and `activation`."""
        checked = Options.check(target="numpy", threads=threads, activation=activation)
        options = replace(self._options, threads=checked.threads, activation=checked.activation)
        own_bias = None if bias is None else arrays.read_whole("bias", bias).copy()
        return self._of(self._weights.with_bias(own_bias), options)

    def dequantize(self) -> Array:
        """The weights that the layer multiplies by, as float32 and in the shape that `wei` had."""
        return self._weights.dequantize()

    @property
    def nbytes(self) -> int:
        """The memory that the layer holds: weights, bias, scales and zero points."""
        return self._weights.nbytes

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the packed layer to one file at `path`. If that fails, any old file stays whole."""
        archive.save(path, self._to_records())

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        threads: int | None = None,
        target: str | None = None,
        impl: str | None = None,
        mmap: bool = False,
    ) -> Self:
        """Read the layer that was saved at `path`. It is repacked if it has another layout.

        Args:
            threads, target, impl: As for a new layer. The file holds the other settings.
            mmap: Map the file, so that processes share its pages. Writing into it then changes the layer's
                results, and shortening it ends the process with SIGBUS. Replacing it by a rename is safe.
        """
        weights, stored = archive.load(path, cls._from_records, mapped=flag("mmap", mmap))
        options = Options.check(target=target, threads=threads, impl=impl, impls=cls._IMPLS, **stored)
        return cls._of(weights, options)

    def __getstate__(self) -> dict[str, Any]:
        options = self._options
        where = {"target": options.named, "threads": options.threads, "impl": options.impl}
        return {"records": self._to_records(), "where": where}

    def __setstate__(self, state: dict[str, Any]) -> None:
        weights, stored = self._from_records(state["records"])
        # Inner products of 0.1.0 have these three beside the records.
        where = state.get("where") or {name: state[name] for name in ("target", "threads", "impl")}
        self._adopt(weights, Options.check(impls=self._IMPLS, **where, **stored))

    def __repr__(self) -> str:
        try:
            runs_on = self._runs_on()
        except BrgemmError as error:
            runs_on = f"no kernels: {error}"
        settings = f"activation={self._options.activation!r}", f"target={self._options.target.name!r}"
        return f"{type(self).__name__}({', '.join([*self._summary(), *settings, runs_on])})"
