"""Writes docs/api.md from the docstrings of jswarm's public names: `./run python docs/build_api.py`."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jswarm

TITLES = {
    "swarm": "Swarms",
    "models": "Models",
    "training": "Training",
    "pruning": "Pruning",
    "sweeps": "Sweeps",
    "data": "Data",
    "fitting": "Estimators and benchmarks",
    "artifacts": "Files",
    "plots": "Pictures",
    "backend": "Devices",
}
SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Yields):\n((?:(?: .*)?\n)+)", re.MULTILINE)
ENTRY = re.compile(r"^(\*{0,2}\w[\w, ]*): ", re.MULTILINE)
EXAMPLE = re.compile(r"^>>> .*\n(?:.+\n)*", re.MULTILINE)
# Flax adds these to every module.
HIDDEN = {"self", "parent"}


class Shown(str):
    """A default that prints as this text."""

    def __repr__(self) -> str:
        return str(self)


def signature(name: str, target: Any) -> str:
    """The call without its types, which the docstring says better, and without addresses in defaults."""
    whole = inspect.signature(target)
    hidden = HIDDEN | ({"name"} if "parent" in whole.parameters else set())
    parameters = [
        parameter.replace(annotation=parameter.empty, default=default_of(parameter.default))
        for parameter in whole.parameters.values()
        if parameter.name not in hidden
    ]
    call = f"{name}{inspect.Signature(parameters)}"
    return "\n".join(textwrap.wrap(call, 110, subsequent_indent="    ", break_on_hyphens=False))


def default_of(value: Any) -> Any:
    if value is not inspect.Parameter.empty and (" at 0x" in repr(value) or dataclasses.is_dataclass(value)):
        return Shown(getattr(value, "__name__", "..."))
    return value


def section(match: re.Match[str]) -> str:
    title, body = match[1], textwrap.dedent(match[2]).strip()
    if title in ("Args", "Attributes"):
        return f"{title}:\n\n" + ENTRY.sub(r"- `\1`: ", body) + "\n\n"
    return f"{title}: {body}\n\n"


def prose(target: Any) -> str:
    text = SECTION.sub(section, inspect.cleandoc(target.__doc__ or "") + "\n")
    return EXAMPLE.sub(lambda match: f"```pycon\n{match[0]}```\n", text).strip()


def members(owner: type) -> Iterator[str]:
    for name, member in vars(owner).items():
        if name.startswith("_") or name in getattr(owner, "__dataclass_fields__", {}):
            continue
        member = getattr(owner, name)
        if isinstance(member, property) and member.__doc__:
            yield f"**`.{name}`** {prose(member)}"
        elif inspect.isroutine(member) and member.__doc__ and member.__module__.startswith("jswarm"):
            yield f"**`{' '.join(signature(f'.{name}', member).split())}`** {prose(member)}"


def page() -> str:
    names = {package: [] for package in TITLES}
    for name in sorted(jswarm.__all__, key=str.lower):
        names[getattr(jswarm, name).__module__.split(".")[1]].append(name)
    parts = ["# API reference", "Built from the docstrings by `./run python docs/build_api.py`."]
    links = {package: ", ".join(f"[`{name}`](#jswarm{name.lower()})" for name in names[package]) for package in names}
    parts.append("\n".join(f"- **{title}:** {links[package]}" for package, title in TITLES.items()))
    for package, title in TITLES.items():
        parts.append(f"## {title}")
        for name in names[package]:
            target = getattr(jswarm, name)
            parts += [f"### jswarm.{name}", f"```py\n{signature(name, target)}\n```", prose(target)]
            parts += members(target) if inspect.isclass(target) else []
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page())
