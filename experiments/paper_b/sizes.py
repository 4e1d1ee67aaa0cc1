"""Figure 2: MNIST accuracy by the number of training images. Each network sees 60,000 images, however few differ."""

import functools

import numpy as np
import pandas as pd

import jswarm
from experiments.paper_b import table
from experiments.paper_b.runs import PICTURES, arguments, kept, load
from jswarm.plots.figures import add_legend, open_axes, series_style

SIZES = (2000, 12_000, 36_000, 60_000)


def run(name, method, size, seed):
    images = load("mnist")
    rows = np.random.default_rng(seed).permutation(len(images.train[0]))[:size]
    # Repeated up to one length, all sizes share a compiled program.
    rows = rows if name == "SVM-ELM" else np.resize(rows, max(SIZES))
    extra = {"distinct": size} if name == "WCNN" else {}
    return method(tuple(values[rows] for values in images.train), images.test, seed, **extra)


def main():
    seeds, methods = arguments(__doc__).seeds, table.methods(max(SIZES), 10, epochs=1)
    records = [
        kept(f"size-{size}", name, seed, functools.partial(run, name, methods[name], size, seed)) | {"images": size}
        for name in table.PAPER
        for size in SIZES
        for seed in range(seeds or 3)
    ]
    means = pd.DataFrame(records).pivot_table("accuracy", "images", "method", sort=False)
    print(jswarm.to_markdown(means.map("{:.2f}".format).reset_index()))
    figure, axes = open_axes()
    lines = {name: axes.plot(means[name], marker="o", **series_style(index))[0] for index, name in enumerate(means)}
    axes.set(xlabel="training images", ylabel="MNIST test accuracy, %")
    add_legend(axes, lines)
    figure.savefig(PICTURES / "pd-cnn-sizes.png")


if __name__ == "__main__":
    main()
