"""Preference pairs, and DPO as its paper writes it, on transformers' model."""

import json
import random
from pathlib import Path

import torch
import torch.nn.functional as F

from tests.support.training import descend_plainly

PAIRS = 6  # every step has all of them, so the oracle needs no word on the order or the packing
WORDS = "the target list of an object is bound to name value and"


def preference_data(folder, count=PAIRS):
    draw, words = random.Random(0), WORDS.split()

    def text(least, most):
        return " ".join(draw.choices(words, k=draw.randint(least, most)))

    rows = [{"prompt": text(2, 5), "chosen": text(1, 8), "rejected": text(2, 9) + "."} for _ in range(count)]
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {
        "training.dataset": "preference",
        "training.dataset_path": str(folder / "pairs.jsonl"),
        "training.seq_len": 96,
        "training.global_batch_size": PAIRS,
        "data.packing": False,
        "dpo.beta": 0.3,
    }


def tuned_by_the_paper(config, model, reference):
    """Also gives each step's mean margin and accuracy."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(config.model.pretrained)
    with Path(config["training.dataset_path"]).open() as file:
        rows, figures = list(map(json.loads, file)), []

    def log_prob(model, row, side):
        messages = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]
        prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_dict=False)
        ids = torch.tensor(tokenizer.apply_chat_template(messages, return_dict=False))
        logits = model(input_ids=ids[None]).logits[0, len(prompt) - 1 : -1]
        return -F.cross_entropy(logits, ids[len(prompt) :], reduction="none").double().sum()

    def log_ratios(model):
        return torch.stack([log_prob(model, row, "chosen") - log_prob(model, row, "rejected") for row in rows])

    with torch.no_grad():
        of_reference = log_ratios(reference)

    def loss(_):
        margins = config["dpo.beta"] * (log_ratios(model) - of_reference)
        figures.append({"margin": margins.mean().item(), "accuracy": (margins > 0).float().mean().item()})
        return -F.logsigmoid(margins).mean()

    outcome = descend_plainly(config, model, loss, range(config.training.steps))
    outcome.figures = figures
    return outcome
