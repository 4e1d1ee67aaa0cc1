"""A pretrained model with its rows and its score."""

import dataclasses
from typing import Any

import jax
import numpy as np
import optax

from experiments.pretrained import setting
from experiments.pretrained.networks import NETWORKS, pretrained

BATCH = {"distilbert": 32, "deit": 10, "resnet": 10, "smollm": 4}


@dataclasses.dataclass(frozen=True)
class Case:
    """`x` is for the statistics. The score is taken on other rows, `test_x` and `test_y`."""

    name: str
    model: Any
    variables: Any
    x: Any
    test_x: Any
    test_y: np.ndarray

    def batches(self, x):
        rows, size = len(jax.tree.leaves(x)[0]), BATCH[self.name]
        return [jax.tree.map(lambda leaf, at=at: leaf[at : at + size], x) for at in range(0, rows, size)]

    def row_scores(self, model, variables, rows=None):
        """For each test row, whether the class is right; for SmolLM2, the mean negative log likelihood."""

        @jax.jit
        def score(variables, x, y):
            logits = model.apply(variables, x)
            if self.name == "smollm":
                return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], y[:, 1:]).mean(axis=1)
            return logits.argmax(axis=1) == y

        test = jax.tree.map(lambda leaf: leaf[:rows], (self.test_x, self.test_y))
        return np.concatenate([score(variables, x, y) for x, y in self.batches(test)])

    def score(self, model, variables, rows=None):
        """The accuracy, or the log perplexity, on the first `rows` test rows."""
        return float(self.row_scores(model, variables, rows).mean())


def case(name, rows=None, depth=None):
    """One of `NETWORKS`, with `rows` rows for the statistics, and only its first `depth` blocks."""
    arrays = setting.rows(name)
    x, test_x = arrays["x"][: rows or setting.ROWS[name]], arrays["test_x"]
    if name == "distilbert":
        x, test_x = ({"ids": ids, "mask": (ids > 0).astype(np.int32)} for ids in (x, test_x))
    model = NETWORKS[name](*[depth] * bool(depth))
    variables = pretrained(name, model, jax.tree.map(lambda leaf: leaf[:1], x))
    return Case(name, model, variables, x, test_x, arrays["test_y"])


def continuation(model, variables, prompt, count=24):
    """What a SmolLM2 writes next, taking the likeliest token each time."""
    tokenizer = setting.tokenizer("smollm")
    known = list(tokenizer.encode(prompt).ids)
    tokens, apply = np.array([known + [0] * count], np.int32), jax.jit(model.apply)
    for place in range(len(known), tokens.shape[1]):
        tokens[0, place] = np.asarray(apply(variables, tokens.copy()))[0, place - 1].argmax()
    return tokenizer.decode(tokens[0, len(known) :].tolist())
