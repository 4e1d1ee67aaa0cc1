"""All that depends on the kind of device: compiler options, chunks, the layout pass, kernels and draws."""
