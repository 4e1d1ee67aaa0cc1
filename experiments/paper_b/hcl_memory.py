"""The peak memory of `jswarm fit hcl2000` with all 3,755 classes, on random files in HCL2000's layout."""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from experiments.paper_b.runs import arguments


def main():
    asked = arguments(__doc__, training_writers="700", test_writers="300", steps=None)
    length = ["--epochs", "1"] if asked.steps is None else ["--steps", asked.steps]
    with tempfile.TemporaryDirectory() as root:
        (folder := Path(root) / "hcl2000").mkdir()
        (writer := folder / "writer").write_bytes(np.random.default_rng(0).bytes(512 * 3756))
        for prefix, count in (("xx", asked.training_writers), ("hh", asked.test_writers)):
            for number in range(int(count)):
                (folder / f"{prefix}{number + 1:03}.hcl").symlink_to(writer)
        subprocess.run([sys.executable, "-m", "jswarm", "fit", "hcl2000", "--data-dir", root, *length], check=True)
    peak = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"Peak memory: {peak / 1e9:.2f} GB, or {peak / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
