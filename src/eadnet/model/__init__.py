"""Network architectures and the model file. Nothing in this package imports PyTorch."""
