"""Prefix and span rows, against stock transformers on one example at a time."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskllm.config.data import ObjectiveOptions
from maskllm.data import IGNORED, open_samples, open_splits
from maskllm.data.samples.objectives import Corrupted, span_layout
from maskllm.data.tokens.corpus import Corpus
from maskllm.errors import UserError
from maskllm.evaluation.in_memory import perplexity
from maskllm.model.checks import fit_samples
from support.data import CHATML, everything, jsonl, options
from support.models import FAMILIES, english, tiny_model, tiny_tokenizer, with_sentinels

WORDS = english().split()
PAIRS = [
    (" ".join(WORDS[9 * n : 9 * n + 2 + n % 4]), " " + " ".join(WORDS[n : n + 1 + n % 3])) for n in range(12)
]
MANY_SENTINELS = with_sentinels(100)


def wide_model(family="llama", **changes):
    return tiny_model(family, initializer_range=0.2, init_std=0.2, vocab_size=532, **changes)


def one_by_one(model, examples):
    """The mean loss of the targets. An example is a prompt and a target, or several in turn."""
    total = count = 0
    for parts in examples:
        ids = torch.tensor([[token for part in parts for token in part]])
        seen, labels, start = torch.ones(ids.shape[1], ids.shape[1]).tril().bool(), ids.clone(), 0
        for prompt, target in zip(parts[::2], parts[1::2], strict=True):
            end = start + len(prompt)
            seen[start:end, :end], labels[0, start:end] = True, IGNORED
            start = end + len(target)
        scored = sum(map(len, parts[1::2]))
        inputs = {"attention_mask": seen[None, None], "position_ids": torch.arange(len(seen))[None]}
        total += model(ids, **inputs, labels=labels).loss.item() * scored
        count += scored
    return total / count


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return jsonl(
        tmp_path_factory.mktemp("pairs") / "a.jsonl", [{"prompt": p, "completion": t} for p, t in PAIRS]
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_pairs_have_the_loss_of_each_alone_or_the_model_is_refused(pairs, tokenizer, family):
    model, samples = wide_model(family), open_samples(options(pairs, objective="prefix"), tokenizer, 64)
    assert len(samples) < len(PAIRS) / 2
    if refusal := {"bloom": "both ways", "mistral": "--seq-len 16", "gemma2": "--seq-len 16"}.get(family):
        with pytest.raises(UserError, match=refusal):
            fit_samples(model, samples)
        return
    alone = one_by_one(model, [(tokenizer.encode(p), [*tokenizer.encode(t), 2]) for p, t in PAIRS])
    assert perplexity(model, fit_samples(model, samples)).loss == pytest.approx(alone, abs=1e-5)
    causal = fit_samples(model, open_samples(options(pairs), tokenizer, 64))
    assert perplexity(model, causal).loss != pytest.approx(alone, abs=1e-3)


def test_attention_that_would_misread_the_mask_is_refused(pairs, tokenizer):
    (model := wide_model()).set_attn_implementation("eager")
    with pytest.raises(UserError, match="needs `sdpa`"):
        fit_samples(model, open_samples(options(pairs, objective="prefix"), tokenizer, 64))


def test_each_turn_of_a_chat_attends_both_ways_and_sees_no_later_answer(tmp_path):
    tokenizer, model = tiny_tokenizer(), wide_model()
    tokenizer.chat_template = CHATML
    chats, examples = [], []
    for (ask, answer), (more, again) in zip(PAIRS[::2], PAIRS[1::2], strict=True):
        turns = [ask, answer.strip(), more, again.strip()]
        chats.append(
            {
                "messages": [
                    {"role": r, "content": x} for r, x in zip(["user", "assistant"] * 2, turns, strict=True)
                ]
            }
        )
        texts = [f"<s>user\n{ask}</s>\n<s>assistant\n", f"{turns[1]}</s>"]
        texts += [f"\n<s>user\n{more}</s>\n<s>assistant\n", f"{turns[3]}</s>"]
        examples.append(tokenizer(texts).input_ids)
    samples = open_samples(options(jsonl(tmp_path / "a.jsonl", chats), objective="prefix"), tokenizer, 250)
    assert len(samples) < len(chats)
    assert perplexity(model, samples).loss == pytest.approx(one_by_one(model, examples), abs=1e-5)


@pytest.mark.parametrize(
    "settings",
    [{"objective": "prefix"}, {"objective": "prefix", "document_ends": "isolate"}, {"objective": "span"}],
    ids=str,
)
def test_plain_text_has_the_loss_of_its_targets(tmp_path, settings):
    path = jsonl(tmp_path / "a.jsonl", [" ".join(WORDS[n : n + 12]) for n in range(0, 240, 12)])
    model, samples = wide_model(), open_samples(options(path, **settings), with_sentinels(), 48)
    examples = []
    for ids, labels, positions in map(samples.row, range(len(samples))):
        starts = np.flatnonzero(positions == 0)[1:]
        for own, wanted in zip(np.split(ids, starts), np.split(labels, starts), strict=True):
            cut = int((wanted == IGNORED).sum())
            assert len(own) == 1 or (0 < cut < len(own) and (wanted[cut:] == own[cut:]).all())
            examples += [(own[:cut].tolist(), own[cut:].tolist())] * (len(own) > 1)
    assert len({len(prompt) for prompt, _ in examples}) > 3 or settings["objective"] == "span"
    assert perplexity(model, samples).loss == pytest.approx(one_by_one(model, examples), abs=1e-5)


@pytest.mark.parametrize("objective", ["prefix", "span"])
def test_the_seed_moves_the_cuts_of_training_and_not_those_of_held_out_text(text_file, objective):
    first, again, other = (
        open_splits(options(text_file, objective=objective, seed=seed), with_sentinels(), 64)
        for seed in (1, 1, 2)
    )
    assert first.train.batch(5, 9).labels.equal(again.train.batch(0, 14).labels[5:])
    assert not first.train.parts[0].batch(0, 9).labels.equal(other.train.parts[0].batch(0, 9).labels)
    assert everything(first.test).labels.equal(everything(other.test).labels)


@given(st.integers(6, 200), st.floats(0.01, 0.99), st.floats(1, 12), st.integers(0, 9))
def test_every_corrupted_sample_fills_its_window_and_gives_its_text_back(seq_len, density, length, seed):
    settings = ObjectiveOptions(objective="span", noise_density=density, mean_span_length=length)
    layout, tokens = span_layout(settings, MANY_SENTINELS, seq_len), np.arange(1000, 1600)
    samples = Corrupted(Corpus("text", "", tokens, np.array([600])), range(600), layout, seed)
    rebuilt = []
    for ids, labels, _ in map(samples.row, range(len(samples))):
        words = [str(x) if x >= 1000 else MANY_SENTINELS.decode([x]) for x in ids.tolist()]
        prompt, target, rest = " ".join(words).split("</s>")
        assert len(ids) == seq_len and not rest
        assert (labels != IGNORED).tolist() == [n > len(prompt.split()) for n in range(seq_len)]
        spans = dict(re.findall(r"(<extra_id_\d+>) ([\d ]*\d)", target))
        assert list(spans) == re.findall("<.*?>", prompt) == [f"<extra_id_{n}>" for n in range(len(spans))]
        rebuilt += [int(token) for word in prompt.split() for token in spans.get(word, word).split()]
    assert rebuilt == tokens[: len(rebuilt)].tolist() and 600 - len(rebuilt) < seq_len


def test_the_default_window_hides_what_t5_does():
    """T5's 512 inputs and 114 targets hold 568 tokens of text."""
    layout = span_layout(ObjectiveOptions(objective="span"), MANY_SENTINELS, 512 + 114)
    assert (layout.text, layout.hidden, len(layout.sentinels)) == (568, 85, 28)


def test_too_few_sentinels_are_refused_and_spare_special_tokens_serve():
    tokenizer, span = tiny_tokenizer(), ObjectiveOptions(objective="span")
    with pytest.raises(UserError, match=r"needs 3 sentinel tokens.* has 0"):
        span_layout(span, tokenizer, 64)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<a>", "<b>", "<c>"]})
    assert tokenizer.decode(span_layout(span, tokenizer, 64).sentinels).replace(" ", "") == "<a><b><c>"
