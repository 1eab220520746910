"""Runs DynamicQuantizeLinear on its generated kernel."""

import numpy as np

from brgemm.arrays import Array
from brgemm.isa.targets import Target
from brgemm.kernels.dynamic import QuantizeTensor
from brgemm.runtime import selection


class TensorQuantizer:
    """Raises UnsupportedError if the target has no such kernel."""

    def __init__(self, target: Target) -> None:
        self._machine = selection.machine(target)
        self._address = self._machine.address(QuantizeTensor(target.tuning.lmul), target.isa)

    def __call__(self, x: Array) -> tuple[Array, Array, Array]:
        """The bytes, their scale and their zero point."""
        x, y = np.require(x, np.float32, ["C", "A"]), np.empty(x.shape, np.uint8)
        if not x.size:
            return y, np.ones((), np.float32), np.zeros((), np.uint8)
        with self._machine.mapped([y, x]) as addresses:
            word = self._machine.call(self._address, *addresses, x.size).to_bytes(8, "little")
        return y, np.ndarray((), np.float32, bytearray(word)), np.array(word[4], np.uint8)
