"""The checks that every command makes on a model and the tokens that it is about to read.

They run the model on a few tokens and watch what it does, so they hold for any family.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maskllm.data import Batch, Samples, Splits
from maskllm.data.samples.segments import KnownTokens, OneExamplePerRow, require_token_below
from maskllm.errors import UserError
from maskllm.model.attributes import evaluating
from maskllm.model.layers import StopForward, decoder_blocks, text_decoder

log = logging.getLogger(__name__)

HALF = 8  # tokens in each half of a test row
FIRST, SECOND = slice(HALF), slice(HALF, None)
ROUNDING = 0.02  # the most that rounding changes 16-bit outputs by, relative to their size

Forward = Callable[[Tensor], Tensor]


def fit_samples(model: Any, samples: Samples) -> Samples:
    """The samples in a form that `model` reads correctly. A model that cannot read them is refused."""
    return _fit(model, [samples])[0]


def fit_splits(model: Any, splits: Splits) -> Splits:
    train, validation, test = _fit(model, [splits.train, splits.validation, splits.test])
    return replace(splits, train=train, validation=validation, test=test)


def require_known_tokens(model: Any, batch: Batch) -> Batch:
    require_token_below(int(batch.input_ids.max()), _vocabulary(model))
    return batch


def require_gradients(model: Any) -> None:
    with evaluating(model):
        if _input_gradient(model, lambda: _logits(model)(_rows(model, slice(0))[:1, :2])) is None:
            raise UserError(
                f"{type(model).__name__} gives no gradients in evaluation mode, and learning needs them. "
                "`maskllm prune` still works on it."
            )


def _fit(model: Any, parts: list[Samples]) -> list[Samples]:
    if not model.get_input_embeddings().weight.is_meta:
        with evaluating(model):
            _require_causal(model)
            _require_window(model, parts[0].seq_len)
            if parts[0].traits.prompted:
                _require_free_attention(model, parts[0].seq_len)
            elif any(part.traits.packed for part in parts) and _leaks(model):
                name = type(model).__name__
                log.info(
                    "%s lets one packed example see the next, so each example gets a row of its own.", name
                )
                parts = [
                    part.map_sources(lambda x: OneExamplePerRow(x) if x.traits.packed else x)
                    for part in parts
                ]
    return [KnownTokens(part, _vocabulary(model)) for part in parts]


def _vocabulary(model: Any) -> int:
    rows = len(model.get_input_embeddings().weight)
    return min(rows, getattr(model.get_output_embeddings(), "out_features", rows))


def _rows(model: Any, changed: slice) -> Tensor:
    """Two rows of tokens that differ only in the `changed` places."""
    ids = torch.arange(11, 11 + 2 * HALF, device=model.get_input_embeddings().weight.device).repeat(2, 1)
    ids[1, changed] += 2 * HALF
    return ids % _vocabulary(model)


def _logits(model: Any) -> Forward:
    return lambda ids: model(input_ids=ids, use_cache=False).logits.float()


def _require_causal(model: Any) -> None:
    name = type(model).__name__
    try:
        logits = _logits(model)(_rows(model, SECOND))
    except (torch.OutOfMemoryError, UserError):
        raise
    except Exception as error:  # a model that needs images or sound fails in its own way
        cause = str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
        raise UserError(
            f"{name} does not run on text alone ({cause}). Give a causal language model."
        ) from error
    if logits.shape[:-1] != (2, 2 * HALF):
        raise UserError(
            f"{name} does not predict one token for each token of text. Give a causal language model."
        )
    if _depends(model, _logits(model), logits, watched=FIRST, changed=SECOND):
        raise UserError(
            f"{name} lets each token see the tokens after it, so it cannot be scored on predicting them. "
            "Give a causal language model."
        )


def _require_free_attention(model: Any, seq_len: int) -> None:
    """Refuse a model that does not attend exactly as an attention mask says."""
    name, config = type(model).__name__, model.config.get_text_config()
    for key in ("sliding_window", "attention_chunk_size"):  # the mask takes the place of these limits
        if (window := getattr(config, key, None)) and window < seq_len:
            raise UserError(
                f"{name} attends over only {window:,} tokens in some layers, and --objective needs a whole "
                f"window. Use --seq-len {window} or less."
            )
    places = torch.arange(2 * HALF).repeat(2, 1)
    # A model that takes no such mask fails in its own way.
    with suppress(TypeError, ValueError, IndexError, RuntimeError, AssertionError):
        if (
            all(_sees(model, FIRST, SECOND, places, torch.full_like(places, 2 * HALF - 1)))
            and not any(_sees(model, FIRST, SECOND, places, places))
            and not any(_sees(model, SECOND, FIRST, places % HALF, places))
        ):
            return
    raise UserError(
        f"{name} cannot let a prompt attend both ways: that needs `sdpa` attention in every layer, which "
        "follows the mask that it is given. Leave out --objective."
    )


def _leaks(model: Any) -> bool:
    """Whether the second example of a packed row gives other outputs than it does alone."""
    try:
        return any(_sees(model, SECOND, FIRST, torch.arange(HALF).repeat(2, 2)))
    except (TypeError, ValueError, IndexError):  # it takes no position_ids, or not in this shape
        return True


def _sees(
    model: Any, watched: slice, changed: slice, positions: Tensor, last_visible: Tensor | None = None
) -> Iterator[bool]:
    """Scoring runs the whole model and learning only its decoder, and a wrapper may build its own mask."""

    def outputs(part: nn.Module, ids: Tensor) -> Any:
        found = part(**Batch(ids, ids, positions, last_visible).to(ids.device).inputs())
        return found[0].float()

    for run in (partial(outputs, model), partial(outputs, text_decoder(model))):
        yield _depends(model, run, run(_rows(model, changed)), watched, changed)


def _depends(model: Any, run: Forward, outputs: Tensor, watched: slice, changed: slice) -> bool:
    """Whether the outputs at the `watched` places depend at all on the tokens at the `changed` ones."""
    a, b = outputs[:, watched].float().nan_to_num()
    if torch.equal(a, b):
        return False
    # A small difference may be rounding or a weak dependence. The gradient of rounding is exactly zero.
    gradient = _input_gradient(model, lambda: run(_rows(model, changed))[:, watched])
    if gradient is None:
        return bool((a - b).norm() > ROUNDING * a[a > -1e4].norm())
    gradient = gradient if len(gradient) == len(outputs) else gradient.transpose(0, 1)  # time may come first
    return bool(gradient[:, changed].max() > 1e-6 * gradient[:, watched].max())


def _input_gradient(model: Any, run: Callable[[], Tensor]) -> Tensor | None:
    """How much the outputs of `run` depend on each token's embedding. Some models and kernels cannot say."""
    embedded: list[Tensor] = []

    def track(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    try:
        with torch.enable_grad(), model.get_input_embeddings().register_forward_hook(track):
            seen = run().float()
            return torch.autograd.grad(seen[seen > -1e4].square().sum().sqrt(), embedded[0])[0].float().abs()
    except (RuntimeError, AssertionError, IndexError):
        return None


def _require_window(model: Any, seq_len: int) -> None:
    """Refuse a window that overruns a table of positions, whatever limit the config states."""
    if getattr(model.config.get_text_config(), "rope_parameters", None) or _takes(model, seq_len):
        return  # rotary positions are computed for any length
    limit = bisect_left(range(1, seq_len), True, key=lambda length: not _takes(model, length))
    raise UserError(f"--seq-len {seq_len} is beyond the model's {limit} positions. Use {limit} or less.")


def _takes(model: Any, length: int) -> bool:
    """Whether the model gets through its first block with so many tokens."""

    def in_table(module: nn.Embedding, args: Any) -> None:
        # On a GPU, an index beyond the table would end the process.
        if type(module) is nn.Embedding and args and args[0].max() >= module.num_embeddings:
            raise IndexError

    def stop(*_: Any) -> None:
        raise StopForward

    ids = _rows(model, slice(0))[:1, :1].repeat(1, length)
    with ExitStack() as hooks, suppress(StopForward):
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_pre_hook(in_table))
        for block in decoder_blocks(model)[:1]:
            hooks.enter_context(block.register_forward_hook(stop))
        try:
            model(input_ids=ids, use_cache=False)
        except torch.OutOfMemoryError:
            raise
        except (IndexError, RuntimeError, ValueError):
            return False
    return True
