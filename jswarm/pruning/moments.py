"""Statistics of the inputs that layers read, and of how much the model's outputs depend on those layers."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.core.jaxprs import bind
from jswarm.core.struct import Struct
from jswarm.models.network import Network, Variables
from jswarm.pruning.arrays import Array
from jswarm.pruning.flow import Flow, Product, Step, summed_axes
from jswarm.pruning.structure import Reader

_predict = jax.jit(Network.predict, static_argnums=0)


class Moments(Struct):
    """Centred moments of a layer's inputs, and of its drift: the original outputs minus the present ones.

    Raw sums of squares would lose a small variance under a large mean. The drift is None until something is cut.
    """

    count: Array
    mean: Array
    covariance: Array
    drift: Array = None
    drift_variance: Array = None
    drift_covariance: Array = None  # with the inputs

    @classmethod
    def of(cls, inputs: jax.Array, drift: jax.Array | None = None) -> "Moments":
        mean, centred = _centre(inputs)
        moments = cls(count=jnp.array(len(inputs), mean.dtype), mean=mean, covariance=_mean_outer(centred, centred))
        if drift is None:
            return moments
        drift_mean, drift_centred = _centre(drift)
        variance, covariance = jnp.mean(drift_centred**2, 0), _mean_outer(centred, drift_centred)
        return moments.replace(drift=drift_mean, drift_variance=variance, drift_covariance=covariance)

    def merged(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows (Chan, Golub and LeVeque's update)."""
        share = other.count / (self.count + other.count)
        mixed = jax.tree.map(lambda mine, theirs: mine + share * (theirs - mine), self, other)
        gap = jax.tree.map(jnp.subtract, other, self)
        return mixed._plus_outer(share * (1 - share), gap).replace(count=self.count + other.count)

    def for_reader(self, reader: Reader) -> "Moments":
        """Moments about the origin, for a layer with no offset in which to put a mean."""
        if reader.offset is not None:
            return self
        raw = self._plus_outer(1.0, self)
        return raw.replace(mean=0 * self.mean, drift=None if self.drift is None else 0 * self.drift)

    def _plus_outer(self, weight: Any, means: "Moments") -> "Moments":
        column = weight * means.mean[:, None]
        result = self.replace(covariance=self.covariance + column * means.mean[None, :])
        if means.drift is None:
            return result
        return result.replace(
            drift_variance=self.drift_variance + weight * means.drift**2,
            drift_covariance=self.drift_covariance + column * means.drift[None, :],
        )


def measure(
    network: Network, x: Any, readers: Sequence[Reader], variables: Variables, original: Variables | None
) -> tuple[Moments, ...]:
    """The moments of each reader on one batch, with the drift from `original` if that is given."""
    flow = Flow(network.predict, variables, x)
    products = [flow.products[reader.kernel] for reader in readers]
    seen = _watch(flow, products, variables, x)
    before = None if original is None else _watch(flow, products, original, x)
    moments = []
    for product in products:
        inputs, outputs = seen[product.step]
        drift = None if before is None else _unit_rows(product, _float(before[product.step][1]) - _float(outputs))
        moments.append(Moments.of(_input_rows(product, _float(inputs)), drift))
    return tuple(moments)


def random_signs(network: Network, variables: Variables, x: Any, seed: int) -> list[np.ndarray]:
    """A coin toss for each output. They are drawn on the host, as a generator takes longer to compile than the rest."""
    generator, outputs = np.random.default_rng(seed), _predict.eval_shape(network, variables, x)
    return [generator.integers(2, size=output.shape, dtype=bool) for output in jax.tree.leaves(outputs)]


def sensitivities(
    network: Network, readers: Sequence[Reader], variables: Variables, x: Any, signs: Sequence[Any]
) -> dict[str, jax.Array]:
    """For each reader, the sum over its rows of `g g^T`, with `g` the gradient of the outputs times `signs`.

    An error `e` in a row of the reader's outputs then adds about `e^T mean(g g^T) e` to the squared output error.
    """
    flow = Flow(network.predict, variables, x)
    products = {reader.kernel: flow.products[reader.kernel] for reader in readers}
    paths = {product.step: path for path, product in products.items()}

    def projection(errors: Mapping[str, jax.Array]) -> jax.Array:
        def disturb(step: Step, *inputs: Any) -> list[Any]:
            results = bind(step.equation, *inputs)
            return [results[0] + errors[paths[step]]] if step in paths else results

        outputs = [_float(output) for output in jax.tree.leaves(flow.evaluate(disturb, variables, x))]
        terms = (jnp.where(sign, output, -output).sum() for output, sign in zip(outputs, signs, strict=True))
        return sum(terms, jnp.zeros(()))

    avals = {path: product.step.equation.outvars[0].aval for path, product in products.items()}
    gradients = jax.grad(projection)({path: jnp.zeros(aval.shape, aval.dtype) for path, aval in avals.items()})
    rows = {path: _unit_rows(products[path], _float(gradient)) for path, gradient in gradients.items()}
    return {path: len(gradient) * _mean_outer(gradient, gradient) for path, gradient in rows.items()}


def _watch(flow: Flow, products: Sequence[Product], variables: Variables, x: Any) -> dict[Step, Any]:
    """The input and the result of each product."""
    sides = {product.step: product.side for product in products}
    seen: dict[Step, Any] = {}

    def record(step: Step, *inputs: Any) -> list[Any]:
        if len(seen) == len(sides):
            return [None] * len(step.results)  # the rest of the model is not needed
        results = bind(step.equation, *inputs)
        if step in sides:
            seen[step] = inputs[1 - sides[step]], results[0]
        return results

    flow.evaluate(record, variables, x)
    return seen


def _as_rows(array: jax.Array, columns: Sequence[int]) -> jax.Array:
    kept = array.ndim - len(columns)
    array = jnp.moveaxis(array, columns, range(kept, array.ndim))
    return jax.lax.collapse(jax.lax.collapse(array, kept), 0, kept)


def _unit_rows(product: Product, outputs: jax.Array) -> jax.Array:
    return _as_rows(outputs, product.unit_axes())


def _input_rows(product: Product, inputs: jax.Array) -> jax.Array:
    """The matrix that the kernel multiplies. A convolution's has a row for each patch, padding included."""
    equation = product.step.equation
    if product.step.name == "dot_general":
        return _as_rows(inputs, summed_axes(equation, 1 - product.side))
    params, numbers = equation.params, equation.params["dimension_numbers"]
    image = inputs.transpose(numbers.lhs_spec[0], *numbers.lhs_spec[2:], numbers.lhs_spec[1])
    borders = [(*ends, spacing - 1) for ends, spacing in zip(params["padding"], params["lhs_dilation"], strict=True)]
    image = jax.lax.pad(image, jnp.zeros((), image.dtype), [(0, 0, 0), *borders, (0, 0, 0)])
    taps = [product.step.operands[1].axes[axis].size for axis in numbers.rhs_spec[2:]]
    sizes = [product.step.results[0].axes[axis].size for axis in numbers.out_spec[2:]]
    windows = [
        [slice(tap * spacing, tap * spacing + (size - 1) * stride + 1, stride) for tap in range(count)]
        for count, spacing, size, stride in zip(
            taps, params["rhs_dilation"], sizes, params["window_strides"], strict=True
        )
    ]
    patches = jnp.concatenate([image[:, *window] for window in itertools.product(*windows)], axis=-1)
    return patches.reshape(-1, patches.shape[-1])


def _float(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float64 if array.dtype == jnp.float64 else jnp.float32)


def _centre(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    # Shifted by one row first, so that a constant column is exactly zero, and a large mean does not round the sum.
    shifted = rows - rows[:1]
    rest = shifted.mean(0, keepdims=True)
    return rows[0] + rest[0], shifted - rest


def _mean_outer(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left.T, right, precision="highest") / len(left)
