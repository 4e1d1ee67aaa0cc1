"""What the two halves of the pruning benchmark share. The PyTorch half has no jswarm, so this needs only NumPy."""

import gzip
import os
from functools import cache
from pathlib import Path

import numpy as np

RUNS = Path(__file__).parents[1] / "runs" / "pruning"
SEEDS = range(3)
EPOCHS = {"dense": 20, "dense-sgd": 20, "lenet": 5, "resnet": 3}
BATCH = 128
# Training images behind the statistics and gradients of both libraries.
ROWS = {"dense": 10_000, "lenet": 2000, "resnet": 1000}
BUDGETS = (0.5, 0.25, 0.1)
TUNED_AT = 0.1
TUNING_RATE = 3e-3


@cache
def fashion(part):
    folder = Path(os.environ["JSWARM_DATA"]) / "fashion-mnist"
    x = np.frombuffer(gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16)
    y = np.frombuffer(gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    return x.reshape(-1, 28, 28, 1).astype(np.float32) / 255, y.astype(np.int32)
