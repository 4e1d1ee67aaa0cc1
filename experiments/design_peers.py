"""The problems of `experiments.designs`, and the peers' runs on them, which depend on this file alone."""

import functools
import json

import numpy as np
from scipy.optimize import NonlinearConstraint, differential_evolution

from experiments.cache import folder

SEEDS = 11
# Differential evolution's population for each variable, and its crossover: SciPy's own, and two for short budgets.
SETTINGS = [(15, 0.7), (6, 0.9), (3, 0.7)]
MIXED_BUDGETS, MIXED_INSTANCES = (2000, 10_000), (6, 7, 8)

# The constants of Hartmann's function are those in Dixon and Szego (1978).
DEPTHS = np.array([1.0, 1.2, 3.0, 3.2])
STEEPNESS = np.array(
    [[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14], [3, 3.5, 1.7, 10, 17, 8], [17, 8, 0.05, 10, 0.1, 14]]
)
CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


def hartmann(x):
    return -(DEPTHS * np.e ** -(STEEPNESS * (x - CENTRES) ** 2).sum(1)).sum(), []


def vessel(x):
    """The plates are whole sixteenths of an inch thick."""
    shell, head, radius, length = x[0] / 16, x[1] / 16, x[2], x[3]
    cost = 0.6224 * shell * radius * length + 1.7781 * head * radius**2 + shell**2 * (3.1661 * length + 19.84 * radius)
    volume = np.pi * radius**2 * (length + 4 / 3 * radius)
    return cost, [0.0193 * radius - shell, 0.00954 * radius - head, 1_296_000 - volume]


def spring(x):
    wire, coil, turns = x
    shear = (4 * coil**2 - wire * coil) / (12566 * (coil * wire**3 - wire**4)) + 1 / (5108 * wire**2)
    limits = [1 - coil**3 * turns / (71785 * wire**4), shear - 1, 1 - 140.45 * wire / (coil**2 * turns)]
    return (turns + 2) * coil * wire**2, [*limits, (wire + coil) / 1.5 - 1]


def beam(x):
    weld, length, height, width = x
    arm = (length**2 / 4 + ((weld + height) / 2) ** 2) ** 0.5
    polar = 2 * 2**0.5 * weld * length * (length**2 / 12 + ((weld + height) / 2) ** 2)
    direct, twist = 6000 / (2**0.5 * weld * length), 6000 * (14 + length / 2) * arm / polar
    shear = (direct**2 + direct * twist * length / arm + twist**2) ** 0.5
    buckling = 4.013 * 30e6 * height * width**3 / 6 / 14**2 * (1 - height / 28 * (30 / 48) ** 0.5)
    bar = 0.04811 * height * width * (14 + length)
    limits = [shear - 13600, 504000 / (width * height**2) - 30000, weld - width, 0.10471 * weld**2 + bar - 5]
    return 1.10471 * weld**2 * length + bar, [
        *limits,
        0.125 - weld,
        2.1952 / (height**3 * width) - 0.25,
        6000 - buckling,
    ]


# The function, its ranges (those of ints are whole numbers), the budgets, and the best value known.
PROBLEMS = {
    "Hartmann-6": (hartmann, [(0.0, 1.0)] * 6, (200, 600), -3.32237),
    "pressure vessel": (vessel, [(1, 99), (1, 99), (10.0, 200.0), (10.0, 200.0)], (2000, 20_000), 6059.714),
    "spring": (spring, [(0.05, 2.0), (0.25, 1.3), (2.0, 15.0)], (2000, 20_000), 0.0126652),
    "welded beam": (beam, [(0.1, 2.0), (0.1, 10.0), (0.1, 10.0), (0.1, 2.0)], (2000, 20_000), 1.724852),
}


def mixed_suite(instances=MIXED_INSTANCES):
    """COCO's bbob-mixint in 10 dimensions: each problem's error as a function, and its ranges."""
    import cocoex

    for problem in cocoex.Suite("bbob-mixint", f"instances:{instances[0]}-{instances[-1]}", "dimensions:10"):
        ranges = enumerate(zip(problem.lower_bounds.tolist(), problem.upper_bounds.tolist(), strict=True))
        ranges = [
            tuple(map(int, pair)) if place < problem.number_of_integer_variables else pair for place, pair in ranges
        ]
        optimum = problem._best_value
        yield lambda x, problem=problem, optimum=optimum: (problem(x) - optimum, []), ranges


def run_scipy(function, ranges, budgets, seed, size, crossover):
    """The lowest feasible loss within each budget. A point counts once, however often SciPy asks about it."""
    scores = {}

    def scored(x):
        if (point := x.tobytes()) not in scores:
            scores[point] = function(x)
        return scores[point]

    constrained = bool(scored(np.array([low for low, _ in ranges], float))[1])
    scores.clear()
    differential_evolution(
        lambda x: scored(x)[0],
        ranges,
        constraints=NonlinearConstraint(lambda x: scored(x)[1], -np.inf, 0) if constrained else (),
        integrality=[isinstance(low, int) for low, _ in ranges],
        popsize=size,
        recombination=crossover,
        maxiter=budgets[-1] // (size * len(ranges)) + 1,
        tol=1e-14,
        polish=False,
        rng=seed,
    )
    losses = [loss if max(limits, default=0) <= 0 else np.inf for loss, limits in scores.values()]
    return [float(min(losses[:budget])) for budget in budgets]


def kept(compute):
    @functools.wraps(compute)
    def from_file(*names):
        path = folder("designs", "experiments/design_peers.py") / f"{' '.join([compute.__name__, *names])}.json"
        if not path.exists():
            path.write_text(json.dumps(compute(*names)))
        return np.array(json.loads(path.read_text()))

    return from_file


@kept
def scipy_on(name):
    """An array by setting, seed and budget."""
    return [[run_scipy(*PROBLEMS[name][:3], seed, *setting) for seed in range(SEEDS)] for setting in SETTINGS]


@kept
def scipy_on_mixed():
    """An array by setting, problem and budget."""
    return [
        [
            run_scipy(function, ranges, MIXED_BUDGETS, seed, *setting)
            for seed, (function, ranges) in enumerate(mixed_suite())
        ]
        for setting in SETTINGS
    ]


@kept
def tpe_on_hartmann():
    """An array by seed and budget."""
    import optuna

    def objective(trial):
        return hartmann(np.array([trial.suggest_float(f"x{place}", 0, 1) for place in range(6)]))[0]

    def run(seed):
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, multivariate=True))
        study.optimize(objective, n_trials=budgets[-1])
        return [min(trial.value for trial in study.trials[:budget]) for budget in budgets]

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    budgets = PROBLEMS["Hartmann-6"][2]
    return [run(seed) for seed in range(SEEDS)]
