"""LoRA and QLoRA."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Literal

from torchtitan_ext.config.strategy import Lever
from torchtitan_ext.errors import UserError
from torchtitan_ext.extension import Extension, Finding, JobInfo, Notice, Policies, Refusal, option
from torchtitan_ext.models.families import all_families, outside_families
from torchtitan_ext.models.spec import Adapter, ModelSpec, ParameterSpec

if TYPE_CHECKING:
    from torchtitan_ext.config.config import Config


class LoRA(Extension):
    """Freeze the model and train low-rank adapters beside its linear layers."""

    enable: bool = option(
        "lora.enable",
        False,
        "Freeze the model, and train adapters.",
        lever=Lever("trains_adapters", "only adapters are trained; allowed, and it changes the maths"),
    )
    rank: int = option("lora.rank", 8, "Rank of each adapter.", gt=0)
    alpha: float = option("lora.alpha", 16.0, "An adapter's output is scaled by alpha / rank.", gt=0)
    dropout: float = option(
        "lora.dropout", 0.0, "Dropout on an adapter's input.", ge=0, lt=1, lever=Lever("adapter_dropout")
    )
    targets: list[str] = option(
        "lora.targets", ["all-linear"], "The layers of each block to adapt, by their names here or in Hugging Face."
    )
    quantize_base: Literal["none", "nf4"] = option(
        "lora.quantize_base",
        "none",
        "`nf4` is QLoRA: the blocks' frozen layers take 4.5 bits, which changes the maths.",
        lever=Lever("frozen_format", "the frozen blocks take 4.5 bits; allowed, and it changes the maths"),
    )

    def review(self, config: Config) -> Iterator[Finding]:
        if not self.enable:
            for key in sorted(config.given_keys - {"lora.enable"}):
                if (
                    key.startswith("lora.")
                    and config[key] != type(self).model_fields[key.removeprefix("lora.")].default
                ):
                    yield Notice(key, "has no effect without --lora.enable")
            return
        # A pretrained model's family is not known yet, so here a target need only be some family's.
        known = sample_linears(outside_families(config))
        if known and (problem := self._unmatched_targets(known)):
            yield Refusal("lora.targets", problem)
        if config.parallelism.tensor_degree > 1:
            yield Refusal(
                "lora.enable", "does not work with tensor parallel. Use --parallelism.tensor_parallel_degree 1"
            )
        if config.strategy.low_precision_matmuls:
            yield Refusal("lora.enable", f"does not work with float8. Use {config.flags_for(low_precision_matmuls=[])}")

    def describe(self, spec: ModelSpec, config: Config) -> ModelSpec:
        spec = replace(spec, settings={**spec.settings, "lora.enable": self.enable})
        if not self.enable:
            return spec
        linears = [each for each in spec.parameters.values() if each.is_block_matrix]
        if problem := self._unmatched_targets(linears):
            raise UserError(f"lora.targets: {problem}.")
        spec = spec.frozen(spec.parameters, config.training.mixed_precision_param)
        if self.quantize_base == "nf4":
            spec = spec.frozen((each.name for each in linears), "nf4")
        targeted = (each.module for each in linears if self.is_target(each))
        return replace(
            spec.with_adapters(targeted, Adapter(self.rank, self.alpha, self.dropout)),
            saves_base=False,
            settings={**spec.settings, "lora.rank": self.rank, "lora.alpha": self.alpha, "lora.targets": self.targets},
            storage_settings={**spec.storage_settings, "lora.quantize_base": self.quantize_base},
        )

    def contribute(self, policies: Policies, job: JobInfo) -> None:
        if not self.enable:
            return
        from torchtitan_ext.models.adapter_weights import AdaptedWeights
        from torchtitan_ext.models.adapters import freeze_and_adapt, store_in_nf4

        spec = LoRA.describe(self, job.model.spec, job.config)  # not what a subclass adds to it
        policies.transforms["quantize"].append(partial(store_in_nf4, spec=spec, device=job.device))
        policies.transforms["adapt"].append(partial(freeze_and_adapt, spec=spec))
        policies.weight_sources.append(partial(AdaptedWeights, args=job.model, seed=job.config.job.seed))

    def is_target(self, linear: ParameterSpec) -> bool:
        return not _spellings(linear).isdisjoint(self.targets)

    def _unmatched_targets(self, linears: Sequence[ParameterSpec]) -> str | None:
        spellings = set().union(*map(_spellings, linears))
        if not (unmatched := [target for target in self.targets or [""] if target not in spellings]):
            return None
        choices = dict.fromkeys(
            each.name.split(".")[-2] + (f" ({each.hf_name.split('.')[-2]})" if each.hf_name else "") for each in linears
        )
        named = ", ".join(map(repr, unmatched))
        return f"{named} matches no layer of a block. Use all-linear, or some of {', '.join(choices)}"


def sample_linears(outside: Iterable[str] = ()) -> list[ParameterSpec]:
    """Those of one block of each family. Empty if a family has no flavor to take one from."""
    linears: list[ParameterSpec] = []
    for family in all_families(outside).values():
        if (args := next((args for sizes in family.flavors.values() for args in sizes.values()), None)) is None:
            return []
        linears += (each for each in family.block_parameters(args, 0) if each.is_block_matrix)
    return linears


def _spellings(linear: ParameterSpec) -> set[str]:
    """Its path within a block, ours and Hugging Face's, and each part of those."""
    paths = [re.sub(r"^.*?\.\d+\.|\.weight$", "", name) for name in (linear.name, linear.hf_name) if name]
    return {"all-linear", *paths, *(part for path in paths for part in path.split("."))}
