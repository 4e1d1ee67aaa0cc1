"""The paper's three baselines, as we read its one sentence on each. The defaults are `tune.py`'s best.

Each function returns a method: a function of (training part, test part, seed) that returns a record.
"""

import functools

import flax.linen as nn
import jax
import numpy as np
import optax
from scipy.special import expit
from sklearn.cluster import KMeans
from sklearn.linear_model import RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import LinearSVC

import jswarm
from experiments.paper_b.runs import accuracy, compiled, in_blocks, timed
from jswarm.training.image_recipe import JITTER

BATCH = 32


class CNN(nn.Module):
    """Two rounds of convolution and pooling, and a head."""

    maps: tuple[int, int]
    hidden: tuple[int, ...]
    outputs: int

    @nn.compact
    def __call__(self, x, features=False):
        x = x / 255
        for maps in self.maps:
            x = nn.Conv(maps, (5, 5), padding="VALID")(x)
            rows, side = len(x), x.shape[1] // 2
            x = nn.relu(x.reshape(rows, side, 2, side, 2, maps).max(axis=(2, 4)))
        x = x.reshape(len(x), -1)
        return x if features else jswarm.MLP(self.hidden, self.outputs, "relu")(x)


@functools.cache
def _descent(model, steps, optimizer, augment):
    @compiled
    def fit(train, key, rate):
        falling = optimizer(optax.linear_schedule(1.0, 0.0, steps))
        trainer = optax.chain(falling, optax.scale(rate))
        settings = {"steps": steps, "batch_size": BATCH, "augment": JITTER if augment else None}
        return jswarm.train(model, train, key, optimizer=trainer, **settings).variables

    return fit


def mlp_cnn(classes, images_seen, rate=0.25, augment=False):
    """More maps than LeNet's 6 and 16, an MLP head, and plain gradient descent with a falling rate."""
    model = CNN((16, 32), (128,), classes)
    fit = _descent(model, images_seen // BATCH, optax.sgd, augment)

    def run(train, test, seed):
        variables, seconds = fit(train, jax.random.key(seed), rate)
        return {"accuracy": accuracy(model, variables, test), "seconds": seconds}

    return run


def wcnn(classes, images_seen, rate=0.01, prototypes=300, augment=False):
    """Features from convolution and pooling, trained with Adam; then the nearest of each class's k-means centres."""
    model = CNN((6, 16), (), classes)
    fit = _descent(model, images_seen // BATCH, optax.adam, augment)
    features = jax.jit(functools.partial(model.apply, features=True))

    def run(train, test, seed, distinct=None):
        variables, descent = fit(train, jax.random.key(seed), rate)
        extract = functools.partial(in_blocks, functools.partial(features, variables))

        def cluster(x, y):
            groups = [x[y == label] for label in range(classes)]
            means = (KMeans(min(prototypes, len(group)), max_iter=20, random_state=seed).fit(group) for group in groups)
            centres = [fitted.cluster_centers_ for fitted in means]
            labels = np.repeat(range(classes), list(map(len, centres)))
            return KNeighborsClassifier(1).fit(np.concatenate(centres), labels)

        nearest, clustering = timed(lambda: cluster(extract(train[0][:distinct]), train[1][:distinct]))
        return {"accuracy": 100 * nearest.score(extract(test[0]), test[1]), "seconds": descent + clustering}

    return run


def svm_elm(cost=0.1):
    """An extreme learning machine whose hidden nodes are linear SVMs, one a class, with least-squares outputs."""

    def pixels(x):
        return x.reshape(len(x), -1) / 255

    def fit(x, y, seed):
        nodes = LinearSVC(C=cost, dual=True, tol=0.1, random_state=seed).fit(x, y)
        return nodes, RidgeClassifier(1e-3).fit(expit(nodes.decision_function(x)), y)

    def run(train, test, seed):
        (nodes, outputs), seconds = timed(fit, pixels(train[0]), train[1], seed)
        hidden = expit(nodes.decision_function(pixels(test[0])))
        return {"accuracy": 100 * outputs.score(hidden, test[1]), "seconds": seconds}

    return run
