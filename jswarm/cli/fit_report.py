"""What `jswarm fit` prints when it is done."""

from typing import Any

_METRIC_NAMES = {"accuracy": "accuracy", "balanced_accuracy": "balanced accuracy", "f1": "F1", "r2": "R^2"}
_TRAINER_NAMES = {"smpso": "SMPSO", "pso": "PSO", "hybrid": "hybrid (a swarm with gradient steps)"}


def describe_table_scores(summary: dict[str, Any]) -> list[str]:
    """The summary of a fit as aligned lines."""
    metric = _METRIC_NAMES[summary["metric"]]
    if "positive_class" in summary:
        metric += f" of {summary['positive_class']!r}"
    form = ".1%" if "accuracy" in summary["metric"] else ".3f"
    low, high = summary["interval"]
    splits = f"{summary['seeds']} split{'s' * (summary['seeds'] != 1)}, {summary['test_share']:.0%} held out"
    preset = ", paper setting" if summary["preset"] == "paper" else ""
    rows = {
        f"Held-out {metric}": f"{summary['score']:{form}}  (95% interval {low:{form}} to {high:{form}}; {splits})",
        "Linear model": f"{summary['linear_score']:{form}}  (same splits)",
        "Hidden units": f"{summary['hidden_before']} -> {round(summary['hidden'], 1):g}",
        "Parameters": f"{summary['parameters_before']:,} -> {summary['parameters']:,.0f}",
        "Trainer": _TRAINER_NAMES.get(summary["trainer"], summary["trainer"]) + preset,
    }
    if saved := summary.get("saved"):
        units = f"{saved['hidden']} hidden unit{'s' * (saved['hidden'] != 1)}"
        rows["Saved model"] = f"{units}, {saved['parameters']:,} parameters, fitted on all rows"
    rows["Time"] = f"{summary['seconds']:.1f} s"
    width = max(map(len, rows))
    return [f"{name:<{width}}  {value}" for name, value in rows.items()]


def describe_image_scores(summary: dict[str, Any]) -> list[str]:
    """The summary of a fit on images."""

    def size(part: dict[str, Any]) -> str:
        return f"{part['parameters']:,.0f} parameters, {part['multiply_adds']:,.0f} multiply-adds"

    (low, high), scores = summary["interval"], summary["scores"]
    lines = [f"Accuracy {summary['score']:.2%} on {summary['test_rows']:,} test images (95%: {low:.2%} to {high:.2%})"]
    if len(scores) > 1:
        lines.append(f"That is the mean of {len(scores)} runs, from {min(scores):.2%} to {max(scores):.2%}")
    lines.append(f"PD-CNN, {summary['trainer']} trainer: {size(summary)}; {summary['seconds']:.0f} s")
    if before := summary.get("before_pruning"):
        lines.append(f"Before pruning: {before['score']:.2%}, {size(before)}")
    return lines
