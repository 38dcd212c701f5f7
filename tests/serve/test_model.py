import asyncio
import threading
from contextlib import closing

from support.serving import loaded


def test_large_texts_take_turns_and_a_short_one_passes_them(plain, monkeypatch):
    model = loaded(plain)
    begun, release = [], threading.Event()

    def held_encode(tokenizer, text):
        if len(text) > 2:
            begun.append(text)
            release.wait(60)
        return tokenizer.encode(text[:2])

    async def together():
        large = asyncio.gather(*(model.encode(["a " * 50_000], "text") for _ in range(64)))
        while not begun:
            await asyncio.sleep(0.01)
        try:
            assert await model.encode(["Hi"], "prompt") == [model.tokenizer.encode("Hi")]
            assert len(begun) == 1
        finally:
            release.set()
        assert len(await large) == 64

    monkeypatch.setattr("serve.model.encode", held_encode)
    with closing(model.engine):
        asyncio.run(together())
