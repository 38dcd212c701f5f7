"""How model families mark reasoning and tool calls, as fields of transformers' response templates.

The patterns are for the `regex` module. transformers does the parsing.
"""

from typing import Any

Field = dict[str, Any]

# What opens and what closes a model's reasoning.
REASONING = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|inner_prefix|>": "<|inner_suffix|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|>",
    "<|channel|>commentary<|message|>": "<|end|>",
}
# What stands around an answer, and is no part of it.
WRAPPING = (r"<\|start\|>assistant", r"<\|channel\|>final\s*(?:<\|constrain\|>)?\w*<\|message\|>")
NAME = r"(?P<name>[\w.-]+)"
AS_PYTHON = "(...)"  # the key of arguments that are still Python's source


def named_call(opening: str, closing: str, content: str = "json", **content_args: Any) -> Field:
    """The name is in `opening`, and the arguments follow it."""
    return _call(opening, closing, "{name}", "{content}") | {"content": content, "content_args": content_args}


def _tagged_call(opening: str, closing: str, argument: str) -> Field:
    return named_call(opening, closing, "xml-inline", tag_pattern=argument)


def _call(opening: str, closing: str, name: str, arguments: str | dict[str, str]) -> Field:
    shape = {"type": "function", "function": {"name": name, "arguments": arguments}}
    found = {"open_pattern": opening, "content": "json", "repeats": True, "transform": shape}
    return found | ({"close_pattern": closing} if closing else {})


def _listed_calls(opening: str, closing: str, name: str = "{name}", arguments: str = "{arguments}") -> Field:
    return _call(rf"(?:{opening})\s*(?=\[)", closing, name, arguments) | {"transform_each": True}


def _bare_call(arguments: str) -> Field:
    opening = (
        rf'^\s*(?:<\|python_tag\|>)?(?=\{{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"{arguments}")'
    )
    return _call(opening, "", "{content.name}", f"{{content.{arguments}}}")


_LIST_OPENS = r"\[TOOL_CALLS\]|<\|tool_call\|>|<tool_calls?>|<TOOLCALL>|functools"
_LIST_CLOSES = r"<\|/tool_call\|>|</tool_calls?>|</TOOLCALL>"

# For a template that writes no calls itself, and leaves their form to the system prompt.
USUAL_CALLS = (
    _call(r"<tool_call>(?!\s*\[)", "</tool_call>", "{content.name}", "{content.arguments}"),  # Qwen, Hermes
    _listed_calls(_LIST_OPENS, _LIST_CLOSES),  # early Mistral, Granite 3, Phi-4, SmolLM2
    _bare_call("parameters"),  # Llama 3
    _bare_call("arguments"),
)
# Other families' calls are a name and then JSON, and `reading` takes their form from the chat template.
CALLS = (
    *USUAL_CALLS,
    _listed_calls(r"<\|START_ACTION\|>", r"<\|END_ACTION\|>", "{tool_name}", "{parameters}"),  # Command
    named_call(rf"(?:<\|channel\|>\w+)? to=(?:functions\.)?{NAME}.*?<\|message\|>", r"<\|call\|>"),  # gpt-oss
    named_call(  # Kimi
        rf"<\|tool_call_begin\|>\s*(?:functions\.)?{NAME}:\d+\s*<\|tool_call_argument_begin\|>",
        r"<\|tool_call_end\|>",
    ),
    named_call(  # Gemma 4
        rf"<\|tool_call>call:{NAME}", r"<tool_call\|>", unquoted_keys=True, string_delims=[['<|"|>', '<|"|>']]
    ),
    _tagged_call(  # Qwen3-Coder, Qwen3.5, Seed
        rf"<(?:seed:)?tool_call>\s*<function={NAME}>",
        r"</function>\s*</(?:seed:)?tool_call>",
        r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    _tagged_call(  # GLM
        rf"<tool_call>{NAME}",
        "</tool_call>",
        r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    _tagged_call(  # MiniMax, DeepSeek V3.2
        rf'(?:<\S*(?:call|calls)>\s*)?<\S*invoke name="{NAME}">',
        r"</\S*?invoke>(?:\s*</\S*(?:call|calls)>)?",
        r'<\S*parameter name="(?P<key>[^"]+)"[^>]*>(?P<value>.*?)</\S*?parameter>',
    ),
    _call(  # Llama 4, LFM2, Olmo 3: as in Python
        rf"(?:^\s*\[|<\|(?:python|tool_call)_start\|>\[|<function_calls>|(?<=\))\s*[,\n]\s*){NAME}(?=\()",
        r"(?<=\))(?:\]?\s*(?:<\|\w+_end\|>|</function_calls>)|\]\s*$|(?=\s*[,\n]\s*[\w.-]+\((?:\w+=|\))))",
        "{name}",
        {AS_PYTHON: "{content}"},
    )
    | {"content": "text"},
)
