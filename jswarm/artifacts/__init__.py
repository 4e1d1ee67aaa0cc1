"""What jswarm writes: saved models, checkpoints and run folders; ONNX, C and StableHLO."""
