"""What can be set for a mixture of experts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchtitan_ext.errors import UserError
from torchtitan_ext.extension import Extension, JobInfo, Policies, option

if TYPE_CHECKING:
    from torchtitan_ext.models.decoder import Decoder


class MixtureOfExperts(Extension):
    """The routers' balancing loss."""

    aux_loss_coef: float = option(
        "moe.aux_loss_coef", 0.0, "The weight of the routers' balancing loss. That of config.json is not used.", ge=0
    )

    def contribute(self, policies: Policies, job: JobInfo) -> None:
        sequences = job.config.training.local_batch_size * job.micro_batches * job.layout.data_ranks

        def balance(model: Decoder) -> None:
            try:
                model.balance_experts(self.aux_loss_coef / sequences)
            except UserError as error:
                raise UserError(f"moe.aux_loss_coef is the weight of {error}. Remove the key.") from None

        if self.aux_loss_coef:
            policies.transforms["adapt"].append(balance)
