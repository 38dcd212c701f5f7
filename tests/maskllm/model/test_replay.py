import pickle

import pytest
import torch

from maskllm import UserError
from maskllm.data import Batch
from maskllm.learning.blockwise.lessons import _settings
from maskllm.model.layers import decoder_blocks, prunable_layers
from maskllm.model.replay import Replay, Workspace
from maskllm.oneshot.statistics import collect
from support.models import FAMILIES, tiny_model

CPU = Workspace.of(torch.float32, torch.device("cpu"))
IDS = torch.randint(3, 512, (2, 40), generator=torch.Generator().manual_seed(0))  # beyond the sliding windows
CASES = [(f, a) for f in FAMILIES for a in ("eager", "sdpa") if (f, a) != ("bloom", "sdpa")]


def assert_replay_is_a_forward_pass(model, batch):
    expected = []
    hooks = [
        block.register_forward_hook(lambda m, a, out: expected.append(out)) for block in decoder_blocks(model)
    ]
    model(**batch.inputs())
    for hook in hooks:
        hook.remove()
    replay = Replay(model, [batch], CPU)
    assert len(expected) == 2
    for index, output in enumerate(expected):
        replay.advance(index)
        assert torch.equal(replay.hidden[0], output[0] if isinstance(output, tuple) else output)


@pytest.mark.parametrize(("family", "attention"), CASES)
def test_replayed_blocks_give_what_a_forward_pass_gives(family, attention):
    model = tiny_model(family, attn_implementation=attention)
    assert model.config._attn_implementation == attention
    assert_replay_is_a_forward_pass(model, Batch(IDS, IDS))


def test_packed_segments_stay_apart():
    positions = torch.arange(40).remainder(15).expand(2, -1)
    assert_replay_is_a_forward_pass(tiny_model(), Batch(IDS, IDS, positions))


@pytest.mark.parametrize(
    ("family", "attention"), [("llama", "sdpa"), ("llama", "eager"), ("mistral", "sdpa")]
)
def test_what_is_kept_for_a_window_grows_with_its_length_and_not_with_the_square(family, attention):
    def kept(length):
        ids, positions = torch.zeros(1, length, dtype=torch.long), torch.arange(length).remainder(15)[None]
        return len(pickle.dumps(Replay(model, [Batch(ids, ids, positions)], CPU).calls))

    model = tiny_model(family, attn_implementation=attention)
    assert kept(1024) <= 4 * kept(256)


def test_windows_with_other_segments_can_share_a_cuda_graph():
    batches = [Batch(IDS, IDS, torch.arange(40).remainder(n).expand(2, -1)) for n in (15, 7)]
    first, second = (list(calls[0].kwargs.values()) for calls in Replay(tiny_model(), batches, CPU).calls)
    assert _settings(first) == _settings(second) and (2, 1, 40, 40) in _settings(first)


def test_a_model_that_works_between_its_blocks_is_refused():
    model = tiny_model()
    model.model.layers[0].register_forward_hook(lambda module, args, output: 2 * output)
    with pytest.raises(UserError, match="cannot be calibrated block by block"):
        Replay(model, [Batch(IDS, IDS)], CPU)
    assert all("forward" not in vars(block) for block in model.model.layers)


def test_layers_with_one_input_share_a_hessian():
    model = tiny_model()
    layers = [layer for layer in prunable_layers(model) if layer.block == 0]
    moments = collect(Replay(model, [Batch(row, row) for row in IDS.split(1)], CPU), 0, layers, full=True)
    assert len(moments) == 7 and len(set(moments.values())) == 4

    inputs = {}
    for layer in layers:
        layer.module.register_forward_pre_hook(lambda m, args: inputs.update({m: args[0].flatten(0, 1)}))
    model(IDS)
    for layer in layers:
        x = inputs[layer.module]
        torch.testing.assert_close(moments[layer.name, 0].hessian(), x.T @ x, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_each_expert_sees_its_own_tokens(family, monkeypatch):
    # Its experts are transposed, and have biases.
    monkeypatch.setitem(FAMILIES, "gpt_oss", FAMILIES["mixtral"] | {"head_dim": 16})
    model = tiny_model(family, experts_implementation="eager")
    experts = model.model.layers[0].mlp.experts
    for name, bias in experts.named_parameters():
        if name.endswith("bias"):
            bias.normal_()
    layers = [layer for layer in prunable_layers(model) if layer.module is experts]
    moments = collect(Replay(model, [Batch(IDS, IDS)], CPU), 0, layers, full=True)

    seen = []

    class Spy(torch.overrides.TorchFunctionMode):
        """Notes the products that the model itself makes with an expert's matrix."""

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("linear", "matmul"):
                seen.append((args[0], args[1].data_ptr()))
            return function(*args, **(kwargs or {}))

    with Spy():
        model(IDS)
    for layer in layers:
        for expert, matrix in enumerate(layer.weight):
            [x] = [x for x, address in seen if address == matrix.data_ptr()]
            torch.testing.assert_close(moments[layer.name, expert].hessian(), x.T @ x, atol=1e-4, rtol=1e-4)
