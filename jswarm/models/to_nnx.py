"""A trained or pruned model as an NNX module, for a training loop of the user's own."""

import re
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx
from flax.core import meta
from flax.traverse_util import flatten_dict, unflatten_dict

from jswarm.models.network import Network, Trained, unpack
from jswarm.models.nnx import NNXModel

_KINDS: dict[str, type[nnx.Variable]] = {"params": nnx.Param, "batch_stats": nnx.BatchStat}


def to_nnx(model: Any, variables: Any = None, *, seed: int = 0) -> nnx.Module:
    """A Flax model with its weights as an NNX module in evaluation mode, which `nnx.Optimizer` can train.

    An NNX module that was not pruned comes back as its own class. Any other comes back as a module that has its
    arrays at the same paths, as `module.hidden.kernel`, and runs the original code on them when it is called.

    Args:
        model: What `train`, `prune`, `train_and_prune` or `load` returned, or a model with `variables`.
        seed: Starts the random stream that such a module uses after `.train()`, as for dropout.

    >>> mlp = jswarm.MLP(hidden=(3,))
    >>> jswarm.to_nnx(mlp, mlp.init(key, jnp.ones((1, 2)))).Dense_0.kernel.shape
    (2, 3)
    """
    trained = unpack(model, variables)
    network = trained.network
    if network.is_function or trained.variables is None:
        raise ValueError("to_nnx needs a Flax model with its variables")
    if isinstance(network.model, NNXModel) and not (network.train_kwargs or network.eval_kwargs):
        module = network.model.module(trained.variables)
        module.eval()
        return module
    return NetworkModule(network, flatten_dict(meta.unbox(network.collections(trained.variables))), seed)


class NetworkModule(nnx.Module):
    """Holds a network's arrays, given by their paths, as NNX variables."""

    def __init__(self, network: Network, arrays: Mapping[tuple[str, ...], jax.Array], seed: int) -> None:
        held = {path[1:]: _KINDS.get(path[0], nnx.Variable)(array) for path, array in arrays.items()}
        if len(held) < len(arrays):
            raise ValueError("two of the model's collections hold arrays of the same name, which one module cannot")
        for name, part in unflatten_dict(held).items():
            setattr(self, name, _container(part))
        self._network, self._paths = nnx.static(network), nnx.static(tuple(arrays))
        self._stream = nnx.Rngs(seed)
        # `train()` and `eval()` set this.
        self.deterministic = True

    @property
    def trained(self) -> Trained:
        """The model with its weights as they are now, which is what jswarm's functions take of this module."""
        arrays = {path: self._at(path).get_value() for path in self._paths}
        return Trained(network=self._network, variables=unflatten_dict(arrays))

    def __call__(self, x: Any, **kwargs: Any) -> Any:
        network, variables = Network.of(self._network, kwargs, kwargs), self.trained.variables
        if self.deterministic:
            return network.predict(variables, x)
        outputs, after = network.forward(variables, x, self._stream())
        for path, array in flatten_dict(after).items():
            if path[0] != "params":
                self._at(path).set_value(array)
        return outputs

    def _at(self, path: tuple[str, ...]) -> Any:
        part = getattr(self, path[1])
        for name in path[2:]:
            part = part[int(name) if isinstance(part, nnx.List) else name]
        return part


def _container(part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    if all(re.fullmatch(r"0|[1-9]\d{0,3}", name) for name in part):
        # A place with no weights, such as an activation's, holds None.
        return nnx.List(_container(part.get(str(place))) for place in range(max(map(int, part)) + 1))
    return nnx.Dict({name: _container(each) for name, each in part.items()})
