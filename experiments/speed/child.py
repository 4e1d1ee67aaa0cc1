"""Times one contender on one job, in a process of its own, so that its first call and its memory are its own."""

import importlib
import json
import resource
import sys
import time


def timed(call):
    began = time.perf_counter()
    value = float(call())
    return time.perf_counter() - began, value


def measure(call):
    first, value = timed(call)
    # A slow contender has no compilation to speak of, so one more run is enough.
    later = [timed(call)[0]]
    while len(later) < 7 and sum(later) < 2:
        later.append(timed(call)[0])
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"first": first, "seconds": min(later), "megabytes": megabytes, "loss": value}


if __name__ == "__main__":
    module, function, arguments = json.loads(sys.argv[1])
    if isinstance(arguments[0], list):
        from experiments.speed.shapes import Shape

        arguments[0] = Shape(*(tuple(field) if isinstance(field, list) else field for field in arguments[0]))
    made = getattr(importlib.import_module(f"experiments.speed.{module}"), function)(*arguments)
    print(json.dumps(measure(made) if callable(made) else made))
