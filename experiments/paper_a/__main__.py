"""python -m experiments.paper_a [table] [rivals] [ablations] [tuning]. Run it again to resume."""

import argparse
import importlib

PARTS = ("table", "rivals", "ablations", "tuning")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", choices=PARTS, help="by default, all but tuning")
parser.add_argument("--splits", type=int, default=100, help="for Table 1")
parser.add_argument("--iris-splits", type=int, default=50, help="for the rivals and the ablations")
parser.add_argument("--wisconsin-splits", type=int, default=15, help="for the rivals")
options = parser.parse_args()
splits = {"table": options.splits, "Iris": options.iris_splits, "Wisconsin": options.wisconsin_splits}
for part in options.parts or PARTS[:-1]:
    importlib.import_module(f"experiments.paper_a.{part}").main(splits)
