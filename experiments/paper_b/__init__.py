"""Wang, Wang and Wang (2019): PD-CNN, its baselines and its controls. Each module is one command."""
