"""Models that are not ours, a loop as their users write it, and that loop on torch's AdamW as the oracle."""

import copy
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from tests.support.training import Outcome, relative_error
from torchtitan_ext import offload_model

VOCABULARY, MAX_NORM, STEPS = 101, 0.05, 4
ADAM = {"lr": 1e-3, "betas": (0.9, 0.95), "weight_decay": 0.1}
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
SIZES |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
ARCHITECTURES = {
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},  # tied, with learned positions
    "gpt_neox": {"intermediate_size": 50},
    "olmo2": {"intermediate_size": 50},  # whose RoPE stays in fp32
    "mixtral": {"intermediate_size": 24, "num_key_value_heads": 2, "num_local_experts": 5},
    "t5": {"d_ff": 50, "d_kv": 8, "num_decoder_layers": 2, "dropout_rate": 0.0, "decoder_start_token_id": 0},
}


def transformers_model(kind, **config):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

    torch.manual_seed(0)
    settings = SIZES | ARCHITECTURES[kind] | ({"pad_token_id": 2} if kind == "t5" else {}) | config
    auto = AutoModelForSeq2SeqLM if kind == "t5" else AutoModelForCausalLM
    model = auto.from_config(AutoConfig.for_model(kind, **settings), attn_implementation="eager")
    for parameter in model.parameters():  # as real weights are: torch rounds one that lies half way to another side
        parameter.data = parameter.data.bfloat16().float()
    return model


def checkpointed(kind, is_reentrant):
    model = transformers_model(kind, use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    return model


def with_adapters():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False, modules_to_save=["final_layer_norm"])
    return get_peft_model(checkpointed("gpt_neox", is_reentrant=False), config)


class Experts(nn.Module):
    """A sequence goes to the expert that its first token names, so in most passes most have no gradient."""

    def __init__(self, is_alone):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(9, 9) for _ in range(16))
        self.gain = None if is_alone else nn.Parameter(torch.tensor(0.7))

    def forward(self, x, choices):
        rows = [self.experts[n](row).tanh() if n < 16 else row for row, n in zip(x, choices, strict=True)]
        return x + torch.stack(rows) * (1 if self.gain is None else self.gain)


class Homemade(nn.Module):
    """With a scalar, a buffer, a frozen weight, a block that never runs, and one that runs twice."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.frozen = nn.Embedding(VOCABULARY, 9), nn.Linear(9, 9).requires_grad_(False)
        self.first, self.idle, self.last = Experts(True), Experts(False), Experts(False)
        self.register_buffer("positions", torch.randn(12, 9))

    def forward(self, input_ids, labels):
        choices = (input_ids[:, 0] % 32).tolist()
        x = self.first(self.embedding(input_ids) + self.positions, choices)
        x = self.last(self.frozen(self.last(x, choices)), choices)
        return {"loss": F.cross_entropy((x @ self.embedding.weight.T).float().flatten(0, 1), labels.flatten())}


MODELS = {kind: partial(transformers_model, kind) for kind in ARCHITECTURES} | {
    "recomputed": partial(checkpointed, "olmo2", False),
    "reentrant": partial(checkpointed, "gpt2", True),
    "peft": with_adapters,
    "homemade": Homemade,
}


def offload(model, **options):
    blocks = {"blocks": [model.first, model.idle, model.last]} if isinstance(model, Homemade) else {}
    return offload_model(model, **(ADAM | {"max_norm": MAX_NORM, "dtype": torch.float32} | blocks | options))


def groups_of(model):
    vectors = [each for each in model.parameters() if each.requires_grad and each.ndim < 2]
    return [{"params": vectors, "weight_decay": 0.0, "lr": 3e-3, "betas": (0.8, 0.9)}]


def batches(step, count):
    return torch.randint(3, VOCABULARY, (count, 2, 12), generator=torch.Generator().manual_seed(step))


def backward(model, step, passes=2, ranks=1, rank=0, device="cpu"):
    """This rank's share of `passes` x `ranks` micro-batches. Returns their mean loss."""
    total = 0.0
    for tokens in batches(step, passes * ranks)[rank::ranks].to(device):
        loss = model(input_ids=tokens, labels=tokens)["loss"] / passes
        loss.backward()
        total += loss.item()
    return total


def train_steps(model, optimizer, steps, passes=2, schedule=None):
    """Inside `on_ranks`. Returns each step's loss and norm."""
    ranks, history = dist.get_world_size(), []
    for step in steps:
        loss = torch.tensor(backward(model, step, passes, ranks, dist.get_rank(), optimizer.device) / ranks)
        optimizer.step()
        optimizer.zero_grad()
        if schedule:
            schedule.step()
        dist.all_reduce(loss)
        history.append((loss.item(), optimizer.grad_norm))
    return history


def moments(optimizer, names):
    """Whole, by name."""
    saved = optimizer.state_dict()
    members = [each for group in optimizer.param_groups for each in group["params"]]
    found = {}
    for number, entry in saved["state"].items():
        values = entry["exp_avg"]
        if hasattr(values, "to_local"):
            parts = [None] * dist.get_world_size()
            dist.all_gather_object(parts, values.to_local().cpu().clone())
            values = torch.cat(parts)
        if entry["step"]:
            found[names[members[number]]] = values.to("cpu", copy=True).flatten()
    return found


def offloaded_outcome(kind, passes=2, **options):
    model = MODELS[kind]()
    optimizer = offload(model, groups=groups_of(model), **options)
    schedule, outcome = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.2, STEPS), Outcome()
    history = train_steps(model, optimizer, [0], passes, schedule)
    outcome.gradients = moments(optimizer, {each: name for name, each in model.named_parameters()})
    history += train_steps(model, optimizer, range(1, STEPS), passes, schedule)
    outcome.losses, outcome.norms = map(list, zip(*history, strict=True))
    outcome.weights = optimizer.trained_weights()
    return outcome


def plain_outcome(kind, passes=2, dtype=torch.float32):
    """One process. In bf16 a rounded copy computes, and its gradients are summed in fp32 for the master's AdamW."""
    master = MODELS[kind]()
    (vectors,), outcome = groups_of(master), Outcome()
    trained = {each: name for name, each in master.named_parameters() if each.requires_grad}
    optimizer = torch.optim.AdamW([{"params": [each for each in trained if each.ndim > 1]}, vectors], **ADAM)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.2, STEPS)
    for step in range(STEPS):
        outcome.losses.append(backward(master if dtype == torch.float32 else _rounded(master), step, passes))
        outcome.norms.append(nn.utils.clip_grad_norm_(trained, MAX_NORM).item())
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        outcome.gradients = outcome.gradients or moments(optimizer, trained)
    outcome.weights = master.state_dict()
    return outcome


def _rounded(master):
    def hand_over(own, rounded):
        own.grad, rounded.grad = rounded.grad.float() + (0 if own.grad is None else own.grad), None

    model = copy.deepcopy(master)
    for own, rounded in zip(master.parameters(), model.parameters(), strict=True):
        rounded.data, rounded.grad = own.data.bfloat16(), None
        if rounded.requires_grad:
            rounded.register_post_accumulate_grad_hook(partial(hand_over, own))
    return model


def assert_trained_alike(ours, plain, kind):
    assert min(plain.norms) > MAX_NORM, "clipping must be active"
    for name in ("gradients", "losses", "norms"):
        assert relative_error(getattr(ours, name), getattr(plain, name)) < 1e-5, (kind, name)
    start = MODELS[kind]().state_dict()
    moved = ({name: each.weights[name] - start[name] for name in plain.weights} for each in (ours, plain))
    assert ours.weights.keys() == plain.weights.keys() and relative_error(*moved) < 2e-3, kind
