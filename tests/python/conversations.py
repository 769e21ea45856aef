"""Chat templates in the styles of published models, tokenizers for them, and conversations.

`tools/make_chats.py` stores what transformers makes of them.
"""

import json
import string
from pathlib import Path

DATA = Path(__file__).parent.parent / "data"

HEADERS = """{{- bos_token }}
{%- set has_system = messages[0].role == "system" %}
{%- set today = date | default("1 May 2025") %}
{%- macro header(role) %}
    {{- "<|start_header_id|>" ~ role ~ "<|end_header_id|>\\n\\n" }}
{%- endmacro %}
{{- header("system") }}Today is {{ today }}.
{% if tools is not none %}
    {% for tool in tools %}
{{ tool | tojson(indent=4) }}
    {% endfor %}
{% endif %}
{{- (messages[0]["content"] | trim if has_system else "") + "<|eot_id|>" }}
{%- for message in messages[1 if has_system else 0:] %}
    {{- header(message.role) + message.content | trim + "<|eot_id|>" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ header("assistant") }}{% endif %}
"""

CHAT_ML = """{%- set last = namespace(question=-1) %}
{%- for message in messages[::-1] %}
    {%- if message.role == "user" and not message.content.startswith("<tool_response>") %}
        {%- set last.question = messages | length - 1 - loop.index0 %}
        {%- break %}
    {%- endif %}
{%- endfor %}
{%- if tools %}
    {{- "<|im_start|>system\\n<tools>" }}
    {%- for tool in tools %}{{ "\\n" + tool | tojson }}{% endfor %}
    {{- "\\n</tools><|im_end|>\\n" }}
{%- endif %}
{%- for message in messages %}
    {%- set text = message.get("content", "").replace("/quiet", "") %}
    {%- if "</think>" in text and loop.index0 < last.question %}
        {%- set text = text.split("</think>")[-1].lstrip("\\n") %}
    {%- endif %}
    {{- "<|im_start|>" + message.role + "\\n" }}
    {%- generation %}{{ text }}{% endgeneration %}
    {%- for call in message.tool_calls | default([]) %}
        {{- "<tool_call>" ~ call.function | tojson ~ "</tool_call>" }}
    {%- endfor %}
    {{- "<|im_end|>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "<|im_start|>assistant\\n" }}
    {%- if enable_thinking is defined and enable_thinking is false %}
        {{- "<think>\\n\\n</think>\\n\\n" }}
    {%- endif %}
{%- endif %}
"""

INSTRUCTIONS = """{%- set turns = messages | rejectattr("role", "equalto", "system") | list %}
{%- set rules = messages | selectattr("role", "eq", "system") | map(attribute="content") | join %}
{{- bos_token }}
{%- for turn in turns %}
    {%- if (turn["role"] == "user") != (loop.index0 is even) %}
        {{- raise_exception("The user and the assistant must take turns.") }}
    {%- elif turn["role"] == "user" %}
        {{- "[INST] " + (rules + "\\n\\n" if rules and loop.last else "") + turn.content }}[/INST]
    {%- else %}
        {{- " " + turn["content"] | trim + eos_token }}
    {%- endif %}
{%- endfor %}
"""

QUESTION = {"role": "user", "content": " Where does the heron stand?\n"}
SYSTEM = {"role": "system", "content": "Answer <b>briefly</b> & [kindly]."}
ANSWER = {"role": "assistant", "content": "<think>\nA bird.</think>\n\nIn the river. 鷺 🐦 "}
AGAIN = {"role": "user", "content": "And 1 < 2?"}
TOOL = {
    "name": "tide",
    "description": 'Says if it\'s <high> & "wet", in °C',
    "parameters": {"type": "object", "depth": 1.5, "required": [], "default": None, "exact": True},
}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "tide", "at": {"z": 1, "a": 2}}}]}

# Messages, and the keywords of apply_chat_template.
CASES = {
    "question": ([QUESTION], {}),
    "system": ([SYSTEM, QUESTION], {}),
    "turns": ([SYSTEM, QUESTION, ANSWER, AGAIN], {}),
    "finished": ([QUESTION, ANSWER], {"add_generation_prompt": False}),
    "open": ([QUESTION, ANSWER], {"add_generation_prompt": False, "continue_final_message": True}),
    "variables": ([AGAIN], {"tools": [TOOL], "date": "2 June 2030", "enable_thinking": False}),
    "calls": ([QUESTION, CALL | {"content": "Wait."}, AGAIN], {"tools": [TOOL]}),
}


def added_tokens(first_id, controls, others=()):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return [
        {"id": first_id + index, "content": text, "special": text in controls, **flags}
        for index, text in enumerate([*controls, *others])
    ]


def byte_level(controls, others=()):
    """The tokenizer of the tiny models, with more added tokens."""
    tokenizer = json.loads((DATA / "llama" / "tokenizer.json").read_text())
    tokenizer["added_tokens"] += added_tokens(300, controls, others)
    return tokenizer, {"bos_token": "<|begin|>", "eos_token": "<|end|>"}


def sentence_piece(controls=()):
    """As in Llama 2 and Mistral: a first word gets a space, and rare characters become bytes."""
    controls, merges = ["<s>", "</s>", *controls], [["▁", "t"], ["h", "e"], ["▁t", "he"]]
    pieces = [*controls, *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *string.ascii_letters, *string.punctuation, *map("".join, merges)]
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = {
        "added_tokens": added_tokens(0, controls),
        "pre_tokenizer": spaces,
        "decoder": {"type": "Sequence", "decoders": steps},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": merges},
    }
    return tokenizer, {"bos_token": "<s>", "eos_token": "</s>"}


STYLES = {
    "llama3": (HEADERS, byte_level(["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"])),
    "qwen": (CHAT_ML, byte_level(["<|im_start|>", "<|im_end|>"], ["<think>", "</think>"])),
    "mistral": (INSTRUCTIONS, sentence_piece(["[INST]", "[/INST]"])),
}


def write_folder(folder, style):
    template, (tokenizer, options) = STYLES[style]
    options = options | {"tokenizer_class": "TokenizersBackend", "chat_template": template}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    return folder


# The options of a generation, and those of transformers that do the same.
PROMPT = [1, 5, 9, 5, 200, 17]
SAMPLINGS = {
    "greedy": {},
    "penalty": {"repetition_penalty": 1.8},
    "min_p": {"temperature": 0.4, "min_p": 0.5},
    "all": {
        "repetition_penalty": 1.3,
        "temperature": 0.5,
        "top_k": 12,
        "top_p": 0.8,
        "min_p": 0.4,
    },
}
