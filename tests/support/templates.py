"""Chat templates in the form of real families, written for these tests, with replies as each writes them."""

from typing import NamedTuple

import torch

from support.models import tiny_model, tiny_tokenizer

QUESTION, THOUGHT, ANSWER = "When is high tide?", "The moon is south.", "At noon."
ARGUMENTS = {"port": "Dover", "day": 3}
_PROPERTIES = {"port": {"type": "string"}, "day": {"type": "integer"}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": _PARAMETERS}}]
_JSON = '{"port": "Dover", "day": 3}'


class Family(NamedTuple):
    template: str
    special: str  # its special tokens, between spaces
    answers: str  # what the model writes to answer, with the end of its turn
    calls: str = ""  # and to call the tool

    def tokenizer(self):
        tokenizer = tiny_tokenizer()
        tokenizer.add_tokens(self.special.split(), special_tokens=True)
        tokenizer.chat_template = self.template
        return tokenizer


def template_of(user, assistant, invitation, call="", calls=("", "")):
    """`user` and `assistant` have TEXT in the place of the words, and `assistant` has CALLS."""
    listed = (
        "{% if m.tool_calls %}" + calls[0] + "{% for c in m.tool_calls %}{% set f = c.function %}" + call
    ) + ("{% endfor %}" + calls[1] + "{% endif %}")
    text = (
        "{% for t in tools or [] %}(tool {{ t.function.name }}){% endfor %}{% for m in messages %}"
        + ("{% if m.role != 'assistant' %}" + user + "{% else %}" + assistant.replace("@CALLS", listed))
        + ("{% endif %}{% endfor %}{% if add_generation_prompt %}" + invitation + "{% endif %}")
    )
    return text.replace("@TEXT", "{{ m.content }}").replace("\n", "{{ '\\n' }}")


def _chatml(call, invitation=""):
    thought = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    return template_of(
        "<|im_start|>{{ m.role }}\n@TEXT<|im_end|>\n",
        "<|im_start|>assistant\n" + thought + "@TEXT@CALLS<|im_end|>\n",
        "<|im_start|>assistant\n" + invitation,
        call,
    )


_COMMA = "{% if not loop.first %}, {% endif %}"
_EACH = "{% for key, value in f.arguments.items() %}"
_HEADER = "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
_LLAMA = (
    _HEADER + "@TEXT<|eot_id|>",
    _HEADER + "@TEXT@CALLS<|eot_id|>",
    _HEADER.replace("{{ m.role }}", "assistant"),
)
_BAR = "\uff5c"  # DeepSeek's tokens are written with a wide bar
_DEEP = {x: f"<{_BAR}{x}{_BAR}>" for x in ("User", "Assistant", "tool▁sep")}
_BEGIN, _END = (f"<{_BAR}tool▁call▁{x}{_BAR}>" for x in ("begin", "end"))
_BEGIN_ALL, _END_ALL = (f"<{_BAR}tool▁calls▁{x}{_BAR}>" for x in ("begin", "end"))

FAMILIES = {
    "qwen3": Family(
        _chatml("<tool_call>\n{{ f | tojson }}\n</tool_call>"),
        "<|im_start|> <|im_end|>",
        f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}<|im_end|>",
        f'<tool_call>\n{{"name": "tide", "arguments": {_JSON}}}\n</tool_call><|im_end|>',
    ),
    "qwen3.5": Family(
        _chatml(
            "<tool_call>\n<function={{ f.name }}>\n"
            + _EACH
            + "<parameter={{ key }}>\n{{ value }}\n</parameter>\n"
            "{% endfor %}</function>\n</tool_call>",
            "<think>\n",
        ).replace("{% if m.reasoning_content %}", "{% if loop.last %}"),
        "<|im_start|> <|im_end|>",
        f"{THOUGHT}\n</think>\n\n{ANSWER}<|im_end|>",
        "\n</think>\n\n<tool_call>\n<function=tide>\n<parameter=port>\nDover\n</parameter>\n<parameter=day>\n3\n"
        "</parameter>\n</function>\n</tool_call><|im_end|>",
    ),
    "llama3": Family(
        template_of(
            *_LLAMA,
            "{% if not loop.first %}{{ raise_exception('one call at a time') }}{% endif %}"
            '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
        ),
        "<|start_header_id|> <|end_header_id|> <|eot_id|> <|python_tag|>",
        f"{ANSWER}<|eot_id|>",
        f'<|python_tag|>{{"name": "tide", "parameters": {_JSON}}}<|eot_id|>',
    ),
    "llama4": Family(
        template_of(
            *_LLAMA,
            _COMMA + "{{ f.name }}(" + _EACH + _COMMA + "{{ key }}={{ value | tojson }}{% endfor %})",
            ("[", "]"),
        ),
        "<|start_header_id|> <|end_header_id|> <|eot_id|>",
        f"{ANSWER}<|eot_id|>",
        '[tide(port="Dover", day=3)]<|eot_id|>',
    ),
    "llama2": Family(template_of("<s>[INST] @TEXT [/INST]", " @TEXT </s>", ""), "<s>", f" {ANSWER} </s>"),
    "mistral": Family(
        template_of(
            "[INST]@TEXT[/INST]",
            "@TEXT@CALLS</s>",
            "",
            "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}",
        ),
        "[INST] [/INST] [TOOL_CALLS] [CALL_ID] [ARGS] [THINK] [/THINK]",
        f"[THINK]{THOUGHT}[/THINK]{ANSWER}</s>",
        f"[TOOL_CALLS]tide[CALL_ID]x7Kp2Qa9Z[ARGS]{_JSON}</s>",
    ),
    "deepseek-r1": Family(
        template_of(
            _DEEP["User"] + "@TEXT",
            _DEEP["Assistant"] + "{{ m.content.split('</think>') | last }}@CALLS</s>",
            _DEEP["Assistant"] + "<think>\n",
            f"{_BEGIN}function{_DEEP['tool▁sep']}"
            + "{{ f.name }}\n```json\n{{ '' + f.arguments }}\n```"
            + _END,
            (_BEGIN_ALL, _END_ALL),
        ),
        " ".join([*_DEEP.values(), _BEGIN, _END, _BEGIN_ALL, _END_ALL]),
        f"{THOUGHT}\n</think>\n\n{ANSWER}</s>",
        f"</think>{_BEGIN_ALL}{_BEGIN}function{_DEEP['tool▁sep']}tide\n```json\n{_JSON}\n```{_END}{_END_ALL}</s>",
    ),
    "gpt-oss": Family(
        template_of(
            "<|start|>{{ m.role }}<|message|>@TEXT<|end|>",
            "{% if '<|channel|>' in m.content %}{{ raise_exception('no channel in content') }}{% endif %}"
            "{% if m.thinking and loop.last %}<|start|>assistant<|channel|>analysis<|message|>"
            "{{ m.thinking }}<|end|>{% endif %}@CALLS{% if not m.tool_calls %}"
            "<|start|>assistant<|channel|>final<|message|>@TEXT"
            "{{ '<|return|>' if loop.last else '<|end|>' }}{% endif %}",
            "<|start|>assistant",
            "{% if loop.first %}<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json"
            "<|message|>{{ f.arguments | tojson }}<|call|>{% endif %}",
        ),
        "<|start|> <|message|> <|end|> <|channel|> <|return|> <|call|> <|constrain|>",
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>final<|message|>{ANSWER}"
        "<|return|>",
        f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{_JSON}<|call|>",
    ),
    "gemma4": Family(
        template_of(
            "<|turn>user\n@TEXT<turn|>\n",
            "<|turn>model\n@TEXT@CALLS{{ '<|tool_response>' if m.tool_calls else '<turn|>' }}",
            "<|turn>model\n",
            "<|tool_call>call:{{ f.name }}{{ '{' }}" + _EACH + "{{ '' if loop.first else ',' }}{{ key }}:"
            """{{ '<|"|>' ~ value ~ '<|"|>' if value is string else value }}{% endfor %}}<tool_call|>""",
        ),
        '<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response>',
        f"<|channel>thought\n{THOUGHT}<channel|>{ANSWER}<turn|>",
        '<|tool_call>call:tide{port:<|"|>Dover<|"|>,day:3}<tool_call|><|tool_response>',
    ),
    "glm": Family(
        template_of(
            "<|user|>\n@TEXT",
            "<|assistant|>\n<think>{{ m.reasoning_content }}</think>\n@TEXT@CALLS",
            "<|assistant|>",
            "<tool_call>{{ f.name }}\n"
            + _EACH
            + "<arg_key>{{ key }}</arg_key>\n<arg_value>{{ value }}</arg_value>\n"
            "{% endfor %}</tool_call>",
        ),
        "<|user|> <|assistant|>",
        f"\n<think>{THOUGHT}</think>\n{ANSWER}</s>",
        "\n<think></think>\n<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Dover</arg_value>\n"
        "<arg_key>day</arg_key>\n<arg_value>3</arg_value>\n</tool_call></s>",
    ),
    "granite3": Family(
        template_of(
            "<|start_of_role|>{{ m.role }}<|end_of_role|>@TEXT</s>\n",
            "<|start_of_role|>assistant<|end_of_role|>@TEXT</s>\n",
            "<|start_of_role|>assistant<|end_of_role|>",
        ),
        "<|start_of_role|> <|end_of_role|> <|tool_call|>",
        f"{ANSWER}</s>",
        f'<|tool_call|>[{{"name": "tide", "arguments": {_JSON}}}]</s>',
    ),
    "command": Family(
        template_of(
            "<|USER_TOKEN|>@TEXT<|END_OF_TURN_TOKEN|>",
            "<|CHATBOT_TOKEN|>@CALLS{% if not m.tool_calls %}<|START_RESPONSE|>@TEXT<|END_RESPONSE|>"
            "{% endif %}<|END_OF_TURN_TOKEN|>",
            "<|CHATBOT_TOKEN|>",
            _COMMA + '{"tool_name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
            ("<|START_ACTION|>[", "]<|END_ACTION|>"),
        ),
        "<|USER_TOKEN|> <|CHATBOT_TOKEN|> <|END_OF_TURN_TOKEN|>",
        f"<|START_THINKING|>{THOUGHT}<|END_THINKING|><|START_RESPONSE|>{ANSWER}<|END_RESPONSE|>"
        "<|END_OF_TURN_TOKEN|>",
        f'<|START_ACTION|>[{{"tool_name": "tide", "parameters": {_JSON}}}]<|END_ACTION|>'
        "<|END_OF_TURN_TOKEN|>",
    ),
}


def save_by_heart(folder, tokenizer, chats, **changes):
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "initializer_range": 0.1}
    model = tiny_model(**sizes, **changes).requires_grad_(True)
    rows = [torch.tensor([prompt + reply]) for prompt, reply in chats]
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(300):
        outputs = [model(row, labels=row) for row in rows]
        chances = (
            x.logits[0, :-1].softmax(-1).gather(1, row.T[1:]) for x, row in zip(outputs, rows, strict=True)
        )
        if all(
            chance[len(prompt) - 1 :].min() > 0.8 for chance, (prompt, _) in zip(chances, chats, strict=True)
        ):
            break
        sum(output.loss for output in outputs).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.lm_head.weight.data *= 20  # so that sampling gives the same
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
