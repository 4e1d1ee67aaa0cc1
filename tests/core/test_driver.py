import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jswarm.core import history
from jswarm.core.compiling import call_compiled
from jswarm.core.driver import Job, Stopping, Tuning, drive


class Countdown(Job):
    top: float

    def start(self):
        return jax.random.key(0), jnp.int32(0)

    def step(self, key, state):
        return state + 1, {"loss": jnp.float32(self.top - state - 1), "evaluations": state + 1}

    def finish(self, run):
        return run.state, run.history


@pytest.mark.parametrize("burst", [1, 8])
def test_each_run_under_vmap_stops_at_its_own_step(burst):
    def run(top):
        return drive(Countdown(top=top, stopping=Stopping(steps=12, target=0), tuning=Tuning(burst=burst)))

    steps, records = jax.vmap(run)(jnp.array([3.0, 9.0, 50.0]))
    assert steps.tolist() == [3, 9, 12]
    assert run(3.0)[0] == 3
    assert records["loss"][0].tolist() == [2, 1] + [0] * 10


def test_a_run_with_no_stopping_rule_is_a_counted_loop():
    def loops(**rules):
        return str(jax.make_jaxpr(drive)(Countdown(top=1.0, stopping=Stopping.of(None, 50, (5, 5), 1, **rules))))

    assert "while" not in loops()
    assert "while" in loops(target=0)


@pytest.mark.parametrize(("steps", "top"), [(10**8, 7), (2 * history.MOST_ROWS + 3, 10**7)])
def test_a_very_long_run_keeps_a_bounded_history(steps, top):
    taken, records = drive(Countdown(top=float(top), stopping=Stopping(steps=steps, target=0)))
    assert len(records["loss"]) == history.MOST_ROWS
    assert records["step"][:7].tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert records["step"][-1] == taken == min(steps, top)
    np.testing.assert_array_equal(records["step"], records["evaluations"])


def test_an_option_that_xla_lacks_is_left_out():
    options = (("xla_no_such_option", "1"), ("xla_cpu_experimental_ynn_fusion_type", "NO_SUCH_VALUE"))
    assert call_compiled(jnp.negative, 2.0, options=options) == -2
