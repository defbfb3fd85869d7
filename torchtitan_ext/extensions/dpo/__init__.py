"""Direct preference optimisation (Rafailov et al., 2023)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from torchtitan_ext.errors import UserError
from torchtitan_ext.extension import Extension, Finding, JobInfo, Notice, Policies, option

if TYPE_CHECKING:
    from torchtitan_ext.config.config import Config


class DPO(Extension):
    """The objective of `training.dataset = "preference"`."""

    beta: float = option("dpo.beta", 0.1, "The larger, the nearer the model stays to its reference.", gt=0)
    reference: Literal["start", "base"] = option(
        "dpo.reference",
        "start",
        "The model that the run starts from, or its base without any adapter. A resumed run keeps its own.",
    )

    def review(self, config: Config) -> Iterator[Finding]:
        if not config.data.has_pairs:
            for key in sorted(config.given_keys & {"dpo.beta", "dpo.reference"}):
                yield Notice(key, 'has no effect unless training.dataset is "preference"')
        elif self.reference == "base" and not config.strategy.trains_adapters:
            yield Notice("dpo.reference", "has no effect without adapters: the reference is the starting weights")

    def contribute(self, policies: Policies, job: JobInfo) -> None:
        if not job.config.data.has_pairs:
            return
        from torchtitan_ext.extensions.dpo.objective import PreferenceLoss

        reference = (job.earlier_decisions or {}).get("dpo.reference", self.reference)
        if reference != self.reference and job.config.strategy.trains_adapters:
            if "dpo.reference" in job.config.given_keys:
                raise UserError(
                    f'This run began with dpo.reference = "{reference}", and cannot change its reference. Remove the '
                    "key to resume; for a new run, give it another job.dump_folder."
                )
            job.notice("dpo.reference", f'this run began with "{reference}", and keeps it')
        policies.decisions["dpo.reference"] = reference
        policies.objective.claim(self, PreferenceLoss(self.beta, reference))
