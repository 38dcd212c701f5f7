"""Every format is read as its own description says, from files that are written here without our writers."""

import tempfile
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from maskllm import UserError
from maskllm.masks import difference, load_mask
from maskllm.masks.formats.npz import write_npz
from maskllm.model.loading import empty_model
from support.masks import WRITERS, make_mask, same_bits, save_npz, save_pt
from support.megatron import save_checkpoint
from support.models import save_tiny_model, tiny_model

Q = "model.layers.0.self_attn.q_proj.weight"
seeds = st.integers(0, 2**31)


@settings(max_examples=25)
@given(
    family=st.sampled_from(["llama", "gpt2", "mixtral", "phi3"]),
    pattern=st.sampled_from(["2:4", "1:4", "4:8", "2:8", "8:16", "unstructured"]),
    width=st.integers(9, 40),
    seed=seeds,
)
def test_every_file_format_round_trips(family, pattern, width, seed):
    model = tiny_model(
        family, num_hidden_layers=1, **{"n_inner" if family == "gpt2" else "intermediate_size": width}
    )
    mask = make_mask(model, pattern, seed)
    with tempfile.TemporaryDirectory() as folder:
        paths = [write(mask, Path(folder, name)) for name, write in WRITERS.items()]
        write_npz(mask, ours := Path(folder, "no suffix"))
        for path in [*paths, ours]:
            found = load_mask(path, model)
            assert same_bits(found, mask)
            assert (found.pattern, found.fingerprint()) == (mask.pattern, mask.fingerprint())
            assert len(found.layers(model)) == len(mask.names)


def test_npz_has_the_first_weight_in_the_highest_bit_and_pads_with_zeros(tmp_path):
    model = tiny_model(hidden_size=6, num_attention_heads=1, num_key_value_heads=1, intermediate_size=3)
    name = "model.layers.0.mlp.up_proj.weight"  # 18 weights
    np.savez_compressed(tmp_path / "in.npz", **{f"{name}.mask": np.array([0xC5, 0x01, 0x80], np.uint8)})
    mask = load_mask(tmp_path / "in.npz", model)
    assert mask[name].int().tolist() == [[1, 1, 0, 0, 0, 1], [0, 1, 0, 0, 0, 0], [0, 0, 0, 1, 1, 0]]
    write_npz(mask, tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as written:
        assert {key: bits.tolist() for key, bits in written.items()} == {f"{name}.mask": [0xC5, 0x01, 0x80]}


@pytest.mark.parametrize("name", ["mask.npz", "mask.pt"])
def test_groups_may_keep_fewer_than_two_and_dense_entries_are_no_layers(tmp_path, name):
    model = tiny_model()
    mask = make_mask(model)
    keeps = {name: mask[name] for name in mask.names} | {"lm_head.weight": torch.ones(512, 64).bool()}
    keeps[Q][0, :8] = torch.tensor([0, 0, 0, 0, 0, 1, 0, 0]).bool()
    stand_in = type("Stored", (dict,), {"names": list(keeps)})(keeps)
    found = load_mask(WRITERS[name](stand_in, tmp_path / name), empty_model(model.config))
    assert (str(found.pattern), found.names) == ("2:4", mask.names)
    assert torch.equal(found[Q], keeps[Q])


@pytest.mark.parametrize("name", ["mask.npz", "mask.pt"])
def test_foreign_files_of_another_shape_are_refused(tmp_path, name):
    path = WRITERS[name](make_mask(tiny_model()), tmp_path / name)
    for other in (tiny_model(intermediate_size=96), tiny_model("gpt2")):
        with pytest.raises(UserError, match="another model"):
            load_mask(path, other)


def test_pruning_the_head_is_refused(tmp_path):
    torch.save({"lm_head.weight.mask": torch.tensor([1.0, 1, 0, 0]).repeat(512, 16)}, tmp_path / "head.pt")
    with pytest.raises(UserError, match="the head stay dense"):
        load_mask(tmp_path / "head.pt", tiny_model(tie_word_embeddings=True))


def test_an_npz_can_be_described_and_compared_without_its_model(tmp_path):
    model = tiny_model()
    a, b = make_mask(model), make_mask(model, seed=1)
    flat = load_mask(save_npz(a, tmp_path / "a.npz"))
    assert (str(flat.pattern), flat.fingerprint()) == ("2:4", a.fingerprint())
    assert difference(flat, b) == difference(a, b)


@settings(max_examples=12)
@given(
    kind=st.sampled_from(["logits", "bare-logits", "float", "bool", "merged"]),
    pattern=st.sampled_from(["2:4", "1:4"]),
    kv_heads=st.sampled_from([2, 4]),
    ranks=st.sampled_from([1, 2]),
    stages=st.sampled_from([1, 2]),
    iteration=st.sampled_from([2000, "release"]),
    seed=seeds,
)
def test_megatron_checkpoints_round_trip(kind, pattern, kv_heads, ranks, stages, iteration, seed):
    model = tiny_model(num_key_value_heads=kv_heads)
    mask = make_mask(model, pattern, seed)
    with tempfile.TemporaryDirectory() as folder:
        root = save_checkpoint(Path(folder), model, mask, kind, ranks, stages, iteration)
        found = load_mask(root, model)
    assert same_bits(found, mask)
    assert (found.pattern, found.weights_changed) == (mask.pattern, False)


def test_any_part_of_a_megatron_checkpoint_names_all_of_it(tmp_path):
    model = tiny_model()
    mask = make_mask(model)
    save_checkpoint(tmp_path, model, mask, ranks=2, stages=2)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("2000\r\n", encoding="utf-16")
    iteration = tmp_path / "iter_0002000"
    for path in (tmp_path, iteration, iteration / "mp_rank_01_001" / "model_optim_rng.pt"):
        assert same_bits(load_mask(path, model), mask)
    with pytest.raises(UserError, match="with --model"):
        load_mask(tmp_path)
    other = tiny_model(seed=1)
    with pytest.raises(UserError, match="does not stand alone"):
        load_mask(tmp_path, other).apply(other)


@pytest.mark.parametrize(
    ("lost", "message"),
    [("01_000", "lacks the"), ("01_*", "do not fit|another model"), ("*_001", "1 decoder")],
)
def test_a_megatron_checkpoint_with_files_missing_is_refused(tmp_path, lost, message):
    model = tiny_model()
    save_checkpoint(tmp_path, model, make_mask(model), ranks=2, stages=2)
    for file in tmp_path.glob(f"*/mp_rank_{lost}/*.pt"):
        file.unlink()
    with pytest.raises(UserError, match=message):
        load_mask(tmp_path, model)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_the_mask_of_a_sparse_model_is_its_zeros(tmp_path, family):
    sparse = tiny_model(family)
    mask = make_mask(sparse, keep_dense=["1"])
    mask.apply(sparse)
    list(sparse.parameters())[-3].view(-1)[0] = 0  # a zero by chance does not make a layer sparse
    sparse.save_pretrained(tmp_path)
    dense = tiny_model(family)
    found = load_mask(tmp_path, dense)
    assert same_bits(found, mask)
    assert (str(found.pattern), found.weights_changed) == ("2:4", False)
    assert load_mask(tmp_path, tiny_model(family, seed=1)).weights_changed


def test_a_hub_repository_gives_its_published_file(tmp_path, monkeypatch):
    """The real client, offline, on a cache that holds the repository."""
    repository, commit = tmp_path / "models--someone--tiny-MaskLLM", "a" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    model = tiny_model()
    save_npz(make_mask(model), repository / "snapshots" / commit / "mask_compressed.npz")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert same_bits(load_mask("someone/tiny-MaskLLM", model), make_mask(model))
    with pytest.raises(UserError, match="the hub gave no mask"):
        load_mask("someone/absent", model)


def test_what_is_no_mask_is_named(tmp_path):
    model = save_tiny_model(tmp_path / "dense")
    (tmp_path / "empty").mkdir()
    (tmp_path / "text").write_text("hello")
    (tmp_path / "pointer.npz").write_text("version https://git-lfs.github.com/spec/v1\n")
    np.savez(tmp_path / "other.npz", weights=np.zeros(3))
    torch.save(tiny_model().state_dict(), tmp_path / "weights.pt")
    torch.save({f"{Q}.mask": torch.rand(64, 64)}, tmp_path / "soft.pt")
    torch.save({f"{Q}.mask": torch.ones(64, 64)}, tmp_path / "ones.pt")
    cases = {
        "absent": "does not exist",
        "empty": "holds no mask.safetensors",
        "text": "is no mask",
        "pointer.npz": "git lfs pull",
        "other.npz": "holds 'weights'",
        "weights.pt": "no key ends in .mask",
        "soft.pt": "other than 0 and 1",
        "ones.pt": "prunes no layer",
        model: "is dense",
        model / "model.safetensors": "but no mask",
    }
    for path, message in cases.items():
        with pytest.raises(UserError, match=message):
            load_mask(tmp_path / path)


def test_the_content_decides_the_format_not_the_name(tmp_path):
    mask = make_mask(tiny_model())
    assert same_bits(load_mask(save_pt(mask, tmp_path / "mask é.NPZ")), mask)
