"""What the trainer asks of whoever owns the weights, gradients and optimizer state."""

from typing import Protocol

from torch import Tensor

from torchtitan_ext.optim.state import TrainingState


class Engine(TrainingState, Protocol):
    """An engine allocates the shards when it is made; they are then filled through `write`."""

    waited_seconds: float  # in all, with the device's work held up by the update on the host

    def squared_gradient_norm(self) -> Tensor:
        """After backward: this rank's share, as an fp64 scalar. The shares of all ranks add up to the whole."""

    def update(self, lr: float, gradient_scale: float) -> None:
        """Take one Adam step and drop the gradients. It may finish in the background."""

    def discard_gradients(self) -> None: ...

    def wait(self) -> None:
        """Return when the last update has finished, or raise its error."""

    def close(self) -> None: ...
