"""A tiny awkward model of each family, made by transformers, and what transformers makes of training it."""

from itertools import pairwise

import torch

from tests.support.hf_models import TOKENIZER_SIZE, load_llama, save_tokenizer
from tests.support.training import tiny_config, train_plainly
from torchtitan_ext.models.source import architecture

WINDOW = 7
SIZES = {
    "hidden_size": 40,
    "intermediate_size": 88,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": TOKENIZER_SIZE + 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,  # attention sharp enough for a wrong RoPE to show
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
YARN = {"rope_type": "yarn", "rope_theta": 200.0, "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "query_pre_attn_scalar": 11,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
}
PARTICULARS = {
    "qwen2": {"rope_parameters": YARN, "use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 2},
    "qwen3": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": WINDOW},
    "smollm3": {"no_rope_layer_interval": 2, "tie_word_embeddings": False},
    "gemma3_text": GEMMA,
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}


def save_model(folder, model_type):
    from transformers import AutoConfig, AutoModelForCausalLM

    if model_type == "gemma3":
        settings = {"text_config": SIZES | GEMMA, "vision_config": VISION, "mm_tokens_per_image": 4}
    else:
        settings = SIZES | PARTICULARS[model_type]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
        for parameter in model.parameters():
            if parameter.dim() == 1:  # as they start, biases and norms would hide a swap or a permutation
                parameter.data += torch.empty_like(parameter).uniform_(-0.5, 0.5)
            elif parameter.shape[0] == SIZES["vocab_size"]:  # the padding token's row too
                torch.nn.init.normal_(parameter, std=0.15 if model_type in ("qwen2", "mistral", "smollm3") else 0.05)
    model.save_pretrained(folder)
    return save_tokenizer(folder)


def logits_of(model, batch):
    """Each packed example by itself, so that no mask of transformers' is relied on to keep them apart."""
    if batch.positions is None:
        return model(batch.inputs).logits
    rows = []
    for tokens, positions in zip(batch.inputs, batch.positions, strict=True):
        starts = [0, *((positions[1:] == 0).nonzero().flatten() + 1).tolist(), len(tokens)]
        rows.append(torch.cat([model(tokens[None, start:stop]).logits[0] for start, stop in pairwise(starts)]))
    return torch.stack(rows)


def as_ours(tensors, spec):
    """transformers' tensors by our names, with each head's two halves interleaved where RoPE pairs them."""

    def reordered(tensor, head_dim):
        return tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2) if head_dim else tensor

    return {name: reordered(tensors[each.hf_name], each.rope_head_dim) for name, each in spec.parameters.items()}


def trained_by_transformers(values):
    config = tiny_config(values)
    model, spec = load_llama(config.model.pretrained), architecture(config.model, config.checkpoint).spec
    outcome = train_plainly(config, model, lambda batch: logits_of(model, batch))
    outcome.gradients, outcome.weights = as_ours(outcome.gradients, spec), as_ours(outcome.weights, spec)
    return outcome
