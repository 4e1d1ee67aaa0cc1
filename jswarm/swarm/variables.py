"""Variables with a range and a kind, as leaves of a starting point."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.core.struct import Struct, static
from jswarm.core.tracing import Keyed
from jswarm.core.trees import is_traced
from jswarm.swarm.bounds import inward

# A traced loss is compiled once for each combination of choices that are not numbers.
_MOST_COMBINATIONS = 256


class Variable(Struct):
    """A real or an integer between `low` and `high`. `coded` is its value as it is searched."""

    coded: Any
    low: float = static()
    high: float = static()

    def walls(self) -> tuple[np.ndarray, np.ndarray]:
        return inward(self.low, self.high)

    def decoded(self) -> Any:
        """What the loss sees."""
        return self.coded

    def code_of(self, value: Any) -> Any:
        return value


class Logarithmic(Variable):
    def walls(self) -> tuple[np.ndarray, np.ndarray]:
        return inward(math.log(self.low), math.log(self.high))

    def decoded(self) -> jax.Array:
        return jnp.clip(jnp.exp(self.coded), *super().walls())

    def code_of(self, value: Any) -> jax.Array:
        return jnp.log(value)


class Choice(Variable):
    """One of `options`. Unless they are numbers, no array can hold it, so under `jit` it stays a `Choice`."""

    keyed: Keyed = static()

    @property
    def options(self) -> tuple[Any, ...]:
        return self.keyed.value

    @property
    def index(self) -> Any:
        return self.coded

    def decoded(self) -> Any:
        kinds = {np.dtype(type(option)).kind for option in self.options if isinstance(option, int | float | np.number)}
        numbers = all(isinstance(option, int | float | np.number) for option in self.options)
        return jnp.asarray(self.options)[self.coded] if numbers and len(kinds) == 1 else self

    def code_of(self, value: Any) -> Any:
        return value.coded if isinstance(value, Choice) else jnp.argmax(jnp.asarray(self.options) == value)


def real(
    low: float, high: float, *, log: bool = False, start: Any = None, shape: int | tuple[int, ...] = ()
) -> Variable:
    """A real number in [low, high], or an array of them. With `log`, each decade gets as much of the search.

    It starts at `start`, or else in the middle.

    >>> space = {"rate": jswarm.real(1e-6, 1.0, log=True)}
    >>> print(f"{jswarm.pso().init(key, space).params['rate']:.0e}")
    1e-03
    """
    _check_range(low, high, start)
    if not log:
        return Variable(coded=np.full(shape, low / 2 + high / 2 if start is None else start, float), low=low, high=high)
    if low <= 0:
        raise ValueError(f"log=True needs a range above 0, not one from {low}")
    coded = np.log([low, high]).mean() if start is None else np.log(start)
    return Logarithmic(coded=np.full(shape, coded, float), low=low, high=high)


def integer(low: int, high: int, *, start: Any = None, shape: int | tuple[int, ...] = ()) -> Variable:
    """A whole number from `low` to `high`, both included, or an array of them.

    >>> print(jswarm.pso().init(key, jswarm.integer(1, 9)).params)
    5
    """
    _check_range(low, high, start)
    if np.any(np.hstack([low, high, low if start is None else np.ravel(start)]) % 1):
        raise ValueError(f"integer takes whole numbers, not {low}, {high} and {start}")
    return Variable(coded=np.full(shape, (low + high) // 2 if start is None else start, int), low=low, high=high)


def choice(options: Iterable[Any], *, start: int = 0) -> Choice:
    """One of `options`, which can be any objects. It starts at the one whose index is `start`.

    Options that are alike are best listed side by side.

    >>> jswarm.pso().init(key, jswarm.choice(["relu", "tanh"])).params
    'relu'
    """
    if isinstance(options, str | set | frozenset) or not (options := tuple(options)):
        raise ValueError(f"choice takes a list with at least one option, not {options!r}")
    if start not in range(len(options)):
        raise ValueError(f"start must be the index of one of the {len(options)} options, not {start!r}")
    # 1, 1.0 and True are equal, and yet different options.
    keyed = Keyed((tuple(map(type, options)), Keyed.of(options).key), options)
    return Choice(coded=np.asarray(start), low=0, high=len(options) - 1, keyed=keyed)


def _check_range(low: Any, high: Any, start: Any) -> None:
    if not all(isinstance(end, int | float | np.number) and math.isfinite(end) for end in (low, high)) or low > high:
        raise ValueError(f"a variable needs two finite numbers with low <= high, not {low!r} and {high!r}")
    if start is not None and not np.all((low <= np.asarray(start)) & (np.asarray(start) <= high)):
        raise ValueError(f"start={start} is outside the range from {low} to {high}")


def is_variable(node: Any) -> bool:
    return isinstance(node, Variable)


def _changed(change: Callable[[Any], Any], params: Any) -> Any:
    return jax.tree.map(lambda node: change(node) if is_variable(node) else node, params, is_leaf=is_variable)


def coded(params: Any) -> Any:
    """`params` with a plain array, as it is searched, in place of each variable."""
    return _changed(lambda variable: variable.coded, params)


def decoded(params: Any) -> Any:
    return _changed(lambda variable: variable.decoded(), params)


def with_options(params: Any) -> Any:
    """Decoded `params` with the option in place of each `Choice`, or an array of them, unless it is traced."""

    def option(choice: Choice) -> Any:
        return choice if is_traced(choice) else np.fromiter(choice.options, object)[np.asarray(choice.index)]

    return _changed(option, params)


def called_with_options(function: Callable[[Any], Any], params: Any) -> Any:
    """`function` of decoded `params`, as a branch for each option of each `Choice`."""
    leaves, structure = jax.tree.flatten(params, is_leaf=is_variable)
    places = [place for place, leaf in enumerate(leaves) if is_variable(leaf)]
    if (count := math.prod(len(leaves[place].options) for place in places)) > _MOST_COMBINATIONS:
        raise ValueError(
            f"the loss would be compiled for {count:,} combinations of choices: call it in Python, with workers=1"
        )

    def branch(leaves: list[Any], places: list[int]) -> Any:
        if not places:
            return function(jax.tree.unflatten(structure, leaves))
        place, *rest = places
        picked = ([*leaves[:place], option, *leaves[place + 1 :]] for option in leaves[place].options)
        return jax.lax.switch(leaves[place].index, [functools.partial(branch, some, rest) for some in picked])

    return branch(leaves, places)
