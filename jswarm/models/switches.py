"""The usual names of a model's switch between training and evaluation, and their values in training."""

TRAINING_SWITCHES = {"train": True, "training": True, "is_training": True, "deterministic": False}
