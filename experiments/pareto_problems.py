"""Ten ZDT, DTLZ and WFG problems on [0, 1]^n, for NumPy or JAX, with no optimum at a bound or at the centre.

As published, ZDT's distance variables are best at 0 and DTLZ's at 0.5, which a swarm finds by hitting a wall or by
averaging. Here each is best at a place of its own, in [0.2, 0.4] or [0.6, 0.8]. WFG's are best at 0.35 already.
"""

from dataclasses import dataclass

import numpy as np

SIZES = {
    "zdt1": (30, 2),
    "zdt2": (30, 2),
    "zdt3": (30, 2),
    "zdt4": (10, 2),
    "zdt6": (10, 2),
    "dtlz1": (7, 3),
    "dtlz2": (12, 3),
    "dtlz7": (22, 3),
    "wfg4": (24, 3),
    "wfg6": (24, 3),
}


@dataclass(frozen=True)
class Shifted:
    name: str
    instance: int = 0

    @property
    def size(self):
        return SIZES[self.name]

    def as_published(self, x):
        """The point of the published problem that has the same losses."""
        xp, (count, objectives) = x.__array_namespace__(), self.size
        if self.name.startswith("wfg"):
            return x * np.arange(2, 2 * count + 1, 2)
        generator, first = np.random.default_rng(self.instance), objectives - 1
        best = 0.5 + generator.choice([-1, 1], count - first) * generator.uniform(0.1, 0.3, count - first)
        offsets = x[..., first:] - best
        moved = {"zdt4": 10 * offsets, "dtlz1": offsets + 0.5, "dtlz2": offsets + 0.5}
        distance = moved.get(self.name, xp.abs(offsets) / np.maximum(best, 1 - best))
        return xp.concatenate([x[..., :first], distance], axis=-1)

    def __call__(self, x):
        xp = x.__array_namespace__()
        family = {"z": _zdt, "d": _dtlz, "w": _wfg}[self.name[0]]
        return xp.stack(family(xp, int(self.name[-1]), x if family is _wfg else self.as_published(x)), axis=-1)


def _zdt(xp, number, x):
    first, rest = x[..., 0], x[..., 1:]
    if number == 4:
        g = 1 + (rest**2 + 10 - 10 * xp.cos(4 * np.pi * rest)).sum(axis=-1)
    else:
        g = 1 + 9 * rest.mean(axis=-1) ** (0.25 if number == 6 else 1)
    if number == 6:
        first = 1 - xp.exp(-4 * first) * xp.sin(6 * np.pi * first) ** 6
    ratio = first / g
    ripple = ratio * xp.sin(10 * np.pi * first) if number == 3 else 0
    return first, g * (1 - (ratio**2 if number in (2, 6) else xp.sqrt(ratio)) - ripple)


def _dtlz(xp, number, x):
    a, b, rest = x[..., 0], x[..., 1], x[..., 2:]
    if number == 1:
        half = (1 + 100 * (1 + (rest - 0.5) ** 2 - xp.cos(20 * np.pi * (rest - 0.5))).sum(axis=-1)) / 2
        return half * a * b, half * a * (1 - b), half * (1 - a)
    if number == 2:
        return [(1 + ((rest - 0.5) ** 2).sum(axis=-1)) * side for side in _sphere(xp, 1 - a, 1 - b)]
    g = 2 + 9 * rest.mean(axis=-1)
    return a, b, 3 * g - sum(f * (1 + xp.sin(3 * np.pi * f)) for f in (a, b))


def _sphere(xp, a, b):
    a, b = a * np.pi / 2, b * np.pi / 2
    return xp.sin(a) * xp.sin(b), xp.sin(a) * xp.cos(b), xp.cos(a)


def _wfg(xp, number, y):
    """With 4 position variables."""
    gap = xp.abs(y - 0.35) / xp.where(y > 0.35, 0.65, 0.35)
    if number == 4:
        y = (1 + xp.cos(122 * np.pi * (0.5 - xp.where(y > 0.35, -gap, gap) / 2)) + 10 * gap**2) / 12
        a, b, distance = y[..., :2].mean(axis=-1), y[..., 2:4].mean(axis=-1), y[..., 4:].mean(axis=-1)
    else:

        def entangled(part):
            count, half = part.shape[-1], -(-part.shape[-1] // 2)
            apart = xp.abs(part[..., :, None] - part[..., None, :]).sum(axis=(-1, -2))
            return (part.sum(axis=-1) + apart) / (half * (1 + 2 * count - 2 * half))

        a, b, distance = entangled(y[..., :2]), entangled(y[..., 2:4]), entangled(gap[..., 4:])
    return [distance + 2 * place * side for place, side in enumerate(_sphere(xp, a, b), start=1)]
