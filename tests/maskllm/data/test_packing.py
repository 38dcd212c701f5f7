import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskllm.data import IGNORED, open_samples, open_splits
from maskllm.data.samples.packing import best_fit
from maskllm.errors import UserError
from maskllm.model.checks import fit_samples
from support.data import CHATML, everything, jsonl, options
from support.models import FAMILIES, english, tiny_model, tiny_tokenizer

WORDS = english().split()
PAIRS = [
    {
        "prompt": " ".join(WORDS[30 * n : 30 * n + 1 + n % 5]),
        "completion": " " + " ".join(WORDS[n : n + 1 + n % 7]),
    }
    for n in range(12)
]


@pytest.fixture(scope="module")
def packed(tmp_path_factory, tokenizer):
    return open_samples(options(jsonl(tmp_path_factory.mktemp("pairs") / "a.jsonl", PAIRS)), tokenizer, 64)


def one_by_one(model, examples):
    """Stock transformers on each example alone, averaged over the tokens that are scored."""
    total = 0.0
    for prompt, target in examples:
        labels = torch.tensor([[IGNORED] * len(prompt) + target])
        total += model(torch.tensor([prompt + target]), labels=labels).loss.item() * len(target)
    return total / sum(len(target) for _, target in examples)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_batch_has_the_loss_of_its_examples_or_the_model_is_refused(
    packed, tokenizer, family, attention
):
    model = tiny_model(family, initializer_range=0.2, init_std=0.2)  # large enough for context to matter
    if attention == "eager":
        model.set_attn_implementation("eager")
    examples = [(tokenizer(p["prompt"]).input_ids, [*tokenizer(p["completion"]).input_ids, 2]) for p in PAIRS]
    batch, alone = everything(packed), one_by_one(model, examples)
    together = model(**batch.inputs(), labels=batch.labels).loss.item()
    assert model(batch.input_ids, labels=batch.labels).loss.item() != pytest.approx(alone, abs=1e-3)
    if family in ("bloom", "opt"):
        assert together != pytest.approx(alone, abs=1e-3)
        assert not fit_samples(model, packed).traits.packed
    else:
        assert together == pytest.approx(alone, abs=1e-5)
        assert (
            fit_samples(model, packed).traits.packed and fit_samples(model.bfloat16(), packed).traits.packed
        )


def test_packed_chats_have_the_loss_of_their_answers(tmp_path):
    tokenizer, model = tiny_tokenizer(), tiny_model(initializer_range=0.2)
    tokenizer.chat_template = CHATML
    path = jsonl(
        tmp_path / "a.jsonl", [{"instruction": p["prompt"], "output": p["completion"]} for p in PAIRS]
    )
    texts = [(f"<s>user\n{p['prompt']}</s>\n<s>assistant\n", f"{p['completion'].strip()}</s>") for p in PAIRS]
    batch = everything(open_samples(options(path), tokenizer, 200))
    alone = one_by_one(model, [tokenizer(list(pair)).input_ids for pair in texts])
    assert model(**batch.inputs(), labels=batch.labels).loss.item() == pytest.approx(alone, abs=1e-5)


def test_rows_hold_no_padding(packed, tokenizer):
    assert len(packed) < len(PAIRS) / 2
    assert not (everything(packed).input_ids == tokenizer.pad_token_id).any()


@given(st.lists(st.integers(1, 50), min_size=1, max_size=200))
def test_no_row_overflows_and_no_two_would_fit_in_one(lengths):
    filled = np.sort(np.bincount(best_fit(np.array(lengths), 50), weights=lengths))
    assert filled[-1] <= 50 and (len(filled) == 1 or filled[0] + filled[1] > 50)


def test_little_room_is_wasted():
    lengths = np.random.default_rng(0).lognormal(5, 0.8, 5000).clip(8, 2048).astype(np.int64)
    assert lengths.sum() / (2048 * (best_fit(lengths, 2048).max() + 1)) > 0.99


def test_long_examples_are_cut_or_left_out_and_counted(tmp_path, tokenizer, caplog):
    long = " ".join(WORDS[:100])
    records = [{"prompt": "a", "target": long}, {"prompt": long, "target": "a"}]
    batch = everything(open_samples(options(jsonl(tmp_path / "a.jsonl", records)), tokenizer, 16))
    assert batch.labels.tolist() == [[IGNORED, *tokenizer(long).input_ids[:15]]]
    assert "2 of 2 examples are cut to the window of 16; 1 of them" in caplog.text
    with pytest.raises(UserError, match="larger --seq-len"):
        open_samples(options(jsonl(tmp_path / "b.jsonl", records[1:])), tokenizer, 16)


def test_examples_blend_with_running_text(tmp_path, text_file, tokenizer):
    train = open_splits(options(1, text_file, 1, jsonl(tmp_path / "a.jsonl", PAIRS)), tokenizer, 64).train
    batch = train.batch(0, 2)
    assert batch.position_ids[0].tolist() == list(range(64)) and batch.labels[0].equal(batch.input_ids[0])
    assert batch.labels[1, 0] == IGNORED
