"""Seeds and settings over cores, devices and hosts, with resuming and statistics."""
