"""Other readings of the paper's setting on Wisconsin: does any give its 9, 7 and 6 units?"""

from dataclasses import replace

import jswarm
from experiments.paper_a.setting import PAPER, PROBLEMS, run_loop, saved, show
from experiments.paper_a.table import TRAINERS

OURS = PROBLEMS["Wisconsin"]
READINGS = {
    "ours": OURS,
    "350 training rows": replace(OURS, training_rows=350),
    "complete rows only": replace(OURS, complete_only=True),
    "inputs in [0, 1]": replace(OURS, unit_range=True),
    "all three": replace(OURS, training_rows=350, complete_only=True, unit_range=True),
}


def run(key, reading, method, e1):
    return run_loop(key, READINGS[reading], TRAINERS[method], cut_below=e1)[1]


def main(splits, _):
    grid = [
        {"reading": list(READINGS)[1:4], "method": "SMPSO-CPA", "e1": PAPER.cut_below},
        {"reading": "all three", "method": list(TRAINERS), "e1": PAPER.cut_below},
        {"reading": "350 training rows", "method": list(TRAINERS)[1:], "e1": PAPER.cut_below},
        {"reading": "ours", "method": list(TRAINERS), "e1": [1e-3, 2e-3, 5e-3]},
        {"reading": "350 training rows", "method": list(TRAINERS), "e1": 1e-3},
    ]
    runs = saved(jswarm.sweep, "readings", run, splits, grid)
    show("Wisconsin under other readings", jswarm.summarize(runs, ["units", "accuracy", "reached_e1"]))
