"""The Fashion-MNIST networks of the pruning benchmarks, written as a user would: every width is hard-coded."""

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.traverse_util import unflatten_dict
from safetensors.numpy import load_file

import jswarm
from experiments import cache
from experiments.pruning.setting import BATCH, RUNS, TUNING_RATE, fashion

RESULTS = cache.folder("pruning", "jswarm", "experiments/pruning")


class Dense(nn.Module):
    """784-300-100-10."""

    @nn.compact
    def __call__(self, x, train=False):
        x = x.reshape(len(x), -1)
        x = nn.relu(nn.Dense(300, name="fc1")(x))
        x = nn.relu(nn.Dense(100, name="fc2")(x))
        return nn.Dense(10, name="out")(x)


class LeNet(nn.Module):
    """LeNet-5 with 16 and 32 maps."""

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.avg_pool(nn.relu(nn.Conv(16, (5, 5), padding="VALID", name="conv1")(x)), (2, 2), (2, 2))
        x = nn.avg_pool(nn.relu(nn.Conv(32, (5, 5), padding="VALID", name="conv2")(x)), (2, 2), (2, 2))
        x = nn.relu(nn.Dense(120, name="fc1")(x.transpose(0, 3, 1, 2).reshape(len(x), -1)))  # in PyTorch's order
        x = nn.relu(nn.Dense(84, name="fc2")(x))
        return nn.Dense(10, name="out")(x)


class ResNet(nn.Module):
    """ResNet-8 with BatchNorm: a strided stem, and one basic block each of 16, 32 and 64 channels."""

    @nn.compact
    def __call__(self, x, train=False):
        def layer(x, name, width, size, stride):
            x = nn.Conv(width, (size, size), stride, padding=size // 2, use_bias=False, name=name)(x)
            return nn.BatchNorm(not train, momentum=0.9, name=f"{name}_norm")(x)

        x = nn.relu(layer(x, "stem", 16, 3, 2))
        for block, (width, stride) in enumerate([(16, 1), (32, 2), (64, 2)]):
            inner = nn.relu(layer(x, f"a{block}", width, 3, stride))
            shortcut = x if stride == 1 else layer(x, f"skip{block}", width, 1, stride)
            x = nn.relu(shortcut + layer(inner, f"b{block}", width, 3, 1))
        return nn.Dense(10, name="out")(x.mean((1, 2)))


NETWORKS = {"dense": Dense(), "lenet": LeNet(), "resnet": ResNet()}


def trained(name, seed):
    """The network, with the weights that `torch_side train` left in experiments/runs."""
    leaves = {}
    for key, array in load_file(RUNS / f"{name}-{seed}.safetensors").items():
        layer, kind = key.split(".")
        if array.ndim > 1:
            leaves["params", layer, "kernel"] = np.ascontiguousarray(array.transpose(*range(2, array.ndim), 1, 0))
        elif kind in ("weight", "bias"):
            leaves["params", layer, kind.replace("weight", "scale")] = array
        elif kind.startswith("running_"):
            leaves["batch_stats", layer, kind.removeprefix("running_")] = array
    return NETWORKS[name.removesuffix("-sgd")], jax.device_put(unflatten_dict(leaves))


def fine_tuned(model, variables, seed):
    """One epoch by the recipe of `torch_side.fit`."""
    data = fashion("train")
    steps = len(data[0]) // BATCH
    optimizer = optax.adamw(optax.cosine_decay_schedule(TUNING_RATE, steps), weight_decay=0.01)
    options = {"steps": steps, "batch_size": BATCH, "loss": "cross_entropy", "weight_decay": 0.0}
    return jswarm.train(
        model, data, jax.random.key(seed), optimizer=optimizer, variables=variables, **options
    ).variables


_predict = jax.jit(lambda model, variables, x: model.apply(variables, x), static_argnums=0)


def accuracy(model, variables, data=None):
    x, y = data or fashion("t10k")
    guesses = [np.argmax(_predict(model, variables, x[start : start + 500]), -1) for start in range(0, len(x), 500)]
    return float((np.concatenate(guesses) == y).mean())
