"""torchtitan's keys for features that this trainer does not have."""

from dataclasses import dataclass, field
from typing import Any

from torchtitan_ext.config.flags import as_flag
from torchtitan_ext.config.options import Notice
from torchtitan_ext.config.settings import Report, Setting
from torchtitan_ext.config.values import read_value, show


@dataclass(frozen=True)
class Unsupported:
    """A key that is passed over in silence while it has its `neutral` value."""

    neutral: Any
    reason: str
    synonyms: tuple[Any, ...] = field(default=(), kw_only=True)  # other values that ask for nothing more

    @property
    def annotation(self) -> Any:
        if isinstance(self.neutral, list):
            return list[Any]
        return str | None if self.neutral is None else type(self.neutral)

    def is_neutral(self, value: Any) -> bool:
        return value in (self.neutral, *self.synonyms)

    def review(self, setting: Setting, report: Report) -> None:
        """Say what a value other than the neutral one leads to."""


class Moot(Unsupported):
    """No value would do anything in a run that is accepted here."""


class Ignored(Unsupported):
    """Other values get a notice: the run computes the same without them."""

    def review(self, setting: Setting, report: Report) -> None:
        report.notices.append(Notice(setting.key, f"has no effect: {self.reason}"))


@dataclass(frozen=True)
class Refused(Unsupported):
    """Other values would change the run, so they stop it."""

    instead: str = ""  # further overrides that come nearest to what was asked for

    def review(self, setting: Setting, report: Report) -> None:
        fix = f"{as_flag(setting.key, self.neutral)} {self.instead}".strip()
        report.refuse(setting, f"{show(setting.value)} is not supported: {self.reason}. Use {fix}")


def refuse_value(setting: Setting, report: Report) -> bool:
    """Report a value that torchtitan has for a key that is honoured here, but this trainer lacks."""
    if setting.key == "activation_checkpoint.mode" and setting.value == "memory_budget":
        report.drop(setting, f"{_NO_BUDGET}. Use {as_flag(setting.key, 'selective')}")
        return True
    if setting.key == "model.converters" and (names := read_value(setting, list[str], Report())) is not ...:
        kept = [name for name in names if not name.endswith("mx") and not name.startswith(_EXPERT_CONVERTERS)]
        if kept != names:
            report.drop(setting, f"{_NO_MX}, and {_BF16_EXPERTS}. Use {as_flag(setting.key, kept)}")
            return True
    return False


def _moot(section: str, reason: str, **neutral_values: Any) -> dict[str, Unsupported]:
    return {f"{section}.{name}": Moot(value, reason) for name, value in neutral_values.items()}


_EXPERT_CONVERTERS = ("quantize.grouped_mm.", "quantize.moe.")
_BF16_EXPERTS = "experts are multiplied in the compute dtype"
_NO_EXPERT_PARALLEL = "there is no expert parallel; FSDP shards the experts with the rest"
_NO_RING = "context parallel exchanges tokens for heads, so no keys rotate and every rank has the same work"
_NO_FAULT_TOLERANCE = "there is no torchft; a run resumes from its newest checkpoint"
_NO_MX = "there are no MX formats"
_NO_BUDGET = "there is no `memory_budget` mode"
_NO_RECORDER = "NCCL's flight recorder is left to torch's own environment variables"
_NO_WORKERS = "a thread reads ahead, in place of worker processes"
_OUTSIDE_CODE = "outside code is loaded through job.extensions"
_ONLY_DYNAMIC = "torchao has only dynamic scaling"

UNSUPPORTED: dict[str, Unsupported] = {
    **_moot("activation_checkpoint", _NO_BUDGET, memory_budget=0.5, visualize_memory_budget_pareto=False),
    "activation_checkpoint.per_op_sac_force_recompute_mm_shapes_by_fqns": Ignored(
        ["moe.router.gate"], "the per-op policy is the same for every linear layer", synonyms=([],)
    ),
    "checkpoint.enable_ft_dataloader_checkpoints": Moot(True, _NO_FAULT_TOLERANCE),
    "checkpoint.initial_load_in_hf_quantized": Moot(False, "the model's config.json says how it is quantised"),
    "comm.mode": Refused("default", "`torchtitan-ext plan` is the dry run here"),
    "comm.save_traces_file_prefix": Ignored("rank_", _NO_RECORDER),
    "comm.save_traces_folder": Ignored("comm_traces", _NO_RECORDER),
    "comm.trace_buf_size": Ignored(20000, _NO_RECORDER, synonyms=(0,)),
    "debug.moe_force_load_balance": Moot(False, "the routers are the model's own"),
    "experimental.custom_args_module": Refused("", _OUTSIDE_CODE),
    "experimental.custom_import": Refused("", _OUTSIDE_CODE),
    "experimental.pipeline_parallel_split_mode": Ignored("manual", "stages are cut between blocks, without tracing"),
    "experimental.torch_spmd": Ignored(False, "FSDP2 does the sharding"),
    "fault_tolerance.enable": Refused(False, _NO_FAULT_TOLERANCE),
    **_moot(
        "fault_tolerance",
        _NO_FAULT_TOLERANCE,
        fragment_sync_delay=0,
        fragment_update_alpha=0.0,
        group_size=0,
        min_replica_size=1,
        module_fqns_per_model_fragment=[],
        num_fragments=1,
        process_group="gloo",
        process_group_timeout_ms=10000,
        replica_id=0,
        semi_sync_method=None,
        should_quantize=False,
        sync_steps=5,
    ),
    "float8.force_recompute_fp8_weight_in_bwd": Ignored(False, "torchao has dropped this option"),
    "float8.scaling_type_grad_output": Refused("dynamic", _ONLY_DYNAMIC),
    "float8.scaling_type_input": Refused("dynamic", _ONLY_DYNAMIC),
    "float8.scaling_type_weight": Refused("dynamic", _ONLY_DYNAMIC),
    "job.config_file": Ignored(None, "it is read from the command line only"),
    "job.custom_config_module": Refused("", _OUTSIDE_CODE),
    "job.save_config_folder": Ignored(None, "the effective config is written to job.dump_folder"),
    "job.use_for_integration_test": Moot(False, "it marks a file for torchtitan's own tests"),
    "memory_estimation.disable_fake_mode": Moot(False, "`torchtitan-ext plan` predicts memory"),
    "memory_estimation.enable": Ignored(False, "`torchtitan-ext plan` predicts memory"),
    "metrics.disable_logging_from_checkpoint": Moot(False, "a resumed run never logs earlier losses again"),
    "model.attn_mask_type": Refused("causal", "attention in plain text is causal over the whole sequence"),
    "model.norm_type": Refused(
        "rmsnorm", "the models' norm is RMSNorm", synonyms=("fused_rmsnorm", "compiled_rmsnorm")
    ),
    "model.use_flex_attn": Ignored(False, "the attention kernel is chosen automatically"),
    "mx.use_fp8_dim1_cast_triton_kernel": Moot(True, _NO_MX),
    "optimizer.early_step_in_backward": Refused(
        False, "it defeats clipping; offload takes the gradients off the device", "--training.enable_cpu_offload"
    ),
    "parallelism.context_parallel_load_balancer": Ignored("headtail", _NO_RING),
    "parallelism.context_parallel_rotate_method": Ignored(None, _NO_RING),
    "parallelism.enable_compiled_autograd": Ignored(False, "compile.enable compiles each block's backward"),
    "parallelism.expert_parallel_degree": Refused(1, _NO_EXPERT_PARALLEL),
    **_moot(
        "parallelism",
        _NO_EXPERT_PARALLEL,
        expert_parallel_comm_backend="standard",
        expert_tensor_parallel_degree=1,
        pipeline_parallel_expert_parallel_overlap=True,
    ),
    "parallelism.pipeline_parallel_schedule_csv": Refused("", "schedules are chosen by name"),
    **_moot("quantize.grouped_mm.float8", _BF16_EXPERTS, fqns=[]),
    **_moot("quantize.grouped_mm.mx", _BF16_EXPERTS, fqns=[], recipe_name="mxfp8"),
    **_moot(
        "quantize.linear.mx",
        _NO_MX,
        filter_fqns=["output"],
        mxfp8_dim1_cast_kernel_choice="triton",
        recipe_name="mxfp8_cublas",
    ),
    "training.dtype": Refused(
        "float32", "small updates are lost in bf16 weights; compact state keeps them", "--optimizer.state compact"
    ),
    "training.gc_debug": Ignored(False, "there is no search for tensor cycles"),
    "training.mixed_precision_reduce": Refused("float32", "gradients are reduced in fp32"),
    **{
        f"{section}.dataloader.{name}": rule
        for section in ("training", "validation")
        for name, rule in {
            "num_workers": Ignored(0, _NO_WORKERS),
            "persistent_workers": Moot(False, _NO_WORKERS),
            "pin_memory": Ignored(False, "the trainer decides how batches reach the device"),
            "prefetch_factor": Moot(None, _NO_WORKERS),
        }.items()
    },
}
