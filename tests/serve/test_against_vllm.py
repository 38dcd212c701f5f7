"""One corpus of requests goes to `vllm serve` and to us. Status, text, finish reason and usage must agree."""

import json
import random
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support.serving import NAME, POSITIONS, stock_vllm

HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}
CALL = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": "{}"}}
# By path: the name of vLLM's schema, and a request to vary.
ROUTES = [
    ("/v1/completions", "CompletionRequest", {"prompt": "The assert statement", "max_tokens": 4, "seed": 1}),
    ("/v1/chat/completions", "ChatCompletionRequest", {"messages": HELLO, "max_tokens": 4, "seed": 1}),
    ("/v1/responses", "ResponsesRequest", {"input": "Hello", "max_output_tokens": 4, "seed": 1}),
    ("/tokenize", "TokenizeCompletionRequest", {"prompt": "The assert statement"}),
    ("/tokenize", "TokenizeChatRequest", {"messages": HELLO}),
    ("/detokenize", "DetokenizeRequest", {"tokens": [40, 41]}),
]
# What no schema suggests.
BY_HAND = {
    "CompletionRequest": [
        {"prompt": ["A list", "A set"], "n": 2, "stream": True, "stream_options": {"include_usage": True}},
        {"stop": "e", "max_tokens": 30, "include_stop_str_in_output": True},
        {"structured_outputs": {"choice": ["yes", "no"]}},
        {"use_beam_search": True, "n": 2},
        {"prompt": [5] * POSITIONS},
    ],
    "ChatCompletionRequest": [
        {"messages": [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *HELLO]},
        {
            "messages": [
                *HELLO,
                {"role": "assistant", "tool_calls": [CALL]},
                {"role": "tool", "content": "12"},
            ]
        },
        {"tools": [TOOL], "stream": True, "stream_options": {"include_usage": True}},
        {"response_format": {"type": "json_object"}},
    ],
}
SAMPLES = {
    "boolean": [True, False],
    "integer": [2, 0],
    "number": [0.5, 1.5],
    "string": ["e"],
    "object": [{}],
}


def values(schema, schemas, depth=0):
    """A few values of each type that a field may have."""
    if "$ref" in schema:
        return values(schemas[schema["$ref"].rpartition("/")[2]], schemas, depth)
    if "anyOf" in schema:
        return [value for option in schema["anyOf"] for value in values(option, schemas, depth)]
    if "enum" in schema or "const" in schema:
        return schema.get("enum", [schema.get("const")])[:2]
    if schema.get("type") == "array" and depth < 2:
        return [[value] for value in values(schema.get("items", {}), schemas, depth + 1)[:1]]
    if "properties" in schema and depth < 2:
        fields = {name: values(own, schemas, depth + 1) for name, own in schema["properties"].items()}
        return [{name: fields[name][0] for name in schema.get("required", list(fields)[:1]) if fields[name]}]
    return SAMPLES.get(schema.get("type"), [])


def corpus(schemas):
    """Each field alone, and then a seeded choice of them in pairs, streamed."""
    pick = random.Random(0)
    for path, name, base in ROUTES:
        changes = [
            {field: value}
            for field, schema in schemas[name]["properties"].items()
            for value in values(schema, schemas)
            if value != schema.get("default")
        ]
        if "seed" in base:
            changes += [pick.choice(changes) | pick.choice(changes) | {"stream": True} for _ in range(15)]
        yield from ((path, base | change) for change in [{}, *changes, *BY_HAND.get(name, [])])


def outcome(server, path, body):
    try:
        response = server.http.post(path, json=body)
    except httpx.RemoteProtocolError:
        assert "maskllm" not in server.http.get("/v1/models").json()["data"][0]["owned_by"], body
        return "failed in mid-stream"  # where we end with an error event
    if not response.is_success or "tokenize" in path:
        return response.json() if response.is_success else response.status_code
    lines = response.text.splitlines() if body.get("stream") else [f"data: {response.text}"]
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    if events[0].get("error"):  # vLLM has sent its 200 by then, and we have not
        return events[0]["error"]["code"]
    if events[-1].get("error"):
        return "failed in mid-stream"
    if path == "/v1/responses":
        last = events[-1].get("response", events[-1])
        texts = [part["text"] for item in last.get("output", []) for part in item.get("content") or []]
        return texts, last.get("status"), (last.get("usage") or {}).get("total_tokens")
    texts, reasons = defaultdict(str), {}
    for choice in (choice for event in events for choice in event["choices"]):
        message = choice.get("message") or choice.get("delta") or {}
        texts[choice["index"]] += choice.get("text") or message.get("content") or ""
        reasons[choice["index"]] = choice["finish_reason"]
    usage = events[-1].get("usage") or {}
    return dict(texts), reasons, {name: count for name, count in usage.items() if count is not None}


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_we_answer_as_vllm_serve_does(server, packed):
    flags = ["--served-model-name", NAME, "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with stock_vllm(packed, *flags) as stock, ThreadPoolExecutor(4) as pool:
        requests = list(corpus(stock.http.get("/openapi.json").json()["components"]["schemas"]))
        theirs = list(pool.map(lambda request: outcome(stock, *request), requests))
        ours = list(pool.map(lambda request: outcome(server, *request), requests))
    assert sum(not isinstance(found, int) for found in theirs) > 200 < len(requests)
    different = [str(row) for row in zip(requests, ours, theirs, strict=True) if row[1] != row[2]]
    assert not different, "\n".join(different)
