import pytest
import torch

from maskllm.errors import UserError
from maskllm.inference.replies import Decoding, Prompt
from maskllm.inference.transformers_engine import InMemory
from support.models import english, tiny_model


def generate_replies(model, tokenizer, prompts, limit, **how):
    return InMemory(model, tokenizer)([Prompt(ids=ids) for ids in prompts], limit, Decoding(**how))


def greedy(model, ids, length):
    ids = list(ids)
    while len(ids) < length:
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    return ids


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_batch_gives_each_prompt_its_own_greedy_reply(family, tokenizer):
    model = tiny_model(family, max_position_embeddings=24, initializer_range=0.5)
    ids = tokenizer(english()[:200]).input_ids
    prompts = [ids[:3], ids[5:25], ids[30:39], [0, 7]]
    expected = [greedy(model, prompt, min(len(prompt) + 8, 24))[len(prompt) :] for prompt in prompts]
    stops = [expected[0][4], expected[2][2]]  # half of the batch ends early
    model.generation_config.update(eos_token_id=stops, repetition_penalty=9.0, do_sample=True, min_length=20)
    for reply, full in zip(generate_replies(model, tokenizer, prompts, 8), expected, strict=True):
        end = next((place for place, token in enumerate(full) if token in (*stops, 2)), len(full))
        assert (reply.ids, reply.stopped) == (full[:end], end < len(full))
    assert model.generation_config.repetition_penalty == 9.0
    with pytest.raises(UserError, match="24 positions"):
        generate_replies(model, tokenizer, [ids[:24]], 8)


def test_sampling_follows_its_own_seed(tokenizer):
    model, state = tiny_model(), torch.get_rng_state()
    first, again, other = (
        generate_replies(model, tokenizer, [[5]], 8, temperature=1, seed=n) for n in (1, 1, 2)
    )
    assert first == again != other
    assert torch.get_rng_state().equal(state)


def test_replies_do_without_cudnn_attention_and_leave_it_on(tokenizer):
    model, allowed = tiny_model(), []
    model.register_forward_pre_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    generate_replies(model, tokenizer, [[5, 6]], 3)
    assert set(allowed) == {False} and torch.backends.cuda.cudnn_sdp_enabled()
