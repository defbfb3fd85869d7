"""One training step of the same model, shapes and checkpointing with other libraries. Weights are random."""

import os
import socket
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from harness import TIMED_STEPS, Measurement, time_steps
from torch import Tensor, nn

from torchtitan_ext import offload_model
from torchtitan_ext.config.config import Config
from torchtitan_ext.config.load import config_from_values
from torchtitan_ext.extensions import BUILT_IN
from torchtitan_ext.machine.device import select_device, take_memory_peaks
from torchtitan_ext.models.source import architecture

HAS_LIGER = find_spec("liger_kernel") is not None


def _llama(config: Config, device: torch.device, liger: bool) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    if liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    args = architecture(config.model, config.checkpoint)
    sizes = LlamaConfig(
        hidden_size=args.dim,
        intermediate_size=args.ffn_dim,
        num_hidden_layers=args.n_layers,
        num_attention_heads=args.n_heads,
        num_key_value_heads=args.n_kv_heads,
        vocab_size=args.vocab_size,
        tie_word_embeddings=args.tie_embeddings,
        max_position_embeddings=args.max_seq_len,
        use_cache=False,
    )
    with device:
        model = AutoModelForCausalLM.from_config(sizes, dtype=torch.bfloat16)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train()


def _tokens(config: Config, model: Any, device: torch.device) -> Tensor:
    shape = config.training.local_batch_size, config.training.seq_len
    return torch.randint(model.config.vocab_size, shape).to(device)


def _quantize_with_bitsandbytes(model: Any, device: torch.device) -> None:
    """As loading with a `BitsAndBytesConfig` leaves it, which would need the weights in files."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    blocks = model.model.layers
    for name, linear in list(blocks.named_modules()):
        if isinstance(linear, nn.Linear):
            options = {"compress_statistics": False, "quant_type": "nf4"}
            layer = Linear4bit(linear.in_features, linear.out_features, False, torch.bfloat16, **options, device="meta")
            layer.weight = Params4bit(linear.weight.data, requires_grad=False, **options, module=layer).to(device)
            blocks.set_submodule(name, layer)
    model.is_loaded_in_4bit = True


def transformers_step(values: dict[str, Any], liger: bool = False, is_mixed: bool = False) -> Callable[[], None]:
    """With PEFT if `values` ask for adapters. Weights, adapters and state are in bf16, which is its fastest.

    If it `is_mixed`, it runs as `Trainer(bf16=True)` does: under autocast, and with adapters in fp32, as ours are.
    """
    config, device = config_from_values(values, BUILT_IN), select_device("auto", 0)
    model = _llama(config, device, liger)
    if config["lora.enable"]:
        from peft import LoraConfig, get_peft_model

        if config["lora.quantize_base"] == "nf4":
            _quantize_with_bitsandbytes(model, device)
        adapters = LoraConfig(r=config["lora.rank"], target_modules="all-linear")
        model = get_peft_model(model, adapters, autocast_adapter_dtype=is_mixed).train()
    return step_of(model, config, device, is_mixed)


def step_of(model: Any, config: Config, device: torch.device, is_mixed: bool = False) -> Callable[[], None]:
    tokens = _tokens(config, model, device)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)

    def step() -> None:
        for _ in range(config.training.micro_batches(1)):
            with torch.autocast(device.type, torch.bfloat16, enabled=is_mixed):
                loss = model(tokens, labels=tokens).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def transformers_with_peft(values: dict[str, Any], liger: bool = False) -> Measurement:
    return time_steps(transformers_step(values, liger), TIMED_STEPS, select_device("auto", 0))


def transformers_with_offload_model(values: dict[str, Any], liger: bool = False) -> Measurement:
    """Our engine under the model that DeepSpeed gets."""
    config, device = config_from_values(values, BUILT_IN), select_device("auto", 0)
    model = _llama(config, device, liger).cpu()  # random weights are quicker to draw on the device
    tokens, optimizer = _tokens(config, model, device), offload_model(model, lr=1e-5, max_norm=1.0)
    take_memory_peaks(device)

    def step() -> None:
        for _ in range(config.training.micro_batches(1)):
            model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return time_steps(step, TIMED_STEPS, device)


def deepspeed_offload(values: dict[str, Any], liger: bool = False) -> Measurement:
    """ZeRO-Offload: stage 2, with the optimizer on the host. Its weights stay on the device, and ours do not."""
    import deepspeed

    config, device = config_from_values(values, BUILT_IN), select_device("auto", 0)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    model, micro_batches = _llama(config, device, liger), config.training.micro_batches(1)
    tokens = _tokens(config, model, device)
    settings = {
        "train_micro_batch_size_per_gpu": config.training.local_batch_size,
        "gradient_accumulation_steps": micro_batches,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": True}},
    }
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=settings)

    def step() -> None:
        for _ in range(micro_batches):
            engine.backward(engine(tokens, labels=tokens).loss)
            engine.step()  # it updates after the last

    return time_steps(step, TIMED_STEPS, device)
