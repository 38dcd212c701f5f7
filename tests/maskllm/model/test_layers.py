from pathlib import Path

import pytest
import torch
from torch import nn

from maskllm import UserError
from maskllm.model.layer_names import read_list
from maskllm.model.layers import abbreviate, decoder_blocks, prunable_layers, select_layers
from maskllm.model.patterns import Pattern
from support.models import FAMILIES, tiny_model

TWO_FOUR = Pattern(2, 4)
FIXTURE = Path(__file__).parents[2] / "fixtures" / "keep-dense-v1.txt"
PER_BLOCK = {"phi3": 4, "gpt2": 4, "opt": 6, "gpt_neox": 4, "bloom": 4, "mixtral": 6}


def meta_model(family="llama", **changes):
    with torch.device("meta"):
        return tiny_model(family, **changes)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_projection_is_found_without_weights(family):
    model = meta_model(family)
    layers, count = prunable_layers(model), PER_BLOCK.get(family, 7)
    assert len(decoder_blocks(model)) == 2
    assert [layer.block for layer in layers] == [0] * count + [1] * count
    assert all(layer.weight is model.get_parameter(layer.name) for layer in layers)
    assert all(layer.transposed == (family == "gpt2") for layer in layers)


def test_routers_that_are_linear_layers_stay_dense():
    model = meta_model()
    mlp = model.model.layers[0].mlp
    mlp.gate, mlp.experts = nn.Linear(64, 4), nn.ModuleList([nn.Linear(64, 64)])
    names = {layer.name.removeprefix("model.layers.0.mlp.") for layer in prunable_layers(model)}
    assert {"experts.0.weight", "gate_proj.weight"} <= names and "gate.weight" not in names


def test_a_shared_tensor_is_one_layer_unless_the_head_uses_it():
    model = meta_model()
    first, second = model.model.layers
    second.mlp.up_proj.weight = first.mlp.up_proj.weight
    second.mlp.gate_proj.weight = model.lm_head.weight
    names = [layer.name for layer in prunable_layers(model) if "mlp" in layer.name and layer.block == 1]
    assert names == ["model.layers.1.mlp.down_proj.weight"]


@pytest.mark.parametrize(
    ("entries", "count"),
    [(["layers.1"], 7), (["down_proj"], 12), (["layers.1*.mlp"], 9), (["[qk]_proj", "lm_head"], 24)],
)
def test_keep_dense_matches_whole_parts_of_names(entries, count):
    assert len(select_layers(meta_model(num_hidden_layers=12), TWO_FOUR, entries).dense) == count


def test_only_and_keep_dense_combine():
    selection = select_layers(
        meta_model(), TWO_FOUR, ["self_attn", "gate_proj", "up_proj"], only=["layers.1"]
    )
    assert [layer.name for layer in selection.pruned] == ["model.layers.1.mlp.down_proj.weight"]


def test_refusals():
    with pytest.raises(UserError, match=r"'dwon_proj' matches no layer.*such as down_proj"):
        select_layers(meta_model(), TWO_FOUR, ["dwon_proj"])
    with pytest.raises(UserError, match="the output head and routers always stay dense"):
        select_layers(meta_model(tie_word_embeddings=True), TWO_FOUR, only=["lm_head"])
    with pytest.raises(UserError, match="No layer is left"):
        select_layers(meta_model(), TWO_FOUR, ["*"])
    with pytest.raises(UserError, match="Sequential has nothing to prune"):
        select_layers(nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4)), TWO_FOUR)


def test_abbreviate():
    names = [f"h.{i}.mlp.weight" for i in (0, 1, 2, 7)] + ["h.3.attn.weight", "other"]
    assert abbreviate(names) == "h.{0-2,7}.mlp.weight, h.3.attn.weight, other"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n\r\n"])
def test_a_list_file_as_people_save_it(tmp_path, encoding, newline):
    path = tmp_path / "my lïst.txt"
    path.write_bytes(FIXTURE.read_text().replace("\n", newline).encode(encoding))
    dense = select_layers(meta_model(), TWO_FOUR, [str(path)]).dense
    assert list(dense) == ["model.layers.0.self_attn.v_proj.weight", "model.layers.1.mlp.down_proj.weight"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"# maskllm layer list, version 2\n", "format version 2"),
        (b"", "names no layer"),
        (b"layer,block\n", "no layer name"),
        (b"\x1f\x8b\x08\x00", "damaged"),
        (b"a\n" * 600_000, "over 1 MB"),
    ],
    ids=["newer", "empty", "table", "truncated", "huge"],
)
def test_bad_list_files_are_refused(tmp_path, content, message):
    (tmp_path / "list.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_list(tmp_path / "list.txt")
