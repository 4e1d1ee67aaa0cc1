"""How a run is compiled on each kind of device."""

from jswarm.backend.device import tuned_for_accelerator, tuned_for_cpu
from jswarm.core.compiling import Options
from jswarm.core.driver import Tuning

# XLA uses half of each AVX-512 register unless told. Elsewhere this changes nothing.
FULL_VECTORS: Options = (("xla_cpu_prefer_vector_width", 512),)
# XLA shares even a loop of a few microseconds among its threads, and the hand-over then costs more than the loop.
ONE_THREAD: Options = (*FULL_VECTORS, ("xla_disable_hlo_passes", "cpu-parallel-task-assigner"))
# YNNPACK makes aligned allocations at every call, which glibc 2.36 can fail to reuse, so that memory grows by
# gigabytes. Its products do that when programs run side by side, and all its work in a pass over many large blocks.
_YNNPACK = "xla_cpu_experimental_ynn_fusion_type"
SIDE_BY_SIDE = (*ONE_THREAD, (_YNNPACK, "LIBRARY_FUSION_TYPE_REDUCE,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"))
_LONG_PASS: Options = (*FULL_VECTORS, (_YNNPACK, ""))


def tuning_for(step_bytes: int, *, pass_bytes: int = 0, calls_back: bool = False) -> Tuning:
    """For a run whose largest array in a step has `step_bytes`, and which ends in a pass that makes `pass_bytes`."""
    if tuned_for_cpu():
        return Tuning(ONE_THREAD if step_bytes < 2**18 else FULL_VECTORS, _LONG_PASS if pass_bytes > 2**26 else None)
    # A burst takes and discards steps past the end, which a loss in Python would notice.
    return Tuning(burst=8 if tuned_for_accelerator() and not calls_back else 1)
