"""Wall time of `Convolution` and `attention` on x86-64, against PyTorch's.

    python bench/x86_operators.py [--threads N] [--channels-last] [SHAPE ...]

Shapes are spelt as for the meter. Subjects take turns, and each figure is the best of its turns: on a shared
host, neighbours only ever add time. Each subject takes tensors and allocates its result.
"""

import argparse
import re
import statistics
from functools import partial

import torch

import brgemm
from brgemm.cli.timing import interleaved

CONVOLUTIONS = [
    "ic64oc64ih28iw28kh3kw3s1",
    "ic256oc256ih7iw7kh3kw3s1",
    "ic64oc128ih28iw28kh3kw3s2",
    "ic256oc64ih28iw28kh1kw1s1",
    "ic3oc64ih112iw112kh7kw7s2",
    "ic128oc128ih1iw256kh1kw7s1",
    "ic80oc384ih1iw300kh1kw3s1",
    "ic64oc256ih56iw56kh1kw1s1",
    "ic128oc128ih56iw56kh3kw3s1",
    "ic32oc32ih1iw8192kh1kw5s1",
]
ATTENTIONS = [
    "h6kv6l197s197d64",
    "h12kv12l64s64d32",
    "h9kv3l1s257d64",
    "h12kv12l1s512d64",
    "h32kv8l1s1024d128",
    "h8kv2l512s512d128",
]
QUIET_SECONDS = 0.02  # for idle threads to stop spinning


def convolution(sizes, threads, memory_format):
    src = torch.randn(1, sizes["ic"], sizes["ih"], sizes["iw"]).contiguous(memory_format=memory_format)
    wei = torch.randn(sizes["oc"], sizes["ic"], sizes["kh"], sizes["kw"]).contiguous(
        memory_format=memory_format
    )
    bias, options = (
        torch.randn(sizes["oc"]),
        {"stride": sizes["s"], "padding": (sizes["kh"] // 2, sizes["kw"] // 2)},
    )
    return {
        "brgemm": partial(brgemm.Convolution(wei, bias, **options, threads=threads, impl="jit"), src),
        "torch": partial(torch.nn.functional.conv2d, src, wei, bias, **options),
    }


def attention(sizes, threads):
    q = torch.randn(1, sizes["h"], sizes["l"], sizes["d"])
    k, v = torch.randn(2, 1, sizes["kv"], sizes["s"], sizes["d"])
    return {
        "brgemm": partial(brgemm.attention, q, k, v, threads=threads, impl="jit"),
        "torch": partial(torch.nn.functional.scaled_dot_product_attention, q, k, v, enable_gqa=True),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=[*CONVOLUTIONS, *ATTENTIONS])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--seconds", type=float, default=1, help="for each shape")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    memory_format = torch.channels_last if args.channels_last else torch.contiguous_format

    speedups = {}
    for shape in args.shapes:
        sizes = {name: int(size) for name, size in re.findall(r"([a-z]+)(\d+)", shape)}
        family = "convolution" if "ic" in sizes else "attention"
        calls = (
            convolution(sizes, args.threads, memory_format)
            if "ic" in sizes
            else attention(sizes, args.threads)
        )
        torch.testing.assert_close(calls["brgemm"](), calls["torch"](), atol=2e-3, rtol=0)
        times = interleaved(calls, args.seconds, burst=0.01, pause=QUIET_SECONDS * (args.threads > 1))
        ours, theirs = (1e6 * min(times[name]) for name in calls)
        speedups.setdefault(family, []).append(theirs / ours)
        print(f"{shape:30} brgemm {ours:8.1f} us, torch {theirs:8.1f} us, {theirs / ours:.2f}x")
    for family, ratios in speedups.items():
        print(f"{family}: geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
