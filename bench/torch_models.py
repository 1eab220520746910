"""Wall time and accuracy of PyTorch models on this machine, stock against offloaded.

    python bench/torch_models.py [--only speed|accuracy] [--threads 1 2] [--rounds 7]

The models are downloaded from Hugging Face. The variants take turns, so that they meet the same noise,
and each figure is the median of its rounds.
"""

import argparse
import copy
import statistics
import time
from functools import partial
from pydoc_data.topics import topics

import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import brgemm

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = (1, 16, 64, 256)
CONTEXT = 32  # tokens before the decode step
TURN_SECONDS = 0.25
SETTLE_SECONDS = 0.03  # for the last variant's idle threads to stop spinning
# English prose that comes with Python.
TEXT = "\n".join(" ".join(topics[name].split()) for name in ("objects", "execmodel", "exceptions"))


def offloaded(model, quantize=None):
    model = copy.deepcopy(model)
    if not brgemm.offload(model, quantize).taken:
        raise SystemExit(f"no layer has a kernel on {brgemm.host()}")
    return model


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


def decode_step(model):
    ids = torch.arange(CONTEXT + 1)[None] + 100
    cache = model(ids[:, :-1]).cache

    def step():
        model(ids[:, -1:], cache=cache)
        cache.crop(-1)

    return step


def show(case, threads, stock, ours):
    print(f"{case:34} {threads:7} {stock:9.2f} {ours:13.2f} {stock / ours:8.2f}x", flush=True)


def speed(thread_counts, rounds):
    minilm = AutoModel.from_pretrained(MINILM)
    f32, bf16 = (AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=t) for t in ("float32", "bfloat16"))
    print(f"{'':34} threads  stock ms  offloaded ms  speed-up")
    for threads in thread_counts:
        torch.set_num_threads(threads)
        encoders = minilm, offloaded(minilm)
        decoders = f32, bf16, offloaded(f32), offloaded(bf16), offloaded(f32, "int8"), offloaded(f32, "int4")
        with torch.inference_mode():
            for tokens in TOKENS:
                ids = torch.arange(tokens)[None] + 1000
                times = race([partial(model, ids) for model in encoders], rounds)
                show(f"MiniLM, {tokens} tokens", threads, *times)
            stock, stock_bf16, *ours = race([decode_step(model) for model in decoders], rounds)
        for kind, ms in zip(("f32", "bf16", "int8 (stock f32)", "int4 (stock f32)"), ours, strict=True):
            show(f"SmolLM2 decode, {kind}", threads, stock_bf16 if kind == "bf16" else stock, ms)


@torch.no_grad()
def minilm_accuracy():
    stock, tokenizer = AutoModel.from_pretrained(MINILM), AutoTokenizer.from_pretrained(MINILM)
    batch = tokenizer(TEXT.split(". ")[:32], padding=True, truncation=True, return_tensors="pt")
    mask = batch.attention_mask[..., None]
    expected = stock(**batch).last_hidden_state
    for quantize in (None, "int8", "int4"):
        states = offloaded(stock, quantize)(**batch).last_hidden_state
        cosine = torch.cosine_similarity((states * mask).sum(1).double(), (expected * mask).sum(1).double())
        error = (states - expected).abs()
        print(
            f"MiniLM {quantize or 'f32'}: largest difference {(error * mask).max():.1e} "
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
    for quantize in (None, "int8", "int4"):
        perplexity, ours = measure(offloaded(stock, quantize))
        print(
            f"SmolLM2 {quantize or 'f32'}: perplexity {perplexity:.3f} ({perplexity / base - 1:+.2%}), "
            f"{'the same' if torch.equal(ours, text) else 'other'} greedy text over 64 tokens"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=("speed", "accuracy"))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(f"{brgemm.host()}, PyTorch {torch.__version__}, transformers {transformers.__version__}")
    if args.only != "speed":
        minilm_accuracy()
        smollm_accuracy()
    if args.only != "accuracy":
        speed(args.threads, args.rounds)


if __name__ == "__main__":
    main()
