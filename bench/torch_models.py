"""Wall time, memory and accuracy of PyTorch models on this machine, stock against offloaded and compiled.

    python bench/torch_models.py [--only speed|memory|accuracy] [--threads 1 2] [--seconds 2]

The models are downloaded from Hugging Face. The variants take turns, so that they meet the same noise,
and each time is that of the fastest call.
"""

import argparse
import copy
import multiprocessing
import re
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import brgemm
from brgemm.cli.timing import interleaved

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHERS = {  # and the shape of each one's input
    "microsoft/resnet-50": (1, 3, 224, 224),
    "facebook/dinov2-small": (1, 3, 224, 224),
}
VARIANTS = {  # quantize and compute
    "f32": (None, None),
    "int8": ("int8", None),
    "int4": ("int4", None),
    "int8, compute int8": ("int8", "int8"),
    "int4, compute int8": ("int4", "int8"),
}
TOKENS = (1, 16, 64, 256)
CONTEXT = 32  # tokens before the decode step
TURN_SECONDS = 0.25
SETTLE_SECONDS = 0.03  # for the last variant's idle threads to stop spinning
# English prose that comes with Python.
TEXT = "\n".join(" ".join(topics[name].split()) for name in ("objects", "execmodel", "exceptions"))


def offloaded(model, quantize=None, compute=None):
    model = copy.deepcopy(model)
    brgemm.offload(model, quantize, compute=compute)
    return model


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend=brgemm.torch_backend, dynamic=False)


def race(calls, seconds):
    """The milliseconds that each call takes."""
    times = interleaved(
        dict(enumerate(calls)), seconds * len(calls), burst=TURN_SECONDS, pause=SETTLE_SECONDS
    )
    return [1e3 * min(turns) for turns in times.values()]


def decode_step(model):
    ids = torch.arange(CONTEXT + 1)[None] + 100
    cache = model(ids[:, :-1]).cache

    def step():
        model(ids[:, -1:], cache=cache)
        cache.crop(-1)

    return step


def show(case, threads, stock, *ours):
    columns = "".join(f" {ms:13.2f} {stock / ms:8.2f}x" for ms in ours)
    print(f"{case:34} {threads:7} {stock:9.2f}{columns}", flush=True)


def speed(thread_counts, seconds):
    minilm = AutoModel.from_pretrained(MINILM)
    f32, bf16 = (AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=t) for t in ("float32", "bfloat16"))
    print(f"{'':34} threads  stock ms  offloaded ms  speed-up   compiled ms  speed-up")
    for threads in thread_counts:
        torch.set_num_threads(threads)
        encoders = minilm, offloaded(minilm), compiled(minilm)
        decoders = {name: offloaded(f32, *options) for name, options in VARIANTS.items()}
        decoders["bf16"] = offloaded(bf16)
        with torch.inference_mode():
            for tokens in TOKENS:
                ids = torch.arange(tokens)[None] + 1000
                times = race([partial(model, ids) for model in encoders], seconds)
                show(f"MiniLM, {tokens} tokens", threads, *times)
            steps = [decode_step(model) for model in (f32, bf16, *decoders.values())]
            stock, stock_bf16, *ours = race(steps, seconds)
            for kind, ms in zip(decoders, ours, strict=True):
                show(f"SmolLM2 decode, {kind}", threads, stock_bf16 if kind == "bf16" else stock, ms)
            for name, shape in OTHERS.items():
                model, image = AutoModel.from_pretrained(name), torch.randn(shape)
                variants = model, offloaded(model), compiled(model)
                show(name, threads, *race([partial(x, image) for x in variants], seconds))


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@torch.no_grad()
def weigh(keep_weights):
    model, ids = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="bfloat16"), torch.tensor([[100]])
    model(ids)  # brings the checkpoint's pages in
    loaded = resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    brgemm.offload(model, "int4", keep_weights=keep_weights)
    model(ids)
    print(
        f"SmolLM2 bf16 to int4, keep_weights={keep_weights}: {loaded:.0f} MiB loaded, "
        f"peak {resident('VmHWM'):.0f}, then {resident('VmRSS'):.0f}"
    )


def memory():
    for keep_weights in (True, False):
        process = multiprocessing.get_context("fork").Process(target=weigh, args=(keep_weights,))
        process.start()
        process.join()


@torch.no_grad()
def minilm_accuracy():
    stock, tokenizer = AutoModel.from_pretrained(MINILM), AutoTokenizer.from_pretrained(MINILM)
    batch = tokenizer(TEXT.split(". ")[:32], padding=True, truncation=True, return_tensors="pt")
    mask = batch.attention_mask[..., None]
    expected = stock(**batch).last_hidden_state
    for name, options in VARIANTS.items():
        states = offloaded(stock, *options)(**batch).last_hidden_state
        cosine = torch.cosine_similarity((states * mask).sum(1).double(), (expected * mask).sum(1).double())
        error = (states - expected).abs()
        print(
            f"MiniLM {name}: largest difference {(error * mask).max():.1e} "
            f"({error.max():.1e} with padding), "
            f"lowest cosine of {len(cosine)} sentence embeddings {cosine.min():.5f}"
        )


@torch.no_grad()
def smollm_accuracy():
    stock = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    prompt = tokenizer("The history of the computer begins", return_tensors="pt")
    ids = tokenizer(TEXT, return_tensors="pt").input_ids[0, :2048].view(-1, 1, 512)

    def measure(model):
        loss = torch.stack([model(window, labels=window).loss for window in ids]).mean()
        return loss.exp().item(), model.generate(**prompt, max_new_tokens=64, do_sample=False)

    base, text = measure(stock)
    print(f"SmolLM2 stock: perplexity {base:.3f} on {ids.numel()} tokens")
    for name, options in VARIANTS.items():
        perplexity, ours = measure(offloaded(stock, *options))
        print(
            f"SmolLM2 {name}: perplexity {perplexity:.3f} ({perplexity / base - 1:+.2%}), "
            f"{'the same' if torch.equal(ours, text) else 'other'} greedy text over 64 tokens"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=("speed", "memory", "accuracy"))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=2, help="for each figure")
    args = parser.parse_args()
    if brgemm.host().name == "numpy":
        raise SystemExit(f"there are no kernels for {brgemm.host()}")
    transformers.logging.disable_progress_bar()
    print(f"{brgemm.host()}, PyTorch {torch.__version__}, transformers {transformers.__version__}")
    if args.only in (None, "memory"):
        memory()
    if args.only in (None, "accuracy"):
        minilm_accuracy()
        smollm_accuracy()
    if args.only in (None, "speed"):
        speed(args.threads, args.seconds)


if __name__ == "__main__":
    main()
