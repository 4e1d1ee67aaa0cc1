"""A user's model, variables and inputs, checked and analysed for `prune`."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np

from jswarm.core.trees import is_traced
from jswarm.models.network import Keywords, Network, Variables, unpack
from jswarm.pruning import batches
from jswarm.pruning.attention import Pairing, find_pairings
from jswarm.pruning.batches import Bucket, length, row_size, take
from jswarm.pruning.copies import Copies, find_copies
from jswarm.pruning.flow import Flow, Leaves, by_path, with_leaves
from jswarm.pruning.moments import Sample
from jswarm.pruning.outputs import Spread
from jswarm.pruning.pieces import Computation, Pieces
from jswarm.pruning.products import find_products, needed_steps
from jswarm.pruning.sensitivity import Track, quietly
from jswarm.pruning.stacks import Stacks
from jswarm.pruning.structure import Structure, structure_of

MEMORY = 2**31
_HELD_SHARE = 0.2
_FEWEST_HELD = 8  # outputs; each position of a sequence or an image gives one


@dataclasses.dataclass(frozen=True)
class Subject:
    """`leaves` are the `variables` by path, with stacks taken apart. `given` are still on the user's devices."""

    network: Network
    given: Variables
    variables: Variables
    leaves: Leaves
    stacks: Stacks
    structure: Structure
    computation: Computation
    pairings: Mapping[int, Sequence[Pairing]]
    copies: Mapping[int, Copies]
    buckets: Sequence[Bucket]
    fewest: int  # rows for a refit and an honest error
    seen: int  # rows of x, with copies and those that were not kept
    track: Track = quietly

    @classmethod
    def of(
        cls, model: Any, variables: Any, x: Any, eval_kwargs: Keywords | None = None, memory: float = MEMORY
    ) -> "Subject":
        variables, x = (None, variables) if x is None else (variables, x)
        trained = unpack(model, variables, eval_kwargs=eval_kwargs)
        if trained.variables is None or x is None:
            raise ValueError(
                "prune needs a model, its variables and inputs: prune(model, variables, x) or prune(fit, x)"
            )
        network, given = trained.network, trained.network.collections(trained.variables)
        variables, stream = _checked(given), batches.read(x)
        first = next(stream)
        example = take(first, np.arange(2) % length(first))

        def predict(leaves: Leaves, x: Any) -> Any:
            return network.predict(with_leaves(variables, leaves), x)

        try:
            stacks = Stacks.of(Flow(predict, by_path(variables), example))
        except (flax.errors.FlaxError, TypeError, AttributeError) as error:
            shapes = jax.tree.map(lambda leaf: str(leaf.shape[1:]), example)
            raise ValueError(
                f"the model does not run on x (inputs without labels; a row here is {shapes}): {error}"
            ) from error
        leaves = jax.device_put(stacks.apart(by_path(variables)))
        computation = Computation(stacks.unrolled(predict), leaves)
        flow = Flow(computation.function, leaves, example) if stacks.lengths else stacks.flow
        steps = needed_steps(flow)
        pairings = list(find_pairings(steps, find_products(steps)))
        scores = [pairing.step for pairing in pairings if not pairing.second.reads]
        structure, index = structure_of(network, flow, scores, stacks.families(flow))

        carried, backward = (size / row_size(example) for size in Pieces(flow).bytes_for_a_row())
        counts: list[int] = []
        counted = (counts.append(length(batch)) or batch for batch in itertools.chain([first], stream))  # type: ignore[func-returns-value]
        rows = batches.sample(counted, memory / (2 * carried + 16))
        positions = min(math.prod(value.shape[1:-1]) for value in flow.outputs)
        least, total = -(-_FEWEST_HELD // max(positions, 1)), sum(map(length, rows))
        held = max(round(_HELD_SHARE * total), least) if total >= 2 * least else 0
        return cls(
            network=network,
            given=given,
            variables=variables,
            leaves=leaves,
            stacks=stacks,
            structure=structure,
            computation=computation,
            pairings={group: own for atom, group in index.items() if (own := [p for p in pairings if p.atom is atom])},
            copies=find_copies(flow, index),
            buckets=batches.buckets(rows, held, lambda batch: backward * row_size(batch)),
            fewest=2 * least,
            seen=sum(counts),
        )

    @property
    def rows(self) -> int:
        return sum(length(bucket.rows) for bucket in self.buckets)

    @functools.cached_property
    def spread(self) -> Spread:
        return Spread.of(self.network, self.variables, self.buckets, self.track)

    @functools.cached_property
    def _shuffled(self) -> list[Bucket]:
        """In an order that follows from the outputs, so that neither sorting nor padding changes which are held out."""
        orders = [
            keys.argsort(stable=True)[np.random.default_rng(0).permutation(len(keys))] for keys in self.spread.keys
        ]
        return [
            dataclasses.replace(each, rows=take(each.rows, order))
            for each, order in zip(self.buckets, orders, strict=True)
        ]

    @functools.cached_property
    def held_out(self) -> list[Bucket]:
        """The rows that no refit sees; all rows if there are too few for one."""
        return [bucket.part(held=True) for bucket in self._shuffled] if self.rows >= self.fewest else self._shuffled

    @functools.cached_property
    def fitted(self) -> Sample:
        if self.rows < self.fewest:
            raise ValueError(
                f"x has {self.rows} distinct rows, and prune needs {self.fewest} to refit on some and to measure its "
                "error on the others. Give more, or use criterion='magnitude' with compensate=False, which needs none"
            )
        rows = [batch for bucket in self._shuffled for batch in bucket.part(held=False).whole_batches()]
        return Sample(self.computation, rows, np)


def _checked(variables: Variables) -> Variables:
    """The variables on one device."""
    if is_traced(variables):
        raise ValueError("prune cannot be traced, as shapes depend on the data; under jit use prune_path")
    for path, leaf in by_path(variables).items():
        if not isinstance(leaf, jax.Array | np.ndarray | np.number | float | int):
            raise ValueError(f"variables must be arrays, and {path} is a {type(leaf).__name__}")
        if jax.dtypes.issubdtype(jnp.result_type(leaf), np.floating) and np.isnan(np.asarray(leaf)).any():
            raise ValueError(f"{path} holds NaN, so the model cannot be pruned")
    return jax.device_put(
        jax.tree.map(lambda leaf: np.asarray(leaf) if getattr(leaf, "committed", False) else leaf, variables)
    )
