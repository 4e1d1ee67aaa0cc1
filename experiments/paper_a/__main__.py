"""python -m experiments.paper_a [table] [rivals] [ablations] [readings] [tuning]. Run it again to resume."""

import argparse
import importlib

from experiments.paper_a.setting import PROBLEMS

SPLITS = {"table": 100, "rivals": 50, "ablations": 80, "readings": 24, "tuning": 20}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", choices=list(SPLITS), help="by default, all but tuning")
parser.add_argument("--splits", type=int, help=f"by default {SPLITS}")
parser.add_argument("--data", choices=list(PROBLEMS), default="Iris", help="for the rivals and the ablations")
options = parser.parse_args()
for part in options.parts or ["table", "rivals", "ablations", "readings"]:
    importlib.import_module(f"experiments.paper_a.{part}").main(options.splits or SPLITS[part], options.data)
