"""Tiny Hugging Face Llama folders, written by transformers itself."""

from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import torch

from torchtitan_ext.distributed.shard import Box
from torchtitan_ext.models.llama.model import Llama

BOS, EOS, START_OF_TURN, END_OF_TURN = "<|begin|>", "<|end|>", "<|turn|>", "<|end_turn|>"
TOKENIZER_SIZE = 384
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|turn|>{{ message['role'] }}\n{{ message['content'] }}<|end_turn|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@cache
def _tokenizer_json():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENIZER_SIZE,
        special_tokens=[BOS, EOS, START_OF_TURN, END_OF_TURN],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([topics["assignment"]], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 0)])
    return tokenizer.to_str()


def save_tokenizer(folder, chat_template=CHAT_TEMPLATE):
    """A byte-level BPE whose ids 0 to 3 are BOS, EOS, START_OF_TURN and END_OF_TURN."""
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_tokenizer_json()), bos_token=BOS, eos_token=EOS
    )
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    return Path(folder)


def save_llama(folder, *, seed=0, dtype=torch.float32, max_shard_size="1GB", chat_template=CHAT_TEMPLATE, **config):
    """A two-block Llama with grouped queries, and a tokenizer. `config` overrides LlamaConfig's arguments."""
    from transformers import LlamaConfig, LlamaForCausalLM

    defaults = {
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": TOKENIZER_SIZE,
        "max_position_embeddings": 512,
        "initializer_range": 0.1,  # attention sharp enough for a wrong RoPE to show
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = LlamaForCausalLM(LlamaConfig(**defaults | config))
        for name, parameter in model.named_parameters():
            if "norm" in name:  # all ones would hide a swap of two norms
                torch.nn.init.uniform_(parameter, 0.5, 1.5)
    if chat_template is not None:
        model.generation_config.eos_token_id = [1, 3]
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return save_tokenizer(folder, chat_template)


def load_llama(folder):
    """transformers' fp32 model, which must find exactly the tensors that it expects."""
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def build_llama(args, source):
    """This project's model in one plain process, in fp32, with the weights of a `WeightSource`."""
    model = Llama(args)
    for name, parameter in model.named_parameters():
        parameter.data = source.read(name, Box.whole(parameter.shape)).float()
    return model


def load_adapter(folder):
    """PEFT's fp32 model on the base that the adapter names. The file must hold exactly the tensors that PEFT adds."""
    from peft import PeftConfig, PeftModel, get_peft_model_state_dict
    from safetensors.torch import load_file

    model = PeftModel.from_pretrained(load_llama(PeftConfig.from_pretrained(folder).base_model_name_or_path), folder)
    assert get_peft_model_state_dict(model).keys() == load_file(Path(folder) / "adapter_model.safetensors").keys()
    return model.eval()


def peft_adapter(base, folder, **settings):
    """An adapter that PEFT itself has saved, and its model. It has no tokenizer."""
    from peft import LoraConfig, get_peft_model

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        model = get_peft_model(load_llama(base), LoraConfig(r=4, lora_alpha=12, **settings))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model
