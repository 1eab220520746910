"""Stock ONNX Runtime against OnnxSession on this machine: MiniLM, Whisper, ResNet-18 and a Piper voice.

    python bench/onnx_models.py [--only speed|accuracy|memory] [--networks] [--threads 1 2] [--seconds 2]

The models are downloaded from Hugging Face. The two sessions take turns, so that they meet the same noise,
and each time is that of the fastest call. Where shapes keep changing, it is the median.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics
from timeit import timeit

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import brgemm
from brgemm import OnnxSession
from brgemm.cli.timing import interleaved

MINILM = "Xenova/all-MiniLM-L6-v2"
FILES = {"f32": "model", "quantised": "model_quantized"}
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
NETWORKS = "mobilenetv2x224", "resnet18x224", "yolov8nx640"
WHISPER = "Xenova/whisper-tiny"
TOKENS = (1, 16, 64, 256)
TURN_SECONDS = 0.25
SETTLE_SECONDS = 0.1  # for the stock session's idle threads to stop spinning
# English prose that comes with Python.
SENTENCES = " ".join(topics["objects"].split()).split(". ")[:32]


def download(file):
    return hf_hub_download(MINILM, f"onnx/{file}.onnx")


def sessions(path, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    ours = OnnxSession(path, options)
    if not ours.report.taken:
        raise SystemExit(f"no layer has a kernel on {brgemm.host()}")
    return onnxruntime.InferenceSession(path, options), ours


def feeds_for(ids, mask):
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def minilm_feeds(tokens):
    ids = np.arange(tokens)[None] + 1000
    return feeds_for(ids, np.ones_like(ids))


def network(folder, name):
    """Its path, and an image of noise."""
    subprocess.run([sys.executable, Path(__file__).with_name("onnx_files.py"), folder, name], check=True)
    path = f"{folder}/{name}.onnx"
    shape = onnxruntime.InferenceSession(path).get_inputs()[0].shape
    return path, {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}


def piper(length=60):
    """Its path, and random phonemes. The two scales of its noise are 0, so that runs can be compared."""
    phonemes = np.random.default_rng(0).integers(1, 100, (1, length))
    feeds = {
        "input": phonemes,
        "input_lengths": np.array([length]),
        "scales": np.array([0, 1, 0], np.float32),
    }
    return hf_hub_download(*PIPER), feeds


def whisper(past=32):
    """The path and the feeds of its encoder, and of each branch of its decoder."""
    files = "encoder_model", "decoder_model_merged"
    encoder, decoder = (hf_hub_download(WHISPER, f"onnx/{file}.onnx") for file in files)
    noise = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)

    def feeds(tokens, lengths):
        names = product(range(4), lengths, ("key", "value"))
        return {
            "input_ids": np.array([tokens]),
            "encoder_hidden_states": noise((1, 1500, 384)),
            "use_cache_branch": np.array([any(lengths.values())]),
            **{f"past_key_values.{i}.{side}.{x}": noise((1, 6, lengths[side], 64)) for i, side, x in names},
        }

    return {
        "Whisper encoder": (encoder, {"input_features": noise((1, 80, 3000))}),
        "Whisper prompt": (decoder, feeds([50258, 50259, 50359], {"decoder": 0, "encoder": 0})),
        "Whisper step": (decoder, feeds([50363], {"decoder": past, "encoder": 1500})),
    }


def changing_shapes(threads):
    """Each call has shapes that neither session has seen."""
    path, step = whisper(past=64)["Whisper step"]
    steps = [
        {name: x[:, :, :n].copy() if ".decoder." in name else x for name, x in step.items()}
        for n in range(1, 65)
    ]
    cases = {
        "MiniLM f32, new lengths": (download("model"), list(map(minilm_feeds, range(17, 49)))),
        "Whisper step, growing past": (path, steps),
        "Piper, new lengths": (piper()[0], [piper(length)[1] for length in range(50, 60)]),
    }
    for case, (path, runs) in cases.items():
        medians = []
        for session in sessions(path, threads):
            time.sleep(SETTLE_SECONDS)
            seconds = [timeit(partial(session.run, None, feeds), number=1) for feeds in runs]
            medians.append(1e3 * np.median(seconds))
        print_times(case, threads, *medians)


def print_times(case, threads, stock, ours):
    print(f"{case:30} {threads:7} {stock:9.2f} {ours:15.2f} {ours / stock:11.2f}", flush=True)


def agreement(path, feeds, threads=None):
    """The largest difference over the largest result, and the share of the multiply-adds that was taken."""
    stock, ours = onnxruntime.InferenceSession(path), OnnxSession(path, threads=threads)
    expected, actual = stock.run(None, feeds)[0], ours.run(None, feeds)[0]
    assert ours.report.share_of == "multiply-adds"
    return abs(actual - expected).max() / abs(expected).max(), ours.report.share


def accuracy(stock, ours):
    """The largest difference in the tokens' states, the same with padding, and the tokens' mean cosine.

    Padding's states are ill-conditioned: even the stock ones are 25 times further from float64's.
    """
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_padding()
    batch = tokenizer.encode_batch(SENTENCES)
    feeds = feeds_for(np.array([x.ids for x in batch]), np.array([x.attention_mask for x in batch]))
    a, b = (session.run(None, feeds)[0].astype(np.float64) for session in (stock, ours))
    cosine = (a * b).sum(axis=-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)
    real = feeds["attention_mask"] == 1
    return abs(a - b)[real].max(), abs(a - b).max(), cosine[real].mean()


def speed(models, thread_counts, seconds):
    print(f"{'':30} threads  stock ms  OnnxSession ms  over stock")
    for name, (path, usual_feeds) in models.items():
        cases = {name: usual_feeds}
        if name.startswith("MiniLM"):
            cases = {f"{name}, {tokens} tokens": minilm_feeds(tokens) for tokens in TOKENS}
        for threads in thread_counts:
            pair = sessions(path, threads)
            for case, feeds in cases.items():
                calls = {session: partial(session.run, None, feeds) for session in pair}
                times = interleaved(calls, 2 * seconds, burst=TURN_SECONDS, pause=SETTLE_SECONDS)
                print_times(case, threads, *(1e3 * min(times[session]) for session in pair))


PEAK = """
import re, sys, numpy, {module}
session, feeds = {module}.{name}(sys.argv[1]), dict(numpy.load(sys.argv[2]))
session.run(None, feeds), session.run(None, feeds)
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024)
"""


def memory(models, folder):
    """The peak of a process that loads a model and runs it twice. Our second finds its kernels on disk."""
    print(f"{'peak MiB':20}  stock  OnnxSession, first and second process")
    for model, (path, feeds) in models.items():
        np.savez(saved := f"{folder}/feeds.npz", **feeds)
        environment = {**os.environ, "BRGEMM_CACHE_DIR": tempfile.mkdtemp(dir=folder)}
        subjects = [("onnxruntime", "InferenceSession"), *2 * [("brgemm", "OnnxSession")]]
        commands = (
            [sys.executable, "-c", PEAK.format(module=module, name=name), path, saved]
            for module, name in subjects
        )
        stock, first, second = (
            float(subprocess.check_output(command, env=environment)) for command in commands
        )
        ours = (f"{peak:6.0f} ({peak / stock:.2f}x)" for peak in (first, second))
        print(f"{model:20} {stock:6.0f}", *ours)


def report_accuracy(models, threads):
    for name, (path, feeds) in models.items():
        relative, share = agreement(path, feeds, threads)
        print(f"{name}: {share:.1%} of the multiply-adds taken, relative difference {relative:.1e}")
        if name.startswith("MiniLM"):
            difference, padded, cosine = accuracy(*sessions(path, threads))
            print(f"    on text: largest difference {difference:.1e} ({padded:.1e} with padding)", end="")
            print(f", mean cosine of a token {cosine:.5f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=("speed", "accuracy", "memory"))
    parser.add_argument("--minilm", action="store_true", help="leave the other models out")
    parser.add_argument("--networks", action="store_true", help="run three vision networks instead")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=2, help="for each figure")
    args = parser.parse_args()
    print(f"{brgemm.host()}, ONNX Runtime {onnxruntime.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        if args.networks:
            models = {name: network(folder, name) for name in NETWORKS}
        else:
            models = {f"MiniLM {kind}": (download(file), minilm_feeds(64)) for kind, file in FILES.items()}
        if not (args.minilm or args.networks):
            models |= whisper() | {"ResNet-18": network(folder, "resnet18"), "Piper": piper()}
        if args.only in (None, "accuracy"):
            report_accuracy(models, max(args.threads))
        if args.only in (None, "memory"):
            memory(models, folder)
        if args.only in (None, "speed"):
            speed(models, args.threads, args.seconds)
            for threads in () if args.minilm or args.networks else args.threads:
                changing_shapes(threads)


if __name__ == "__main__":
    main()
