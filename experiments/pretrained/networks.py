"""Four published models in plain Flax, each with its own way of writing attention, and their weights from the hub."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors.numpy import load_file

from experiments.pretrained.setting import download


class BertBlock(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        attended = nn.MultiHeadDotProductAttention(12, name="attention")(x, mask=mask[:, None, None, :] > 0)
        x = nn.LayerNorm(1e-12, name="sa_layer_norm")(x + attended)
        hidden = nn.gelu(nn.Dense(3072, name="lin1")(x), approximate=False)
        return nn.LayerNorm(1e-12, name="output_layer_norm")(x + nn.Dense(768, name="lin2")(hidden))


class DistilBert(nn.Module):
    """Stock linen attention. It takes {"ids", "mask"}, and gives the logits of negative and positive."""

    depth: int = 6

    @nn.compact
    def __call__(self, inputs):
        positions = nn.Embed(512, 768, name="position_embeddings")(np.arange(inputs["ids"].shape[1]))
        x = nn.Embed(30522, 768, name="word_embeddings")(inputs["ids"]) + positions
        x = nn.LayerNorm(1e-12, name="LayerNorm")(x)
        for index in range(self.depth):
            x = BertBlock(name=f"layer{index}")(x, inputs["mask"])
        return nn.Dense(2, name="classifier")(nn.relu(nn.Dense(768, name="pre_classifier")(x[:, 0])))


class DeitBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        fused = nn.Dense(3 * 192, name="qkv")(nn.LayerNorm(1e-6, name="norm1")(x))
        query, key, value = fused.reshape(*x.shape[:2], 3, 3, 64).transpose(2, 0, 3, 1, 4)
        attended = nn.softmax(query @ key.swapaxes(-1, -2) / 8) @ value
        x += nn.Dense(192, name="proj")(attended.swapaxes(1, 2).reshape(x.shape))
        hidden = nn.gelu(nn.Dense(768, name="fc1")(nn.LayerNorm(1e-6, name="norm2")(x)), approximate=False)
        return x + nn.Dense(192, name="fc2")(hidden)


class Deit(nn.Module):
    """DeiT-Tiny: attention by hand, from one fused projection."""

    depth: int = 12

    @nn.compact
    def __call__(self, images):
        x = nn.Conv(192, (16, 16), 16, name="patch_embed")(images).reshape(images.shape[0], 196, 192)
        token = jnp.broadcast_to(self.param("cls_token", nn.initializers.zeros, (1, 1, 192)), (x.shape[0], 1, 192))
        x = jnp.concatenate([token, x], axis=1) + self.param("pos_embed", nn.initializers.zeros, (1, 197, 192))
        for index in range(self.depth):
            x = DeitBlock(name=f"blocks{index}")(x)
        return nn.Dense(1000, name="head")(nn.LayerNorm(1e-6, name="norm")(x)[:, 0])


class ResNet(nn.Module):
    """ResNet-18, which has `depth` = 2 blocks in each stage."""

    depth: int = 2

    @nn.compact
    def __call__(self, images, train=False):
        def layer(x, width, side, stride, convolution, norm):
            x = nn.Conv(width, (side, side), stride, side // 2, use_bias=False, name=convolution)(x)
            return nn.BatchNorm(not train, momentum=0.9, name=norm)(x)

        x = nn.max_pool(nn.relu(layer(images, 64, 7, 2, "conv1", "bn1")), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, width in enumerate((64, 128, 256, 512), 1):
            for index in range(self.depth):
                name, stride = f"layer{stage}_{index}_", 2 if stage > 1 and index == 0 else 1
                y = nn.relu(layer(x, width, 3, stride, name + "conv1", name + "bn1"))
                y = layer(y, width, 3, 1, name + "conv2", name + "bn2")
                x = layer(x, width, 1, 2, name + "downsample_0", name + "downsample_1") if stride == 2 else x
                x = nn.relu(x + y)
        return nn.Dense(1000, name="fc")(x.mean((1, 2)))


def rotate(x):
    """Rotary positions, which pair each feature of a head's first half with one of its second."""
    angles = np.arange(x.shape[1])[:, None, None] * 100_000 ** -np.linspace(0, 1, x.shape[-1] // 2, endpoint=False)
    cos, sin = np.cos(angles, dtype=np.float32), np.sin(angles, dtype=np.float32)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class LlamaBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        def dense(x, width, name):
            return nn.Dense(width, use_bias=False, name=f"{name}_proj")(x)

        y = nn.RMSNorm(1e-5, name="input_layernorm")(x)
        query, key, value = (
            dense(y, heads * 64, name).reshape(*x.shape[:2], heads, 64)
            for name, heads in [("q", 9), ("k", 3), ("v", 3)]
        )
        attended = jax.nn.dot_product_attention(rotate(query), rotate(key), value, is_causal=True)
        x += dense(attended.reshape(x.shape), 576, "o")
        y = nn.RMSNorm(1e-5, name="post_attention_layernorm")(x)
        return x + dense(nn.silu(dense(y, 1536, "gate")) * dense(y, 1536, "up"), 576, "down"), None


class SmolLM(nn.Module):
    """SmolLM2-135M: blocks under `scan` and `remat`, with grouped queries in `jax.nn.dot_product_attention`."""

    depth: int = 30

    @nn.compact
    def __call__(self, tokens):
        words = nn.Embed(49152, 576, name="embed_tokens")
        blocks = nn.scan(nn.remat(LlamaBlock), {"params": 0}, split_rngs={"params": True}, length=self.depth)
        x, _ = blocks(name="layers")(words(tokens), None)
        return words.attend(nn.RMSNorm(1e-5, name="norm")(x))


NETWORKS = {"distilbert": DistilBert, "deit": Deit, "resnet": ResNet, "smollm": SmolLM}
# What turns a published module's name into ours.
_RENAMED = {
    "distilbert": [
        (r"distilbert\.(embeddings|transformer)\.|ffn\.", ""),
        (r"layer\.", "layer"),
        *((f"{name}_lin", full) for name, full in [("q", "query"), ("k", "key"), ("v", "value"), ("out", "out")]),
    ],
    "deit": [(r"attn\.|mlp\.", ""), (r"blocks\.", "blocks"), (r"patch_embed\.proj", "patch_embed")],
    "resnet": [(r"\.", "_")],
    "smollm": [(r"model\.|self_attn\.|mlp\.", "")],
}
_KINDS = {"kernel": "weight", "scale": "weight", "embedding": "weight", "mean": "running_mean", "var": "running_var"}


def pretrained(name, model, example):
    """The published weights in float32, as `model`'s variables. A shallower model takes the first blocks."""
    published = {}
    for key, array in load_file(download(name, "model.safetensors")).items():
        module, _, kind = key.rpartition(".")
        for pattern, replacement in _RENAMED[name]:
            module = re.sub(pattern, replacement, module)
        published[module, kind] = array

    def read(modules, kind, shape):
        if len(modules) == 2 and modules[0] == "layers":
            return np.stack([read(["layers", str(index), modules[1]], kind, shape[1:]) for index in range(shape[0])])
        array = published[".".join(modules), _KINDS.get(kind, kind)].astype(np.float32)
        # PyTorch puts a kernel's outputs first, then its inputs, then its taps.
        return (array.transpose(*range(2, array.ndim), 1, 0) if kind == "kernel" else array).reshape(shape)

    shapes = flatten_dict(jax.eval_shape(model.init, jax.random.key(0), example))
    leaves = {path: read(list(path[1:-1]), path[-1], leaf.shape) for path, leaf in shapes.items()}
    return jax.device_put(unflatten_dict(leaves))
