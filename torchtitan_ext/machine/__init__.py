"""The machine: its GPUs, cores and memory."""
