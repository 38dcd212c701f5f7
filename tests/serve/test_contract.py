"""What the API promises, over real HTTP, on both engines. The server has the packed export."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch

from maskllm.config.common import ModelOptions
from serve.routes.common import without_nulls
from serve.weights import weights_name
from support.cli import run_json
from support.models import english
from support.ray import wait_until
from support.serving import DEFAULTS, END_OF_TURN, KEY, NAME, POSITIONS

COMPLETIONS, CHAT, PERPLEXITY = "/v1/completions", "/v1/chat/completions", "/v1/perplexity"
PROMPT = "The assert statement is a convenient way"
HELLO = [{"role": "user", "content": "Hello"}]
EOS = 2


def greedy(stock, ids, count):
    return stock.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0, len(ids) :].tolist()


def logprobs(stock, ids):
    return stock(torch.tensor([ids])).logits[0].log_softmax(-1)


def own_logprobs(stock, ids):
    return logprobs(stock, ids)[range(len(ids) - 1), ids[1:]].tolist()


def whole(text):
    """vLLM leaves out a character that the end of the reply cuts in two."""
    return text.rstrip("\ufffd")


def complete(server, **body):
    return server.post(COMPLETIONS, **{"prompt": PROMPT, "temperature": 0} | body)["choices"][0]


def test_names_its_engine_and_kernel(server, engine):
    (card,) = server.http.get("/v1/models").json()["data"]
    assert (card["id"], card["engine"], card["max_model_len"]) == (NAME, engine, POSITIONS)
    assert "PyTorch" in card["kernel"]
    wait_until(lambda: "Serving at" in server.log(), "the announcement")
    assert f"Engine: {engine}, on cpu. Kernel: {card['kernel']}" in server.log()


def test_replies_the_card_and_the_metrics_name_the_weights(server, engine, packed):
    name = weights_name(ModelOptions(model=str(packed)))
    replies = [
        server.http.get(f"/v1/models/{NAME}").json(),
        server.post(COMPLETIONS, prompt=PROMPT),
        server.post(CHAT, messages=HELLO),
        server.post(PERPLEXITY, text=PROMPT),
        server.events(CHAT, messages=HELLO)[-1],
        server.events(COMPLETIONS, prompt=PROMPT, stream_options={"include_usage": True})[-1],
        server.post("/api", prompts=[PROMPT], tokens_to_generate=2),
        server.post("/api", prompts=[PROMPT], tokens_to_generate=2, beam_width=2),
    ]
    if engine == "vllm":
        body = {"input": PROMPT, "max_output_tokens": 2}
        stream = server.http.post("/v1/responses", json=body | {"stream": True}).text
        replies += [server.post("/v1/responses", **body), json.loads(stream.split("data:")[-1])["response"]]
    assert {reply["system_fingerprint"] for reply in replies} == {name}
    assert {sample.labels["weights"] for sample in server.samples("requests_total")} == {name}


def test_greedy_text_equals_stock_transformers_in_any_company(server, stock, tokenizer):
    jobs = [(english()[1000 * i : 1000 * i + 20 + 70 * i], 40 - 3 * i) for i in range(10)]
    with ThreadPoolExecutor(len(jobs)) as pool:
        replies = pool.map(
            lambda j: server.post(COMPLETIONS, prompt=j[0], max_tokens=j[1], temperature=0), jobs
        )
    for (prompt, count), reply in zip(jobs, replies, strict=True):
        ids = tokenizer.encode(prompt)
        expected = greedy(stock, ids, count)
        assert whole(reply["choices"][0]["text"]) == whole(
            tokenizer.decode(expected, skip_special_tokens=True)
        )
        assert without_nulls(reply["usage"]) == {
            "prompt_tokens": len(ids),
            "completion_tokens": len(expected),
            "total_tokens": len(ids) + len(expected),
        }


def test_prompts_as_text_or_ids_one_or_many(server, tokenizer):
    prompts = [PROMPT, "A class definition"]
    expected = [whole(complete(server, prompt=prompt)["text"]) for prompt in prompts]
    assert whole(complete(server, prompt=tokenizer.encode(PROMPT))["text"]) == expected[0]
    for given in (prompts, [tokenizer.encode(prompt) for prompt in prompts]):
        choices = server.post(COMPLETIONS, prompt=given, top_k=1, n=2, suffix=None)["choices"]
        assert [(c["index"], whole(c["text"])) for c in choices] == [(i, expected[i // 2]) for i in range(4)]


# vLLM reads the last case's prompts in several steps, so one choice begins while another goes on.
@pytest.mark.parametrize("more", [{"n": 2}, {"echo": True}, {"n": 3, "echo": True, "prompt": "q" * 1500}])
def test_a_stream_adds_up_to_the_whole_reply(server, more):
    body = {"prompt": PROMPT, "max_tokens": 30, "seed": 5, "logprobs": 1} | more
    reply = server.post(COMPLETIONS, **body)
    *events, last = server.events(COMPLETIONS, **body, stream_options={"include_usage": True})
    assert (last["choices"], last["usage"]) == ([], without_nulls(reply["usage"]))
    for choice in reply["choices"]:
        parts = [part for event in events for part in event["choices"] if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [
            choice["finish_reason"]
        ]
        for field in ("tokens", "text_offset"):
            assert [x for part in parts for x in part["logprobs"][field]] == choice["logprobs"][field]


def test_every_kind_of_stop_and_its_reason(server, stock, tokenizer):
    """On the vLLM engine these are vLLM's own answers, so the other engine is held to them."""

    def ending(**body):
        body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 40} | body
        (choice,) = server.post(COMPLETIONS, **body)["choices"]
        parts = [event["choices"][0] for event in server.events(COMPLETIONS, **body)]
        reasons = choice["finish_reason"], choice["stop_reason"]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert (parts[-1]["finish_reason"], parts[-1]["stop_reason"]) == reasons
        return choice["text"], *reasons

    text, *reasons = ending()
    assert reasons == ["length", None]
    stop = next(text[i : i + 7] for i in range(10, len(text)) if text[i : i + 7].isascii())
    before = text[: text.index(stop)]
    assert ending(stop=["never said", stop]) == (before, "stop", stop)
    assert ending(stop=stop, include_stop_str_in_output=True) == (before + stop, "stop", stop)
    assert ending(stop=[stop[1:], stop]) == (before + stop[0], "stop", stop[1:])
    assert ending(logit_bias={EOS: 100}) == ("", "stop", None)
    assert ending(logit_bias={END_OF_TURN: 100}) == ("", "stop", END_OF_TURN)
    for token in (EOS, END_OF_TURN):
        assert ending(logit_bias={token: 100}, ignore_eos=True) == ("", "length", None)
    assert ending(logit_bias={EOS: 100}, ignore_eos=True, stop_token_ids=[EOS]) == ("", "stop", EOS)
    (letter,) = tokenizer.encode("q")
    stutter = {"logit_bias": {letter: 100}}
    assert ending(**stutter, stop_token_ids=[letter]) == ("", "stop", letter)
    assert ending(**stutter, stop_token_ids=[letter], include_stop_str_in_output=True) == (
        "q",
        "stop",
        letter,
    )
    assert ending(**stutter, stop="qqq", max_tokens=3) == ("", "stop", "qqq")
    assert ending(**stutter, stop=["qqqqz", "qq"], min_tokens=3) == ("qq", "stop", "qq")
    assert ending(**stutter, prompt=[5] * (POSITIONS - 2)) == ("qq", "length", None)


def test_the_generation_config_gives_the_defaults(server):
    def chat(**body):
        reply = server.post(CHAT, messages=HELLO, seed=3, ignore_eos=True, **body)
        return reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]

    length = DEFAULTS["max_new_tokens"]
    neutral = {"max_tokens": length, "top_k": 0, "top_p": 1, "repetition_penalty": 1}
    assert chat() == chat(temperature=DEFAULTS["temperature"], **neutral) != chat(temperature=1)
    assert chat(max_tokens=length + 1)[1] == length + 1
    assert server.post(COMPLETIONS, prompt=PROMPT, ignore_eos=True)["usage"]["completion_tokens"] == 16


def test_a_seed_repeats_and_choices_differ(server):
    def texts(**body):
        return [choice["text"] for choice in server.post(COMPLETIONS, prompt=PROMPT, n=3, **body)["choices"]]

    first = texts(seed=1)
    assert first == texts(seed=1) != texts(seed=100)
    assert len(set(first)) == 3
    assert texts() != texts()
    assert set(texts(top_k=1) + texts(top_p=1e-6)) == {complete(server)["text"]}


def test_sampling_follows_temperature_and_top_p(server, stock, tokenizer):
    chances, ids = (logprobs(stock, tokenizer.encode(PROMPT))[-1] / 0.5).softmax(-1).sort(descending=True)
    kept = 1 + int((chances.cumsum(0) < 0.6).sum())
    drawn = []
    for seed in range(0, 192, 16):
        body = {"temperature": 0.5, "top_p": 0.6, "max_tokens": 1, "n": 16, "logprobs": 0, "seed": seed}
        drawn += [
            c["logprobs"]["tokens"][0] for c in server.post(COMPLETIONS, prompt=PROMPT, **body)["choices"]
        ]
    assert set(map(whole, drawn)) == {whole(tokenizer.decode([id])) for id in ids[:kept]}
    share = drawn.count(tokenizer.decode(ids[:1])) / len(drawn)
    assert share == pytest.approx(float(chances[0] / chances[:kept].sum()), abs=0.12)  # over 3 deviations


def test_penalties_follow_openais_formula(server, stock, tokenizer):
    ids, new = tokenizer.encode(PROMPT), []
    for _ in range(20):
        counts = torch.bincount(torch.tensor(new, dtype=torch.long), minlength=512)
        new.append(int((logprobs(stock, ids + new)[-1] + 1.5 * counts + 2 * (counts > 0)).argmax()))
    assert new != greedy(stock, ids, 20)
    choice = complete(server, max_tokens=20, frequency_penalty=-1.5, presence_penalty=-2, logprobs=0)
    assert choice["logprobs"]["tokens"] == [tokenizer.decode([id]) for id in new]


def test_vllms_sampling_fields_do_what_they_do_in_stock_transformers(server, stock, tokenizer):
    ids = torch.tensor([tokenizer.encode(PROMPT)])
    plain = greedy(stock, ids[0].tolist(), 30)
    expected = stock.generate(ids, max_new_tokens=30, repetition_penalty=3.0)[0, ids.shape[1] :].tolist()
    assert expected != plain
    for body, wanted in (({"repetition_penalty": 3}, expected), ({"temperature": 2, "min_p": 1}, plain)):
        text = complete(server, max_tokens=30, **body)["text"]
        assert whole(text) == whole(tokenizer.decode(wanted, skip_special_tokens=True))
    for body, count in (
        ({"stop_token_ids": [plain[4]]}, plain.index(plain[4]) + 1),
        ({"logit_bias": {EOS: 100}, "min_tokens": 5}, 6),
    ):
        reply = server.post(COMPLETIONS, prompt=PROMPT, temperature=0, **body)
        assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", count)


def test_what_sdks_add_is_accepted_and_changes_nothing(server):
    reply = {"role": "assistant", "content": "Hi"}
    body = {"temperature": 0, "max_tokens": 6}
    expected = server.post(CHAT, messages=[*HELLO, reply, *HELLO], **body)["choices"]
    reply |= {"annotations": [], "parsed": None, "refusal": None, "tool_calls": []}
    body |= {"store": False, "metadata": {"a": "b"}, "service_tier": "auto", "prompt_cache_key": "a"}
    assert server.post(CHAT, messages=[*HELLO, reply, *HELLO], **body)["choices"] == expected


def test_tokenising_and_the_models_own_card(server, tokenizer):
    ids = tokenizer.encode(PROMPT)
    assert server.post("/tokenize", prompt=PROMPT)["tokens"] == ids
    assert server.post("/detokenize", tokens=ids) == {"prompt": PROMPT}
    assert server.post("/tokenize", messages=HELLO)["tokens"] == tokenizer.encode(
        "<s>user: Hello\nassistant:"
    )
    assert server.http.get(f"/v1/models/{NAME}").json() == server.http.get("/v1/models").json()["data"][0]
    assert server.http.get("/v1/models/other").status_code == 404


@pytest.mark.parametrize("count", [0, 3])
def test_echo_and_logprobs_are_the_models_own(server, stock, tokenizer, count):
    ids = tokenizer.encode(PROMPT)
    choice = complete(server, max_tokens=count, echo=True, logprobs=3)
    ids += greedy(stock, ids, count) if count else []
    found = choice["logprobs"]
    assert choice["text"] == tokenizer.decode(ids, skip_special_tokens=True)
    assert found["tokens"] == [tokenizer.decode([id]) for id in ids]
    assert (found["token_logprobs"][0], found["top_logprobs"][0]) == (None, None)
    assert found["token_logprobs"][1:] == pytest.approx(own_logprobs(stock, ids), abs=1e-3)
    best = logprobs(stock, ids)[:-1].max(-1)
    for top, value, id in zip(found["top_logprobs"][1:], *best, strict=True):
        if label := whole(tokenizer.decode(id)):  # parts of characters all read alike
            assert top[label] == max(top.values()) == pytest.approx(float(value), abs=1e-3)
    for token, offset in list(zip(found["tokens"], found["text_offset"], strict=True))[:8]:
        assert choice["text"][offset:].startswith(token)


def test_chat_uses_the_models_template(server, stock, tokenizer):
    ids = tokenizer.encode("<s>system: Be brief.\nuser: Hello\nassistant:")
    expected = greedy(stock, ids, 12)
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *HELLO]
    body = {"messages": messages, "temperature": 0, "max_completion_tokens": 12}
    reply = server.post(CHAT, **body, logprobs=True, top_logprobs=2)
    (choice,) = reply["choices"]
    message = {"role": "assistant", "content": tokenizer.decode(expected), "refusal": None}
    assert choice["message"].items() >= message.items()
    assert reply["usage"]["prompt_tokens"] == len(ids)
    entries = choice["logprobs"]["content"]
    assert [e["logprob"] for e in entries] == pytest.approx(
        own_logprobs(stock, ids + expected)[-12:], abs=1e-3
    )
    assert {len(entry["top_logprobs"]) for entry in entries} == {2}
    deltas = [event["choices"][0]["delta"] for event in server.events(CHAT, **body)]
    assert [delta.get("role") for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert "".join(delta.get("content", "") for delta in deltas) == choice["message"]["content"]


def test_template_switches_reach_the_template(server, engine, tokenizer):
    body = {"messages": HELLO, "max_tokens": 1, "chat_template_kwargs": {"enable_thinking": False}}
    text = "user: Hello\nassistant: <think></think>"
    assert server.post(CHAT, **body)["usage"]["prompt_tokens"] == len(tokenizer.encode(f"<s>{text}"))
    if engine == "vllm":
        usage = server.post(CHAT, **body, tools=[{"type": "function", "function": {"name": "f"}}])["usage"]
        assert usage["prompt_tokens"] == len(tokenizer.encode(f"<s>Tool: f\n{text}"))


def test_tools_and_response_format_work_or_are_refused_by_name(server, engine):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Lima"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    body = {"messages": HELLO, "max_tokens": 300, "seed": 0}
    shaped = body | {
        "response_format": {"type": "json_schema", "json_schema": {"name": "c", "schema": schema}}
    }
    calling = body | {
        "tools": [
            {"type": "function", "function": {"name": "weather", "parameters": schema, "strict": True}}
        ],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
    }
    if engine == "transformers":
        for param, given in (("response_format", shaped), ("tools", calling)):
            response = server.http.post(CHAT, json=given)
            assert (response.status_code, response.json()["error"]["param"]) == (400, param)
        return
    answers = ({"city": "Oslo"}, {"city": "Lima"})
    assert json.loads(server.post(CHAT, **shaped)["choices"][0]["message"]["content"]) in answers
    message = server.post(CHAT, **calling)["choices"][0]["message"]
    (call,) = message["tool_calls"]
    assert call["function"]["name"] == "weather"
    assert json.loads(call["function"]["arguments"]) in answers
    parts = [
        p
        for event in server.events(CHAT, **calling)
        for p in event["choices"][0]["delta"].get("tool_calls", [])
    ]
    assert json.loads("".join(part["function"].get("arguments", "") for part in parts)) in answers
    # The client sends back the message as it got it.
    history = [*HELLO, message, {"role": "tool", "tool_call_id": call["id"], "content": "Rain"}]
    assert server.post(CHAT, messages=history, tools=calling["tools"], max_tokens=4)["usage"][
        "completion_tokens"
    ]
    schema["properties"]["city"] = {"type": "no such type"}
    for given in (shaped, calling, shaped | {"stream": True}):
        assert server.http.post(CHAT, json=given).status_code == 400
    assert server.healthy()


def test_perplexity_agrees_with_eval(server, plain, tmp_path):
    text = english()[:12_000]  # beyond the context
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    expected = run_json("eval", "--model", plain, "--data", tmp_path / "text.txt")
    reply = server.post(PERPLEXITY, text=text)
    assert reply["tokens"] == expected["tokens"] > POSITIONS
    assert reply["perplexity"] == pytest.approx(expected["perplexity"], rel=1e-4)


def test_perplexity_of_many_texts_in_sliding_windows(server, stock, tokenizer):
    texts = [english()[:300], "Où est le café ☕?"]
    reply = server.post(PERPLEXITY, text=texts, window=32, stride=1, details=True)
    every = []
    for text, result in zip(texts, reply["results"], strict=True):
        ids = tokenizer.encode(text)
        expected = [own_logprobs(stock, ids[max(0, end - 32) : end])[-1] for end in range(2, len(ids) + 1)]
        assert result["logprobs"][1:] == pytest.approx(expected, abs=1e-3)
        assert "".join(result["pieces"]) == text
        every += expected
    assert reply["tokens"] == len(every)
    assert reply["perplexity"] == pytest.approx(math.exp(-sum(every) / len(every)), rel=1e-4)


def test_a_window_may_fill_the_context_or_hold_two_tokens(server):
    assert server.post(PERPLEXITY, text=english()[:12_000], window=POSITIONS)["tokens"] > POSITIONS
    assert set(server.post(PERPLEXITY, text="qz")["results"][0]) == {"perplexity", "tokens"}


def test_megatron_protocol(server, stock, tokenizer):
    prompts = [PROMPT, "If"]
    reply = server.post("/api", prompts=prompts, tokens_to_generate=8, top_k=1, logprobs=True, add_BOS=True)
    for index, prompt in enumerate(prompts):
        ids = [1, *tokenizer.encode(prompt)]
        ids += greedy(stock, ids, 8)
        assert reply["text"][index] == "".join(reply["segments"][index]) == tokenizer.decode(ids[1:])
        assert len(reply["segments"][index]) == len(ids)
        assert reply["logprobs"][index] == pytest.approx(own_logprobs(stock, ids), abs=1e-3)
    scored = server.post("/api", prompts=[PROMPT], tokens_to_generate=0, logprobs=True)
    assert (scored["text"], len(scored["logprobs"][0])) == ([PROMPT], len(tokenizer.encode(PROMPT)) - 1)
    body = {"prompts": [""] * 12, "add_BOS": True, "random_seed": 3, "top_p": 1, "tokens_to_generate": 40}
    free, stopped = server.post("/api", **body), server.post("/api", **body, stop_on_eol=True)
    assert free["logprobs"] is None
    assert stopped["segments"] != free["segments"]
    for pieces, cut in zip(free["segments"], stopped["segments"], strict=True):
        assert cut == pieces[: next((i + 1 for i, piece in enumerate(pieces) if "\n" in piece), None)]


def test_beam_search_equals_stock_transformers(server, stock, tokenizer):
    ids = torch.tensor([tokenizer.encode(PROMPT)])
    settings = {"num_beams": 3, "num_return_sequences": 3, "output_scores": True, "length_penalty": 0.5}
    expected = stock.generate(ids, max_new_tokens=6, return_dict_in_generate=True, **settings)
    reply = server.post("/api", prompts=[PROMPT], tokens_to_generate=6, beam_width=3, length_penalty=0.5)
    assert reply["text"] == tokenizer.batch_decode(expected.sequences, skip_special_tokens=True)
    assert reply["scores"] == pytest.approx(expected.sequences_scores.tolist(), abs=1e-3)


@pytest.mark.parametrize("field", [{"top_p_decay": 0.5}, {"prevent_newline_after_colon": True}])
def test_megatrons_own_sampling_works_or_is_refused_by_name(server, engine, field):
    response = server.http.put(
        "/api", json={"prompts": ["a:"], "tokens_to_generate": 2, "top_p": 0.9} | field
    )
    assert response.status_code == (400 if engine == "vllm" else 200)
    assert engine != "vllm" or next(iter(field)) in response.json()


BAD = [
    (COMPLETIONS, b'{"prompt": ', 400, "not valid JSON"),
    (COMPLETIONS, b"", 400, "not valid JSON"),
    (COMPLETIONS, b"[" * 5000, 400, "recursion"),
    (COMPLETIONS, b'["a"]', 400, "JSON object"),
    (COMPLETIONS, b'{"prompt": "\\ud800"}', 400, "lone surrogate"),
    (COMPLETIONS, b'{"prompt": "\\udc00 a"}', 400, "lone surrogate"),
    (COMPLETIONS, b'{"prompt": "caf\xe9"}', 400, "UTF-8"),
    (COMPLETIONS, b'{"prompt": "a", "temperature": NaN}', 400, "not valid JSON"),
    (COMPLETIONS, b'{"prompt": "a", "top_p": 1e999}', 400, "top_p"),
    (COMPLETIONS, {}, 400, ("`prompt` is required", "must be provided")),
    (COMPLETIONS, {"prompt": ""}, 400, "empty"),
    (COMPLETIONS, {"prompt": []}, 400, ("empty", "at least one prompt")),
    (COMPLETIONS, {"prompt": ["a", ""], "stream": True}, 400, "empty"),
    (COMPLETIONS, {"prompt": ["a", 1]}, 400, ("`prompt` must be", "`prompt`: Input should be")),
    (COMPLETIONS, {"prompt": [1, 512]}, 400, "oken id 512"),
    (COMPLETIONS, {"prompt": "a", "logit_bias": {"512": 1}}, 400, ("token id 512", "[512] in logit_bias")),
    (COMPLETIONS, {"prompt": "a", "suffix": "b"}, 400, "suffix"),
    (COMPLETIONS, {"prompt": "a", "best_of": 2}, 400, "best_of"),
    (COMPLETIONS, {"prompt": "a", "model": "other"}, 404, NAME),
    (
        COMPLETIONS,
        {"prompt": [5] * (POSITIONS + 1), "stream": True},
        400,
        ("--max-context", "context length"),
    ),
    (COMPLETIONS, {"prompt": ["a"] * 9, "n": 2}, 400, "--max-texts"),
    (COMPLETIONS, {"prompt": "a", "n": 16, "max_tokens": 4000}, 400, "--max-request-tokens"),
    (COMPLETIONS, {"prompt": "a" * 200_000}, 413, "--max-body-bytes"),
    (COMPLETIONS, {"prompt": "a " * 90_000}, 400, "180000 characters"),
    (CHAT, {"messages": [{"role": "user", "content": "a " * 90_000}]}, 400, "characters"),
    ("/api", {"prompts": ["a " * 90_000]}, 400, "180000 characters"),
    (
        CHAT,
        {"messages": HELLO, "chat_template_kwargs": {"chat_template": "a"}},
        400,
        ("cannot set", "untrusted"),
    ),
    (CHAT, {"messages": HELLO, "chat_template_kwargs": {"messages": []}}, 400, ("chat template", "messages")),
    (CHAT, {"messages": []}, 400, ("messages", "empty conversation")),
    (CHAT, {"messages": [{"role": "assistant", "content": "a"}]}, 400, "The user speaks first"),
    (
        CHAT,
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        400,
        ("text parts", "image_url"),
    ),
    (PERPLEXITY, {"text": ["two words", "a"]}, 400, "Text 1 has 1 token"),
    (PERPLEXITY, {"text": "a b c", "window": 4, "stride": 5}, 400, "stride"),
    (PERPLEXITY, {"text": "a b c", "window": POSITIONS + 1}, 400, "window"),
    (PERPLEXITY, {"text": "a b c " * 900, "window": 999, "stride": 1}, 400, "--max-request-tokens"),
    ("/api", {"prompts": [""]}, 400, "add_BOS"),
    ("/api", {"prompts": ["a"], "max_len": 3}, 400, "tokens_to_generate"),
    ("/api", {"prompts": ["a"], "top_k": 2, "top_p": 0.5}, 400, "both"),
    ("/api", {"prompts": ["a"], "beam_width": 2, "temperature": 2}, 400, "temperature"),
    ("/api", {"prompts": ["a"], "tokens_to_generate": POSITIONS}, 400, "--max-context"),
    (COMPLETIONS, {"prompt": "a", "temprature": 0}, 400, "`temprature` is not supported"),
    (COMPLETIONS, {"prompt": "a", "min_tokens": 9, "max_tokens": 8}, 400, "min_tokens"),
    ("/tokenize", {}, 400, "`prompt`"),
    ("/nowhere", {}, 404, "Not Found"),
    ("/v1/models", {}, 405, "Not Allowed"),
]


@pytest.mark.parametrize(("path", "body", "status", "cause"), BAD, ids=range(len(BAD)))
def test_bad_input_gets_a_4xx_that_names_the_cause(server, engine, path, body, status, cause):
    """A pair of causes has our words, and then vLLM's."""
    cause = cause if isinstance(cause, str) else cause[engine == "vllm"]
    content = body if isinstance(body, bytes) else json.dumps(body)
    response = server.http.request("PUT" if path == "/api" else "POST", path, content=content)
    assert response.status_code == status
    assert cause in (response.json() if path == "/api" else response.json()["error"]["message"])


def test_bodies_as_people_send_them(server):
    body = (
        json.dumps({"prompt": PROMPT, "temperature": 0}, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    )
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    for content in (body, iter([body[:9], body[9:]])):
        assert server.http.post(COMPLETIONS, content=content, headers=form).json()["choices"] == [
            complete(server)
        ]
    assert server.http.post(COMPLETIONS, content=iter([b" " * 50_000] * 5)).status_code == 413


def test_all_but_health_and_the_page_need_the_key(server):
    for headers in (
        {},
        {"Authorization": f"Bearer {KEY}x"},
        {"Authorization": KEY},
        {b"Authorization": b"\xff"},
    ):
        with httpx.Client(base_url=server.url, headers=headers, timeout=60) as http:
            assert [http.get(path).status_code for path in ("/", "/health", "/-/healthz")] == [200] * 3
            assert http.get("/-/routes").status_code == 401
            for path in ("/v1/models", "/metrics", "/openapi.json", COMPLETIONS, CHAT, PERPLEXITY, "/api"):
                assert http.get(path).status_code == 401
            assert http.post(COMPLETIONS, json={"prompt": "a"}).status_code == 401


@pytest.mark.parametrize("name", [b"X-Request-Id", b"X-Request-Timeout-Seconds", b"X-Session-Id"])
def test_a_header_that_is_not_utf8_does_no_harm(server, name):
    assert server.http.get("/v1/models", headers={name: b"caf\xe9"}).status_code == 200


def test_metrics_count_requests_and_tokens(server, engine):
    def counts():
        names = ("prompt_tokens_total", "generated_tokens_total", "time_to_first_token_seconds_count")
        return [*map(server.metric, names), server.metric("requests_total", route=COMPLETIONS, status="200")]

    before = counts()
    complete(server, prompt=[5, 6, 7], max_tokens=9, ignore_eos=True)
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [3, 9, 1, 1]
    assert server.metric("requests_waiting") == server.metric("requests_running") == 0
    pattern = rf'^vllm:generation_tokens_total{{.*model_name="{NAME}".*replica=".+"}} [1-9]'
    assert bool(re.search(pattern, server.http.get("/metrics").text, re.MULTILINE)) == (engine == "vllm")
