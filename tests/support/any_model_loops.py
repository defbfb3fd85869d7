"""What loops do, as actions that are taken alike on an offloaded model and on one that torch's AdamW trains."""

import copy
import random
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.training import relative_error
from torchtitan_ext import offload_model

ADAM = {"lr": 1e-2, "weight_decay": 0.3, "eps": 1e-2}  # with this eps, the size of a gradient matters to its step
MAX_NORM = 0.5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.rare = nn.Linear(7, 11), nn.Linear(11, 7), nn.Linear(7, 7)
        self.probe = nn.Parameter(torch.randn(7, 2))

    def forward(self, x, takes_rare_path=False):
        x = x + self.down(self.up(self.rare(x) if takes_rare_path else x).tanh())
        self.auxiliary_loss = _mean_square(x @ self.probe)  # made after the output, so its backward comes first
        return x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.blocks = nn.Embedding(13, 7), nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(7, 5)
        self.blocks[1].up.bias.requires_grad_(False)
        for parameter in self.parameters():
            parameter.data = parameter.data.bfloat16().float()

    def forward(self, tokens, takes_rare_path=False, recomputes=False):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, takes_rare_path, use_reentrant=False) if recomputes else block(x, takes_rare_path)
        return self.head(x)


class Loop:
    """Each public method is an action. It returns what the loop would see, which must be the same on both sides."""

    def __init__(self, is_offloaded, seed=0, **options):
        self.model, self.is_offloaded, self.random = Net(), is_offloaded, random.Random(seed)
        self.earlier_parameters = list(self.model.parameters())
        self.seen_in_forward = dict(self.model.named_parameters())
        if is_offloaded:
            self.optimizer = offload_model(self.model, **ADAM, **{"dtype": torch.float32} | options)
        else:
            self.optimizer = torch.optim.AdamW([each for each in self.model.parameters() if each.requires_grad], **ADAM)
        self.model.head.register_forward_hook(self._note_parameters)
        self.model.blocks[0].up.register_forward_hook(self._note_parameters)
        self.device, self.max_norm = getattr(self.optimizer, "device", "cpu"), options.get("max_norm")

    def _note_parameters(self, module, *_):
        name = "head" if module is self.model.head else "blocks.0.up"
        self.seen_in_forward |= dict(module.named_parameters(name))

    def _tokens(self):
        """An offloaded model's rank takes its own rows, and the plain one takes all."""
        generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        tokens = torch.randint(13, (dist.get_world_size(), 4), generator=generator)
        return (tokens[dist.get_rank()] if self.is_offloaded else tokens).to(self.device)

    def _loss(self):
        return _mean_square(self.model(self._tokens(), self.random.random() < 0.3, self.random.random() < 0.3))

    def _loss_of_a_part(self):
        x = self.model.embedding(self._tokens())
        for block in self.model.blocks[: self.random.randrange(3)]:
            x = block(x)
        return _mean_square(self.model.head(x))

    def _parameter(self):
        """By any of the ways to it."""
        number = self.random.randrange(len(self.earlier_parameters))
        name, listed = list(self.model.named_parameters())[number]
        ways = [listed, self.model.get_parameter(name), self.earlier_parameters[number], self.seen_in_forward[name]]
        return self.random.choice(ways)

    def _trained(self):
        while not (parameter := self._parameter()).requires_grad:
            pass
        return parameter

    def _with_gradients(self):
        return [each for each in self.model.parameters() if each.grad is not None]

    def backward(self):
        self._loss().backward()

    def many_backwards(self):
        for _ in range(5):
            (self._loss() / 5).backward()

    def two_graphs(self):
        for loss in [self._loss_of_a_part(), self._loss()][:: self.random.choice([1, -1])]:
            loss.backward()

    def one_graph_twice(self):
        (loss := self._loss()).backward(retain_graph=True)
        loss.backward()

    def zero_between_forward_and_backward(self):
        loss = self._loss()
        self.zero_all()
        loss.backward()

    def backward_of_a_part(self):
        self._loss_of_a_part().backward()

    def backward_into_some(self):
        self._loss().backward(inputs=[self._trained(), self._trained()])

    def backward_from_inside_a_block(self):
        seen = []
        with self.random.choice(self.model.blocks).down.register_forward_hook(lambda _, args, y: seen.append(y)):
            self.model(self._tokens())
        _mean_square(seen[0]).backward()

    def backward_with_an_auxiliary_loss(self):
        loss = _mean_square(self.model(self._tokens()))
        auxiliary = self.random.choice(self.model.blocks).auxiliary_loss
        self.random.choice([auxiliary, loss + auxiliary]).backward()

    def take_gradients_and_keep_none(self):
        loss = self.model(self._tokens()).float().exp().mean()
        gradients = torch.autograd.grad(loss, [self._trained(), self.model.head.bias], allow_unused=True)
        return self._mean_over_ranks(gradients[1][0])

    def backward_with_a_hook(self):
        with self._trained().register_hook(lambda gradient: gradient * -2):
            self.backward()

    def failed_backward(self):
        def plant(module, args, output):
            output.register_hook(_run_out_of_memory)

        with self.random.choice(self.model.blocks).up.register_forward_hook(plant):
            loss = _mean_square(self.model(self._tokens()))
        with pytest.raises(torch.OutOfMemoryError):
            loss.backward()
        self.zero_all(may_keep_zeros=False)  # which gradients exist by then is up to autograd

    def failed_forward(self):
        failing = self.random.choice(self.model.blocks).down
        with failing.register_forward_hook(_run_out_of_memory), pytest.raises(torch.OutOfMemoryError):
            self._loss()

    def evaluate(self):
        with self.random.choice([torch.no_grad, torch.inference_mode, torch.enable_grad])():
            return self._mean_over_ranks(self._loss())

    def evaluate_a_part(self):
        with self.random.choice([torch.no_grad, torch.inference_mode, torch.enable_grad])():
            return self._mean_over_ranks(self._loss_of_a_part())

    def zero_all(self, may_keep_zeros=True):
        owner = self.random.choice([self.model, self.optimizer, None])
        if owner is not None:
            owner.zero_grad(set_to_none=not may_keep_zeros or self.random.random() < 0.7)
        for parameter in self.model.parameters() if owner is None else ():
            parameter.grad = None

    def zero_a_module(self):
        self.random.choice([self.model.head, self.model.blocks[0], self.model.blocks[2].up]).zero_grad()

    def drop_a_gradient(self):
        self._parameter().grad = None

    def assign_a_gradient(self):
        parameter = self._trained()
        parameter.grad = torch.arange(parameter.numel()).view(parameter.shape).cos().to(parameter.dtype) / 8

    def scale_gradients(self):
        for parameter in self._with_gradients():
            parameter.grad /= 3

    def scale_a_gradient(self):
        if (parameter := self._trained()).grad is not None:
            parameter.grad.data.mul_(-4)

    def clip(self):
        return nn.utils.clip_grad_norm_(self.model.parameters(), 0.3, foreach=self.random.random() < 0.5).item()

    def clip_a_block(self):
        return nn.utils.clip_grad_norm_(self.model.blocks[1].parameters(), 0.05).item()

    def read_a_norm(self):
        gradient = self._trained().grad
        return 0.0 if gradient is None else gradient.norm().item()

    def edit_a_weight(self):
        with torch.no_grad():
            parameter = self._trained()
            self.random.choice([parameter, parameter.data]).mul_(0.5)

    def swap_a_weight_out_and_back(self):
        """As one does to evaluate a moving average."""
        weight = self.random.choice([self.model.head, *(block.down for block in self.model.blocks)]).weight
        backup, weight.data = weight.data, weight.data * 2
        loss = self.evaluate()
        weight.data = backup
        return loss

    def reset_state(self):
        if self.random.random() < 0.3:
            self.optimizer.state.clear()
        else:
            self.optimizer.state.pop(self.random.choice(self.optimizer.param_groups[0]["params"]), None)

    def save_and_load(self):
        saved = copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))
        self.edit_a_weight()
        self.model.load_state_dict(saved[0])
        self.optimizer.load_state_dict(saved[1])

    def step(self):
        if not self.is_offloaded:
            norm = nn.utils.clip_grad_norm_(self.model.parameters(), self.max_norm or torch.inf).item()
        self.optimizer.step()
        self.zero_all()
        return self.optimizer.grad_norm if self.is_offloaded else norm

    def _mean_over_ranks(self, value):
        value = value.detach().to("cpu", torch.float32, copy=True)
        if self.is_offloaded:
            dist.all_reduce(value)
        return value.item() / (dist.get_world_size() if self.is_offloaded else 1)

    def _weights(self):
        return self.optimizer.trained_weights() if self.is_offloaded else self.model.state_dict()


ACTIONS = [name for name in vars(Loop) if not name.startswith("_")]


def assert_alike(actions, seed=0, tolerance=1e-5, **options):
    """Inside `on_ranks`."""
    ours, plain, start = Loop(True, seed, **options), Loop(False, seed, **options), Net().state_dict()
    for number, action in enumerate(actions):
        with _naming(seed, options, actions[: number + 1]), warnings.catch_warnings():
            warnings.filterwarnings("error", "An offloaded model")
            expected, seen = (getattr(loop, action)() or 0.0 for loop in (plain, ours))
            assert seen == pytest.approx(expected, rel=tolerance), (seen, expected)
    if weights := ours._weights():
        moved = ({name: each[name] - start[name] for name in start} for each in (weights, plain._weights()))
        assert relative_error(*moved) < tolerance, (seed, options, actions)


@contextmanager
def _naming(*case):
    try:
        yield
    except BaseException as error:
        error.add_note(f"In {case}")
        raise


def _mean_square(values):
    return values.float().square().mean()


def _run_out_of_memory(*_):
    raise torch.OutOfMemoryError("planted")
