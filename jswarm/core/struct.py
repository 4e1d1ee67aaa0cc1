"""Frozen dataclasses that are pytrees."""

import dataclasses
from typing import Any, ClassVar, Self, dataclass_transform

import jax


def static(default: Any = dataclasses.MISSING) -> Any:
    """A field that is part of the compiled program rather than an input to it."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Struct:
    """Subclasses are frozen, keyword-only dataclasses and pytrees.

    A field is static if it is declared so, or while it holds text, a flag or a plain function. One field can
    therefore take a number (traced) or a name (static). `__post_init__` runs on construction and on `replace`
    only, so it may validate: JAX also rebuilds pytrees around tracers and placeholders.
    """

    # What a checkpoint calls this kind of optimiser or trainer, whatever the class is named.
    stored_as: ClassVar[str] = ""
    _declared_static: ClassVar[dict[str, bool]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(cls, frozen=True, kw_only=True, eq=False)  # type: ignore[call-overload]
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        cls._declared_static = {field.name: field.metadata.get("static", False) for field in fields}
        jax.tree_util.register_pytree_with_keys(cls, _flatten_with_keys, cls._unflatten, _flatten)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        if unknown := changes.keys() - self._declared_static.keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)!r}")
        changed = self._assemble({**self.__dict__, **changes})
        changed.__post_init__()
        return changed

    def __post_init__(self) -> None:
        pass

    @classmethod
    def _assemble(cls, values: dict[str, Any]) -> Self:
        struct = object.__new__(cls)
        struct.__dict__.update(values)
        return struct

    @classmethod
    def _unflatten(cls, fixed: Any, children: Any) -> Self:
        names, statics = fixed
        return cls._assemble(dict([*zip(names, children, strict=True), *statics]))


def _flatten(struct: Struct) -> tuple[list[Any], Any]:
    names, children, statics = [], [], []
    for name, declared in struct._declared_static.items():
        value = struct.__dict__[name]
        is_function = callable(value) and jax.tree_util.all_leaves([value])
        if declared or is_function or isinstance(value, str | bool):
            statics.append((name, value))
        else:
            names.append(name)
            children.append(value)
    return children, (tuple(names), tuple(statics))


def _flatten_with_keys(struct: Struct) -> tuple[list[Any], Any]:
    children, fixed = _flatten(struct)
    return list(zip(map(jax.tree_util.GetAttrKey, fixed[0]), children, strict=True)), fixed
