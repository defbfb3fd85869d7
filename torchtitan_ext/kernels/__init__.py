"""Fast twins of the plain PyTorch operations in `nn/` and `optim/`, which are their specification."""
