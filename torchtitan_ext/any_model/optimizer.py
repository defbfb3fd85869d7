"""The fast engine as a `torch.optim.Optimizer`."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchtitan_ext.any_model.mistakes import AbsentGradient, reserve_for
from torchtitan_ext.any_model.weights import Original, for_state_dict, own_part, whole_weight
from torchtitan_ext.any_model.wiring import release
from torchtitan_ext.config.sections.training import OptimizerOptions
from torchtitan_ext.distributed.shard import Shard
from torchtitan_ext.distributed.world import World
from torchtitan_ext.engine.fast.engine import FastEngine
from torchtitan_ext.errors import UserError, first_few
from torchtitan_ext.optim.adam import AdamStep
from torchtitan_ext.optim.norm import clip_scale
from torchtitan_ext.optim.state import FIELDS, Field
from torchtitan_ext.parallel.fsdp import ShardedParameter


def adam_options(group: Mapping[str, Any]) -> OptimizerOptions:
    """Of one of torch's parameter groups."""
    lr, eps, decay, (beta1, beta2) = (group[key] for key in ("lr", "eps", "weight_decay", "betas"))
    if not (lr >= 0 and eps > 0 and decay >= 0 and 0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise UserError(
            f"AdamW cannot take lr={lr}, betas=({beta1}, {beta2}), eps={eps} and weight_decay={decay}. None may be "
            "negative, eps must be above 0, and the betas below 1."
        )
    if variants := [key for key in ("amsgrad", "maximize") if group.get(key)]:
        raise UserError(f"An offloaded model is trained by plain AdamW. Remove {variants[0]} from its groups.")
    values = {"lr": lr, "eps": eps, "weight_decay": decay, "beta1": beta1, "beta2": beta2}
    return OptimizerOptions().model_copy(update={name: float(value) for name, value in values.items()})


class _ParameterState(Mapping[str, Tensor]):
    """An entry of `optimizer.state`. Its tensors are read from the engine when they are asked for."""

    _KEYS = ("step", *FIELDS)

    def __init__(self, read: Callable[[Any], Tensor], steps: int) -> None:
        self._read, self.steps = read, steps

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._KEYS:
            raise KeyError(key)
        return torch.tensor(float(self.steps)) if key == "step" else self._read(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._KEYS)

    def __len__(self) -> int:
        return len(self._KEYS)


class OffloadedAdamW(torch.optim.Optimizer):
    """What `offload_model` returns. On several ranks, every rank must make the same calls."""

    def __init__(
        self,
        model: nn.Module,
        originals: Mapping[str, Original],
        engine: FastEngine,
        world: World,
        defaults: dict[str, Any],
        max_norm: float | None,
        averages_over_ranks: bool,
    ) -> None:
        self.device = world.device
        self.max_norm = max_norm
        self.grad_norm: float | None = None  # of the last step, before clipping
        self._model, self._originals, self._engine, self._world = model, originals, engine, world
        self._units = [state.unit for state in engine.states]
        self._parameters: dict[Tensor, ShardedParameter] = {
            each.fsdp.sharded: each for unit in self._units for each in unit.parameters
        }
        self._successors: dict[Tensor, Tensor] = {
            originals[each.shard.name].parameter: new for new, each in self._parameters.items()
        }
        self._trained = [each for each in model.parameters() if each.requires_grad]
        self._rank_weight = 1 / world.layout.ranks if averages_over_ranks else 1.0
        self._measured: tuple[float, set[str]] | None = None
        super().__init__(self._trained, defaults)
        reserve_for(self, [*self._trained, *(old for old in self._successors if old.requires_grad)])
        self._absent = {each: AbsentGradient(each, self._share_of_norm) for each in self._trained}
        self._units[-1].group.at_end_of_backward(self._after_backward)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Every trained parameter is in a group from the start, so this takes its parameters out of their old ones."""
        adam_options(self.defaults | param_group)
        members = [self._successors.get(each, each) for each in members_of(param_group)]
        if any(each not in self._parameters for each in members):
            raise UserError("A parameter group has a tensor that is no parameter of the offloaded model. Remove it.")
        moving = dict.fromkeys(each for each in members if each.requires_grad)
        for group in self.param_groups:
            group["params"] = [each for each in group["params"] if each not in moving]
        super().add_param_group(param_group | {"params": list(moving)})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Clip, and begin the update. It goes on behind the next forward, and it uses the gradients up."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._check_nothing_was_frozen()
        self.grad_norm, with_gradients = self._measure()
        if not self.state:  # not before, as in torch: accelerate moves whatever state there is to the GPU
            self._begin_state({})
        if not math.isfinite(self.grad_norm):
            warnings.warn(f"The gradient norm is {self.grad_norm}, so this step is skipped.", stacklevel=3)
        elif with_gradients:
            release(self._units)  # a forward pass since backward has left weights that are about to be stale
            scale = self._rank_weight * clip_scale(self.grad_norm, self.max_norm or 0)
            self._engine.take(self._adam_step(with_gradients, scale))
            self._forget_gradients()
        self.zero_grad()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._measured is not None or self._engine.names_with_gradients or self._trained[0].grad is not None:
            self._engine.discard_gradients()
        self._forget_gradients()

    def wait(self) -> None:
        """Return when the last update is in the model's weights. The model's own methods do this by themselves."""
        self._engine.wait()

    def trained_weights(self, dtype: torch.dtype | None = None) -> dict[str, Any]:
        """The model's state dict, whole and on the host, from the fp32 master weights. It is empty but on rank 0.

        Each weight has the dtype that it came with, unless `dtype` is given.
        """

        @cache  # so that tied weights stay one tensor
        def whole(value: Tensor) -> Tensor:
            if value not in self._parameters:
                return value.detach().to("cpu", copy=True)
            shard = self._parameters[value].shard
            original = self._originals[shard.name]
            weight = whole_weight(self._engine, shard, dtype or original.dtype, self._world)
            return weight.view(original.shape) if self._world.rank == 0 else weight

        held = self._model.state_dict(keep_vars=True)
        weights = {key: whole(value) if isinstance(value, Tensor) else value for key, value in held.items()}
        return weights if self._world.rank == 0 else {}

    def state_dict(self) -> dict[str, Any]:
        """As AdamW's, with each fp32 master `weight` beside its moments. On several ranks they are DTensors."""
        state_dict = super().state_dict()
        return state_dict | {"state": {number: dict(entry) for number, entry in state_dict["state"].items()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Its own, from any options, or that of torch's AdamW. Whole tensors load on any number of ranks."""
        groups, saved = state_dict["param_groups"], state_dict["state"]
        if [len(group["params"]) for group in groups] != [len(group["params"]) for group in self.param_groups]:
            raise UserError("The saved optimizer has other parameter groups. Make the same ones before loading it.")
        numbers = (number for group in groups for number in group["params"])
        members = (parameter for group in self.param_groups for parameter in group["params"])
        entries = {parameter: saved.get(number) or {} for parameter, number in zip(members, numbers, strict=True)}
        shards = {parameter: self._parameters[parameter].shard for parameter in entries}
        parts = {shard: _own_parts(entries[parameter], shard) for parameter, shard in shards.items()}

        super().load_state_dict({"param_groups": groups, "state": {}})
        if saved:
            self._begin_state({parameter: int(entry.get("step", 0)) for parameter, entry in entries.items()})
        release(self._units)
        for shard, fields in parts.items():
            for field, values in fields.items():
                self._engine.write(shard, field, shard.box, values)

    def _begin_state(self, steps: Mapping[Tensor, int]) -> None:
        for parameter in self._trained:
            read = partial(self._saved, self._parameters[parameter])
            self.state[parameter] = _ParameterState(read, steps.get(parameter, 0))

    def _saved(self, parameter: ShardedParameter, field: Field) -> Tensor:
        values, original = self._engine.view(parameter.shard, field), self._originals[parameter.shard.name]
        return for_state_dict(values, parameter, original, self._world.layout.ranks)

    def _after_backward(self) -> None:
        self._measured = None
        for parameter, absent in self._absent.items():
            parameter.grad = absent

    def _forget_gradients(self) -> None:
        self._measured = None
        for parameter in self._trained:
            parameter.grad = None

    def _measure(self) -> tuple[float, set[str]]:
        """The norm, and the parameters that have a gradient on any rank. It is the step's one read from the device."""
        if self._measured is None:
            names = [self._parameters[parameter].shard.name for parameter in self._trained]
            shares = self._engine.squared_gradient_norm().view(1)
            counts = [float(name in self._engine.names_with_gradients) for name in names]
            if self._world.layout.ranks > 1:
                shares = torch.cat([shares, shares.new_tensor(counts)])
                dist.all_reduce(shares)
            squared_norm, *summed = shares.tolist()
            with_gradients = {name for name, count in zip(names, summed or counts, strict=True) if count}
            self._measured = self._rank_weight * math.sqrt(squared_norm), with_gradients
        return self._measured

    def _share_of_norm(self) -> float:
        return self._measure()[0] / math.sqrt(len(self._trained))

    def _adam_step(self, with_gradients: set[str], gradient_scale: float) -> AdamStep:
        """As in torch, a parameter without a gradient is left alone, and keeps its own count of steps."""
        steps: dict[str, AdamStep | None] = {each.shard.name: None for each in self._parameters.values()}
        for group, options in [(group, adam_options(group)) for group in self.param_groups]:
            numbered = cache(partial(AdamStep, options, lr=options.lr))  # neighbours with one step update in one call
            for parameter in group["params"]:
                if (name := self._parameters[parameter].shard.name) in with_gradients:
                    self.state[parameter].steps += 1
                    steps[name] = numbered(self.state[parameter].steps)
        return AdamStep(OptimizerOptions(), 1, 0.0, gradient_scale, exceptions=steps)

    def _check_nothing_was_frozen(self) -> None:
        if changed := [
            each.shard.name for new, each in self._parameters.items() if new.requires_grad != each.shard.trainable
        ]:
            raise UserError(
                f"requires_grad of {first_few(changed, 2)} has changed since offload_model. Freeze parameters and add "
                "adapters before that call. To hold some still for a while, put them in a group with lr=0."
            )


def _own_parts(entry: Mapping[str, Tensor], shard: Shard) -> dict[Field, Tensor]:
    """This rank's parts of one parameter's saved state, in the order to write them in."""
    if not entry:
        return dict.fromkeys(FIELDS[1:], torch.zeros(()).expand(shard.box.sizes))
    if not {"step", "exp_avg", "exp_avg_sq"} <= entry.keys():
        raise UserError(f"The saved state of {shard.name} is not AdamW's. Start with a fresh optimizer state.")
    parts = {field: own_part(entry[field], shard) for field in FIELDS if field in entry}
    if any(part is None for part in parts.values()):
        raise UserError(
            f"The saved state of {shard.name} has another shape, or was saved by another number of ranks. Load it "
            "into the same model, and use torch.distributed.checkpoint to change the ranks."
        )
    return cast(dict[Field, Tensor], parts)


def members_of(group: Mapping[str, Any]) -> list[Tensor]:
    """torch also takes a single tensor, and pairs of a name and a tensor."""
    given = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
    return [each[1] if isinstance(each, tuple) else each for each in given]
