"""What else a script does with an offloaded model: resume, save, generate, and make mistakes."""

import copy
import io
import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from tests.support.any_model import (
    ADAM,
    MAX_NORM,
    MODELS,
    backward,
    batches,
    groups_of,
    offload,
    train_steps,
    transformers_model,
)
from tests.support.ranks import on_ranks
from tests.support.training import relative_error
from torchtitan_ext import UserError, offload_model
from torchtitan_ext.any_model.blocks import choose_blocks

BF16 = {"dtype": torch.bfloat16}


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def _resumed(kind, options):
    def start():
        model = MODELS[kind]()
        return model, offload(model, groups=groups_of(model), **options)

    model, optimizer = start()
    train_steps(model, optimizer, range(2))
    weights, state = through_a_file((model.state_dict(), optimizer.state_dict()))
    expected = train_steps(model, optimizer, range(2, 4)), optimizer.trained_weights()
    for is_model_first in (True, False):
        model, optimizer = start()
        for target, saved in [(model, weights), (optimizer, state)][:: 1 if is_model_first else -1]:
            target.load_state_dict(saved)
        assert train_steps(model, optimizer, range(2, 4)) == expected[0]
        torch.testing.assert_close(optimizer.trained_weights(), expected[1], rtol=0, atol=0)


def _each(function, cases):
    for case in cases:
        function(*case)


@pytest.mark.parametrize("ranks", [1, 2])
def test_state_dicts_resume_exactly(ranks, accelerator, tmp_path):
    cases = [("homemade", BF16), ("gpt2", BF16 | {"disk_path": tmp_path, "resident_blocks": 1})]
    on_ranks(ranks, _each, _resumed, cases, device=accelerator(ranks))


def _leg(folder, steps, passes):
    model = MODELS["gpt2"]()
    optimizer = offload(model)
    flat = StateDictOptions(flatten_optimizer_state_dict=True)  # as torchtitan has it

    def states():
        return dict(
            zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer, options=flat), strict=True)
        )

    if steps[0]:
        dcp.load(state := states(), checkpoint_id=folder)
        set_state_dict(model, optimizer, **state, options=flat)
    history = train_steps(model, optimizer, steps, passes)
    dcp.save(states(), checkpoint_id=folder)
    return history


def test_a_distributed_checkpoint_resumes_on_other_ranks(tmp_path):
    (unbroken,) = on_ranks(1, _leg, tmp_path / "unbroken", range(4), 2)
    legs = (
        on_ranks(2, _leg, tmp_path / "legs", range(2), 1)[0] + on_ranks(1, _leg, tmp_path / "legs", range(2, 4), 2)[0]
    )
    assert relative_error(legs, unbroken) < 1e-5


def _continue_from_adamw():
    plain = MODELS["gpt_neox"]()
    adamw = torch.optim.AdamW(plain.parameters(), **ADAM)
    for step in range(3):
        if step == 2:
            model, state = copy.deepcopy(plain), through_a_file(adamw.state_dict())
        backward(plain, step)
        adamw.step()
        adamw.zero_grad()
    optimizer = offload(model, max_norm=None, lr=0.5)
    optimizer.load_state_dict(state)
    train_steps(model, optimizer, [2])
    torch.testing.assert_close(optimizer.trained_weights(), dict(plain.state_dict()), rtol=0, atol=1e-5)


def _save_and_generate(folder, kind):
    model = MODELS[kind]()
    optimizer = offload(model, lr=1e-2)
    train_steps(model, optimizer, [0])
    tokens = batches(9, 1)[0]
    backward(model, 1, device=optimizer.device)
    with torch.no_grad():  # this leaves the root gathered, and the step must not leave it stale
        model(input_ids=tokens.to(model.device), labels=tokens.to(model.device))
    optimizer.step()
    ours = model.eval().generate(
        input_ids=tokens.to(model.device), max_new_tokens=6, output_logits=True, return_dict_in_generate=True
    )
    model.save_pretrained(folder / kind, state_dict=optimizer.trained_weights())
    model.save_pretrained(folder / f"{kind}-as-it-is")
    for saved in (folder / kind, folder / f"{kind}-as-it-is"):
        if kind == "peft":
            from peft import PeftModel

            again = PeftModel.from_pretrained(transformers_model("gpt_neox"), saved, torch_device="cpu")
        else:
            again = type(transformers_model(kind)).from_pretrained(saved)
            assert again.config.architectures == [type(again).__name__]
        theirs = again.generate(input_ids=tokens, max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
        assert relative_error(torch.cat(ours.logits).cpu(), torch.cat(theirs.logits)) < 1e-5


def _use_parts_outside_of_forward():
    def loss(model, tokens):
        return model.lm_head(model.model(inputs_embeds=model.get_input_embeddings()(tokens))[0]).square().mean()

    plain, model, tokens = MODELS["olmo2"](), MODELS["olmo2"](), batches(0, 1)[0]
    optimizer = offload(model)
    loss(plain, tokens).backward()
    loss(model, tokens.to(optimizer.device)).backward()
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(nn.utils.clip_grad_norm_(plain.parameters(), 1).item(), rel=1e-5)


def _other_ranks_need_no_weights():
    with torch.device("meta" if dist.get_rank() else "cpu"):
        model = MODELS["olmo2"]()
    return train_steps(model, offload(model), [0], passes=1)[0][0]


def test_it_goes_on_from_torchs_adamw():
    on_ranks(1, _continue_from_adamw)


def test_what_is_saved_generates_as_the_model_does(tmp_path, accelerator):
    on_ranks(1, _each, _save_and_generate, [(tmp_path, kind) for kind in ("gpt2", "t5", "peft")], device=accelerator())


def test_parts_can_be_called_without_the_whole(accelerator):
    on_ranks(1, _use_parts_outside_of_forward, device=accelerator())


def test_only_rank_0_needs_to_load_the_model():
    assert on_ranks(2, _other_ranks_need_no_weights) == pytest.approx([backward(MODELS["olmo2"](), 0)] * 2, rel=1e-6)


def _make_mistakes():
    plain, model = MODELS["gpt2"](), MODELS["gpt2"]()
    earlier = torch.optim.SGD(model.parameters())
    optimizer, device = offload(model), model.device
    start = optimizer.trained_weights()
    backward(plain, 0)
    backward(model, 0, device=device)
    for foreach in (None, True):
        with pytest.warns(UserWarning, match="clip_grad_norm_ .* no effect"):
            norm = nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM, foreach=foreach)
        assert norm.item() == pytest.approx(
            nn.utils.get_total_norm([each.grad for each in plain.parameters()]).item(), rel=1e-5
        )
    with pytest.raises(UserError, match="gradients of an offloaded model are in its optimizer"):
        nn.utils.clip_grad_value_(model.parameters(), 1.0)
    for other in (earlier, torch.optim.AdamW(model.parameters())):
        with pytest.raises(UserError, match="Use the optimizer that offload_model returned"):
            other.step()
    with pytest.raises(UserError, match="offloaded already"):
        offload(model)
    with pytest.raises(UserError, match=r"cannot become torch\.float16"):
        model.half()
    assert model.to(device) is model and next(model.parameters()).to_local().is_cpu

    model.zero_grad()
    optimizer.step()
    tokens = batches(0, 1)[0].to(device)
    (model(tokens, labels=tokens).loss * torch.nan).backward()
    with pytest.warns(UserWarning, match="norm is nan, so this step is skipped"):
        optimizer.step()
    torch.testing.assert_close(optimizer.trained_weights(), start, rtol=0, atol=0)
    assert train_steps(model, optimizer, [0])[0][1] == pytest.approx(norm.item(), rel=1e-5)

    model.transformer.ln_f.requires_grad_(False)
    with pytest.raises(UserError, match=r"requires_grad of transformer.ln_f.weight"):
        optimizer.step()


def _refuse(folder):
    model = MODELS["gpt2"]()
    (folder / "file").touch()
    refusals = {
        "Use torch.bfloat16 or": {"dtype": torch.float16},
        "AdamW cannot take lr=-1": {"lr": -1},
        'Use "exact" or': {"state": "8bit"},
        "Remove amsgrad": {"groups": [{"params": model.lm_head.weight, "amsgrad": True}]},
        "groups[0] has a tensor": {"groups": [{"params": [torch.ones(1)]}]},
        "no module inside": {"blocks": [nn.Linear(1, 1)]},
        "has no forward": {"blocks": [model.transformer.h]},
        "which is inside it": {"blocks": [model.transformer.h[0], model.transformer.h[0].mlp]},
        "disk_path (": {"disk_path": folder / "file" / "state"},
    }
    for message, options in refusals.items():
        with pytest.raises(UserError, match=re.escape(message)):
            offload_model(model, **options)
    assert backward(model, 0) == backward(MODELS["gpt2"](), 0), "a refusal leaves the model whole"
    for message, other in {"no list of repeated": MODELS["homemade"](), "meta device": model.to("meta")}.items():
        with pytest.raises(UserError, match=message):
            offload_model(other)


def test_mistakes_are_reported(accelerator, tmp_path):
    on_ranks(1, _make_mistakes, device=accelerator())
    on_ranks(1, _refuse, tmp_path)


def test_blocks_are_found_and_those_that_share_weights_are_left_out():
    model = MODELS["t5"]()
    assert choose_blocks(model, None) == [*model.encoder.block, *model.decoder.block]
    first, second, third = model.encoder.block
    third.layer[1].layer_norm.weight = second.layer[1].layer_norm.weight
    assert choose_blocks(model, model.encoder.block) == [first]
