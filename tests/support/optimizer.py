"""A weight in one of the optimizer's formats, and gradients for it."""

import torch

from torchtitan_ext.optim.formats import Float32

NUMEL = 4099  # leaves a tail after the vector lanes


class Stored:
    def __init__(self, format, weights):
        self.format = format
        self.weight = torch.zeros(len(weights), dtype=torch.float32 if type(format) is Float32 else torch.bfloat16)
        self.state = [torch.zeros(len(weights), dtype=dtype) for dtype in format.state_dtypes]
        self["weight"] = weights

    def __getitem__(self, field):
        return self.format.read(field, self.weight, self.state).clone()

    def __setitem__(self, field, values):
        self.format.write(field, self.weight, self.state, values)

    def update(self, gradient, step):
        self.format.update(self.weight, gradient, self.state, step, 0)


def starting_weights():
    return torch.randn(NUMEL, generator=torch.Generator().manual_seed(0)) * 0.02


def gradients(steps):
    """bf16 values with a drift, on scales from 1e-6 to 1."""
    generator = torch.Generator().manual_seed(1)
    scales, drift = 10 ** (-6 * torch.rand(NUMEL, generator=generator)), torch.randn(NUMEL, generator=generator)
    return [((0.3 * drift + torch.randn(NUMEL, generator=generator)) * scales).bfloat16() for _ in range(steps)]
