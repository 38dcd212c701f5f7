"""Taking one architecture through prune, learn, export and reload, with stock transformers as the oracle."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from maskllm import UserError, oneshot
from maskllm.config import Config
from maskllm.data import IGNORED, Splits, token_samples
from maskllm.data.samples.base import Row, Samples, Traits
from maskllm.exports.write import export_model
from maskllm.learning import Prior, learn
from maskllm.model import loading
from maskllm.model.checks import fit_samples, fit_splits
from maskllm.model.layers import bare_name, prunable_layers, text_decoder
from maskllm.model.replay import NotAChain
from support.architectures import auto_class, tiny_architecture, tiny_config

CPU = torch.device("cpu")
TOKENS = torch.randint(3, 250, (2, 24), generator=torch.Generator().manual_seed(0))
CUT = 10
CAUSES = {
    "does not run on text alone": "it does not run on text alone",
    "is an encoder-decoder model": "it is an encoder-decoder model",
    "see the tokens after it": "it is not causal: each token sees later ones",
    "does not predict one token": "it does not predict one token for each token of text",
    "names that transformers does not load": "stock transformers cannot reload what it saves",
    "requires the timm library": "it needs `timm`, which was not installed",
    "has no class that generates text": "transformers' auto classes cannot load it",
}


class TwoExamples(Samples):
    """One packed row, with a second example from place `CUT` on."""

    seq_len, fingerprint, traits = TOKENS.shape[1], "two examples", Traits("none", "as given", packed=True)

    def __len__(self):
        return 1

    def row(self, position):
        positions = torch.cat([torch.arange(CUT), torch.arange(self.seq_len - CUT)])
        return Row(TOKENS[0].numpy(), TOKENS[0].where(positions > 0, IGNORED).numpy(), positions.numpy())


def losses(model, input_ids, labels=None, **inputs):
    """Of each scored token."""
    logits = model(input_ids=input_ids, use_cache=False, **inputs).logits[:, :-1]
    labels = (input_ids if labels is None else labels)[:, 1:]
    return torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none")[labels != IGNORED]


def outcome(name, folder, tokenizer):
    """("works", its limits) or ("refused", the message). A wrong result or a crash raises."""
    source = folder / "source"
    try:
        tiny_architecture(name).save_pretrained(source)
    except (ImportError, ValueError, AttributeError, AssertionError):
        # transformers cannot build it either, so its config alone must get it refused.
        tiny_config(name).save_pretrained(source)
        with pytest.raises(UserError) as refusal:
            loading.empty_model(loading.load_config(Config(model=source)))
        return "refused", str(refusal.value).replace(str(source), "It")
    try:
        return "works", ", ".join(_trial(name, source, tokenizer, folder / "export"))
    except UserError as refusal:
        return "refused", str(refusal).replace(str(source), "It")


def _trial(name, source, tokenizer, out):
    config, limits = Config(model=source, device="cpu", steps=2, batch_size=2, eval_windows=2), []
    loading.window_length(loading.load_config(config), TOKENS.shape[1])
    model = loading.load_model(config)
    shapes = loading.empty_model(loading.load_config(config))
    assert len({tuple(bare_name(x.name) for x in prunable_layers(each)) for each in (shapes, model)}) == 1
    held_out = token_samples(TOKENS, TOKENS.shape[1])
    splits = fit_splits(model, Splits(token_samples(TOKENS, TOKENS.shape[1], 0), held_out, held_out))
    stock = auto_class(name).from_pretrained(source).requires_grad_(False)
    torch.testing.assert_close(losses(model, TOKENS), losses(stock, TOKENS))

    chats = fit_samples(model, TwoExamples())
    alone = torch.cat([losses(stock, example) for example in TOKENS[:1].tensor_split([CUT], dim=1)])
    found = losses(model, **{k: v for k, v in vars(chats.batch(0, 2)).items() if v is not None})
    if torch.allclose(losses(stock, TOKENS[:1])[: CUT - 1], alone[: CUT - 1], atol=2e-5, rtol=0):
        torch.testing.assert_close(found, alone, atol=2e-5, rtol=0)
    else:
        limits.append("outputs depend on the window's length")
    limits += ["one example a row"] * (not chats.traits.packed)

    try:
        pruned = oneshot.prune(model, splits.train, config, CPU)
    except NotAChain:
        pruned = oneshot.prune(model, None, replace(config, method="magnitude"), CPU)
        limits.append("no calibration")
    limits += ["dense experts"] * any("layout" in note for note in pruned.notes)

    mask, model, expected = pruned.mask, loading.load_model(config), None
    try:
        learned = learn(model, splits, Prior(mask), config)
        mask, expected = learned.mask, learned.best_loss
    except UserError as refusal:
        if "`maskllm prune` still works" not in str(refusal):
            raise
        limits.append("no learning")

    export_model(model, tokenizer, mask, out)
    sparse, info = auto_class(name).from_pretrained(out, output_loading_info=True)
    assert (
        not info["missing_keys"]
        and (out / "config.json").read_bytes() == (source / "config.json").read_bytes()
    )
    found = losses(sparse.requires_grad_(False), TOKENS)
    torch.testing.assert_close(found, losses(model, TOKENS))
    assert expected is None or found.mean().item() == pytest.approx(expected, rel=1e-5)
    assert not torch.equal(found, losses(stock, TOKENS))

    before, after = (load_file(folder / "model.safetensors") for folder in (source, out))
    assert before.keys() == after.keys()
    assert all(torch.equal(after[key], before[key] * (after[key] != 0)) for key in before)
    removed = sum(int((after[key] != before[key]).sum()) for key in before)
    assert 0 < removed <= sum(entry.size for entry in mask.entries.values()) // 2
    for layer in mask.named_for(sparse).layers(sparse):
        assert layer.inputs_last(layer.weight).unflatten(-1, (-1, 4)).count_nonzero(-1).max() <= 2
    decoder = set(text_decoder(sparse).parameters())
    for key, weight in sparse.named_parameters():
        if weight not in decoder or "vis" in key:
            assert torch.equal(weight, stock.get_parameter(key)), f"{key} is outside the decoder, and changed"
    return limits


def cause_of(message):
    """A refusal's cause in a few words. One that is not listed here has not been checked to be true."""
    return next(cause for words, cause in CAUSES.items() if words in message)
