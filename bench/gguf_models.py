"""Times and weighs examples/chat.py beside llama.cpp, and compares its logits with those of transformers.

    CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" pip install --no-binary llama-cpp-python llama-cpp-python
    python bench/gguf_models.py MODEL.gguf [--only speed|memory|accuracy] [--threads 1 2] [--rounds 10]

The subjects take turns, and each step counts with its fastest round: neighbours only ever add time.
Beside other work, `--clock process_time --threads 1` is steadier.
llama.cpp runs with and without its flash attention, and the faster counts.
"""

import argparse
import multiprocessing
import re
import runpy
import time
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import numpy as np

import brgemm

chat = SimpleNamespace(**runpy.run_path(Path(__file__).parent.parent / "examples" / "chat.py"))

CASES = {  # the tokens that are cached, the steps that are timed, and the tokens in each step
    "Prompt of 64": (0, 1, 64),
    "Prompt of 512": (0, 1, 512),
    "Decoding 128 from the start": (0, 128, 1),
    "Decoding 32 after 512": (512, 32, 1),
}
CONTEXT = max(cached + steps * tokens for cached, steps, tokens in CASES.values())
WINDOWS, WINDOW = 4, 512  # of tokens, for perplexity
SETTLE_SECONDS = 0.03  # for the last subject's idle threads to stop spinning
MIB = 2**20
# English prose that comes with Python.
TEXT = "\n".join(" ".join(topics[name].split()) for name in ("objects", "execmodel", "exceptions"))


class LlamaCpp:
    """With the interface of `chat.Model`."""

    def __init__(self, path, threads, **options):
        import llama_cpp

        self.logits_at = llama_cpp.llama_get_logits_ith
        self.llama = llama_cpp.Llama(
            str(path), n_ctx=CONTEXT, n_threads=threads, n_threads_batch=threads, verbose=False, **options
        )

    def __call__(self, ids):
        self.llama.eval(ids)
        return np.ctypeslib.as_array(self.logits_at(self.llama.ctx, -1), [self.llama.n_vocab()])

    def rewind(self, length=0):
        self.llama.n_tokens = length


def in_brgemm(path, threads):
    return chat.Model(chat.File(path), CONTEXT, threads=threads)


def step_seconds(clock, model, ids, cached, steps, tokens):
    """The cache must hold the first `cached` of those ids already."""
    model.rewind(cached)
    stamps = [clock()]
    for start in range(cached, cached + steps * tokens, tokens):
        model(ids[start : start + tokens])
        stamps.append(clock())
    return np.diff(stamps)


def speed(path, ids, threads, rounds, clock):
    peers = [LlamaCpp(path, threads, flash_attn=flash) for flash in (False, True)]
    ours = in_brgemm(path, threads)
    for peer in peers:
        peer.rewind()
        ours.rewind()
        assert np.corrcoef(ours(ids[:32]), peer(ids[:32]))[0, 1] > 0.99, "the two compute different things"

    times = {(case, model): [] for case in CASES for model in (ours, *peers)}
    for _ in range(rounds):
        # The longest prompt fills the cache for the decoding that follows it.
        for case in sorted(CASES, key=lambda case: -max(CASES[case])):
            for model in (ours, *peers):
                time.sleep(SETTLE_SECONDS)
                times[case, model].append(step_seconds(clock, model, ids, *CASES[case]))
    for case, (_, steps, tokens) in CASES.items():
        rate, *others = (steps * tokens / np.min(times[case, x], axis=0).sum() for x in (ours, *peers))
        print(
            f"| {case} | {threads} | {max(others):,.0f} | {rate:,.0f} | {rate / max(others):.2f}x |",
            flush=True,
        )


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def weigh(name, load, path, ids):
    before = resident("VmRSS")
    model = load(path, threads=1)
    model(ids[:64])
    for token in ids[64:128]:
        model([token])
    print(f"{name}: peak {resident('VmHWM'):.0f} MiB, of which {before:.0f} before it loads")
    if load is in_brgemm:
        parts = [model.embedding, model.output, model.output_norm]
        parts += [part for block in model.blocks for part in block.values()]
        held, size = sum({id(part): part.nbytes for part in parts}.values()), path.stat().st_size
        print(f"  its weights take {held / MIB:.1f} MiB, {held / size:.2f} times the file's {size / MIB:.1f}")


def memory(path, ids):
    """Each in a new process. The first run of brgemm may have to compile, which loads LLVM."""
    subjects = {"brgemm, first run": in_brgemm, "brgemm": in_brgemm, "llama.cpp": LlamaCpp}
    for name, load in subjects.items():
        process = multiprocessing.get_context("spawn").Process(target=weigh, args=(name, load, path, ids))
        process.start()
        process.join()


def accuracy(path, ids):
    import torch
    import transformers

    def all_logits(model, window):
        model.rewind()
        return torch.from_numpy(model.step(window.numpy(), model.caches, len(window)))

    def peer_logits(window):
        peer.rewind()
        peer(window.tolist())
        return torch.from_numpy(peer.llama.scores[: len(window)])

    stock = transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype="float32"
    )
    subjects = {"transformers": lambda window: stock(window[None]).logits[0].detach()}
    peer = LlamaCpp(path, threads=1, logits_all=True)
    subjects["llama.cpp"] = peer_logits
    for compute in (None, "int8"):
        subjects[f"{compute=}"] = partial(all_logits, chat.Model(chat.File(path), WINDOW, compute=compute))
    rows = {name: [] for name in subjects}
    with torch.inference_mode():
        for window in torch.tensor(ids[: WINDOWS * WINDOW]).view(WINDOWS, WINDOW):
            expected = None
            for name, subject in subjects.items():
                logits = subject(window)
                expected = logits if expected is None else expected
                loss = torch.nn.functional.cross_entropy(logits[:-1], window[1:])
                error = (logits - expected).square().mean() / expected.var()
                rows[name].append((loss, error, (logits.argmax(1) == expected.argmax(1)).float().mean()))
    for name, row in rows.items():
        loss, error, same = torch.tensor(row).mean(0)
        print(
            f"{name}: perplexity {loss.exp():.3f}, logits' relative RMS error {error.sqrt():.1e}, "
            f"the same likeliest token at {same:.1%}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--only", choices=("speed", "memory", "accuracy"))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--clock", choices=("perf_counter", "process_time"), default="perf_counter")
    args = parser.parse_args()
    ids = chat.read_tokenizer(chat.File(args.model)).encode(TEXT).ids
    print(brgemm.host())
    if args.only in (None, "memory"):
        memory(args.model, ids)
    if args.only in (None, "speed"):
        import llama_cpp

        print(f"llama-cpp-python {llama_cpp.__version__}, {llama_cpp.llama_print_system_info().decode()}")
        print("| Tokens a second | Threads | llama.cpp | brgemm | Speed-up |\n|---|--:|--:|--:|--:|")
        for threads in args.threads:
            speed(args.model, ids, threads, args.rounds, getattr(time, args.clock))
    if args.only in (None, "accuracy"):
        accuracy(args.model, ids)


if __name__ == "__main__":
    main()
