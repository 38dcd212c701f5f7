"""The blockwise recipe, against whole forward and backward passes of stock models."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from maskllm.config.data import DataOptions
from maskllm.config.learn import LearnOptions
from maskllm.data import IGNORED, Batch, Splits, open_splits, token_samples
from maskllm.errors import UserError
from maskllm.evaluation.rounding import export_rounding, rounded
from maskllm.io.storage import Location
from maskllm.learning import Interrupted, learn, make_prior
from maskllm.learning.blockwise import experts
from maskllm.learning.blockwise.held_out import HeldOutText
from maskllm.learning.blockwise.text import Storage, counted_tokens, training_order
from maskllm.masks.load import apply_with_weights
from maskllm.model import host
from maskllm.model.activations import HostActivations
from maskllm.model.layers import decoder_blocks
from maskllm.model.weight_format import weight_format
from maskllm.packed.choice import choose
from support.architectures import tiny_architecture
from support.learning import english_splits, fixture_run, magnitude_prior, trained_model, write_pairs
from support.mixtures import KNOWN, trained_mixture
from support.models import tiny_model, tiny_tokenizer


def splits_of(ids):
    """The tiny models know only their training text, so it is validated too: on other text no mask hurts."""
    held = token_samples(ids[:256], 32)
    return Splits(token_samples(ids, 32, 0), held, held)


SPLITS = splits_of(english_splits().train.batch(0, 32).input_ids.flatten())
KNOWN_SPLITS = splits_of(torch.tensor(tiny_tokenizer()(KNOWN).input_ids))
VALIDATION, KNOWN_IDS = (splits.validation.batch(0, 8).input_ids for splits in (SPLITS, KNOWN_SPLITS))
STORED = {"recipe": "blockwise", "steps": 16, "update_weights": True, "device": "cpu"}


def by_blocks(model, prior=None, keywords=(), splits=SPLITS, **settings):
    settings = {"steps": 20, "device": "cpu", "calibration_samples": 16} | settings
    options = LearnOptions(recipe="blockwise", **settings)
    prior = prior or make_prior(model, splits, options).for_run(model, options)
    return learn(model, splits, prior, options, **dict(keywords))


def sparse(model, result):
    apply_with_weights(model := copy.deepcopy(model), result.mask, result.weights)
    return model


def loss_of(model):
    return float(model(VALIDATION, labels=VALIDATION).loss)


def assert_same(a, b):
    assert a.mask.fingerprint() == b.mask.fingerprint() and a.weights.keys() == b.weights.keys()
    assert all(torch.equal(a.weights[name], b.weights[name]) for name in a.weights)


@pytest.mark.parametrize("update_weights", [False, True])
def test_it_beats_its_prior_by_the_loss_that_it_reports_and_leaves_the_model_alone(update_weights):
    model, events = trained_model(400), []
    before, prior = copy.deepcopy(model.state_dict()), magnitude_prior(model)
    result = by_blocks(model, prior, {"observe": events.append}, update_weights=update_weights)
    first, *blocks = result.history
    assert first.validation_loss == pytest.approx(loss_of(sparse(model, prior)), abs=1e-5)
    assert blocks[-1].validation_loss == pytest.approx(loss_of(sparse(model, result)), abs=1e-5)
    assert blocks[-1].validation_loss < first.validation_loss
    assert [(x.block, x.step, x.steps) for x in blocks] == [(0, 20, 40), (1, 40, 40)]
    assert all(x.error < x.start_error for x in blocks) and events[-1] == blocks[-1]
    assert bool(result.weights) == result.mask.weights_changed == update_weights
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())
    assert not any(x.requires_grad or x.grad is not None for x in model.parameters())


@pytest.mark.parametrize(
    ("format", "update_weights", "keep_dense"),
    [("packed-int4", True, ("layers.0", "o_proj")), ("packed-fp8-dynamic", False, ())],
)
def test_it_validates_the_very_weights_that_a_format_exports(format, update_weights, keep_dense):
    model = trained_model(400)
    prior = magnitude_prior(model, keep_dense=keep_dense)
    result = by_blocks(model, prior, format=format, update_weights=update_weights)
    exported = sparse(model, result)
    layers = result.mask.layers(exported)
    assert all(torch.equal(weight_format(format).round(layer.weight), layer.weight) for layer in layers)
    with rounded(*export_rounding(choose(exported, layers, LearnOptions(format=format)))):
        assert result.best_step and result.best_loss == pytest.approx(loss_of(exported), abs=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "bloom", "gemma2"])
def test_other_families_and_blocks_that_stay_dense(family):
    depth = {"n_layer" if family == "bloom" else "num_hidden_layers": 4}
    model = tiny_model(family, **depth)
    result = by_blocks(model, magnitude_prior(model, keep_dense=("0", "2")), steps=4)
    assert [event.block for event in result.history[1:]] == [1, 3]
    assert result.best_loss == pytest.approx(loss_of(sparse(model, result)), abs=1e-5)


@pytest.mark.parametrize("family", ["llama4_text", "gemma4_text", "glm_moe_dsa"])
def test_experts_of_another_kind_and_blocks_that_hand_on_more_than_hidden_states(family):
    model, splits = tiny_architecture(family), splits_of(torch.arange(512) * 7 % 90 + 5)
    result = by_blocks(model, magnitude_prior(model, smallest=True), splits=splits, steps=8)
    ids = splits.validation.batch(0, 8).input_ids
    expected = sparse(model, result)(ids, labels=ids, use_cache=False).loss
    assert result.best_loss == pytest.approx(float(expected), abs=1e-5)
    assert all(event.error < event.start_error for event in result.history[1:])


def test_blocks_that_run_twice_or_share_a_weight_are_refused():
    sharing = tiny_model()
    sharing.model.layers[1].mlp = sharing.model.layers[0].mlp
    for model in (sharing, tiny_architecture("hrm_text")):
        with pytest.raises(UserError, match="cannot be learned by blocks"):
            by_blocks(model, magnitude_prior(model), splits=splits_of(torch.arange(512) % 90))


def test_a_run_that_only_does_harm_returns_its_prior():
    model = trained_model(400)
    options = LearnOptions(recipe="blockwise", update_weights=True, calibration_samples=16, device="cpu")
    prior = make_prior(model, SPLITS, options)
    result = by_blocks(model, prior, steps=3, update_weights=True, weight_learning_rate=10)
    assert result.best_step == 0 and "the result is the prior" in result.notes[0]
    assert_same(result, prior)


def test_a_stopped_run_resumes_at_its_block_and_ends_the_same(tmp_path):
    model, settings = trained_model(400).bfloat16(), {"update_weights": True, "format": "packed-int4"}
    keywords, events = {"checkpoints": Location(tmp_path)}, []
    in_second_block = {"should_stop": lambda: len(events) > 0 and next(looks) > 0, "observe": events.append}
    looks = iter(range(99))
    with pytest.raises(Interrupted):
        by_blocks(model, keywords=keywords | in_second_block, **settings)
    assert [file.parts[-3] for file in tmp_path.glob("*/*/rank-*")] == ["block-0000"]
    events.clear()
    resumed = by_blocks(model, keywords=keywords | {"observe": events.append}, **settings)
    assert {event.block for event in events} == {1} and resumed.best_step == 40
    assert_same(resumed, by_blocks(model, **settings))
    with pytest.raises(UserError, match="--seed was"):
        by_blocks(model, keywords=keywords, seed=1, **settings)


def test_a_stored_block_is_not_learned_again(tmp_path):
    stored, options = Path(__file__).parents[2] / "fixtures/checkpoints-v4-blocks", LearnOptions(**STORED)
    result = fixture_run(shutil.copytree(stored, tmp_path / "checkpoints"), options)
    with safe_open(next(stored.glob("*/*/rank-*")), "pt") as file:
        progress = json.loads(file.metadata()["header"])["progress"]
        trained = file.get_tensor("weights")
    assert result.seconds == progress["seconds"] and result.history[1].error == progress["event"]["error"]
    kept = torch.cat([weight[result.mask[name]] for name, weight in result.weights.items()])
    assert torch.isin(kept, trained).all() and (kept * 128 % 1).any()  # the model's own are whole 128ths


def test_more_steps_go_on_from_each_learned_block(tmp_path):
    model, keywords = trained_model(400), {"checkpoints": Location(tmp_path)}
    prior = magnitude_prior(model)
    short, long = (by_blocks(model, prior, keywords, steps=n, update_weights=True) for n in (10, 40))
    assert long.history[1].start_error == pytest.approx(short.history[1].error)
    assert long.history[2].error < short.history[2].error and long.seconds > short.seconds
    with pytest.raises(UserError, match="has learned 40 steps"):
        by_blocks(model, prior, keywords, steps=20, update_weights=True)


def test_scratch_files_and_micro_batches_change_nothing(monkeypatch, tmp_path):
    model = trained_model(400)
    expected = by_blocks(model, prior := magnitude_prior(model), steps=6)
    monkeypatch.setattr(host, "MOST_TAKEN", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert_same(by_blocks(model, prior, steps=6), expected)
    split = by_blocks(model, prior, steps=6, micro_batch=1)
    assert [x.error for x in split.history[1:]] == pytest.approx(
        [x.error for x in expected.history[1:]], rel=0.02
    )


@pytest.mark.gpu
def test_on_a_gpu_a_graph_and_states_on_the_host_agree_with_plain_steps(monkeypatch):
    model = trained_model(400)
    settings = {"prior": magnitude_prior(model), "device": "cuda", "dtype": "float32", "steps": 30}
    plain = by_blocks(model, compile=False, **settings)
    monkeypatch.setattr(Storage, "new", lambda self: HostActivations(self.workspace.device, 1))
    fast = by_blocks(model, compile=True, **settings)
    assert [x.error for x in fast.history[1:]] == pytest.approx(
        [x.error for x in plain.history[1:]], rel=0.02
    )
    assert fast.best_step and fast.best_loss == pytest.approx(loss_of(sparse(model, fast)), abs=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 8])
def test_a_gpu_rebuilds_the_masks_of_packed_examples_as_a_cpu_does(tmp_path, window):
    pairs = DataOptions(data=(str(write_pairs(tmp_path / "pairs.jsonl")),))
    model, splits = (
        tiny_architecture("mistral", sliding_window=window),
        open_splits(pairs, tiny_tokenizer(), 64),
    )
    settings = {"prior": magnitude_prior(model), "splits": splits, "dtype": "float32"}
    cpu, gpu = by_blocks(model, **settings), by_blocks(model, device="cuda", compile=True, **settings)
    assert [x.error for x in gpu.history[1:]] == pytest.approx([x.error for x in cpu.history[1:]], rel=0.02)


@pytest.mark.gpu
def test_gpu_memory_does_not_grow_with_depth():
    def peak(blocks):
        model = tiny_model(hidden_size=1024, intermediate_size=4096, num_hidden_layers=blocks)
        torch.cuda.reset_peak_memory_stats()
        by_blocks(model, magnitude_prior(model), device="cuda", steps=2, update_weights=True)
        return torch.cuda.max_memory_allocated()

    shallow = peak(2)
    assert peak(6) - shallow < 15 << 20  # a block's weights take 30 MiB


def test_the_error_is_that_of_the_whole_models_hidden_states():
    model, outputs = trained_model(400), []
    result = by_blocks(model, magnitude_prior(model))
    for each in (sparse(model, result), model):
        for block in decoder_blocks(each):
            block.register_forward_hook(lambda _, __, output: outputs.append(output))
        each(VALIDATION)
    for event, found, wanted in zip(result.history[1:], outputs[:2], outputs[2:], strict=True):
        expected = ((found - wanted).square().sum(-1) / wanted.square().sum(-1)).mean()
        assert event.error == pytest.approx(float(expected), rel=1e-4)


def test_prompts_count_and_padding_does_not():
    labels = torch.tensor([[IGNORED, IGNORED, 5, IGNORED, 6, IGNORED, IGNORED]])
    assert counted_tokens(Batch(labels, labels)).tolist() == [[True] * 5 + [False] * 2]


def test_each_epoch_reads_every_step_once():
    order = list(training_order(kept=12, each=2, steps=12, seed=0))
    assert sorted(order[:12]) == sorted(order[12:]) == list(range(12)) and order[:12] != order[12:]
    assert all(second == first + 1 for first, second in zip(order[::2], order[1::2], strict=True))


def test_routers_stay_and_the_change_in_routing_is_that_of_the_whole_model():
    model = trained_mixture("mixtral")
    result = by_blocks(model, magnitude_prior(model), splits=KNOWN_SPLITS, update_weights=True)
    assert not any(name.endswith("gate.weight") for name in (*result.mask.names, *result.weights))
    ours = sparse(model, result)
    logits = (x(KNOWN_IDS, output_router_logits=True).router_logits for x in (model, ours))
    for event, dense, learned in zip(result.history[1:], *logits, strict=True):
        pairs = zip(dense.topk(2).indices.tolist(), learned.topk(2).indices.tolist(), strict=True)
        assert 0 < event.rerouted == pytest.approx(sum(len({*b} - {*a}) for a, b in pairs) / (2 * len(dense)))
    assert result.best_step and any("choices of experts differ" in note for note in result.notes)


def test_an_expert_that_no_token_chooses_learns_too(monkeypatch):
    model = trained_mixture("mixtral")
    block, seen = decoder_blocks(model)[0], []
    block.mlp.gate.weight[3] = block.mlp.gate.weight[:2].mean(0)  # so another always scores higher
    block.mlp.gate.top_k = 1
    with block.mlp.experts.register_forward_pre_hook(lambda _, args: seen.extend(args)):
        model(KNOWN_IDS)
    states, chosen, _ = seen
    assert not (chosen == 3).any()

    # With this router, nearer to the dense model need not mean a lower perplexity. So judge by the KL.
    verdicts = HeldOutText.verdicts
    monkeypatch.setattr(HeldOutText, "verdicts", lambda self, _: verdicts(self, is_task=True))

    def error_of_the_expert():
        result = by_blocks(model, magnitude_prior(model), splits=KNOWN_SPLITS, steps=40, update_weights=True)
        routed = states, torch.full((len(states), 1), 3), torch.ones(len(states), 1)
        ours = decoder_blocks(sparse(model, result))[0].mlp.experts
        return result.history[1].rare_experts, (ours(*routed) - block.mlp.experts(*routed)).square().sum()

    rare, rehearsed = error_of_the_expert()
    monkeypatch.setattr(experts, "RARE", 0)
    assert rare >= 1 and rehearsed < 0.9 * error_of_the_expert()[1]


@pytest.mark.parametrize("settings", [{"loss": "next-token"}, {"tensor_parallel": 2}, {"hidden_weight": 1}])
def test_settings_of_whole_model_learning_are_refused(settings):
    with pytest.raises(UserError, match="blockwise recipe"):
        LearnOptions(recipe="blockwise", **settings).check()
