"""The names that users' files rely on. Names may be added here, never removed."""

import re

import pytest

from tests.support import REPOSITORY
from torchtitan_ext.config.load import config_from_values
from torchtitan_ext.config.reference import options_markdown
from torchtitan_ext.config.schema import declared_options
from torchtitan_ext.config.spellings import RENAMED, SWITCHES
from torchtitan_ext.config.unsupported import UNSUPPORTED
from torchtitan_ext.errors import UserError
from torchtitan_ext.extensions import BUILT_IN


def keys(listing):
    sections = re.findall(r"^([\w.]+):(.*(?:\n .*)*)", listing, re.MULTILINE)
    return [f"{section}.{name}" for section, names in sections for name in names.split()]


OPTIONS = keys("""
activation_checkpoint: debug determinism_check early_stop mode preserve_rng_state selective_ac_option
checkpoint: async_mode create_seed_checkpoint enable enable_first_step_checkpoint exclude_from_loading export_dtype
    folder initial_load_in_hf initial_load_model_only initial_load_path interval interval_type keep_latest_k
    last_save_in_hf last_save_model_only load_only load_step
comm: init_timeout_seconds train_timeout_seconds
compile: backend components enable
data: chat_template columns hub_config hub_revision hub_split long_examples max_row_chars packing
    parse_special_tokens reader_version shuffle
debug: deterministic deterministic_warn_only seed
job: description device dump_folder extensions ignore_keys print_config save_config_file
kernels: backend
lora: alpha dropout enable quantize_base rank targets
lr_scheduler: decay_ratio decay_type min_lr_factor total_steps warmup_ratio warmup_steps
metrics: disable_color_printing enable_tensorboard enable_wandb log_freq save_for_all_ranks save_tb_folder
model: converters dim ffn_dim flavor hf_assets_path n_heads n_kv_heads n_layers name pretrained
    print_after_conversion revision rope_scaling_factor tie_embeddings tokenizer_path vocab_size
offload: activations auto disk_path engine max_micro_batches pin_memory resident_layers weights
optimizer: beta1 beta2 eps implementation lr name state weight_decay
parallelism: data_parallel_replicate_degree data_parallel_shard_degree disable_loss_parallel
    enable_async_tensor_parallel fsdp_reshard_after_forward module_fqns_per_model_part pipeline_parallel_degree
    pipeline_parallel_first_stage_less_layers pipeline_parallel_last_stage_less_layers
    pipeline_parallel_layers_per_stage pipeline_parallel_microbatch_size pipeline_parallel_microbatches
    pipeline_parallel_schedule pipeline_parallel_split_points tensor_parallel_degree
plan: check compare
profiling: enable_memory_snapshot enable_profiling profile_freq profiler_active profiler_warmup
    save_memory_snapshot_folder save_traces_folder
quantize.linear.float8: emulate enable_fsdp_float8_all_gather filter_fqns precompute_float8_dynamic_scale_for_fsdp
    recipe_name
training: dataset dataset_path enable_cpu_offload epochs gc_freq global_batch_size gradient_accumulation_steps
    local_batch_size loss_chunk_tokens max_norm mixed_precision_param seq_len skip_non_finite_steps steps
    tile_tokens
validation: dataset dataset_path enable freq hub_split local_batch_size seq_len split_ratio steps
""")

# Every other key that torchtitan has had since mid-2024.
OTHER_TORCHTITAN_KEYS = keys("""
activation_checkpoint: memory_budget per_op_sac_force_recompute_mm_shapes_by_fqns visualize_memory_budget_pareto
checkpoint: enable_checkpoint enable_ft_dataloader_checkpoints initial_load_in_hf_quantized
    initial_load_model_weights_only last_save_in_safetensors_format last_save_model_weights_only model_weights_only
comm: mode save_traces_file_prefix save_traces_folder trace_buf_size
debug: moe_force_load_balance
experimental: context_parallel_degree context_parallel_rotate_method custom_args_module custom_import
    custom_model_path enable_async_tensor_parallel enable_compiled_autograd pipeline_parallel_degree
    pipeline_parallel_microbatches pipeline_parallel_schedule pipeline_parallel_schedule_csv
    pipeline_parallel_split_mode pipeline_parallel_split_points torch_spmd
fault_tolerance: enable fragment_sync_delay fragment_update_alpha group_size min_replica_size
    module_fqns_per_model_fragment num_fragments process_group process_group_timeout_ms replica_id semi_sync_method
    should_quantize sync_steps
float8: emulate enable_float8_linear enable_fsdp_float8_all_gather filter_fqns force_recompute_fp8_weight_in_bwd
    moe_fqns_prototype precompute_float8_dynamic_scale_for_fsdp recipe_name scaling_type_grad_output
    scaling_type_input scaling_type_weight
job: config_file custom_config_module print_args save_config_folder use_for_integration_test
lr_scheduler: lr_min
memory_estimation: disable_fake_mode enable enabled
metrics: disable_logging_from_checkpoint enable_color_printing rank_0_only
model: attn_mask_type norm_type use_flex_attn
mx: filter_fqns moe_fqns_prototype mxfp8_dim1_cast_kernel_choice recipe_name use_fp8_dim1_cast_triton_kernel
optimizer: early_step_in_backward fused
parallelism: context_parallel_degree context_parallel_load_balancer context_parallel_rotate_method
    enable_compiled_autograd expert_parallel_comm_backend expert_parallel_degree expert_tensor_parallel_degree
    pipeline_parallel_expert_parallel_overlap pipeline_parallel_schedule_csv
quantize.dense.float8: emulate enable_fsdp_float8_all_gather filter_fqns precompute_float8_dynamic_scale_for_fsdp
    recipe_name
quantize.dense.mx: filter_fqns mxfp8_dim1_cast_kernel_choice recipe_name
quantize.grouped_mm.float8: fqns
quantize.grouped_mm.mx: fqns recipe_name
quantize.linear.mx: filter_fqns mxfp8_dim1_cast_kernel_choice recipe_name
quantize.moe.float8: fqns
quantize.moe.mx: fqns
training: batch_size compile data_parallel_degree data_parallel_replicate_degree data_parallel_shard_degree
    data_parallel_type debug_moe_force_load_balance deterministic disable_loss_parallel dtype enable_float8_linear
    enable_fp8_linear enable_fsdp_float8_all_gather enable_fsdp_fp8_all_gather enable_loss_parallel
    float8_scaling_type_grad_output float8_scaling_type_input float8_scaling_type_weight fp8_linear
    fsdp_reshard_after_forward gc_debug mixed_precision_reduce precompute_float8_dynamic_scale_for_fsdp seed
    tensor_parallel_degree warmup_steps
training.dataloader: num_workers persistent_workers pin_memory prefetch_factor
validation.dataloader: num_workers persistent_workers pin_memory prefetch_factor
validation: enabled
""")


def test_no_option_has_been_removed():
    assert set(OPTIONS) - declared_options(BUILT_IN).keys() == set()


@pytest.mark.parametrize("key", OTHER_TORCHTITAN_KEYS)
def test_each_torchtitan_key_is_understood(key):
    """No key is unknown, and each has its value checked: a bare object fits none of them."""
    with pytest.raises(UserError, match=rf"^{key}: must be "):
        config_from_values({key: object()}, BUILT_IN)


def test_each_key_has_one_fate():
    declared = declared_options(BUILT_IN).keys()
    assert not declared & {*RENAMED, *SWITCHES, *UNSUPPORTED}
    assert {*RENAMED.values(), *(switch.key for switch in SWITCHES.values())} <= {*declared, *SWITCHES, *UNSUPPORTED}


def test_the_reference_is_current():
    page = REPOSITORY / "docs" / "options.md"
    assert page.read_text() == options_markdown(BUILT_IN), "run: torchtitan-ext config --reference > docs/options.md"
