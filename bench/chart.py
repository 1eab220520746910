"""Draws the charts of docs/performance.md from what the benchmarks printed.

bench/run-meter | tee meter.txt
python bench/x86.py | tee x86.txt
python bench/chart.py meter.txt x86.txt
"""

import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parent.parent / "docs"
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "brgemm", "font.size": 9})


def speedups(table, before):
    return {shape: float(x) for shape, x in re.findall(rf"^(mb\w+).*{before} ([\d.]+)x", table, re.MULTILINE)}


def draw(name, title, series):
    figure, axes = plt.subplots(figsize=(8, 5), layout="constrained")
    height = 0.8 / len(series)
    for i, (label, values) in enumerate(series.items()):
        bars = axes.barh(np.arange(len(values)) + i * height, list(values.values()), height, label=label)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.set_yticks(np.arange(len(values)) + 0.4 - height / 2, list(values))
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(title=title, xlabel="speed-up over the fastest peer on that shape")
    axes.legend(loc="lower right")
    figure.savefig(DOCS / name, metadata={"Date": None})


meter, x86 = (Path(path).read_text().strip().split("\n\n") for path in sys.argv[1:])
labels = "InnerProduct, X60", "inner_product, X60", "InnerProduct, P670"
draw(
    "rvv.svg",
    "RVV: modelled cycles, not hardware",
    {label: speedups(table, ",") for label, table in zip(labels, meter, strict=False)},
)
draw(
    "x86.svg",
    "x86-64: wall time",
    {
        "InnerProduct, 1 thread": speedups(x86[0], "layer"),
        "inner_product, 1 thread": speedups(x86[0], "oneshot"),
        "InnerProduct, 2 threads": speedups(x86[1], "layer"),
    },
)
