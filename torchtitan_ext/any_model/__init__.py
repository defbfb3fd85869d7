"""`offload_model`: the fast engine under a model and a training loop that are not ours."""
