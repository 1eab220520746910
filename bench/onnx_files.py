"""Writes the ONNX files that the benchmarks run, from published models.

python bench/onnx_files.py FOLDER [NAME ...]
"""

import sys
import warnings
from pathlib import Path

import onnx
from huggingface_hub import hf_hub_download
from onnx import helper

MINILM, MINILM_WIDTH = "Xenova/all-MiniLM-L6-v2", 384
STATES, RESULT = (f"/encoder/layer.{i}/output/LayerNorm/Add_1_output_0" for i in (0, 1))
MASK = "/Mul_output_0"
WHISPER_TOKENS = 100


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


def resnet18(path):
    from safetensors.torch import load_file
    from torch import nn

    class Block(nn.Module):
        def __init__(self, ic, oc):
            super().__init__()
            stride = oc // ic
            self.conv1, self.bn1 = nn.Conv2d(ic, oc, 3, stride, 1, bias=False), nn.BatchNorm2d(oc)
            self.conv2, self.bn2 = nn.Conv2d(oc, oc, 3, 1, 1, bias=False), nn.BatchNorm2d(oc)
            narrowing = nn.Conv2d(ic, oc, 1, stride, bias=False), nn.BatchNorm2d(oc)
            self.downsample = nn.Sequential(*narrowing if stride > 1 else ())

        def forward(self, x):
            return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()

    parts = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64)}
    parts |= {"relu": nn.ReLU(), "maxpool": nn.MaxPool2d(3, 2, 1)}
    for number, (ic, oc) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        parts[f"layer{number}"] = nn.Sequential(Block(ic, oc), Block(oc, oc))
    parts |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    model = nn.Sequential()
    for name, part in parts.items():
        model.add_module(name, part)
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    export(model, (1, 3, 224, 224), path)


FILES = {
    "minilm-layer": minilm_layer,
    "minilm-layer-quantised": lambda path: minilm_layer(path, "model_quantized"),
    "whisper-layer": whisper_layer,
    "resnet18": resnet18,
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= FILES.keys():
        sys.exit(f"{__doc__}\nThe names are {', '.join(FILES)}.")
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or FILES:
        FILES[name](Path(sys.argv[1], f"{name}.onnx"))
