from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest
import torch
import transformers

import maskllm
from maskllm.config import Config
from maskllm.config.learn import LearnOptions
from maskllm.config.settled import Settled
from maskllm.data import Batch, open_splits
from maskllm.errors import UserError
from maskllm.learning import check_run, import_deepspeed
from maskllm.learning.auto import fitting_recipe
from maskllm.learning.costs import GIB
from maskllm.learning.parallel import splitting
from maskllm.learning.plan import USABLE, make_plan
from maskllm.model.layers import prunable_layers
from maskllm.pipeline import sequence, training
from maskllm.pipeline.executor import InProcess
from maskllm.pipeline.spec import resolve
from support.architectures import tiny_config
from support.cli import run_cli, run_json
from support.learning import english_splits, start_trainer, write_pairs
from support.models import save_tiny_model, tiny_model, tiny_tokenizer

LLAMA_2_7B = transformers.LlamaConfig(max_position_embeddings=4096)
LLAMA_3_8B = transformers.LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256)
LLAMA_3_1B = transformers.LlamaConfig(
    hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, num_key_value_heads=8, vocab_size=128256
)
LLAMA_3_70B = transformers.LlamaConfig(
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    vocab_size=128256,
)
SMOLLM2_135M = transformers.LlamaConfig(
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    vocab_size=49152,
)
SMOLLM2_1_7B = transformers.LlamaConfig(
    hidden_size=2048, intermediate_size=8192, num_hidden_layers=24, vocab_size=49152
)
QWEN3_30B = transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128)


def plan(config, gigabytes, **options):
    return check_run(config, LearnOptions(**{"batch_size": 8} | options), 4096, gigabytes * 0.99 * GIB)


@pytest.mark.parametrize(
    ("config", "momentum", "recomputed", "measured"),
    [
        (LLAMA_2_7B, None, 0, 74.6),
        (LLAMA_3_8B, None, 12, 75.5),
        (LLAMA_2_7B, 0, 0, 68.59),
        (LLAMA_3_8B, 0, 0, 74.98),
    ],
)
def test_the_plan_gives_the_peak_that_was_measured_on_an_h100(config, momentum, recomputed, measured):
    chosen = plan(config, 80, momentum=momentum, recompute=recomputed)
    assert chosen.micro_batch == 1
    assert chosen.memory / GIB == pytest.approx(measured, rel=0.02)


@pytest.mark.parametrize(
    ("config", "options", "measured"),
    [
        (LLAMA_3_1B, {}, 27.60 + 0.38),
        (transformers.LlamaConfig(num_hidden_layers=16), {"batch_size": 2}, 32.62 + 0.38),
    ],
)
def test_the_plan_is_near_the_tensors_and_buffers_that_were_measured_with_nccl(config, options, measured):
    assert measured < plan(config, 80, workers=2, **options).memory / GIB < 1.05 * measured


@pytest.mark.parametrize(
    ("config", "gibs", "seconds"), [(LLAMA_3_70B, 23.41, 7.80), (QWEN3_30B, 9.94, 4.47)], ids=["70b", "moe"]
)
def test_the_plan_by_blocks_is_near_what_was_measured_on_an_h200(config, gibs, seconds):
    options = LearnOptions(recipe="blockwise", steps=30, block_windows=16, eval_windows=8)
    chosen = check_run(config, options, 2048, 27 * GIB)
    assert chosen.memory / GIB == pytest.approx(gibs, rel=0.1)
    assert chosen.h100_hours * 3600 / config.num_hidden_layers == pytest.approx(seconds, rel=0.1)


@pytest.mark.parametrize(("steps", "gibs", "seconds"), [(200, 4.45, 23.2), (300, 5.43, 26.7)])
def test_the_plan_gives_back_what_small_blocks_took(steps, gibs, seconds):
    options = LearnOptions(recipe="blockwise", steps=steps, update_weights=True)
    chosen = check_run(SMOLLM2_135M, options, 2048, 80 * GIB)
    assert (chosen.memory / GIB, chosen.h100_hours * 3600) == pytest.approx((gibs, seconds), rel=0.05)


def test_the_plan_holds_for_runs_that_it_was_not_fitted_to():
    sizes = {"intermediate_size": 13824, "num_attention_heads": 40, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(hidden_size=5120, num_hidden_layers=3, vocab_size=152064, **sizes)
    options = LearnOptions(
        recipe="blockwise", update_weights=True, steps=30, block_windows=16, eval_windows=8
    )
    by_blocks = check_run(config, options, 4096, 24 * GIB)
    whole = check_run(SMOLLM2_135M, LearnOptions(steps=1100, update_weights=True), 2048, 80 * GIB)
    assert [x.memory / GIB for x in (by_blocks, whole)] == pytest.approx([10.26, 6.59], rel=0.05)
    assert [x.h100_hours * 3600 for x in (by_blocks, whole)] == pytest.approx([3 * 4.20, 47.9], rel=0.2)


def test_the_plan_by_blocks_is_near_the_peak_with_trained_weights_and_long_windows():
    options = LearnOptions(recipe="blockwise", update_weights=True, block_windows=16, eval_windows=8)
    assert check_run(LLAMA_2_7B, options, 4096, 24 * GIB).memory / GIB == pytest.approx(9.1, rel=0.1)


@pytest.mark.parametrize(
    ("config", "window", "options", "seconds"),
    [
        (LLAMA_2_7B, 4096, {"steps": 2, "batch_size": 8, "compile": True}, 6.76),
        (SMOLLM2_135M, 2048, {"steps": 400, "update_weights": True}, 17.2),
        (SMOLLM2_1_7B, 1024, {"steps": 1000, "recipe": "task", "own_replies": 0}, 138),
        (SMOLLM2_1_7B, 1024, {"steps": 2000, "recipe": "task"}, 390.5),
    ],
)
def test_the_plan_gives_back_the_seconds_that_it_was_fitted_to(config, window, options, seconds):
    chosen = check_run(config, LearnOptions(**options), window, 80 * GIB)
    assert chosen.h100_hours * 3600 == pytest.approx(seconds, rel=0.1)


def test_hidden_states_on_the_host_hold_up_a_small_block_and_not_a_large_ones_steps():
    def seconds(config, gibs, steps):
        options = LearnOptions(recipe="blockwise", steps=steps)
        return check_run(config, options, 2048, gibs * GIB).h100_hours * 3600

    assert seconds(SMOLLM2_135M, 8, 400) > 1.5 * seconds(SMOLLM2_135M, 80, 400)
    on_host, on_gpu = (seconds(LLAMA_3_8B, x, 800) - seconds(LLAMA_3_8B, x, 400) for x in (24, 1000))
    assert on_host == pytest.approx(on_gpu)


def test_the_command_plans_for_the_windows_and_the_phase_that_it_is_given(tmp_path):
    LLAMA_3_1B.save_pretrained(tmp_path)

    def hours(*flags):
        return run_json("plan", "--model", tmp_path, "--recipe", *flags)["h100_hours"]

    fewer = hours("blockwise", "--block-windows", 64)
    assert hours("blockwise", "--block-windows", 64, "--eval-windows", 8) < fewer < hours("blockwise")
    assert hours("task", "--own-replies", 0) < hours("task")


def test_recomputation_and_tensor_parallelism_go_only_as_far_as_memory_demands():
    tight = plan(LLAMA_2_7B, 64)
    assert 0 < tight.recompute < 32
    with pytest.raises(UserError, match="leave --micro-batch and --recompute unset"):
        plan(LLAMA_2_7B, 64, recompute=tight.recompute - 1)
    assert plan(LLAMA_2_7B, 80, workers=4).tensor_parallel == 1
    assert plan(LLAMA_2_7B, 40, workers=4).tensor_parallel == 2


def test_several_gpus_leave_room_for_nccl(monkeypatch):
    def spare(**layout):
        chosen = plan(LLAMA_2_7B, 80, micro_batch=1, recompute=32, **layout)
        return (chosen.usable(80 * GIB) - chosen.memory) / GIB

    layouts = [{}, {"workers": 2}, {"workers": 4, "tensor_parallel": 2}]
    planned = [spare(**layout) for layout in layouts]
    monkeypatch.setattr("maskllm.learning.plan.COMMUNICATOR_BYTES", 0)
    monkeypatch.setattr("maskllm.learning.plan.COMMUNICATOR_MARGIN", 0)
    room = [spare(**layout) - left for left, layout in zip(planned, layouts, strict=True)]
    assert room == pytest.approx([0, 2, 3])


def test_a_model_that_is_larger_than_one_gpu_is_refused_only_what_needs_it_whole():
    many = {"workers": 64, "batch_size": 64}
    assert plan(LLAMA_3_8B, 15, **many).tensor_parallel > 1
    with pytest.raises(UserError, match="--sparsity tries the model on one GPU"):
        plan(LLAMA_3_8B, 15, sparsity=0.4, **many)


def test_training_all_weights_of_8b_fits_two_gpus():
    chosen = plan(LLAMA_3_8B, 80, update_weights=True, workers=2)
    assert chosen.tensor_parallel == 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_plan_counts_the_tensors_that_training_the_weights_adds(dtype):
    model = tiny_model(hidden_size=256, num_hidden_layers=1)

    def sizes(**settings):
        trainer = start_trainer(model, english_splits(), dtype=dtype, **settings)
        owners = [
            (o, o.flat, getattr(o, "masks", o), o.updates.state if o.updates else o)
            for o in trainer.optimizers
        ]
        tensors = [
            t for group in owners for owner in group for t in vars(owner).values() if torch.is_tensor(t)
        ]
        storages = {
            t.untyped_storage().data_ptr(): t.untyped_storage().nbytes()
            for t in (*tensors, *trainer.decoder.parameters(), *trainer.loss.head.parameters())
        }
        return trainer.plan.memory, sum(storages.values())

    (planned, held), (planned_frozen, held_frozen) = sizes(update_weights=True), sizes()
    passing = 2 * model.lm_head.weight.numel() * getattr(torch, dtype).itemsize
    assert planned - planned_frozen - passing == pytest.approx(held - held_frozen, rel=0.06)


def test_a_dense_layer_that_the_format_rounds_is_held_twice():
    options = {"format": "packed-fp8", "keep_dense": ("self_attn",), "micro_batch": 1, "recompute": 0}
    rounded, kept = (plan(LLAMA_2_7B, 80, dense_layers=how, **options).memory for how in ("fp8", "keep"))
    assert rounded - kept == 32 * 4 * 4096 * 4096 * 2


def test_own_replies_take_time_and_only_the_memory_that_is_free():
    none, usual, more = (plan(LLAMA_3_1B, 80, recipe="task", own_replies=x) for x in (0, None, 1))
    assert none.memory == more.memory and none.h100_hours < usual.h100_hours < more.h100_hours


def test_a_run_that_auto_began_by_blocks_goes_on_so_on_any_gpu(tiny_llama, text_file, tmp_path, monkeypatch):
    class OnASmallGpu(InProcess):
        def gpu_bytes(self, config):
            return GIB

    monkeypatch.setattr("maskllm.learning.auto.SMALLEST_GPU", GIB)
    settings = {"steps": 1, "seq_len": 16, "eval_windows": 1, "prior": "magnitude", "reply_tokens": 1}
    config = Config(model=str(tiny_llama), data=(str(text_file),), out=str(tmp_path), **settings)
    assert resolve("learn", config, InProcess()).recipe.name == "graded"
    assert sequence.run("learn", config, OnASmallGpu()).recipe == "blockwise"
    assert resolve("learn", config, InProcess()).recipe.name == "blockwise"


@pytest.mark.parametrize("recipe", ["graded", "blockwise"])
def test_a_run_knows_before_its_prior_that_its_windows_need_masks(tiny_llama, text_file, tmp_path, recipe):
    pairs = write_pairs(tmp_path / "pairs.jsonl")
    for data, more in product([[text_file], [pairs], [1, pairs, 1, text_file]], [{}, {"seq_len": 64}]):
        require_the_texts_packing(tiny_llama, tmp_path, data=tuple(map(str, data)), recipe=recipe, **more)
    for more in ({"document_ends": "isolate"}, {"objective": "prefix"}):
        require_the_texts_packing(tiny_llama, tmp_path, data=(str(text_file),), recipe=recipe, **more)


def require_the_texts_packing(model, folder, **options):
    config = resolve(
        "learn", Config(model=str(model), out=str(folder / "run"), **options), InProcess()
    ).config
    traits = open_splits(config, tiny_tokenizer(), config.seq_len).train.traits
    assert config.packed_windows == (traits.packed or traits.prompted), options


def test_a_run_that_fits_only_without_those_masks_is_refused_at_its_start(tmp_path, monkeypatch):
    LLAMA_3_8B.save_pretrained(tmp_path)
    settings = {"device": "cuda", "loss": "distill", "recipe": "blockwise", "seq_len": 16_384}
    config = Settled(model=str(tmp_path), **settings)
    needed = check_run(LLAMA_3_8B, config, 16_384, 24 * GIB).memory
    monkeypatch.setattr(training, "gpu_capacity", lambda _: (needed + 1.01 * GIB) / USABLE)
    monkeypatch.setattr(training.loading, "pick_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=9))
    assert training.gpu_share(config) == 1
    with pytest.raises(UserError, match="To make it fit"):
        training.gpu_share(replace(config, packed_windows=True))


@pytest.mark.parametrize(
    ("width", "first", "attention"),
    [
        (512, {}, False),
        (32, {}, True),
        (512, {"prune_only": "*"}, True),
        (512, {"keep_dense": "layers.0"}, False),
    ],
)
def test_a_model_that_is_mostly_experts_keeps_its_attention_dense(
    text_file, tmp_path, width, first, attention
):
    save_tiny_model(tmp_path / "model", "mixtral", intermediate_size=width)
    options = {"data": text_file, "seq_len": 16, "eval_windows": 1, "prior": "magnitude", "steps": 1} | first
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    names = maskllm.learn(model, tiny_tokenizer(), **options).names
    assert any("self_attn" in name for name in names) == attention and any("experts" in x for x in names)
    for steps in (1, 2):
        maskllm.run(
            model=tmp_path / "model", out=tmp_path / "run", reply_tokens=1, **options | {"steps": steps}
        )
        assert maskllm.load_mask(tmp_path / "run").names == names


def test_a_run_that_began_with_attention_goes_on_with_it(text_file, tmp_path, monkeypatch):
    save_tiny_model(tmp_path / "model", "mixtral", intermediate_size=512)
    options = {"data": text_file, "seq_len": 16, "eval_windows": 1, "prior": "magnitude", "reply_tokens": 1}
    with monkeypatch.context() as patch:
        patch.setattr("maskllm.learning.auto.MOSTLY_EXPERTS", 1)
        maskllm.run(model=tmp_path / "model", out=tmp_path / "run", steps=1, **options)
    maskllm.run(model=tmp_path / "model", out=tmp_path / "run", steps=2, **options)
    assert any("self_attn" in name for name in maskllm.load_mask(tmp_path / "run").names)


@pytest.mark.parametrize(
    ("family", "more", "packed"),
    [
        ("llama", {}, True),
        ("llama", {"attn_implementation": "eager"}, False),
        ("llama", {"num_key_value_heads": 4}, True),
        ("mistral", {"sliding_window": 64}, False),
        ("gemma2", {"sliding_window": 64}, False),  # in every other block
    ],
)
def test_the_plan_counts_what_autograd_keeps_for_attention(family, more, packed):
    def saved_bytes(model, positions):
        storages = {}

        def note(tensor):
            if tensor.shape != (2, 4, 256):  # the fused kernel's sum for each row, which is too small to plan
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model.requires_grad_()(**Batch(ids, ids, positions).inputs())
        return sum(storage.nbytes() for storage in storages.values())

    def planned(recompute):
        options = LearnOptions(batch_size=2, dtype="bfloat16", recompute=recompute)
        own, least = (
            make_plan(each, prunable_layers(each), options, 256, None, packed=is_packed).memory
            for each, is_packed in ((model, packed), (plain, False))
        )
        return own - least

    ids, sizes = (
        torch.zeros(2, 256, dtype=torch.long),
        {"num_hidden_layers": 4, "attn_implementation": "sdpa"},
    )
    model = tiny_model(family, **sizes | more).bfloat16()
    plainly = {"attn_implementation": "sdpa"} | ({"sliding_window": 4096} if "sliding_window" in more else {})
    plain = tiny_model(family, **sizes | more | plainly).bfloat16()
    places = torch.arange(256).expand(2, -1)
    kept = saved_bytes(model, places % 100 if packed else places) - saved_bytes(plain, places)
    assert planned(recompute=0) - planned(recompute=4) == pytest.approx(kept, rel=0.001)
    assert planned(recompute=4) >= kept / 4  # the block at work


def test_attention_in_chunks_has_masks_once_a_window_is_longer_than_a_chunk():
    def memory(chunk):
        config = tiny_config("llama4_text", attention_chunk_size=chunk)
        return check_run(config, LearnOptions(recompute=0), 256).memory

    assert memory(64) > memory(512) == memory(8192)


def test_a_task_with_long_chats_recomputes_blocks_to_make_room_for_their_masks():
    assert plan(LLAMA_3_8B, 80, recipe="task").recompute > plan(LLAMA_3_8B, 80, recipe="graded").recompute + 2


def test_the_command_plans_a_mixture_as_a_run_would_prune_it(tmp_path):
    QWEN3_30B.save_pretrained(tmp_path)
    default, experts, whole = (
        run_json("plan", "--model", tmp_path, *flags)["speedups"]
        for flags in ([], ["--prune-only", "experts"], ["--prune-only", "*"])
    )
    assert default == experts != whole
    _, out, err = run_cli("plan", "--model", tmp_path)
    assert "Only the experts are pruned" in out and "experts" not in err


def test_a_run_that_cannot_fit_is_told_what_would():
    with pytest.raises(UserError, match="use 4 GPUs with --batch-size 8"):
        plan(LLAMA_2_7B, 24)
    with pytest.raises(UserError, match="--state lean"):
        plan(LLAMA_2_7B, 80, recipe="paper")


@pytest.mark.parametrize(
    ("config", "gigabytes", "options", "remedy", "changes"),
    [
        (QWEN3_30B, 80, {}, "or use --recipe blockwise", {"recipe": "blockwise"}),
        (QWEN3_30B, 80, {}, "8 GPUs with --tensor-parallel 8", {"workers": 8, "tensor_parallel": 8}),
        (
            LLAMA_3_8B,
            68,
            {"micro_batch": 2},
            "unset and use --momentum 0",
            {"micro_batch": None, "momentum": 0},
        ),
        (LLAMA_3_8B, 9, {"recipe": "blockwise"}, "--calibration-samples 64", {"calibration_samples": 64}),
    ],
)
def test_a_remedy_works(config, gigabytes, options, remedy, changes):
    with pytest.raises(UserError, match=rf"{remedy}\b"):
        plan(config, gigabytes, **options)
    assert plan(config, gigabytes, **options | changes)


def test_the_gpu_that_is_named_is_the_smallest_that_fits():
    options = LearnOptions(loss="next-token")
    with pytest.raises(UserError, match=r"fit, use GPUs of \d+ GiB or more\.$") as refusal:
        check_run(QWEN3_30B, options, 2048, 24 * GIB)
    size = int(str(refusal.value).split()[-4])
    assert check_run(QWEN3_30B, options, 2048, size * GIB)
    with pytest.raises(UserError):
        check_run(QWEN3_30B, options, 2048, (size - 1) * GIB)


@pytest.mark.parametrize(
    ("config", "gigabytes", "options", "recipe"),
    [
        (QWEN3_30B, 80, {}, "blockwise"),
        (LLAMA_3_8B, 24, {"recipe": "task"}, "blockwise"),
        (LLAMA_3_8B, 80, {"micro_batch": 4}, "auto"),  # which is refused with its remedy
        (LLAMA_3_8B, 24, {"loss": "next-token"}, "auto"),
        (LLAMA_3_8B, None, {}, "auto"),
    ],
)
def test_auto_goes_by_blocks_only_where_nothing_else_fits(config, gigabytes, options, recipe, caplog):
    with caplog.at_level("INFO", "maskllm"):
        chosen = fitting_recipe(config, LearnOptions(**options), 4096, lambda: gigabytes and gigabytes * GIB)
    assert chosen.recipe == recipe and ("takes blockwise" in caplog.text) == (recipe == "blockwise")


@pytest.mark.parametrize(
    ("name", "config", "gigabytes"), [("qwen3-30b-a3b", QWEN3_30B, 80), ("llama-3.1-8b-24gb", LLAMA_3_8B, 24)]
)
def test_the_recipes_for_one_gpu_fit_it(name, config, gigabytes, tmp_path):
    config.max_position_embeddings = 4096
    config.save_pretrained(tmp_path)
    found = run_json("plan", "--config", name, "--model", tmp_path, "--gpu-memory", gigabytes)
    assert (found["recipe"], found["workers"]) == ("blockwise", 1)
    assert found["memory"] < 0.85 * gigabytes * GIB


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"workers": 4, "tensor_parallel": 4}, "2 key/value heads. Use --tensor-parallel 2"),
        ("llama", {"workers": 3, "tensor_parallel": 2}, "Use --workers 4"),
        ("llama", {"workers": 3}, "Use --batch-size 6"),
        ("llama", {"micro_batch": 3}, "Use --batch-size 6"),
        ("mixtral", {"workers": 6, "tensor_parallel": 3}, "4 experts. Use --tensor-parallel 2"),
        ("gpt2", {"workers": 2, "tensor_parallel": 2}, "Use --tensor-parallel 1"),
        ("llama", {"pattern": "unstructured"}, "needs an N:M"),
        ("llama", {"pattern": "4:8", "format": "packed-int4"}, "holds only 2:4"),
        ("llama", {"pattern": "8:16"}, "12,870 patterns"),
    ],
)
def test_an_impossible_layout_is_refused_with_one_that_works(family, options, message):
    with pytest.raises(UserError, match=message):
        check_run(tiny_model(family).config, LearnOptions(**options), 64)


@pytest.mark.parametrize("name", ["phi3", "olmo2", "glm4", "minicpm3", "doge", "granite_swa", "granitemoe"])
def test_a_model_that_deepspeed_would_fail_to_split_is_refused_from_its_config(name):
    with pytest.raises(UserError, match="cannot be split by tensor parallelism"):
        check_run(tiny_config(name), LearnOptions(workers=2, tensor_parallel=2), 64)


def test_the_ways_to_cut_a_layer_are_those_of_deepspeed():
    import_deepspeed(torch.device("cpu"))
    from deepspeed.module_inject.tp_plan_converter import SUPPORTED_STYLES

    assert splitting.STYLES == SUPPORTED_STYLES


def test_the_layer_with_the_fewest_heads_limits_the_split(tmp_path):
    heads = {"attention_k_eq_v": True, "num_key_value_heads": 4, "num_global_key_value_heads": 2}
    tiny_config("gemma4_text", **heads).save_pretrained(tmp_path)
    flags = ["plan", "--model", tmp_path, "--gpus", 4, "--tensor-parallel"]
    assert run_json(*flags, 2)["generation_hours"] > 0
    assert "2 key/value heads. Use --tensor-parallel 2" in run_cli(*flags, 4)[2]


def test_the_command_needs_only_the_config(tmp_path):
    LLAMA_2_7B.save_pretrained(tmp_path)
    flags = ["plan", "--model", tmp_path, "--seq-len", 4096, "--batch-size", 256]
    found = run_json(*flags, "--gpus", 8, "--gpu-memory", 40)
    assert (found["workers"], found["tensor_parallel"], found["tokens"]) == (8, 2, 2000 * 256 * 4096)
    code, out, _ = run_cli(*flags)
    assert code == 0 and "--micro-batch 1 --recompute 0" in out


def test_the_command_takes_the_flag_that_saves_a_byte_a_weight(tmp_path):
    LLAMA_2_7B.save_pretrained(tmp_path)
    flags = ["plan", "--model", tmp_path, "--seq-len", 4096, "--micro-batch", 1, "--recompute", 0]
    saved = run_json(*flags)["memory"] - run_json(*flags, "--momentum", 0)["memory"]
    assert saved == pytest.approx(32 * (4 * 4096 * 4096 + 3 * 4096 * 11008), rel=0.01)
