import jax
import pytest


@pytest.fixture
def sweep_compilations():
    """A list that grows by one each time that XLA compiles a sweep's program."""
    seen = []

    def listen(event, seconds, fun_name="", **details):
        if event.endswith("backend_compile_duration") and "sweep_runs" in fun_name:
            seen.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
