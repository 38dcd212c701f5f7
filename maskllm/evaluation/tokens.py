"""The rule for special tokens when text is scored. The server follows it too."""

from transformers import PreTrainedTokenizerBase


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The text's tokens, after one BOS if the tokenizer adds one, and with no EOS added."""
    encoding = tokenizer(text, return_special_tokens_mask=True, verbose=False)
    ids: list[int] = encoding["input_ids"]
    added = encoding["special_tokens_mask"]  # 1 where the tokenizer put in a token of its own
    while len(ids) > 1 and added[len(ids) - 1]:
        ids.pop()
    if ids[:2] == [tokenizer.bos_token_id] * 2:  # the text began with BOS already
        del ids[0]
    return ids
