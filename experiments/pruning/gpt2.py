"""Halves the feed-forward blocks of DistilGPT2, with no retraining: `python -m experiments.pruning.gpt2`.

The weights are `distilbert/distilgpt2` (Hugging Face, Apache 2.0), and the texts ship with Python.
"""

import json
import sysconfig
import time
from pathlib import Path
from pydoc_data.topics import topics

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.traverse_util import unflatten_dict
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import jswarm
from experiments.pruning.setting import RUNS

REPOSITORY = "distilbert/distilgpt2"
LENGTH, STATISTICS, HELD_OUT = 128, 64, 32  # tokens in a sequence, and sequences for each purpose


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        mixed = nn.Dense(3 * 768, name="attn_c_attn")(nn.LayerNorm(1e-5, name="ln_1")(x))
        query, key, value = (part.reshape(*x.shape[:2], 12, 64) for part in jax.numpy.split(mixed, 3, -1))
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += nn.Dense(768, name="attn_c_proj")(attended.reshape(x.shape))
        hidden = nn.gelu(nn.Dense(3072, name="mlp_c_fc")(nn.LayerNorm(1e-5, name="ln_2")(x)))
        return x + nn.Dense(768, name="mlp_c_proj")(hidden)


class DistilGPT2(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        words = nn.Embed(50257, 768, name="wte")
        x = words(tokens) + nn.Embed(1024, 768, name="wpe")(np.arange(tokens.shape[1]))
        for index in range(6):
            x = Block(name=f"h{index}")(x)
        return words.attend(nn.LayerNorm(1e-5, name="ln_f")(x))


def pretrained():
    leaves = {}
    for key, array in load_file(hf_hub_download(REPOSITORY, "model.safetensors")).items():
        *module, kind = key.split(".")[1:]
        if module[-1] == "attn":
            continue  # a stored causal mask
        path = (f"h{module[1]}", "_".join(module[2:])) if module[0] == "h" else tuple(module)
        weight = "embedding" if module[0] in ("wte", "wpe") else "scale" if array.ndim == 1 else "kernel"
        leaves["params", *path, weight if kind == "weight" else "bias"] = array
    return jax.device_put(unflatten_dict(leaves))


def texts():
    """Sequences for the statistics, others of the same kind, and some of another kind."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()

    def sequences(text):
        # Python's help topics repeat each other, which would leak paragraphs into the held-out part.
        paragraphs = dict.fromkeys(" ".join(paragraph.split()) for paragraph in text.split("\n\n"))
        tokens = np.array(tokenizer.encode("\n".join(paragraphs)).ids, np.int32)
        return tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH)

    manual = np.random.default_rng(0).permutation(sequences("\n\n".join(topics.values())))
    licence = sequences((Path(sysconfig.get_path("stdlib")) / "LICENSE.txt").read_text(encoding="utf-8"))
    return manual[:STATISTICS], manual[STATISTICS : STATISTICS + HELD_OUT], licence[:16]


def perplexity(model, variables, tokens):
    @jax.jit
    def loss(variables, batch):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(variables, batch)[:, :-1], batch[:, 1:])

    return float(np.exp(np.mean([loss(variables, batch) for batch in tokens.reshape(-1, 4, LENGTH)])))


def main():
    model, variables = DistilGPT2(), pretrained()
    statistics, same, other = texts()
    ways = {
        "whole": {"x": statistics[:1], "keep": 1},
        "default": {"x": statistics, "keep": 0.5},
        "magnitude": {"x": statistics[:1], "keep": 0.5, "criterion": "magnitude", "compensate": False},
    }
    for name, options in ways.items():
        if not (path := RUNS / f"gpt2-{name}.json").exists():
            start = time.process_time()
            small = jswarm.prune(model, variables, **options)
            row = {"parameters": small.report.parameters.after, "core-seconds to prune": time.process_time() - start}
            row["documentation"] = perplexity(small.model, small.variables, same)
            row["licence"] = perplexity(small.model, small.variables, other)
            jswarm.save(path.with_suffix(".safetensors"), small.model, small.variables)
            path.write_text(json.dumps(row))
            if name == "default":
                print(small.report)
        print(name, path.read_text(), flush=True)


if __name__ == "__main__":
    main()
