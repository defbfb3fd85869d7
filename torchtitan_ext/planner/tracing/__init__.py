"""Runs the real build and step on tensors that have no data. It takes over torch, so it has a process of its own."""
