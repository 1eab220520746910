"""Draws the charts of docs/performance.md from its per-shape tables: `python bench/chart.py`."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parent.parent / "docs"
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "brgemm", "font.size": 9})


def draw(name, title, section, labels):
    """One bar for each `1.23x` in the section's rows that start with a shape."""
    rows = dict(re.findall(r"^\| `(mb\w+)` (.*)", section, re.MULTILINE))
    speedups = np.array([re.findall(r"([\d.]+)x", row) for row in rows.values()], float)
    figure, axes = plt.subplots(figsize=(8, 6), layout="constrained")
    positions, height = np.arange(len(rows)), 0.8 / len(labels)
    for i, (label, column) in enumerate(zip(labels, speedups.T, strict=True)):
        bars = axes.barh(positions + i * height, column, height, label=label)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.set_yticks(positions + 0.4 - height / 2, list(rows))
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(title=title, xlabel="speed-up over the fastest peer on that shape")
    figure.legend(loc="outside lower center", ncols=len(labels), frameon=False)
    figure.savefig(DOCS / name, metadata={"Date": None})


rvv, x86 = (DOCS / "performance.md").read_text().split("\n## ")[1:3]
draw(
    "rvv.svg",
    "RVV: modelled cycles, not hardware",
    rvv,
    ["InnerProduct, X60", "inner_product, X60", "InnerProduct, P670"],
)
draw(
    "x86.svg",
    "x86-64: wall time, peers free to use AVX-512",
    x86,
    ["InnerProduct, 1 thread", "inner_product, 1 thread", "InnerProduct, 2 threads"],
)
