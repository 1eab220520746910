"""Compiles a small convolutional classifier with TVM, with its layers on brgemm's kernels.

Needs the `tvm` extra. A target, such as spacemit-x60, may be given as the argument.
"""

import sys

import numpy as np
import tvm
from tvm import relax

import brgemm

rng = np.random.default_rng(0)


def weights(*shape):
    return relax.const(rng.standard_normal(shape, "f4") / 8)


images = relax.Var("images", relax.TensorType([tvm.tirx.Var("batch", "int64"), 3, 16, 16], "float32"))
builder = relax.BlockBuilder()
with builder.function("main", [images]):
    with builder.dataflow():
        maps = relax.op.nn.relu(
            relax.op.nn.conv2d(images, weights(32, 3, 3, 3), padding=1) + weights(32, 1, 1)
        )
        logits = relax.op.linear(relax.op.mean(maps, axis=[2, 3]), weights(10, 32), weights(10))
        probabilities = builder.emit_output(relax.op.nn.softmax(logits))
    builder.emit_func_output(probabilities)
stock = builder.get()

module, report = brgemm.offload_relax(stock, target=sys.argv[1] if sys.argv[1:] else None)
print(report)

batch = tvm.runtime.tensor(rng.standard_normal((5, 3, 16, 16), "f4"))
ours, theirs = (
    relax.VirtualMachine(tvm.compile(m, "llvm"), tvm.cpu())["main"](batch) for m in (module, stock)
)
np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-5)
print("classes:", ours.numpy().argmax(axis=1))
