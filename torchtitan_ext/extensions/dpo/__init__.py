"""Direct preference optimisation (Rafailov et al., 2023)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from torchtitan_ext.extension import Extension, Finding, JobInfo, Notice, Policies, option

if TYPE_CHECKING:
    from torchtitan_ext.config.config import Config


class DPO(Extension):
    """The objective of `training.dataset = "preference"`."""

    beta: float = option("dpo.beta", 0.1, "The larger, the nearer the model stays to its reference.", gt=0)

    def review(self, config: Config) -> Iterator[Finding]:
        if "dpo.beta" in config.given_keys and not config.data.has_pairs:
            yield Notice("dpo.beta", 'has no effect unless training.dataset is "preference"')

    def contribute(self, policies: Policies, job: JobInfo) -> None:
        if job.config.data.has_pairs:
            from torchtitan_ext.extensions.dpo.objective import PreferenceLoss

            policies.objective.claim(self, PreferenceLoss(self.beta))
