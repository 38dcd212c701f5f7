"""Each protocol against a computation by hand, with stock transformers' own loss."""

import json
import math

import pytest
import tokenizers.processors
import torch

from maskllm import UserError, evaluate
from maskllm.data import token_samples
from maskllm.evaluation import tasks, wikitext
from maskllm.evaluation.in_memory import perplexity
from maskllm.evaluation.tokens import encode
from maskllm.model.precision import is_slow
from support.cli import run_cli, run_json
from support.models import VOCABULARY, english, save_tiny_model, tiny_model, tiny_tokenizer

SHARP = {"initializer_range": 0.2}  # so that a wrong token or context moves the loss
LINES = [" \n", " = Sparse weights = \n", " \n", *(f" {x} \n" for x in english().split("\n")[2:9] if x)]


@pytest.fixture(scope="module")
def model():
    return tiny_model(**SHARP)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("sharp"), **SHARP)


@pytest.fixture
def wiki(tmp_path):
    (tmp_path / "wiki.test.raw").write_text("".join(LINES), encoding="utf-8")
    return tmp_path / "wiki.test.raw"


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def summed_loss(model, ids, last=None):
    """Of the `last` tokens, or of all but the first."""
    count = len(ids) - 1 if last is None else last
    labels = [-100] * (len(ids) - count) + ids[-count:]
    return model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item() * count


def whole_windows_by_hand(model, ids, window):
    count = len(ids) // window
    total = sum(summed_loss(model, ids[k * window : (k + 1) * window]) for k in range(count))
    return math.exp(total / (count * (window - 1)))


def wiki_ids(tokenizer):
    return tokenizer("\n\n".join("" if line == " \n" else line for line in LINES)).input_ids


def test_wikitext2_is_the_papers_protocol_and_says_so(model, folder, tokenizer, wiki):
    ids = wiki_ids(tokenizer)
    window = int(len(ids) / 3.5)
    command = ("eval", "--model", folder, "--task", "wikitext2", "--seq-len", window, "--data")
    found = run_json(*command, wiki)
    assert found["perplexity"] == pytest.approx(whole_windows_by_hand(model, ids, window), rel=1e-5)
    stated = {"window": window, "stride": window, "windows": 3, "tokens": 3 * (window - 1), "bos": "never"}
    assert (stated | {"data": [str(wiki)], "joiner": "two newlines between rows"}).items() <= found.items()
    text = run_cli(*command, wiki)[1]
    assert all(word in text for word in ("split:", "two newlines", f"stride {window}", "in 3 windows"))
    assert evaluate(model, tokenizer, wiki, task="wikitext2", seq_len=window).perplexity == pytest.approx(
        found["perplexity"]
    )

    rows = write_lines(wiki.with_name("hub.jsonl"), [{"text": x if x.strip() else ""} for x in LINES])
    windows = wiki.with_name("windows.txt")
    windows.write_text("".join(LINES), encoding="utf-16", newline="\r\n")
    for same in (rows, windows):
        assert run_json(*command, same)["perplexity"] == found["perplexity"]


@pytest.mark.parametrize("task", ["perplexity", "wikitext2", "wikitext103", "c4"])
def test_a_model_with_no_opinion_has_its_vocabulary_as_perplexity(tmp_path, wiki, task):
    flat = tiny_model()
    flat.lm_head.weight.zero_()
    flat.save_pretrained(tmp_path / "flat")
    tiny_tokenizer().save_pretrained(tmp_path / "flat")
    found = run_json("eval", "--model", tmp_path / "flat", "--data", wiki, "--task", task, "--seq-len", 32)
    assert found["perplexity"] == pytest.approx(VOCABULARY, rel=1e-5)


@pytest.mark.parametrize("stride", [12, 32])
def test_overlapping_windows_follow_megatrons_rule(model, folder, tokenizer, wiki, stride):
    ids, total, done, start = wiki_ids(tokenizer), 0, 1, 0
    while done < len(ids):
        window = ids[start : start + 33]
        total += summed_loss(model, window, start + len(window) - done)
        done, start = start + len(window), start + stride
    flags = ("--task", "wikitext2", "--seq-len", 32, "--stride", stride)
    found = run_json("eval", "--model", folder, "--data", wiki, *flags)
    assert (found["tokens"], found["stride"]) == (len(ids) - 1, stride)
    assert found["loss"] == pytest.approx(total / (len(ids) - 1), rel=1e-5)


def test_megatrons_rule_fits_a_model_with_no_position_to_spare(tmp_path, text_file):
    gpt2 = save_tiny_model(tmp_path, "gpt2")
    flags = ("--task", "wikitext2", "--stride", 256, "--max-tokens", 600)
    found = run_json("eval", "--model", gpt2, "--data", text_file, *flags)
    assert (found["window"], found["windows"], found["tokens"]) == (256, 3, 599)


def test_wikitext103_is_detokenised_and_adjusted_to_words(model, folder, tokenizer, tmp_path):
    raw = " = = A well @-@ known case = = \n \n It costs 1 @,@ 000 ( or so ) , she said . \n"
    (tmp_path / "wiki.txt").write_text(raw)
    ids = tokenizer(" == A well-known case ==\n\nIt costs 1,000 (or so), she said.\n").input_ids
    found = run_json("eval", "--model", folder, "--data", tmp_path / "wiki.txt", "--task", "wikitext103")
    words = len(raw.strip().split(" "))
    assert math.log(found["adjusted_perplexity"]) == pytest.approx(
        summed_loss(model, ids) / (words - 1), 1e-5
    )


def test_detokenising_agrees_with_lm_evaluation_harness(shared):
    harness = pytest.importorskip("lm_eval.tasks.wikitext.preprocess_wikitext")
    raw = (shared / "data" / "wiki.test.raw").read_text(encoding="utf-8")
    same = wikitext.detokenise(raw) == harness.wikitext_detokenizer({"page": raw})
    assert same


def test_c4_takes_1100_documents_and_at_most_256_windows(model, folder, tokenizer, tmp_path):
    words = english().split()[:1200]
    data = write_lines(tmp_path / "c4.json", [{"text": word} for word in words])
    ids = tokenizer(" ".join(words[:1100])).input_ids
    for window, kept in ((64, ids), (4, ids[: 256 * 4])):
        found = run_json("eval", "--model", folder, "--data", data, "--task", "c4", "--seq-len", window)
        assert found["windows"] == len(kept) // window
        assert found["perplexity"] == pytest.approx(whole_windows_by_hand(model, kept, window), rel=1e-5)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
def test_own_documents_are_scored_each_on_its_own(tokenizer, tmp_path, family):
    model, texts = tiny_model(family, **SHARP), ["A short one.", "a", english()[:120], english()[500:560]]
    data = write_lines(tmp_path / "own.jsonl", [{"text": text} for text in texts])
    total = tokens = 0
    for ids in tokenizer(texts).input_ids:
        total += sum(summed_loss(model, ids[start : start + 32]) for start in range(0, len(ids) - 1, 31))
        tokens += len(ids) - 1
    folder = save_tiny_model(tmp_path / "model", family, **SHARP)
    found = run_json("eval", "--model", folder, "--data", data, "--seq-len", 32)
    assert found["tokens"] == tokens
    assert found["perplexity"] == pytest.approx(math.exp(total / tokens), rel=1e-5)


def with_specials(template, bos=True):
    tokenizer = tiny_tokenizer()
    if template:
        specials = [("<s>", 1), ("</s>", 2)]
        processor = tokenizers.processors.TemplateProcessing(single=template, special_tokens=specials)
        tokenizer.backend_tokenizer.post_processor = processor
    if not bos:
        tokenizer.bos_token = None
    return tokenizer


@pytest.mark.parametrize(
    ("template", "has_bos", "opening"),
    [("<s> $A", True, [1]), ("<s> $A </s>", True, [1]), (None, True, []), (None, False, [])],
)
def test_bos_comes_once_or_never_and_is_not_scored(model, tmp_path, wiki, template, has_bos, opening):
    tokenizer, plain = with_specials(template, has_bos), tiny_tokenizer()
    assert encode(tokenizer, "Hello") == opening + plain("Hello").input_ids
    assert encode(tokenizer, "<s>Hello") == [1, *plain("Hello").input_ids]
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    command = ("eval", "--model", tmp_path / "model", "--data", wiki)

    found = run_json(*command, "--task", "wikitext2", "--seq-len", 32)
    assert found["bos"] == ("once per stream" if opening else "never")
    assert found["perplexity"] == pytest.approx(
        whole_windows_by_hand(model, opening + wiki_ids(plain), 32), 1e-5
    )

    found, ids = run_json(*command), opening + plain("".join(LINES)).input_ids
    assert (found["bos"], found["tokens"]) == ("once per document" if opening else "never", len(ids) - 1)
    assert found["loss"] == pytest.approx(summed_loss(model, ids) / (len(ids) - 1), rel=1e-5)


def test_samples_are_scored_as_they_are_labelled(model, tokenizer):
    ids = tokenizer(english()[:2000]).input_ids
    found = perplexity(model.train(), token_samples(ids, 48), windows=5)
    assert model.training
    assert (found.windows, found.tokens) == (5, 5 * 47)
    assert found.perplexity == pytest.approx(whole_windows_by_hand(model.eval(), ids[: 5 * 48], 48), rel=1e-5)
    with pytest.raises(UserError, match="own tokenizer"):
        perplexity(model, token_samples([VOCABULARY] * 8, 4))


def test_a_slow_dtype_is_widened_for_scoring_and_then_given_back(tokenizer):
    model, samples = tiny_model(dtype=torch.float16), token_samples(tokenizer(english()[:500]).input_ids, 32)
    before = [(x.data_ptr(), x.dtype) for x in (*model.parameters(), *model.buffers())]
    assert is_slow(model.dtype, model.device)
    found = perplexity(model, samples)
    assert [(x.data_ptr(), x.dtype) for x in (*model.parameters(), *model.buffers())] == before
    assert found == perplexity(model.float(), samples)


def test_text_beyond_the_limit_is_refused_unless_only_its_start_is_wanted(folder, text_file, monkeypatch):
    monkeypatch.setattr(tasks, "MAX_CHARACTERS", 10_000)
    command = ("eval", "--model", folder, "--data", text_file)
    assert "--max-tokens" in run_cli(*command)[2]
    assert "at most 10,000 characters" in run_cli(*command, "--task", "wikitext2")[2]
    assert run_json(*command, "--max-tokens", 100)["tokens"] == 99
