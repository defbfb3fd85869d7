"""Whatever a loop does to an offloaded model gives torch's result or one clear error. See also test_loops.py."""

import copy
import io
import math
import tempfile
import threading
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests import simdevice
from tests.support.any_model import MODELS, backward, batches, offload, transformers_model
from tests.support.any_model_loops import Loop, Net
from tests.support.ranks import on_ranks
from tests.support.training import relative_error
from torchtitan_ext import UserError, offload_model


def _pair(**options):
    return Loop(True, **options), Loop(False, **options)


def _assert_next_step_alike(ours, plain):
    for loop in (ours, plain):
        loop.random.seed(1)
        loop.optimizer.zero_grad()
        loop.backward()
    assert ours.step() == pytest.approx(plain.step(), rel=1e-5)


def refusals_leave_the_model_trainable():
    ours, plain = _pair()
    model, tokens = ours.model, ours._tokens()

    def l2_term():
        return sum(each.square().sum() for each in model.parameters())

    def gradient_penalty():
        x = model.embedding(tokens)
        torch.autograd.grad(model.blocks[0](x).sum(), x, create_graph=True)

    def resize():
        model.embedding.weight.data = torch.zeros(20, 7)

    def step_after_failure():
        ours.backward()
        with model.blocks[0].up.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
            ours.backward()
        ours.backward()
        ours.optimizer.step()

    def replace_data_of_a_gradient():
        ours.backward()
        model.head.bias.grad.data = torch.ones(5)

    def edit_an_assigned_gradient():
        model.head.bias.grad = given = torch.ones(5)
        given.neg_()
        ours.optimizer.step()

    def step_with_a_stranger():
        (members := ours.optimizer.param_groups[0]["params"]).append(nn.Parameter(torch.ones(1)))
        try:
            ours.backward()
            ours.optimizer.step()
        finally:
            members.pop()

    refusals = [
        ("Assign to its `grad`", replace_data_of_a_gradient),
        ("assign the tensor after its last change", edit_an_assigned_gradient),
        ("an optimizer of its own", step_with_a_stranger),
        ("Assign it", lambda: ours.optimizer.state[model.head.bias]["step"].zero_()),
        ("Use its state_dict", partial(copy.deepcopy, ours.optimizer)),
        ("cannot take t_", model.blocks[0].rare.weight.t_),
        ("Use register_hook", lambda: torch.autograd.graph.register_multi_grad_hook([model.head.bias], print)),
        ("under torch.func", lambda: torch.vmap(model.blocks[0])(torch.ones(2, 7, device=ours.device))),
        ("use weight_decay", lambda: l2_term().backward()),
        ("use weight_decay", lambda: (model(tokens).sum() + l2_term()).backward()),
        ("create_graph=True", gradient_penalty),
        ("Resize or convert the model before", resize),
        *(("cannot become torch.float16", part.half) for part in (model.blocks[0], model.head)),
        ("Use register_hook", lambda: model.head.bias.register_post_accumulate_grad_hook(print)),
        ("zero_grad\\(\\), and begin the step again", step_after_failure),
        ("cannot be copied", lambda: torch.save(model, io.BytesIO())),
        *(("cannot be copied", partial(copy.deepcopy, part)) for part in (model, model.blocks[0], model.head)),
    ]
    for message, mistake in refusals:
        with pytest.raises(UserError, match=message):
            mistake()
        _assert_next_step_alike(ours, plain)


def a_backward_through_changed_weights_fails_as_in_torch():
    for change in ("step", "save_and_load"):
        ours, plain = _pair()
        for loop in (ours, plain):
            loop.backward()
            loss = loop.model(loop._tokens()).sum()
            getattr(loop, change)()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
        _assert_next_step_alike(ours, plain)


def a_step_without_zero_grad_is_reported():
    loop = Loop(True)
    loop.backward()
    loop.optimizer.step()
    norms = [each.grad.norm().item() for each in loop._with_gradients()]
    assert math.hypot(*norms) == pytest.approx(loop.optimizer.grad_norm)
    for action in (loop.optimizer.step, loop.backward):
        loop.optimizer.zero_grad()
        loop.backward()
        loop.optimizer.step()
        with pytest.warns(UserWarning, match="Call zero_grad\\(\\) after step"):
            action()


def the_optimizers_state_can_be_edited():
    ours, plain = _pair()
    for loop in (ours, plain):
        loop.backward()
        loop.step()
        loop.model(loop._tokens())  # the head's weight is another tensor now
        state = loop.optimizer.state[loop.model.head.weight]
        state["exp_avg"].neg_()
        state["exp_avg_sq"], state["step"] = torch.full((5, 7), 0.1), torch.tensor(30.0)
        loop.backward()
        loop.step()
    torch.testing.assert_close(ours._weights(), dict(plain._weights()))
    compact = Loop(True, dtype=torch.bfloat16, state="compact")
    compact.step()
    with pytest.raises(UserError, match="is a copy"):
        compact.optimizer.state[compact.model.head.weight]["exp_avg"].zero_()


def weights_from_a_forward_pass_outlive_it():
    def run(loop):
        model, tokens = loop.model, loop._tokens()
        loss = model(tokens).sum()
        head, row, penalty = model.head.weight, model.head.weight.detach()[1], model.head.weight.square().sum()
        loss.backward()
        penalty.backward()
        seen = [row.sum().item(), loop.step()]
        with torch.no_grad():
            head.mul_(3)
            seen += [head.sum().item(), loop.seen_in_forward["blocks.0.up.weight"].sum().item(), loop.evaluate()]
            model.state_dict()["head.weight"].neg_()
        return [*seen, loop.evaluate()]

    ours, plain = _pair()
    assert run(ours) == pytest.approx(run(plain), rel=1e-5)


def a_freed_weight_is_never_read():
    loop, penalties = Loop(True), []
    with loop.model.blocks[1].up.register_forward_hook(lambda layer, *_: penalties.append(layer.weight.square().sum())):
        loop.model(loop._tokens())
    with pytest.raises(RuntimeError, match="needed for gradient computation"):
        penalties[0].backward()


class Unruly(nn.Module):
    """It hides its result from FSDP2, changes a weight in forward, and mixes fp32 tensors of its own in."""

    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(3, 6, max_norm=0.5), nn.Linear(6, 6)
        self.register_buffer("rotation", torch.linalg.qr(torch.randn(6, 6))[0])

    def forward(self, x):
        rows = torch.arange(3, device=x.device)
        return SimpleNamespace(hidden=self.layer(x @ self.rotation + self.table(rows) + rows[:, None] / 2))


class UnrulyNet(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Embedding(9, 6), Unruly(), Unruly())

    def forward(self, tokens):
        x = self[0](tokens)
        for block in list(self)[1:]:
            x = block(x).hidden.tanh_()  # of a view, which so loses its hooks
        return x.float().square().mean()


def blocks_may_do_what_they_like():
    for dtype, tolerance in [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)]:
        plain, model, tokens = UnrulyNet(), UnrulyNet(), torch.arange(6).view(2, 3)
        optimizer = offload_model(model, lr=0.0, dtype=dtype)
        plain(tokens).backward()
        model(tokens.to(optimizer.device)).backward()
        norms = [[each.grad.float().norm().item() for each in net.parameters()] for net in (model, plain)]
        assert relative_error(*norms) < tolerance
        assert relative_error(optimizer.trained_weights(), plain.state_dict()) < tolerance


def like_blocks_compile_once_and_whole():
    def backend(graph, _):
        graphs.append(graph)
        return graph

    graphs = []
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)) for _ in range(3)))
    optimizer = offload_model(model)
    for block in model:
        block.compile(backend=backend)
    model(torch.ones(2, 4, device=optimizer.device, dtype=torch.bfloat16, requires_grad=True)).sum().backward()
    assert [str(graph.code).count("_nn.linear(") for graph in graphs] == [2]


def hooks_from_before_stay():
    plain, model, tokens = Net(), Net(), torch.arange(4)
    for each in (plain, model):
        each.head.weight.register_hook(lambda gradient: gradient * 9)
    optimizer = offload_model(model, dtype=torch.float32)
    plain(tokens).sum().backward()
    model(tokens.to(optimizer.device)).sum().backward()
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(nn.utils.clip_grad_norm_(plain.parameters(), 1).item(), rel=1e-5)


def weights_read_and_change_as_plain_tensors():
    loop = Loop(True, dtype=torch.bfloat16)
    loop.backward()
    loop.step()  # now the master weights have low bits
    model, expected = loop.model, loop._weights()
    assert torch.equal(model.blocks[0].up.weight.detach().clone(), expected["blocks.0.up.weight"].bfloat16())
    with torch.no_grad():
        model.blocks[0].up.weight.clamp_(-0.1, 0.1)
        model.blocks[1].down.weight.data[2:4].T[1] = 7
        nn.init.zeros_(model.blocks[2].down.weight)
        model.blocks[2].up.bias.data += 1e-4  # less than bf16 would show
        model.blocks[1].up.bias.data = torch.ones(11, dtype=torch.bfloat16)  # a frozen one
        model(loop._tokens())  # so that the root is gathered
        model.head.weight.data[0].zero_()
        model.embedding.weight[3] = 2
    expected["blocks.0.up.weight"].clamp_(-0.1, 0.1)
    expected["blocks.1.down.weight"][2:4, 1] = 7
    expected["blocks.2.down.weight"].zero_()
    expected["blocks.2.up.bias"] += 1e-4
    expected["blocks.1.up.bias"].fill_(1)
    expected["head.weight"][0], expected["embedding.weight"][3] = 0, 2
    torch.testing.assert_close(loop._weights(), expected, rtol=0, atol=0)


def the_first_forward_decides_nothing():
    def norm_after(first, is_offloaded):
        model = MODELS["peft"]()
        optimizer = offload(model) if is_offloaded else None
        tokens = batches(0, 1)[0].to(device := optimizer.device if optimizer else "cpu")
        with first(model):
            model(input_ids=tokens)
        backward(model, 0, device=device)
        return nn.utils.get_total_norm([each.grad for each in model.parameters() if each.requires_grad]).item()

    for first in (lambda _: torch.inference_mode(), lambda model: model.disable_adapter()):
        assert norm_after(first, True) == pytest.approx(norm_after(first, False), rel=1e-5)


def changes_of_structure_name_the_order_that_works():
    from peft import LoraConfig, get_peft_model

    def with_new_head(model):
        model.lm_head.weight = nn.Parameter(torch.zeros(101, 32))
        return model

    for change in (partial(get_peft_model, peft_config=LoraConfig(target_modules=["q_proj"])), with_new_head):
        model = transformers_model("olmo2")
        device = offload(model).device
        with pytest.raises(UserError, match="get_peft_model, then offload_model"):
            backward(change(model), 0, device=device)
    for kind in ("olmo2", "gpt2"):
        model = transformers_model(kind)
        device = offload(model).device
        with pytest.raises(UserError, match="before offload_model"):
            model.resize_token_embeddings(120, mean_resizing=kind == "gpt2")
        assert backward(model, 0, device=device) == pytest.approx(backward(transformers_model(kind), 0), rel=1e-5)


def a_frozen_adapter_may_be_added():
    """As TRL does, for the reference. It must give just what the model gave at the start."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    model, tokens = get_peft_model(transformers_model("olmo2"), config), batches(0, 1)[0]
    optimizer = offload(model, lr=0.1, dtype=torch.bfloat16)
    with torch.no_grad():
        expected = model(input_ids=tokens.to(optimizer.device)).logits.cpu()
    model.add_adapter("start", model.peft_config["default"])
    for name, parameter in model.named_parameters():
        if ".default." in name and "lora_" in name:
            model.get_parameter(name.replace(".default.", ".start.")).data.copy_(parameter.data)
    backward(model, 0, device=optimizer.device)
    optimizer.step()
    model.set_adapter("start")
    with torch.no_grad():
        assert torch.equal(model(input_ids=tokens.to(optimizer.device)).logits.cpu(), expected)


def peft_loads_an_adapter_in_place():
    """As transformers' Trainer has it do, to resume."""
    model, other = MODELS["peft"](), MODELS["peft"]()
    for parameter in (each for each in other.parameters() if each.requires_grad):
        parameter.data *= -2
    optimizer = offload(model, dtype=torch.bfloat16)
    with tempfile.TemporaryDirectory() as folder:
        other.save_pretrained(folder)
        model.load_adapter(folder, "default", is_trainable=True, torch_device="cpu")
    for name, parameter in other.named_parameters():
        assert not parameter.requires_grad or torch.equal(optimizer.trained_weights()[name], parameter)
    backward(model, 0, device=optimizer.device)
    optimizer.step()
    assert optimizer.grad_norm > 0


class Denoiser(nn.Module):
    """Its inputs are floats, and bf16 cannot tell neighbouring timesteps or targets apart."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.stem, self.mix = nn.BatchNorm1d(4, momentum=0.01), nn.Linear(4, 6), nn.Parameter(torch.eye(6))
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 6), nn.Tanh()) for _ in range(2))

    def forward(self, x, timesteps, *, extra):
        time = (timesteps[:, None] * torch.arange(1, 7, device=x.device)).sin() @ self.mix
        x = self.stem(self.norm(x).mean(-1)) + time + timesteps[:, None].cos()
        for block in self.blocks:
            x = x + checkpoint(block, x, use_reentrant=False)
        return F.mse_loss(x.sum(1) + torch.full_like(timesteps, 3000), extra["targets"])


def inputs_and_statistics_keep_their_precision():
    plain, model = Denoiser(), Denoiser()
    optimizer = offload_model(model)
    inputs = torch.randn(8, 4, 5) + 20, torch.arange(990.0, 998), torch.arange(3001.0, 3009)
    x, timesteps, targets = (each.to(optimizer.device) for each in inputs)
    for each in (plain, model):
        each.norm.running_mean.fill_(19)  # an update of 0.01 is far below what bf16 can add to this
    expected, loss = plain(*inputs[:2], extra={"targets": inputs[2]}), model(x, timesteps, extra={"targets": targets})
    assert loss.item() == pytest.approx(expected.item(), rel=1e-2)
    expected.backward()
    loss.backward()
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(nn.utils.clip_grad_norm_(plain.parameters(), 1).item(), rel=2e-2)
    for name, statistic in plain.norm.named_buffers():
        torch.testing.assert_close(optimizer.trained_weights()[f"norm.{name}"], statistic)


def a_sequential_can_be_sliced():
    model = nn.Sequential(*(Net().blocks[n] for n in range(3)))
    x = torch.ones(2, 7)
    expected, device = model[1:](x), offload_model(model, dtype=torch.float32).device
    torch.testing.assert_close(model[1:](x.to(device)).cpu(), expected)


ON_ANY_RANKS = [
    refusals_leave_the_model_trainable,
    a_backward_through_changed_weights_fails_as_in_torch,
    a_step_without_zero_grad_is_reported,
    the_first_forward_decides_nothing,
    a_freed_weight_is_never_read,
]
ON_ONE_RANK = [
    hooks_from_before_stay,
    the_optimizers_state_can_be_edited,
    weights_read_and_change_as_plain_tensors,
    weights_from_a_forward_pass_outlive_it,
    blocks_may_do_what_they_like,
    a_sequential_can_be_sliced,
    changes_of_structure_name_the_order_that_works,
    a_frozen_adapter_may_be_added,
    peft_loads_an_adapter_in_place,
    inputs_and_statistics_keep_their_precision,
]


def _each(cases):
    """In one process, since each new one would import transformers again."""
    for case in cases:
        case()
    if getattr(torch.accelerator.current_accelerator(), "type", None) == "sim":
        assert simdevice.counters().races == []


def test_on_the_cpu():
    on_ranks(1, _each, [*ON_ANY_RANKS, *ON_ONE_RANK, like_blocks_compile_once_and_whole])


@pytest.mark.parametrize(("ranks", "cases"), [(1, ON_ANY_RANKS + ON_ONE_RANK), (2, ON_ANY_RANKS)])
def test_on_an_accelerator(accelerator, ranks, cases):
    on_ranks(ranks, _each, cases, device=accelerator(ranks))


def _run_out_of_memory_everywhere(options):
    ours, plain = _pair(**options)
    _assert_next_step_alike(ours, plain)
    idle_bytes, failures = simdevice.counters().live_bytes, 0
    for capacity in range(idle_bytes, simdevice.counters().peak_bytes, 128):
        simdevice.set_capacity(capacity)
        try:
            ours.backward()
            ours.backward()
        except torch.OutOfMemoryError:
            failures += 1
        simdevice.set_capacity(None)
        _assert_next_step_alike(ours, plain)
    assert failures > 10
    assert simdevice.counters().live_bytes == idle_bytes


def test_it_goes_on_wherever_memory_has_run_out():
    on_ranks(
        1, _each, [partial(_run_out_of_memory_everywhere, each) for each in ({}, {"resident_blocks": 2})], device="sim"
    )


def _fail_on_the_host_while_the_device_is_busy():
    """Autograd has a thread for each device, and `backward` raises the host's error without waiting for it."""
    ours, plain = _pair()
    for clean_up in (ours.optimizer.zero_grad, lambda: ours.model.head.weight.grad):
        has_begun, has_ended = threading.Event(), threading.Event()

        def linger(_, has_begun=has_begun, has_ended=has_ended):
            has_begun.set()
            time.sleep(0.2)
            has_ended.set()

        on_host = torch.ones((), requires_grad=True)
        on_host.register_hook(lambda _, has_begun=has_begun: has_begun.wait(10) / 0)
        with ours.model.blocks[1].up.weight.register_hook(linger), pytest.raises(ZeroDivisionError):
            (ours.model(ours._tokens()).sum() + on_host).backward()
        clean_up()
        assert has_ended.is_set()
        _assert_next_step_alike(ours, plain)


def test_it_goes_on_after_an_error_in_the_hosts_part_of_backward(accelerator):
    on_ranks(1, _each, [_fail_on_the_host_while_the_device_is_busy], device=accelerator())
