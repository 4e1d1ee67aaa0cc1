"""Training without backpropagation: a swarm searches the features, and least squares solves the output layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jswarm.backend.layout import laid_out
from jswarm.core.history import Record
from jswarm.core.jaxprs import inline, interpret, trace
from jswarm.core.trees import is_traced
from jswarm.models.losses import class_targets, cross_entropy
from jswarm.models.network import Variables
from jswarm.swarm.optimizer import Optimizer
from jswarm.swarm.pso import pso
from jswarm.training.objective import Task
from jswarm.training.rows import Rows
from jswarm.training.trainers.base import Trainer
from jswarm.training.trainers.ridge import Sums, left_out_error
from jswarm.training.trainers.swarm import Search, SearchState

# The solve holds a few square matrices of this side: 1 GB each.
MOST_FEATURES = 16_384
_BLOCK_BYTES, _BLOCK_ROWS = 2**27, 2048


class _Head(NamedTuple):
    """What a model's output layer reads, and the places of its kernel and bias among the parameters."""

    features: jax.Array
    kernel: int
    bias: int


class _FeatureSearch(Search):
    dropout: Any

    def objective(self, task: Task, variables: Variables, batch: Rows, noise: jax.Array) -> jax.Array:
        return _error(task, variables, batch, noise, self.dropout)


class Readout(Trainer):
    """A step scores each particle's features on one batch; the output layer is solved on all rows at the end."""

    stored_as = "readout"
    swarm: Optimizer | None
    dropout: Any

    def start(self, key: jax.Array, task: Task, variables: Variables, steps: int) -> SearchState | Variables:
        head = _head(task.network.predict, variables, task.data[:1].x)
        if task.frozen[head.kernel] or task.frozen[head.bias]:
            raise ValueError("readout solves the output layer, so that layer cannot be frozen")
        if (width := head.features.shape[1]) > MOST_FEATURES:
            raise ValueError(f"the output layer reads {width:,} features, and readout solves at most {MOST_FEATURES:,}")
        frozen = tuple(flag or place in (head.kernel, head.bias) for place, flag in enumerate(task.frozen))
        if self.swarm is None or all(frozen):
            return variables
        return self._search.start(key, task.replace(frozen=frozen), variables, steps)

    def step(self, key: jax.Array, task: Task, state: SearchState | Variables) -> tuple[Any, Record]:
        if isinstance(state, SearchState):
            return self._search.step(key, task, state)
        loss = _error(task, state, task.batch(key, jnp.int32(0)), key, self.dropout)
        return state, {"loss": loss, "evaluations": jnp.zeros((), jnp.int32)}

    def rescored(self, key: jax.Array, task: Task, state: Any) -> tuple[jax.Array, jax.Array] | None:
        return self._search.rescored(key, task, state) if isinstance(state, SearchState) else None

    def variables(self, key: jax.Array, task: Task, state: SearchState | Variables) -> Variables:
        variables = self._search.variables(key, task, state) if isinstance(state, SearchState) else state
        return self._solved(task, variables, task.batch(key, jnp.int32(0)))

    def finish(self, key: jax.Array, task: Task, variables: Variables) -> Variables:
        return self._solved(task, task.calibrated(variables, key, batches=32), task.data)

    def cost(self, state: SearchState | Variables) -> Any:
        return self._search.cost(state) if isinstance(state, SearchState) else 0

    def cost_range(self, task: Task) -> tuple[int, int]:
        return (1, 1) if self.swarm is None else self._search.cost_range(task)

    @property
    def _search(self) -> Search:
        assert self.swarm is not None
        return _FeatureSearch(swarm=self.swarm, reach=1.0, dropout=self.dropout)

    def _solved(self, task: Task, variables: Variables, rows: Rows) -> Variables:
        block_rows = min(_BLOCK_ROWS, max(1, _BLOCK_BYTES // task.row_bytes))
        # Evenly spaced, as the rows may be in order of class.
        sample = rows[:: -(-len(rows) // min(block_rows, 512))]
        head = _head(task.network.predict, variables, sample.x)
        features = _features(task.network.predict, variables, sample.x)
        shift = features.mean(axis=0, keepdims=True)

        def sums(block: Rows, _: Any) -> Sums:
            shifted = _features(task.network.predict, variables, block.x) - shift
            return Sums.of(shifted, _targets(task, variables, block), block.weights.astype(shift.dtype))

        kernel, bias = rows.sum_blocks(sums, len(rows) if task.mixes_in_evaluation else block_rows).solve(
            shift[0], self.dropout
        )
        if _classifies(task):
            # The outputs estimate 0 or 1. As logits they need a scale, which changes no prediction.
            bias -= 0.5
            outputs, scales = (
                jnp.matmul(features, kernel, precision="highest") + bias[None],
                jnp.geomspace(1, 32, 16, dtype=bias.dtype),
            )
            scale = scales[jax.vmap(lambda scale: cross_entropy(scale * outputs, sample.y).mean())(scales).argmin()]
            kernel, bias = scale * kernel, scale * bias
        leaves, structure = jax.tree.flatten(variables["params"])
        for place, solved in ((head.kernel, kernel), (head.bias, bias)):
            leaves[place] = solved.astype(leaves[place].dtype)
        return {**variables, "params": jax.tree.unflatten(structure, leaves)}


def readout(swarm: Optimizer | None = None, *, dropout: Any = 0.003, search: bool = True) -> Readout:
    """A trainer with no backpropagation, for any model that ends in a dense layer.

    That layer is solved by least squares. The swarm searches the other weights, less any that are `frozen`, for the
    least leave-one-out squared error on a batch; that error is the history's "loss". A validation loss on the way
    is of a layer solved on one batch, so it is higher than the final one.

    Args:
        swarm: By default PSO with 10 particles.
        dropout: The chance of dropping a feature, whose expected effect is the ridge term of the solve.
        search: False leaves the other weights as they start, which is the control; one step is then enough.

    >>> x = jax.random.normal(key, (64, 2))
    >>> fit = jswarm.train(jswarm.MLP((32,), 1), (x, x[:, 0]), key, optimizer=jswarm.readout(search=False), steps=1)
    >>> bool(fit.loss < 0.01)
    True
    """
    if swarm is not None and not isinstance(swarm, Optimizer):
        raise ValueError(f"readout takes a swarm, not {type(swarm).__name__}")
    if not is_traced(dropout) and not 0 < dropout < 1:
        raise ValueError(f"dropout must be above 0 and below 1, not {dropout}")
    return Readout(swarm=(swarm or pso(10)) if search else None, dropout=dropout)


def _error(task: Task, variables: Variables, batch: Rows, noise: jax.Array, dropout: Any) -> jax.Array:
    def forward(variables: Variables, x: Any) -> jax.Array:
        # A particle has no running statistics of its own, so BatchNorm must use the batch's.
        if "batch_stats" in variables:
            return task.network.forward(variables, x, noise)[0]
        return task.network.predict(variables, x)

    features = _features(forward, variables, batch.x)
    return left_out_error(features, _targets(task, variables, batch), batch.shares().astype(features.dtype), dropout)


def _classifies(task: Task) -> bool:
    return task.loss != "mse" if isinstance(task.loss, str) else not jnp.issubdtype(task.data.y.dtype, jnp.floating)


def _targets(task: Task, variables: Variables, rows: Rows) -> jax.Array:
    shape = jax.eval_shape(task.network.predict, variables, rows.x)
    outputs = jnp.zeros(shape.shape, jnp.promote_types(shape.dtype, jnp.float32))
    return class_targets(outputs, rows.y) if _classifies(task) else rows.y.reshape(shape.shape).astype(outputs.dtype)


def _features(forward: Callable[..., Any], variables: Variables, x: Any) -> jax.Array:
    features = laid_out(lambda *args: _head(forward, *args).features, len(jax.tree.leaves(x)[0]))(variables, x)
    return features.astype(jnp.promote_types(features.dtype, jnp.float32))


def _head(forward: Callable[..., Any], variables: Variables, x: Any) -> _Head:
    """Reads `features @ kernel + bias` off the end of the traced model, so that it needs no layer names."""
    leaves = jax.tree.leaves(variables["params"])
    program = inline(trace(lambda params: forward({**variables, "params": params}, x), variables["params"])[0])
    body = program.jaxpr
    makers = {id(result): equation for equation in body.eqns for result in equation.outvars}
    places = {id(variable): place for place, variable in enumerate(body.invars)}

    def source(variable: Any, *through: str) -> Any:
        while id(variable) in makers and makers[id(variable)].primitive.name in ("convert_element_type", *through):
            variable = makers[id(variable)].invars[0]
        return variable

    def operands(variable: Any, primitive: str) -> list[Any]:
        maker = makers.get(id(source(variable)))
        return maker.invars if maker is not None and maker.primitive.name == primitive else [None, None]

    product, bias = operands(body.outvars[0], "add")
    features, kernel = operands(product, "dot_general")
    kernel, bias = source(kernel), source(bias, "reshape", "broadcast_in_dim")
    read = [id(variable) for equation in body.eqns for variable in equation.invars]
    own = all(id(variable) in places and read.count(id(variable)) == 1 for variable in (kernel, bias))
    if not own or len(body.outvars) != 1 or kernel.aval.shape != (*features.aval.shape[1:], *bias.aval.shape):
        raise ValueError("readout needs a model that ends in a dense layer with a bias, and gives one vector a row")
    until_features = program.replace(jaxpr=body.replace(outvars=[features]))
    return _Head(interpret(until_features, leaves)[0], places[id(kernel)], places[id(bias)])
