"""Settings to compare for the baselines and the gradient-free methods, in short runs scored on validation images."""

import jswarm
from experiments.paper_b import baselines, peers
from experiments.paper_b.runs import arguments, by_recipe, changed, kept, load, summary
from jswarm.training.image_recipe import restless_swarm

STEPS, IMAGES_SEEN = 200, 12_000


def candidates():
    recipe = jswarm.image_recipe(10_000, 10, trainer="swarm", steps=STEPS)
    for speed, social in [(0.1, 4.0), (0.25, 4.0)]:
        swarm = restless_swarm(STEPS, speed, social)
        yield f"swarm speed={speed} social={social}", by_recipe(changed(recipe, optimizer=swarm))
    for inertia, one_batch in [(0.75, False), (0.75, True)]:
        yield (
            f"evosax PSO inertia={inertia} one_batch={one_batch}",
            peers.evosax_pso(recipe, inertia, one_batch=one_batch),
        )
    for rate in (0.02, 0.06):
        yield f"evosax ES rate={rate}", peers.evosax_es(recipe, rate)
    for rate in (0.05, 0.15, 0.4):
        yield f"MLP-CNN rate={rate}", baselines.mlp_cnn(10, IMAGES_SEEN, rate)
    for rate, prototypes in [(0.003, 100), (0.01, 100), (0.01, 300)]:
        yield f"WCNN rate={rate} prototypes={prototypes}", baselines.wcnn(10, IMAGES_SEEN, rate, prototypes)
    for cost in (0.003, 0.02, 0.1):
        yield f"SVM-ELM cost={cost}", baselines.svm_elm(cost)


def main():
    arguments(__doc__)
    x, y = load("mnist").train
    parts = (x[:10_000], y[:10_000]), (x[50_000:53_000], y[50_000:53_000])
    records = [kept("tune", name, 0, lambda method=method: method(*parts, 0)) for name, method in candidates()]
    print(jswarm.to_markdown(summary(records)[["method", "mean", "CPU s"]]))


if __name__ == "__main__":
    main()
