"""The optimizers: of the mask, of the weights, and the baselines."""
