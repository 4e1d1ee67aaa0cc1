"""Parts that every layer uses: pytree dataclasses, jaxpr tools and the step loop."""
