"""Products of activations and packed 2:4 weights, on sparse tensor cores or in plain PyTorch."""
