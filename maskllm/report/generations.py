"""Sample text, to compare a model by eye before and after pruning."""

from collections.abc import Sequence
from typing import Any

PROMPTS = ("The capital of France is", "Water boils at a lower temperature when", "def fibonacci(n):")
NEW_TOKENS = 32


def sample_generations(model: Any, tokenizer: Any, prompts: Sequence[str] = PROMPTS) -> dict[str, str]:
    """Each prompt's greedy continuation, so that two models differ by their weights and not by chance."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    continuations = {}
    for prompt in prompts:
        ids = tokenizer(prompt, return_tensors="pt").input_ids.to(model.device)
        room = NEW_TOKENS if limit is None else min(NEW_TOKENS, limit - ids.shape[1])
        if room < 1 or ids.shape[1] == 0:
            continue
        output = model.generate(
            ids,
            attention_mask=ids.new_ones(ids.shape),
            max_new_tokens=room,
            do_sample=False,
            use_cache=True,
            pad_token_id=tokenizer.pad_token_id or tokenizer.eos_token_id or 0,
        )
        continuations[prompt] = tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)
    return continuations
