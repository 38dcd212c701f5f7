import asyncio
from contextlib import closing

import psutil
import pytest
import torch
import transformers

from maskllm.errors import UserError
from serve.engines.base import LOWEST_LOGPROB, Sampling
from serve.engines.sampler import Sampler, score
from serve.engines.transformers_engine import TransformersEngine
from serve.errors import ApiError
from support.models import FAMILIES, tiny_model


async def tokens(engine, prompt, count):
    sampling = Sampling(max_tokens=count, temperature=0, logprobs=0)
    return [token async for step in engine.generate(prompt, sampling) for token in step.tokens]


def run(engine, jobs):
    async def together():
        return await asyncio.gather(*(tokens(engine, *job) for job in jobs))

    return asyncio.run(together())


@pytest.mark.parametrize("family", FAMILIES)
def test_sequences_that_join_and_leave_a_batch_equal_those_run_alone(family):
    model, rows = tiny_model(family), []
    jobs = [
        (list(range(5, 5 + length)), count) for length, count in [(3, 30), (40, 4), (1, 9), (25, 20), (60, 1)]
    ]
    model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    with closing(TransformersEngine(model, max_running=3)) as engine:
        replies = run(engine, jobs)
    assert max(rows) == 3
    for (prompt, count), reply in zip(jobs, replies, strict=True):
        ids = prompt + [token.id for token in reply]
        expected = model(torch.tensor([ids])).logits[0, -count - 1 : -1].log_softmax(-1).max(-1).values
        assert [token.logprob for token in reply] == pytest.approx(expected.tolist(), abs=1e-5)


def test_under_longrope_a_long_neighbour_changes_nothing_and_growing_long_reads_all_again():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    sizes = {"original_max_position_embeddings": 32}
    model = tiny_model("phi3", initializer_range=0.2, rope_parameters=rope | sizes, **sizes)
    jobs = [(list(range(5, 5 + length)), 12) for length in (8, 60, 26, 32, 33)]
    with closing(TransformersEngine(model, max_running=8)) as engine:
        replies = run(engine, jobs)
    for (ids, _), reply in zip(jobs, replies, strict=True):
        assert len(reply) == 12
        for token in reply:
            expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).max()
            assert token.logprob == pytest.approx(float(expected), abs=1e-4)
            ids.append(token.id)


def test_a_prompt_that_runs_out_of_memory_fails_alone():
    def small_memory(_, args):
        if args[0].shape[1] > 50:
            raise torch.OutOfMemoryError

    async def together():
        return await asyncio.gather(
            tokens(engine, [5], 30), tokens(engine, [5] * 60, 1), return_exceptions=True
        )

    model = tiny_model()
    model.register_forward_pre_hook(small_memory)
    with closing(TransformersEngine(model, 2)) as engine:
        short, long = asyncio.run(together())
    assert (len(short), long.status) == (30, 503)


def test_the_context_is_the_models_as_far_as_memory_allows():
    def context(positions):
        with closing(TransformersEngine(tiny_model(max_position_embeddings=positions), 1)) as engine:
            return engine.context

    assert context(131_072) == 131_072
    token = 4 * (2 * 2 * 32 + 512)  # float32 keys and values of two layers, and the logits
    assert 0.4 < context(1 << 40) * token / psutil.virtual_memory().total <= 0.5


def test_a_model_without_a_key_value_cache_is_refused():
    config = transformers.MambaConfig(vocab_size=32, hidden_size=8, num_hidden_layers=1)
    with pytest.raises(UserError, match="cannot batch mamba"):
        TransformersEngine(transformers.MambaForCausalLM(config), 1)


def test_nan_fails_one_request_and_a_crash_stops_the_engine():
    model = tiny_model()
    model.get_input_embeddings().weight[7] = torch.nan
    with closing(TransformersEngine(model, 2)) as engine:
        with pytest.raises(ApiError, match="not finite"):
            run(engine, [([7], 2)])
        assert len(run(engine, [([8], 1)])[0]) == 1
        for prompt in ([9999], [8]):  # the first is beyond the embedding
            with pytest.raises(ApiError, match="being replaced"):
                run(engine, [(prompt, 1)])
        assert not engine.alive()


def test_an_impossible_token_has_a_finite_log_probability():
    (token,) = score(torch.tensor([[0.0, -torch.inf]]), [1], 5)
    assert (token.logprob, token.top) == (LOWEST_LOGPROB, ((0, 0.0), (1, LOWEST_LOGPROB)))


def draws(count, previous=0, **settings):
    sampler = Sampler(Sampling(max_tokens=count, seed=0, **settings), torch.device("cpu"))
    return [sampler.pick(torch.tensor([0.4, 0.3, 0.2, 0.1]).log(), [previous]).id for _ in range(count)]


def test_top_p_decays_to_its_bound():
    drawn = draws(300, top_p=1.0, top_p_decay=0.99, top_p_bound=0.5)
    assert max(drawn[:35]) >= 2
    assert set(drawn[40:]) == {0, 1}


def test_a_token_is_banned_only_after_its_trigger():
    banned = (frozenset({3}), frozenset({0}))
    assert set(draws(60, 3, banned_after=banned)) == {1, 2, 3}
    assert set(draws(60, 2, banned_after=banned)) == {0, 1, 2, 3}
