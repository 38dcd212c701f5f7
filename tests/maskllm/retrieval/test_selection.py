"""`index`, `select` and `run --like`, against stock transformers and brute force."""

import gzip
import itertools
import json
import shutil
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModel, AutoTokenizer

import maskllm
from maskllm.data import open_samples
from maskllm.data.samples.base import Shuffled
from maskllm.io import lease
from maskllm.io.storage import Location
from maskllm.learning import stored_identity
from maskllm.retrieval import choice, embedding
from maskllm.retrieval.embedder import Embedder
from support.cli import run_cli, run_json
from support.data import contents, jsonl, options, write_store
from support.models import english, save_tiny_embedder

faiss = pytest.importorskip("faiss")
pytestmark = pytest.mark.slow

FIXTURE = Path(__file__).parents[2] / "fixtures" / "index-v1"
DOCUMENTS = [english()[n : n + 400] for n in range(0, 40_000, 400)]
SAMPLE = [DOCUMENTS[3], english()[60_000:60_300]]
SIZE = 16


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_tiny_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("retrieval")
    jsonl(folder / "corpus.jsonl", DOCUMENTS)
    jsonl(folder / "sample.jsonl", SAMPLE)
    return folder


@pytest.fixture(scope="module")
def indexing(tiny_llama, embedder, home):
    return ["index", "--model", tiny_llama, "--embedder", embedder, "--chunk-tokens", SIZE, "--device", "cpu"]


@pytest.fixture(scope="module")
def flat(indexing, home):
    run_json(*indexing, "--data", home / "corpus.jsonl", "--out", home / "flat")
    return home / "flat"


def select(index, sample, out, *flags):
    result = run_json("select", "--index", index, "--like", sample, "--out", out, "--device", "cpu", *flags)
    records = [json.loads(line) for line in (out / "text.jsonl").read_bytes().splitlines()]
    return np.load(out / "neighbours.npy"), records, result


def chunked(tokenizer, documents):
    """Each chunk's document, and its text."""
    rows = [[*tokenizer.encode(document), tokenizer.eos_token_id] for document in documents]
    return [
        (number, tokenizer.decode(row[n : n + SIZE], skip_special_tokens=True).strip("\ufffd"))
        for number, row in enumerate(rows)
        for n in range(0, len(row), SIZE)
    ]


@pytest.fixture(scope="module")
def brute_force(tokenizer, embedder):
    """The distance from each chunk of the sample to each of the corpus; infinite to its own document's."""
    model, words = (
        AutoModel.from_pretrained(embedder).requires_grad_(False),
        AutoTokenizer.from_pretrained(embedder),
    )

    def vectors(chunks):
        means = [
            model(torch.tensor([words.encode(text or " ")])).last_hidden_state[0].mean(0)
            for _, text in chunks
        ]
        return torch.nn.functional.normalize(torch.stack(means)).double()

    sample, corpus = chunked(tokenizer, SAMPLE), chunked(tokenizer, DOCUMENTS)
    own = [[SAMPLE[query] == DOCUMENTS[document] for document, _ in corpus] for query, _ in sample]
    return torch.cdist(vectors(sample), vectors(corpus)).masked_fill(torch.tensor(own), torch.inf).numpy()


def test_a_flat_index_agrees_with_brute_force(flat, home, brute_force, tmp_path):
    table, _, result = select(flat, home / "sample.jsonl", tmp_path)
    assert table.shape == (result["queries"], 20) and all(len(set(row)) == 20 for row in table.tolist())
    found = np.take_along_axis(brute_force, table, axis=1)
    np.testing.assert_allclose(found**2, np.sort(brute_force)[:, :20] ** 2, atol=1e-5)


def test_a_row_with_too_few_neighbours_is_padded(flat, home, tmp_path):
    table, _, _ = select(flat, home / "sample.jsonl", tmp_path, "--candidates", 2, "--neighbours", 2)
    assert table[0, 0] >= 0 and table[0, 1] == -1  # the nearest was the chunk itself
    assert (table[-5:] >= 0).all()


@pytest.mark.parametrize(
    ("kind", "narrow"),
    [("IVF16,PQ16np", ["--nprobe", 1]), ("HNSW4", ["--ef-search", 1, "--candidates", 30])],
)
def test_an_approximate_index_finds_more_with_a_wider_search(
    indexing, home, brute_force, tmp_path, kind, narrow
):
    run_json(*indexing, "--data", home / "corpus.jsonl", "--index-type", kind, "--out", tmp_path / "index")

    def recall(flags):
        table, _, _ = select(tmp_path / "index", home / "sample.jsonl", tmp_path / "out", *flags)
        near = np.take_along_axis(brute_force, table, axis=1) <= np.sort(brute_force)[:, 19:20] + 1e-4
        return (near & (table >= 0)).mean()

    assert recall(narrow) < recall([]) > 0.7


def test_the_text_is_the_corpuss_own_once_and_within_the_limit(indexing, home, tokenizer, tmp_path):
    """In a blend whose second source repeats the first, of which only a share is indexed."""
    store = write_store(tmp_path / "store", options(home / "corpus.jsonl"), tokenizer)
    data = ["--data", 0.7, store, 0.3, home / "corpus.jsonl", "--index-share", 0.7]
    made, chunks = run_json(*indexing, *data, "--out", tmp_path / "index"), chunked(tokenizer, DOCUMENTS * 2)
    assert made["chunks"] == len(chunks) and made["indexed"] == pytest.approx(0.7 * len(chunks), abs=1)
    table, records, result = select(
        tmp_path / "index", home / "sample.jsonl", tmp_path / "out", "--max-tokens", 900
    )
    assert 900 - SIZE < result["tokens"] <= 900
    chosen = [record["first_chunk"] + n for record in records for n in range(record["chunks"])]
    assert set(chosen) <= set(table.flat) and len({chunks[n][1] for n in chosen}) == len(chosen)
    assert all(record["text"] in (DOCUMENTS * 2)[record["document"]] for record in records)
    prepared = run_json("prepare", *indexing[1:3], "--data", tmp_path / "out", "--out", tmp_path / "tokens")
    assert prepared["documents"] == len(records)


def test_a_stopped_index_embeds_only_the_rest_and_ends_with_the_same_bytes(
    indexing, home, tmp_path, monkeypatch
):
    flags = [*indexing, "--data", home / "corpus.jsonl", "--out"]
    monkeypatch.setattr(embedding, "BLOCK", 256)
    blocks = -(-run_json(*flags, tmp_path / "calm")["chunks"] // 256)
    embed, calls = Embedder.__call__, itertools.count(1)

    def interrupted(*arguments):
        if len(arguments[1]) > 1 and next(calls) == 3:
            raise KeyboardInterrupt
        return embed(*arguments)

    monkeypatch.setattr(Embedder, "__call__", interrupted)
    assert run_cli(*flags, tmp_path / "stopped")[0] == 130
    assert "not finished" in refusal(tmp_path / "stopped", home, tmp_path)
    run_json(*flags, tmp_path / "stopped")
    assert next(calls) == blocks + 2
    assert (tmp_path / "stopped/index.faiss").read_bytes() == (tmp_path / "calm/index.faiss").read_bytes()


def refusal(index, home, tmp_path):
    code, _, err = run_cli(
        "select", "--index", index, "--like", home / "sample.jsonl", "--out", tmp_path / "out"
    )
    assert code == 2 and not (tmp_path / "out").exists(), err
    return err


def test_a_damaged_or_mismatched_index_is_refused_by_name(flat, home, tokenizer, tmp_path):
    def changed(name, change):
        shutil.rmtree(copy := tmp_path / "copy", ignore_errors=True)
        shutil.copytree(flat, copy)
        (copy / name).write_bytes(change((copy / name).read_bytes()))
        return refusal(copy, home, tmp_path)

    def recording(**fields):
        return changed("index.json", lambda text: json.dumps(json.loads(text) | fields).encode())

    assert "checksum of index.faiss" in changed("index.faiss", lambda data: data[:-1] + bytes([data[-1] ^ 1]))
    assert "index.json is damaged" in changed("index.json", lambda data: data[:-9])
    assert "format version 3" in recording(version=3)
    assert "The embedder" in recording(embedder=str(save_tiny_embedder(tmp_path / "other", seed=1)))
    other = write_store(tmp_path / "store", options(home / "sample.jsonl"), tokenizer)
    ((_, *rest),) = json.loads((flat / "index.json").read_text())["stores"]
    assert "has changed since it was indexed" in recording(stores=[[str(other), *rest]])
    assert "is no index" in refusal(other, home, tmp_path)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--index-type", "Fast"], "cannot build --index-type Fast"),
        (["--index-type", "HNSW8"], "another --index-type"),
        (["--chunk-tokens", 32], "another --chunk-tokens"),
        (["--embedder", "./missing"], "Check --embedder"),
    ],
)
def test_index_refuses_other_settings_for_its_folder(indexing, flat, home, flags, cause):
    code, _, err = run_cli(*indexing, "--data", home / "corpus.jsonl", "--out", flat, *flags)
    assert code == 2 and cause in err, err


def test_an_index_that_cannot_be_trained_is_refused_before_embedding(indexing, home, tmp_path):
    code, _, err = run_cli(
        *indexing, "--data", home / "corpus.jsonl", "--index-type", "IVF9000,Flat", "--out", tmp_path
    )
    assert code == 2 and "needs 9,000 chunks" in err and not (tmp_path / "embeddings").exists(), err


def test_a_selection_is_replaced_only_by_a_finished_one_and_never_once_edited(
    flat, home, tmp_path, monkeypatch
):
    command = ["select", "--index", flat, "--like", home / "sample.jsonl", "--out", tmp_path]
    run_json(*command)
    (tmp_path / "mine.md").write_text("Mine")
    before = contents(tmp_path)

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(choice, "passages", interrupted)
        assert run_cli(*command, "--neighbours", 2)[0] == 130
    shutil.rmtree(tmp_path / ".work")
    assert contents(tmp_path) == before
    (tmp_path / "text.jsonl").write_bytes(edited := before["text.jsonl"].replace(b"the", b"The"))
    code, _, err = run_cli(*command)
    assert code == 2 and "would be lost" in err and (tmp_path / "text.jsonl").read_bytes() == edited
    (tmp_path / "text.jsonl").unlink()
    run_json(*command)
    assert contents(tmp_path) == before


def test_a_finished_index_keeps_the_users_files(indexing, flat, home, tmp_path):
    out = shutil.copytree(flat, tmp_path / "index")
    mine = jsonl(out / "embeddings" / "mine.jsonl", ["Mine"])
    run_json(*indexing, "--data", home / "corpus.jsonl", "--out", out)
    assert mine.exists()


def test_a_second_writer_is_refused(indexing, flat, home, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)
    data = ["--data", home / "corpus.jsonl"]
    selecting = ["select", "--index", flat, "--like", home / "sample.jsonl"]
    with lease.writing(Location(tmp_path)):
        for command in (["prepare", *indexing[1:3], *data], [*indexing, *data], selecting):
            code, _, err = run_cli(*command, "--out", tmp_path)
            assert code == 2 and "Another run is writing" in err, err


def declaring(embedder, folder, pooling, dense=None):
    """The embedder with sentence-transformers' files beside it."""
    shutil.copytree(embedder, folder)
    width = json.loads((folder / "config.json").read_text())["hidden_size"]
    modules = {"": None, "1_Pooling": {"word_embedding_dimension": width, **pooling}}
    if dense is not None:
        modules["2_Dense"] = {"in_features": width, "out_features": len(dense), "bias": False}
    listed = []
    for index, (path, config) in enumerate(modules.items()):
        kind = f"sentence_transformers.models.{path[2:] or 'Transformer'}"
        listed.append({"idx": index, "name": str(index), "path": path, "type": kind})
        if config:
            jsonl(folder / path / "config.json", [config])
    (folder / "modules.json").write_text(json.dumps(listed))
    if dense is not None:
        save_file({"linear.weight": dense}, folder / "2_Dense/model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("pooling", "pooled", "projected", "was_right"),
    [
        ({"pooling_mode": "cls"}, lambda states: states[0], False, False),
        ({"pooling_mode": "max"}, lambda states: states.amax(0), False, False),
        ({"pooling_mode": "mean"}, lambda states: states.mean(0), True, False),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda s: s[0], False, True),
    ],
)
def test_an_embedder_runs_as_it_declares_and_an_index_that_did_not_is_refused(
    tiny_llama, embedder, home, tmp_path, pooling, pooled, projected, was_right
):
    model, words = AutoModel.from_pretrained(embedder), AutoTokenizer.from_pretrained(embedder)
    weight = torch.randn(8, model.config.hidden_size, generator=torch.Generator().manual_seed(0)) / 8
    declared = declaring(embedder, tmp_path / "embedder", pooling, weight if projected else None)
    texts, index = ["The tide turns.", "Knead the dough twice, and wait."], tmp_path / "index"
    data = jsonl(tmp_path / "a.jsonl", texts)
    run_json("index", "--model", tiny_llama, "--embedder", declared, "--data", data, "--out", index)
    wanted = torch.stack([pooled(model(torch.tensor([words.encode(text)]))[0][0].detach()) for text in texts])
    wanted = torch.nn.functional.normalize((wanted @ weight.T).tanh() if projected else wanted)
    found = faiss.read_index(str(index / "index.faiss")).reconstruct_n(0, 2)
    np.testing.assert_allclose(found, wanted, atol=1e-5)

    kept = (config := declared / "1_Pooling/config.json").read_text()
    config.write_text(json.dumps({"embedding_dimension": weight.shape[1], "pooling_mode": "lasttoken"}))
    assert "has changed since" in refusal(index, home, tmp_path)
    config.write_text(kept)
    record = json.loads((index / "index.json").read_text()) | {"version": 1}
    del record["probe"]
    (index / "index.json").write_text(json.dumps(record))
    if was_right:
        assert select(index, home / "sample.jsonl", tmp_path / "out")[1]
    else:
        assert "its vectors are wrong" in refusal(index, home, tmp_path)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_index_opens(tmp_path, monkeypatch, version):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "moved"))
    if version == 2:
        shutil.copy(FIXTURE.with_name("index-v2.json"), "index/index.json")
    before = np.load("selected/neighbours.npy")
    table, _, _ = select("index", "sample.txt", tmp_path / "moved/selected", "--neighbours", 2)
    assert np.array_equal(table, before)


def test_a_run_learns_on_selected_text_with_no_copy_of_its_held_out_text(tiny_llama, embedder, tmp_path):
    # The last tenth is held out. The training split has copies of it too, which start elsewhere.
    held_out = DOCUMENTS[-4:]
    data = jsonl(tmp_path / "corpus.jsonl", [*(f"Once more: {text}" for text in held_out), *DOCUMENTS])
    like = jsonl(tmp_path / "like.jsonl", [f"{text} And so on." for text in held_out])
    settings = {
        "model": tiny_llama,
        "data": data,
        "like": like,
        "embedder": embedder,
        "out": tmp_path / "run",
    }
    settings |= {"seq_len": 32, "steps": 40, "batch_size": 4, "calibration_samples": 4, "eval_windows": 2}
    report = maskllm.run(**settings, device="cpu")
    lines = (text := tmp_path / "run/selected/text/text.jsonl").read_bytes().splitlines()
    chosen = "\0".join(json.loads(line)["text"] for line in lines)
    assert len(chosen) > 5000 and any("--validation-data" in note for note in report.notes)
    assert not any(own[n : n + 150] in chosen for own in held_out for n in range(250))

    tokens = open_samples(options(text), AutoTokenizer.from_pretrained(tiny_llama), 32)
    header = stored_identity(Location(tmp_path / "run/checkpoints"))
    assert header["data"] == Shuffled(tokens, 0).fingerprint
    assert maskllm.run(**settings | {"steps": 42}, device="cpu").steps == 42
    with pytest.raises(maskllm.UserError, match="text that like selects"):
        maskllm.run(**settings | {"steps": 42, "like": data}, device="cpu")


def test_a_sample_of_python_selects_python_from_web_text(shared, tmp_path):
    """With the default embedder, on a small corpus. benchmarks/retrieval.py has the full size."""
    with gzip.open(shared / "data/c4-validation.jsonl.gz", "rt") as lines:
        web = [json.loads(line)["text"][:500] for line in itertools.islice(lines, 250)]
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    code = [text[-3000:-2000] for file in files if len(text := file.read_text("utf-8")) > 20_000]
    corpus, sample = jsonl(tmp_path / "a.jsonl", code[:6] + web), jsonl(tmp_path / "b.jsonl", code[6:12])
    run_json("index", "--model", "HuggingFaceTB/SmolLM2-135M", "--data", corpus, "--out", tmp_path / "index")
    _, records, _ = select(tmp_path / "index", sample, tmp_path / "out", "--max-tokens", 1200)
    assert sum(x["chunks"] for x in records if x["document"] < 6) >= 0.8 * sum(x["chunks"] for x in records)
