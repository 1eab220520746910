"""Wall time and accuracy of MiniLM on this machine, stock ONNX Runtime against OnnxSession.

    python bench/onnx_models.py [--only speed|accuracy] [--threads 1 2] [--rounds 7]

The models are downloaded from Hugging Face. The two sessions take turns, so that they meet the same noise,
and each figure is the median of its rounds.
"""

import argparse
import statistics
import time
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import brgemm
from brgemm import OnnxSession

MINILM = "Xenova/all-MiniLM-L6-v2"
FILES = {"f32": "model", "quantised": "model_quantized"}
TOKENS = (1, 16, 64, 256)
TURN_SECONDS = 0.25
SETTLE_SECONDS = 0.1  # for the stock session's idle threads to stop spinning
# English prose that comes with Python.
SENTENCES = " ".join(topics["objects"].split()).split(". ")[:32]


def download(file):
    return hf_hub_download(MINILM, f"onnx/{file}.onnx")


def sessions(file, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    ours = OnnxSession(path := download(file), threads=threads)
    if not ours.report.taken:
        raise SystemExit(f"no layer has a kernel on {brgemm.host()}")
    return onnxruntime.InferenceSession(path, options), ours


def feeds_for(ids, mask):
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def accuracy(stock, ours):
    """The largest difference in the tokens' states, the same with padding, and the lowest cosine.

    Padding's states are ill-conditioned: even the stock ones are 25 times further from float64's.
    """
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_padding()
    batch = tokenizer.encode_batch(SENTENCES)
    feeds = feeds_for(np.array([x.ids for x in batch]), np.array([x.attention_mask for x in batch]))
    a, b = (session.run(None, feeds)[0].astype(np.float64) for session in (stock, ours))
    cosine = np.vecdot(a, b) / np.sqrt(np.vecdot(a, a) * np.vecdot(b, b))
    return abs(a - b)[feeds["attention_mask"] == 1].max(), abs(a - b).max(), cosine.min()


def race(calls, rounds):
    """The milliseconds that each call takes."""
    turns = [[] for _ in calls]
    for _ in range(rounds):
        for call, medians in zip(calls, turns, strict=True):
            time.sleep(SETTLE_SECONDS)
            call()
            times = []
            while len(times) < 3 or sum(times) < TURN_SECONDS:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            medians.append(statistics.median(times))
    return [1e3 * statistics.median(medians) for medians in turns]


def speed(thread_counts, rounds):
    print(f"{'':30} threads  stock ms  OnnxSession ms  speed-up")
    for kind, file in FILES.items():
        for threads in thread_counts:
            pair = sessions(file, threads)
            for tokens in TOKENS:
                ids = np.arange(tokens)[None] + 1000
                feeds = feeds_for(ids, np.ones_like(ids))
                stock, ours = race([partial(session.run, None, feeds) for session in pair], rounds)
                case = f"MiniLM {kind}, {tokens} tokens"
                print(f"{case:30} {threads:7} {stock:9.2f} {ours:15.2f} {stock / ours:8.2f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=("speed", "accuracy"))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    print(f"{brgemm.host()}, ONNX Runtime {onnxruntime.__version__}")
    if args.only != "speed":
        for kind, file in FILES.items():
            difference, padded, cosine = accuracy(*sessions(file, max(args.threads)))
            print(
                f"MiniLM {kind}: largest difference {difference:.1e} ({padded:.2e} with padding), "
                f"lowest cosine of a token {cosine:.5f}"
            )
    if args.only != "accuracy":
        speed(args.threads, args.rounds)


if __name__ == "__main__":
    main()
