"""Writes the ONNX files that the benchmarks run.

    python bench/onnx_files.py FOLDER [NAME ...]

Most come from published models. A name such as yolov8nx160 is a network of networks.py with random weights,
for images of that side, and yolov8nx160-int8 is the same after ONNX Runtime's static quantisation. Beside
each of these is a file with an image and the results for it.
"""

import re
import sys
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper

MINILM, MINILM_WIDTH = "Xenova/all-MiniLM-L6-v2", 384
STATES, RESULT = (f"/encoder/layer.{i}/output/LayerNorm/Add_1_output_0" for i in (0, 1))
MASK = "/Mul_output_0"
WHISPER_TOKENS = 100
SEEDED = re.compile(r"(resnet18|mobilenetv2|mobilenetv3|yolov8n)x(\d+)(-int8)?")
METERED = "mobilenetv2x128", "resnet18x96", "yolov8nx160"


def minilm_layer(path, file="model"):
    """The second encoder layer, cut from the published file with its weights and dynamic shapes."""
    model = onnx.load(hf_hub_download(MINILM, f"onnx/{file}.onnx"))
    needed, nodes = {RESULT}, []
    for node in reversed(model.graph.node):
        if (needed - {STATES, MASK}).intersection(node.output):
            nodes.insert(0, node)
            needed.update(node.input)
    states, result = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", "tokens", MINILM_WIDTH])
        for name in (STATES, RESULT)
    )
    mask = helper.make_tensor_value_info(MASK, onnx.TensorProto.FLOAT, ["batch", 1, 1, "tokens"])
    weights = [tensor for tensor in model.graph.initializer if tensor.name in needed]
    graph = helper.make_graph(nodes, "layer", [states, mask], [result], weights)
    onnx.save(helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import), path)


def export(module, shape, path, **keywords):
    import torch

    with warnings.catch_warnings(action="ignore"):  # the newer exporter would need onnxscript
        torch.onnx.export(
            module.eval(), (torch.randn(shape), keywords), path, input_names=["x"], dynamo=False
        )


def whisper_layer(path):
    from transformers import WhisperModel

    layer = WhisperModel.from_pretrained("openai/whisper-tiny").encoder.layers[1]
    export(layer, (1, WHISPER_TOKENS, layer.embed_dim), path, attention_mask=None)


def from_timm(network, repository, path):
    import networks
    from safetensors.torch import load_file

    model = networks.NETWORKS[network]()
    model.load_state_dict(load_file(hf_hub_download(repository, "model.safetensors")))
    export(model, (1, 3, 224, 224), path)


def seeded(path):
    import networks
    from onnxruntime import InferenceSession, quantization

    network, side, int8 = SEEDED.fullmatch(path.stem).groups()
    image = np.random.default_rng(0).standard_normal((1, 3, int(side), int(side)), np.float32)
    export(networks.seeded(network), image.shape, path)
    results = InferenceSession(path).run(None, {"x": image})
    tolerance = 1e-4
    if int8:
        images = SimpleNamespace(get_next=partial(next, iter([{"x": image}]), None))
        quantization.quantize_static(path, path, images, per_channel=True)
        pairs = zip(InferenceSession(path).run(None, {"x": image}), results, strict=True)
        # One rounding that goes the other way changes many later ones, so the float results are the standard.
        tolerance = 1.5 * max(np.linalg.norm(got - exact) / np.linalg.norm(exact) for got, exact in pairs)
    np.savez(path.with_suffix(".npz"), image, tolerance, *results)


FILES = {
    "minilm-layer": minilm_layer,
    "minilm-layer-quantised": lambda path: minilm_layer(path, "model_quantized"),
    "whisper-layer": whisper_layer,
    "resnet18": partial(from_timm, "resnet18", "timm/resnet18.a1_in1k"),
    "mobilenetv3": partial(from_timm, "mobilenetv3", "timm/mobilenetv3_small_100.lamb_in1k"),
    **dict.fromkeys([*METERED, *(f"{name}-int8" for name in METERED)], seeded),
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or not all(name in FILES or SEEDED.fullmatch(name) for name in sys.argv[2:]):
        sys.exit(f"{__doc__}\nThe names are {', '.join(FILES)}.")
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or FILES:
        FILES.get(name, seeded)(Path(sys.argv[1], f"{name}.onnx"))
