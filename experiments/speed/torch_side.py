"""The PyTorch peers, which run in an environment of their own."""

import torch

from experiments.speed.shapes import PARTICLES, STEPS, C, W


def minimize_evox(size, compiled=False):
    from evox.algorithms import PSO
    from evox.core import Problem
    from evox.core import compile as compile_step
    from evox.workflows import StdWorkflow

    class Sphere(Problem):
        def evaluate(self, pop):
            return (pop**2).sum(dim=1)

    box = torch.full((size,), 5.0)
    workflow = StdWorkflow(PSO(PARTICLES, -box, box, W, C, C), Sphere())
    workflow.init_step()
    step = compile_step(workflow.step) if compiled else workflow.step

    @torch.no_grad()
    def run():
        for _ in range(STEPS[size]):
            step()
        return workflow.algorithm.global_best_fit

    return run


def minimize_evox_compiled(size):
    return minimize_evox(size, compiled=True)


def prune_torch(width):
    import copy

    import torch_pruning as tp
    from torch.nn import Linear, ReLU, Sequential

    original = Sequential(Linear(784, width), ReLU(), Linear(width, width // 3), ReLU(), Linear(width // 3, 10))
    x = torch.randn(2000, 784)

    def run():
        model, importance = copy.deepcopy(original), tp.importance.GroupMagnitudeImportance()
        tp.pruner.BasePruner(model, x[:1], importance, pruning_ratio=0.75, ignored_layers=[model[-1]]).step()
        with torch.no_grad():
            wanted = original(x)
            return (model(x) - wanted).norm() / (wanted - wanted.mean(dim=0)).norm()

    return run
