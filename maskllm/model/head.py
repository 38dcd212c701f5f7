"""A model's output head, as a function of its text decoder's last hidden states."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from maskllm.errors import UserError
from maskllm.model.layers import text_decoder

TINY, HUGE = 2.0**-20, 2.0**30
TOLERANCE = 0.02


class Head(nn.Module):
    """Hidden states to float32 logits, as the model's own forward pass computes them.

    Families scale, cap and cut their logits under many different config keys. So none is read: the model is
    run, and known values are fed in after its head to see what it does to them.
    """

    banned: Tensor | None

    @torch.no_grad()
    def __init__(self, model: Any) -> None:
        super().__init__()
        device = model.get_input_embeddings().weight.device
        inputs: dict[str, Any] = {"input_ids": torch.arange(3, 7, device=device)[None], "use_cache": False}
        hidden, calls = _calls_after_decoder(model, inputs)
        linears = [x for module, _ in calls for x in module.modules() if isinstance(x, nn.Linear)]
        head = model.get_output_embeddings() or (linears[-1] if linears else None)
        if hidden is None or head is None or not calls or calls[0][1].shape != hidden.shape:
            raise _unknown(model)
        self.projection, self.layers = head, nn.Sequential(*(module for module, _ in calls))
        given, hidden = calls[0][1].double(), hidden.double()
        self.input_scale = _rounded((given * hidden).sum() / hidden.square().sum())

        def feed(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            values = torch.tensor([TINY, HUGE, 0, 0], device=device)
            return values[:, None].expand(output.shape).clone()

        with calls[-1][0].register_forward_hook(feed):
            small, large, zero, _ = model(**inputs).logits[0].float()
        self.vocabulary, banned = len(zero), zero < -HUGE
        self.register_buffer("banned", banned if banned.any() else None, persistent=False)
        self.scale = _rounded(small.max() / TINY)
        self.cap = _rounded(large.max()) if large.max() < self.scale * HUGE / 2 else None
        self.verify(model, inputs["input_ids"])

    def forward(self, hidden: Tensor) -> Tensor:
        if self.input_scale != 1:
            hidden = hidden * self.input_scale
        logits: Tensor = self.layers(hidden)[..., : self.vocabulary].float()
        if self.scale != 1:
            logits = logits * self.scale
        if self.cap:
            logits = (logits / self.cap).tanh() * self.cap
        return logits if self.banned is None else logits.masked_fill(self.banned, -HUGE)

    @torch.no_grad()
    def verify(self, model: Any, input_ids: Tensor) -> None:
        expected = model(input_ids=input_ids, use_cache=False).logits.float()
        found = self(text_decoder(model)(input_ids=input_ids, use_cache=False).last_hidden_state)
        if found.shape != expected.shape:
            raise _unknown(model)
        allowed = expected > -HUGE
        if (found - expected)[allowed].norm() > TOLERANCE * expected[allowed].norm():
            raise _unknown(model)


def _calls_after_decoder(model: Any, inputs: Any) -> tuple[Tensor | None, list[tuple[nn.Module, Tensor]]]:
    """The decoder's last hidden states, and each module that runs after it, with its input."""
    decoder, outputs, calls = text_decoder(model), list[Any](), []

    def beside_decoder(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if decoder not in child.modules():
                yield child
            elif child is not decoder:
                yield from beside_decoder(child)

    def note(module: nn.Module, args: tuple[Any, ...]) -> None:
        if outputs and len(args) == 1:
            calls.append((module, args[0]))

    with ExitStack() as hooks:
        hooks.enter_context(decoder.register_forward_hook(lambda _, __, output: outputs.append(output)))
        for module in beside_decoder(model):
            hooks.enter_context(module.register_forward_pre_hook(note))
        model(**inputs)
    return getattr(outputs[-1], "last_hidden_state", None) if outputs else None, calls


def _rounded(measured: Tensor) -> float:
    return float(f"{float(measured):.6g}")


def _unknown(model: Any) -> UserError:
    return UserError(
        f"{type(model).__name__} does not compute its logits by an output head from its text decoder's last "
        "hidden states, and mask learning needs that. `maskllm prune` still works on it."
    )
