import json

import pytest
import torch

from maskllm import UserError
from maskllm.config.data import DataOptions
from maskllm.data import IGNORED, open_samples, open_splits, token_samples
from maskllm.evaluation.in_memory import perplexity
from maskllm.model import loading
from maskllm.model.checks import fit_samples, fit_splits
from maskllm.model.head import Head
from maskllm.model.layers import text_decoder
from support.architectures import tiny_architecture
from support.cli import run_cli, run_json
from support.models import english, tiny_model

WORDS = english().split()
PAIRS = [(" ".join(WORDS[i : i + 3]), " " + " ".join(WORDS[i + 3 : i + 4 + i % 3])) for i in range(60)]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    path = tmp_path_factory.mktemp("pairs") / "pairs.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": a, "completion": b}) for a, b in PAIRS))
    return str(path)


def weakly_leaking(dtype):
    """A Llama whose second block also sees a little of the token before."""
    model = tiny_model(dtype=dtype)
    model.model.layers[1].mlp.register_forward_pre_hook(
        lambda _, args: args[0] + 0.01 * torch.nn.functional.pad(args[0][:, :-1], (0, 0, 1, 0))
    )
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weak_leak_is_found_and_rounding_is_none(pairs, tokenizer, dtype):
    samples = open_samples(DataOptions(data=[pairs]), tokenizer, 64)
    assert not fit_samples(weakly_leaking(dtype), samples).traits.packed
    noisy = tiny_model(dtype=dtype)
    noisy.model.norm.register_forward_hook(lambda _, args, x: x * (1 + 0.01 * torch.randn_like(x)))
    fitted = fit_samples(noisy, samples)
    assert fitted.traits.packed and fitted.fingerprint == samples.fingerprint


@pytest.mark.parametrize("name", ["nemotron_h", "gpt_oss", "bloom"])
def test_a_model_that_leaks_is_scored_and_calibrated_on_one_example_a_row(pairs, tokenizer, tmp_path, name):
    model, source = tiny_architecture(name), tmp_path / "source"
    model.save_pretrained(source)
    tokenizer.save_pretrained(source)
    losses = []
    for prompt, target in (tokenizer(list(pair)).input_ids for pair in PAIRS):
        ids = torch.tensor([*prompt, *target, tokenizer.eos_token_id])
        logits = model(ids[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="none").tolist()
    flags = ["--model", source, "--data", pairs, "--seq-len", 64]
    found = run_json("eval", *flags)
    assert (found["tokens"], found["windows"]) == (len(losses), len(PAIRS))
    assert found["loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-5)
    run_json("prune", *flags, "--method", "wanda", "--calibration-samples", 4, "--out", tmp_path / "out")


def test_unpacking_keeps_a_blend_and_changes_nothing_the_second_time(pairs, text_file, tokenizer):
    model = tiny_model("bloom")
    once = fit_splits(model, open_splits(DataOptions(data=["1", str(text_file), "1", pairs]), tokenizer, 64))
    assert fit_splits(model, once).train.fingerprint == once.train.fingerprint
    batch = once.train.batch(0, 200)
    assert batch.position_ids is None and (batch.labels[:, -1] == IGNORED).sum() == 100


def test_a_token_that_the_model_lacks_is_refused_wherever_it_is():
    model, tokens = tiny_model(), torch.ones(4000, dtype=torch.long)
    tokens[-1] = 512
    with pytest.raises(UserError, match="token 512"):
        fit_samples(model, token_samples(tokens[-8:], 4))
    with pytest.raises(UserError, match="token 512"):
        fit_samples(model, token_samples(tokens, 4)).batch(999, 1)


def test_every_command_refuses_an_unknown_token(tokenizer, text_file, tmp_path):
    tiny_model(vocab_size=300).save_pretrained(source := tmp_path / "source")
    tokenizer.save_pretrained(source)
    for command in ("eval", "prune", "sensitivity", "learn"):
        out = [] if command == "eval" else ["--out", tmp_path / command]
        code, _, err = run_cli(command, "--model", source, "--data", text_file, "--seq-len", 32, *out)
        assert code == 2 and "the model only 300 tokens" in err, err


def test_the_longest_window_is_found_whatever_the_config_calls_it():
    mpt = tiny_architecture("mpt", max_seq_len=64)
    assert loading.window_length(mpt.config, None) == 64
    # RoBERTa's positions start at 2, so it takes fewer than its config says.
    for model, limit in ((mpt, 64), (tiny_architecture("roberta"), 254)):
        fit_samples(model, token_samples([5] * limit, limit))
        with pytest.raises(UserError, match=f"beyond the model's {limit} positions"):
            fit_samples(model, token_samples([5] * 256, 256))


@pytest.mark.parametrize("objective", ["causal", "prefix"])
def test_a_routers_loss_changes_nothing(pairs, tokenizer, objective):
    model = tiny_model("mixtral", output_router_logits=True)  # as a fine-tune's config often has it
    samples = fit_samples(model, open_samples(DataOptions(data=[pairs], objective=objective), tokenizer, 64))
    assert samples.traits.packed and perplexity(model, samples, 2) == perplexity(
        tiny_model("mixtral"), samples, 2
    )
    assert model.config.output_router_logits


def test_a_model_that_sees_later_tokens_is_refused():
    with pytest.raises(UserError, match="see the tokens after it"):
        fit_samples(tiny_architecture("bert", is_decoder=False), token_samples([5] * 8, 8))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("falcon_h1", {"lm_head_multiplier": 0.04}),
        ("gemma2", {"final_logit_softcapping": 0.1}),
        ("minicpm3", {"dim_model_base": 16}),  # scales before the head
        ("roberta", {}),  # has layers before the projection
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_the_head_gives_the_models_own_logits(name, changes):
    model, ids = tiny_architecture(name, **changes), torch.arange(20, 52)[None]
    hidden = text_decoder(model)(input_ids=ids, use_cache=False).last_hidden_state
    torch.testing.assert_close(Head(model)(hidden), model(ids, use_cache=False).logits, atol=1e-6, rtol=1e-5)
