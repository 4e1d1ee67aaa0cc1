"""NNX modules behind linen's `init` and `apply`, so that the rest of the library sees one kind of model."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import jax
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from jswarm.models.switches import TRAINING_SWITCHES

type Collections = dict[str, Any]


class NNXModel:
    """A snapshot of an NNX module, which is never changed. Its variables are plain nested dicts.

    The collections are "params", "batch_stats" and, for anything else, "state". Random streams are not variables:
    they start from the key that `apply` is given.
    """

    def __init__(self, module: nnx.Module) -> None:
        self._graph, state = nnx.split(nnx.clone(module))
        self._state = dict(nnx.to_flat_state(state))
        self._accepted = frozenset(inspect.signature(module).parameters)  # type: ignore[arg-type]
        self.module_class = type(module)

    def variables(self, state: nnx.State | None = None) -> Collections:
        """The module's own weights, with those of `state` in their place if it is given."""
        entries = {**self._state, **({} if state is None else dict(nnx.to_flat_state(state)))}
        return unflatten_dict({name: _array(entries[path]) for path, name in self._names().items()})

    def module(self, variables: Collections) -> Any:
        """A new NNX module that holds `variables`."""
        given, entries = flatten_dict(dict(variables)), dict(self._state)
        for path, name in self._names().items():
            if name not in given:
                raise ValueError(f"the variables have no entry {'/'.join(name)}")
            entry = entries[path]
            entries[path] = entry.replace(given[name]) if isinstance(entry, nnx.Variable) else given[name]
        return nnx.merge(self._graph, nnx.from_flat_state(entries), copy=True)

    def init(self, rngs: Any, *args: Any, **kwargs: Any) -> Collections:
        """The module's own weights: an NNX module draws them when it is built."""
        return self.variables()

    def apply(
        self,
        variables: Collections,
        *args: Any,
        train: bool = False,
        rngs: Mapping[str, jax.Array] | None = None,
        mutable: Collection[str] | str | bool = False,
        **kwargs: Any,
    ) -> Any:
        """The outputs, and with `mutable` those collections afterwards. `train` sets dropout and BatchNorm."""
        module = self.module(variables)
        module.train() if train else module.eval()
        switches = {name: value == train for name, value in TRAINING_SWITCHES.items() if name in self._accepted}
        key = (rngs or {}).get("dropout")
        if key is not None:
            streams = [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngKey)]
            for number, stream in enumerate(streams, 1):
                stream.set_value(jax.random.split(jax.random.fold_in(key, number), stream.shape))
        if "rngs" in self._accepted:
            kwargs["rngs"] = nnx.Rngs(0 if key is None else jax.random.fold_in(key, 0))
        outputs = module(*args, **{**switches, **kwargs})
        if mutable is False:
            return outputs
        after = self.variables(nnx.state(module))
        names = after if mutable is True else [mutable] if isinstance(mutable, str) else mutable
        return outputs, {name: after[name] for name in names if name in after}

    def __call__(self, variables: Collections, *args: Any, train: bool = False, **kwargs: Any) -> Any:
        return self.apply(variables, *args, train=train, **kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NNXModel) and (self._graph, self._identities()) == (other._graph, other._identities())

    def __hash__(self) -> int:
        return hash((self.module_class, self._identities()))

    def __repr__(self) -> str:
        return f"NNXModel({self.module_class.__name__})"

    def _identities(self) -> tuple[int, ...]:
        # A compiled `init` holds the weights as constants, so snapshots of different weights must differ.
        return tuple(map(id, jax.tree.leaves(list(self._state.values()))))

    def _names(self) -> dict[Any, tuple[str, ...]]:
        def collection(entry: Any) -> str:
            kinds = {"params": nnx.Param, "batch_stats": nnx.BatchStat}
            return next((name for name, kind in kinds.items() if isinstance(entry, kind)), "state")

        held = {path: entry for path, entry in self._state.items() if not isinstance(entry, nnx.RngState)}
        return {path: (collection(entry), *map(str, path)) for path, entry in held.items()}


def _array(entry: Any) -> Any:
    return entry.get_raw_value() if isinstance(entry, nnx.Variable) else entry
