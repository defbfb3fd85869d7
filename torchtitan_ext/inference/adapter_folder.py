"""A PEFT adapter's folder, as a model."""

import math
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from torchtitan_ext.errors import UserError
from torchtitan_ext.inference.trained import TrainedModel
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.families import family_named
from torchtitan_ext.models.hf.config import read_architecture
from torchtitan_ext.models.hf.hub import ModelFiles, read_json
from torchtitan_ext.models.hf.names import (
    HF_HEAD,
    PEFT_CONFIG_FILE,
    PEFT_PREFIX,
    PEFT_WEIGHTS_FILE,
    hf_layer,
    peft_tensor_name,
    stored_rows,
)
from torchtitan_ext.models.hf.tensor_files import StoredTensor, open_tensors
from torchtitan_ext.models.hf.weights import HuggingFaceWeights
from torchtitan_ext.models.spec import Adapter, ParameterSpec
from torchtitan_ext.models.weights import Overlay


def adapted_model(folder: Path, base_path: str | None = None) -> TrainedModel:
    """The adapters, and any weights that are saved whole beside them, on the base model that the folder names."""
    config = read_json(folder / PEFT_CONFIG_FILE)
    location = base_path or config.get("base_model_name_or_path")
    if not location:
        raise UserError(f"{folder / PEFT_CONFIG_FILE} names no base model. Give the run's dump folder, or --base-path.")
    files = ModelFiles(location, None if base_path else config.get("revision"))
    args = replace(read_architecture(files), hf_body=ModelArgs.hf_body)
    text_name = family_named(args.family).text_name  # an adapter of another part of the model is left out with it
    found = open_tensors(folder / PEFT_WEIGHTS_FILE).items()
    stored = {PEFT_PREFIX + name: each for key, each in found if (name := text_name(key.removeprefix(PEFT_PREFIX)))}
    alphas = {name: alpha for key, alpha in (config.get("alpha_pattern") or {}).items() if (name := text_name(key))}

    spec = args.spec
    for weight in args.spec.parameters.values():
        layer = str(hf_layer(spec, weight.module))
        if weight.role != "embedding" and (a := stored.get(f"{PEFT_PREFIX}{layer}.lora_A.weight")):
            rank, alpha = a.shape[0], alphas.pop(layer, config.get("lora_alpha", 8))
            alpha *= math.sqrt(rank) if config.get("use_rslora") else 1
            spec = spec.with_adapters([weight.module], Adapter(rank, alpha))

    tensors: dict[str, Tensor] = {}
    for name, each in spec.parameters.items():
        if (tensor := stored.get(peft_tensor_name(spec, each))) and tensor.shape == each.shape:
            tensors[name] = _read(stored.pop(peft_tensor_name(spec, each)), each)
    is_still_tied = True
    if args.tie_embeddings and spec.head.name in tensors:  # PEFT saves each end by itself
        head = stored.pop(f"{PEFT_PREFIX}{HF_HEAD}.weight", None)
        is_still_tied = head is not None and torch.equal(_read(head, spec.head), tensors[spec.head.name])
    adapters = {name: tensors.get(name) for name, each in spec.parameters.items() if each.role == "adapter"}
    if stored or alphas or not is_still_tied or any(matrix is None for matrix in adapters.values()):
        raise UserError(f"{folder} is not a plain LoRA adapter for the blocks of {location}. Merge it with PEFT first.")
    weights = Overlay(HuggingFaceWeights(files, args), tensors, lambda name, box: tensors[name][box.slices])
    return TrainedModel(spec, weights, {name: tensors[name].float() for name in adapters})


def _read(tensor: StoredTensor, parameter: ParameterSpec) -> Tensor:
    rows, columns = range(tensor.shape[0]), range(math.prod(tensor.shape[1:]))
    return tensor.read(stored_rows(parameter, rows), columns).view(tensor.shape)
