"""A model that is larger than the host's memory, by the kernel's own account of where its pages are."""

from pathlib import Path

import pytest
import torch
import transformers

from maskllm import UserError
from maskllm.config.common import ModelOptions
from maskllm.model import host
from maskllm.model.loading import load_model
from support.models import save_tiny_model


@pytest.fixture
def no_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(host, "free_bytes", lambda: 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def in_memory(tensors):
    """The names of those that lie in a mapping with pages that the kernel cannot drop."""
    anonymous = []
    for first, *rest in map(str.split, Path("/proc/self/smaps").read_text().splitlines()):
        if not first.endswith(":"):
            addresses = range(*(int(end, 16) for end in first.split("-")))
        elif first == "Anonymous:" and int(rest[0]):
            anonymous.append(addresses)
    return [name for name, x in tensors if any(x.data_ptr() in each for each in anonymous)]


@pytest.mark.parametrize(("family", "dtype"), [("mixtral", "auto"), ("llama", "bfloat16")])
def test_stacked_and_cast_weights_take_no_memory_when_it_is_short(tmp_path, request, family, dtype):
    options = ModelOptions(model=str(save_tiny_model(tmp_path / "model", family)), dtype=dtype)
    assert in_memory(load_model(options).named_parameters()) and not (tmp_path / "cache").exists()
    request.getfixturevalue("no_memory")
    model = load_model(options)
    stock = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert not in_memory(model.named_parameters())
    assert not list((tmp_path / "cache/maskllm").iterdir())


def test_changed_weights_take_no_memory_and_leave_the_stored_ones_alone(tmp_path, no_memory):
    options = ModelOptions(model=str(save_tiny_model(tmp_path / "model", tie_word_embeddings=True)))
    careless, model = load_model(options), load_model(options)
    host.make_writable(model)
    places = [weight.data_ptr() for weight in model.parameters()]
    host.make_writable(model)
    assert places == [weight.data_ptr() for weight in model.parameters()]
    for weight in (*model.parameters(), *careless.parameters()):
        weight.mul_(2)
    assert in_memory(careless.named_parameters()) and not in_memory(model.named_parameters())
    doubled = {name: 2 * weight for name, weight in load_model(options).state_dict().items()}
    torch.testing.assert_close(model.state_dict(), doubled, rtol=0, atol=0)


def test_a_tensor_of_any_layout_is_kept(no_memory):
    for tensor in (torch.randn(6, 8).bfloat16().T, torch.randn(9)[::2], torch.tensor(3), torch.ones(0, 4)):
        assert torch.equal(host.kept(tensor, 1), tensor)


def test_a_cache_folder_that_cannot_be_written_is_named(tmp_path, no_memory):
    (tmp_path / "cache").touch()
    with pytest.raises(UserError, match=r"cache/maskllm, which cannot be written.*XDG_CACHE_HOME"):
        load_model(ModelOptions(model=str(save_tiny_model(tmp_path / "model", "mixtral"))))


@pytest.mark.parametrize(("limit", "free"), [("1000\n", 700), ("max\n", None)])
def test_a_containers_limit_counts_and_its_page_cache_does_not(tmp_path, monkeypatch, limit, free):
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text(limit)
    (tmp_path / "memory.stat").write_text("anon 200\nfile 750\nshmem 100\n")
    assert host.free_bytes() == free if free else host.free_bytes() > 1 << 20


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_tensor_that_is_sent_in_pieces_arrives_whole(mode):
    tensor = torch.randn(5001, 2003)
    with mode(), torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(host.copy_on(torch.device("cuda", 0), tensor).cpu(), tensor)
