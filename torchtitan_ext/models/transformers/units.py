"""The units of a model of transformers: its stem, its blocks, and its tail."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchtitan_ext.errors import UserError
from torchtitan_ext.machine.device import upload
from torchtitan_ext.models.chain import HIDDEN, UnitSpec
from torchtitan_ext.models.transformers import survey
from torchtitan_ext.models.transformers.balance import Balance
from torchtitan_ext.models.transformers.model import Call, TransformersDecoder
from torchtitan_ext.models.transformers.tail import Step, replay
from torchtitan_ext.models.units import BlockUnit, Bundle, Context, OutputUnit, Unit
from torchtitan_ext.nn.attention import example_spans
from torchtitan_ext.nn.padded_logits import padded_logits


def make_unit(model: Any, spec: UnitSpec) -> Unit:
    if spec.layer is None:
        return TailUnit(model) if spec.gives_logits else StemUnit(model)
    model.fuse_linears(model.blocks[spec.layer])
    return (SharingBlockUnit if spec.shares_tensors else PlainBlockUnit)(model, spec.layer)


@contextmanager
def standing_in(model: TransformersDecoder, forward: Callable[[int, dict[survey.Slot, Any]], Any]) -> Iterator[None]:
    """Inside, transformers' model calls `forward` in place of each block, with the block's number and its arguments."""

    def stand_in(layer: int, *args: Any, **kwargs: Any) -> Any:
        return forward(layer, survey.arguments_by_slot(args, kwargs))

    blocks = [vars(vars(block)["own"]) for block in model.layers]
    for layer, block in enumerate(blocks):
        block["forward"] = partial(stand_in, layer)
    try:
        yield
    finally:
        for block in blocks:
            del block["forward"]


class _LastBlock(Exception):
    """Ends the model's forward, whose tail runs later."""


class StemUnit(Unit):
    """Runs the model's own forward up to its last block, with stand-ins that only note each block's arguments."""

    model: TransformersDecoder

    def __init__(self, model: TransformersDecoder) -> None:
        super().__init__(model.chain.units[0])
        self.embedding, self.stem = model.embedding, model.stem
        self._survey = model.description.survey
        vars(self)["model"] = model

    def propagate(self, bundle: Bundle, context: Context) -> Bundle:
        for module in self.model.around_blocks:
            module.training = self.training
        positions, apart = context.host_positions, self.model.kept_apart
        last_layer = self.model.description.last_layer_with_experts
        is_watched = self.training and last_layer is not None
        balance = Balance(context, self.model.balancing_weight, last_layer or 0) if is_watched else None
        run = partial(self._run, balance)
        if positions is None or len(apart) <= len(self._survey.blocks):
            on_device = context.positions
            if on_device is None and positions is not None:
                on_device = upload(positions, context.inputs.device)
            outputs, context.prepared["whole"] = run(context.inputs, on_device, positions)
        if positions is not None and apart:
            examples = [context.inputs[rows, start:stop] for rows, start, stop in example_spans(positions)]
            bundles, calls = zip(*(run(tokens, None, None, tokens.shape[1]) for tokens in examples), strict=True)
            context.prepared["apart"] = list(zip(*calls, strict=True))
            if None in apart:
                shape = (*context.inputs.shape, -1)
                outputs = {name: torch.cat([each[name] for each in bundles], dim=1).view(shape) for name in bundles[0]}
        # Even if frozen: FSDP frees a block when its input's gradient arrives.
        return outputs | {HIDDEN: outputs[HIDDEN].requires_grad_()}

    def _run(
        self,
        balance: Balance | None,
        tokens: Tensor,
        positions: Tensor | None,
        host_positions: Tensor | None,
        length: int | None = None,
    ) -> tuple[dict[str, Tensor], list[Call]]:
        blocks, forms, calls, outputs = self._survey.blocks, self._survey.forms, [], {}

        def note(layer: int, arguments: dict[survey.Slot, Any]) -> Any:
            block = blocks[layer]
            hidden = arguments.pop(block.hidden_slot)
            if layer == 0:
                outputs[HIDDEN] = forms[HIDDEN].to_bundle(hidden)
            for slot, name in block.inputs.items():
                outputs[name] = forms[name].to_bundle(arguments.pop(slot))
            calls.append(Call(arguments, host_positions, length, balance))
            if layer == len(blocks) - 1:
                raise _LastBlock
            return hidden if block.result_length is None else (hidden, *[None] * (block.result_length - 1))

        given = {"position_ids": positions} if positions is not None and self._survey.takes_positions else {}
        with standing_in(self.model, note), suppress(_LastBlock):
            self.model.own(input_ids=tokens, use_cache=False, **given)
        if len(calls) != len(blocks):
            raise UserError(
                "This model skips some of its blocks by the values that it draws, which cannot be followed."
            )
        return outputs, calls


class PlainBlockUnit(BlockUnit):
    def __init__(self, model: TransformersDecoder, layer: int) -> None:
        super().__init__(model, layer)
        self._kept_apart = model.kept_apart

    def constants(self, context: Context) -> tuple[Sequence[Call]]:
        if self.layer in self._kept_apart and context.host_positions is not None:
            return (context.prepared["apart"][self.layer],)
        return ([context.prepared["whole"][self.layer]],)


class SharingBlockUnit(PlainBlockUnit):
    def propagate(self, bundle: Bundle, context: Context) -> Bundle:
        hidden, *shared = (bundle[name] for name in self.spec.reads)
        outputs = self.block(hidden, *self.constants(context), *shared)
        return dict(zip(self.spec.writes, [outputs] if isinstance(outputs, Tensor) else outputs, strict=True))


class TailUnit(OutputUnit):
    def __init__(self, model: TransformersDecoder) -> None:
        super().__init__(model)
        self._description = model.description
        vars(self)["own"] = model.own

    def logits(self, hidden: Tensor, may_pad: bool = False) -> Tensor:
        description, own = self._description, vars(self)["own"]
        steps, tokens = description.survey.tail, hidden.reshape(1, -1, hidden.shape[-1])

        def call_module(step: Step, *args: Any, **kwargs: Any) -> Any:
            if step.callee != description.head_path:
                return own.get_submodule(step.callee)(*args, **kwargs)
            if not may_pad or args[0].ndim != 3:
                return self.head(*args, **kwargs)
            logits = padded_logits(args[0][0], self.head)  # a soft cap would make the padding count
            return (logits if step is steps[-1] else logits[:, : self.head.out_features]).unsqueeze(0)

        substitutes = {survey.SEQUENCES: 1, survey.TOKENS: tokens.shape[1], torch.device("meta"): hidden.device}
        substitutes[survey.DTYPE] = getattr(self.head, "weight", hidden).dtype
        logits = replay(steps, own, description.survey.forms[HIDDEN].from_bundle(tokens), substitutes, call_module)
        return logits.reshape(*hidden.shape[:-1], -1)
