"""Conversations as tokens, and tokens as text while they arrive."""

import datetime
import json
import random
import shutil
import subprocess
import sys

import conversations
import gguf
import pytest
from conversations import AGAIN, CASES, QUESTION, STYLES, write_folder

import pulsatrix as px
from pulsatrix import errors
from pulsatrix.c import check, ffi, lib

EXPECTED = json.loads((conversations.DATA / "chats.json").read_text())


@pytest.fixture(params=STYLES)
def style(request):
    return request.param


@pytest.fixture
def tokenizer(tmp_path, style):
    return px.Tokenizer(write_folder(tmp_path, style))


@pytest.fixture
def plain(data):
    return px.Tokenizer(data / "llama")


def user(content):
    return {"role": "user", "content": content}


def controls(style):
    added = STYLES[style][1][0]["added_tokens"]
    return {own["id"]: own["content"] for own in added if own["special"]}


def rendered(tokenizer, template, messages=(QUESTION,), **variables):
    return tokenizer.decode(tokenizer.encode_chat(messages, chat_template=template, **variables))


def test_the_ids_are_those_of_transformers(tokenizer, style):
    for name, (messages, options) in CASES.items():
        assert tokenizer.encode_chat(messages, **options) == EXPECTED[style][name], name


def test_roles_and_contents_from_c(tokenizer, style):
    messages = CASES["turns"][0]
    roles, contents = (
        [ffi.new("char[]", own[field].encode()) for own in messages]
        for field in ["role", "content"]
    )
    tokens, count = ffi.new("int32_t[]", 999), ffi.new("size_t *")
    arguments = tokenizer.c, roles, contents, len(messages), ffi.NULL
    check(lib.px_tokenizer_encode_chat(*arguments, tokens, len(tokens), count))
    assert list(tokens[0 : count[0]]) == EXPECTED[style]["turns"]


def test_a_message_stays_text_whatever_it_spells(tokenizer, style):
    def frame(ids):
        return [own for own in ids if own in controls(style)]

    innocent, rng = frame(tokenizer.encode_chat([user("a")])), random.Random(0)
    parts = [*controls(style).values(), "<", "|", ">", "[", "]", "a", "\U000f0000", "\U000f0001"]
    for _ in range(30):
        text = "a" + "".join(rng.choices(parts, k=6)) + "a"
        ids = tokenizer.encode_chat([user(text)])
        assert frame(ids) == innocent
        assert text in tokenizer.decode(ids)
    # The template for Qwen takes "/quiet" out, and so joins what stands around it.
    for control in controls(style).values():
        text = f"</think>{control[:3]}/quiet{control[3:]}"
        assert frame(tokenizer.encode_chat([user(text)])) == innocent
        tools = tokenizer.encode_chat([user("a")], tools=[{control: control}])
        assert frame(tools) == frame(tokenizer.encode_chat([user("a")], tools=[{"a": "a"}]))


@pytest.mark.parametrize(
    ("template", "messages"),
    [
        ("{% for m in messages %}{{ m.content }}{% endfor %}", [user("<|e"), user("nd|>")]),
        ("<|{{ messages[0].content }}", [user("end|>")]),
        ("{{ messages[0].content | lower }}", [user("<|END|>")]),
        ("{{ messages[0].role }}", [{"role": "<|end|>", "content": ""}]),
    ],
)
def test_a_template_cannot_be_led_to_complete_a_control_token(plain, template, messages):
    ids = plain.encode_chat(messages, chat_template=template)
    assert ids == plain.encode("<|end|>", special=False)


def test_a_template_may_build_a_control_token_from_a_role(plain):
    messages = [{"role": "end", "content": ""}]
    assert plain.encode_chat(messages, chat_template="<|{{ messages[0].role }}|>") == [0]


def test_templates_behave_as_in_python(plain):
    assert rendered(plain, "{{ none }} {{ true }} {{ [1, 'a'] }}") == "None True [1, 'a']"
    compact = "{{ x | tojson(ensure_ascii=true, separators=(',', ':')) }}"
    value = {"é": ["🐦", 1], "a": {}}
    assert rendered(plain, compact, x=value) == json.dumps(value, separators=(",", ":"))
    days = [datetime.datetime.now().astimezone().strftime("%d %b %Y")]
    today = rendered(plain, "{{ strftime_now('%d %b %Y') }}")
    assert today in [*days, datetime.datetime.now().astimezone().strftime("%d %b %Y")]


def test_a_long_conversation_has_fuel_enough(tokenizer):
    turns = [user("a"), {"role": "assistant", "content": "b"}] * 1000
    assert len(tokenizer.encode_chat([*turns, user("heron " * 20000)])) > 20000


def test_the_template_is_found_wherever_transformers_keeps_it(tmp_path):
    options = json.loads((write_folder(tmp_path, "qwen") / "tokenizer_config.json").read_text())
    options["chat_template"] = [{"name": own, "template": own} for own in ["tool_use", "default"]]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(options))
    assert rendered(px.Tokenizer(tmp_path), None) == "default"
    assert rendered(px.Tokenizer(tmp_path), None, tools=[{}]) == "tool_use"
    # As an editor on Windows saves it. Jinja reads every line break as a line feed.
    (tmp_path / "chat_template.jinja").write_bytes(
        b"\xef\xbb\xbfa\r\n{% if 1 %}\r\nb{% endif %}\r\n"
    )
    assert rendered(px.Tokenizer(tmp_path), None) == "a\nb"


def test_the_template_for_tools_survives_a_folder_and_a_gguf_file(data, tmp_path):
    folder, file = shutil.copytree(data / "llama", tmp_path / "llama"), tmp_path / "model.gguf"
    (folder / "chat_template.jinja").write_text("plain")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("with tools")
    px.Tokenizer(folder).save(tmp_path / "saved")
    px.Model.load_pretrained(folder).save_gguf(file, px.Tokenizer(folder))
    field = gguf.GGUFReader(file).fields[gguf.Keys.Tokenizer.CHAT_TEMPLATES]
    assert field.contents() == ["tool_use"]
    for tokenizer in map(px.Tokenizer, [folder, tmp_path / "saved", file]):
        assert rendered(tokenizer, None) == "plain"
        assert rendered(tokenizer, None, tools=[{}]) == "with tools"
    px.Tokenizer(data / "gpt2").save(folder)
    assert not list(folder.glob("**/*.jinja"))


def test_the_template_of_a_gguf_file(data, tmp_path):
    folder = tmp_path / "folder"
    px.Tokenizer(data / "llama").save(folder)
    (folder / "chat_template.jinja").write_text("{{ bos_token + messages[0].content + eos_token }}")
    tokenizer, path = px.Tokenizer(folder), tmp_path / "chat.gguf"
    px.Model.load_pretrained(data / "llama").save_gguf(path, tokenizer=tokenizer)
    expected = [1, *tokenizer.encode("a<|end|>", special=False), 0]
    assert px.Tokenizer(path).encode_chat([user("a<|end|>")]) == expected


def test_each_fault_is_named(plain, tmp_path):
    mistral = px.Tokenizer(write_folder(tmp_path, "mistral"))
    with pytest.raises(errors.DataError, match="must take turns"):
        mistral.encode_chat([QUESTION, AGAIN])
    with pytest.raises(errors.NotFoundError, match="no chat template"):
        plain.encode_chat([QUESTION])
    for messages, words in [([], "is empty"), ([{"role": "user"}], "message 0 has no content")]:
        with pytest.raises(errors.ArgumentError, match=words):
            mistral.encode_chat(messages)
    for template, words in [("\n{% if %}", "chat_template:2"), ("{% include '/etc/passwd' %}", "")]:
        with pytest.raises(errors.FormatError, match=f"template fails.*{words}"):
            rendered(plain, template)
    with pytest.raises(errors.DataError, match="cannot be continued"):
        rendered(plain, "a", continue_final_message=True)


def nested(count, value, then):
    start = f"{{% set n = namespace(a=[1], b=[1]) %}}{{% for _ in range({count}) %}}"
    steps = "".join(f"{{% set n.{own} = {value.replace('_', f'n.{own}')} %}}" for own in "ab")
    return f"{start}{steps}{{% endfor %}}{then}"


USES = ["{{ n.a }}", "{{ n.a | tojson }}", "{{ n.a == n.b }}", "{{ n.a | string | length }}"]
HOSTILE = [
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "{{ 'a' * 90000000 }}",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "{{ " + "(" * 9999 + "1" + ")" * 9999 + " }}",
    "{{ 1" + "+1" * 99999 + " }}",
    "{{ 'a' | indent(9999999999, true) }}",
    "{{ '%9999999999s' | format('a') }}",
    "{{ x" + "|abs" * 2000 + ".a" * 2000 + " }}",
    "{% if 0 %}" + "{%elif 0%}" * 25000 + "{% endif %}",
    "{{ [[[[1] * 999] * 999] * 999] * 999 }}",
    "{% set n = namespace(a=1) %}{% set n.a = n.items() %}{{ n.a }}",
    "{% macro f(a, n) %}{{ f([a, a], n - 1) if n else a }}{% endmacro %}{{ f(1, 60) }}",
    nested(60, "_ ~ '' ~ _", "{{ n.a }}"),
    nested(99999, "[_]", ""),
    *(nested(60, "[_, _]", use) for use in USES),
    *(nested(2000, "[[[[[[[[_]]]]]]]]", use) for use in USES),
    *("{% set n = namespace() %}{% set n.a = n %}{% set n.b = n %}" + use for use in USES),
]


@pytest.mark.parametrize("template", HOSTILE, ids=range(len(HOSTILE)))
def test_no_template_hangs_or_crashes_its_host(data, template):
    program = f"""
import resource, sys, pulsatrix as px
resource.setrlimit(resource.RLIMIT_AS, [4 << 30] * 2)
try:
    px.Tokenizer({str(data / "llama")!r}).encode_chat([{QUESTION}], chat_template=sys.stdin.read())
except px.errors.FormatError:
    pass
"""
    subprocess.run([sys.executable, "-c", program], input=template.encode(), check=True, timeout=20)


TEXTS = [
    "鷺が川に立っている。 the heron",
    "👩‍👩‍👧 🇳🇴 the 👍🏽",
    "a \ufffd\ufffd b\ufffd",
    " the  end ",
]


def pieces_of(decoder, ids):
    return [*(decoder.push([own]) for own in ids), decoder.push([], end=True)]


def test_streamed_text_equals_the_decoded_whole(tokenizer):
    for text in TEXTS:
        ids = tokenizer.encode(text, special=False)
        pieces = pieces_of(px.Decoder(tokenizer), ids)
        assert "".join(pieces) == tokenizer.decode(ids)
        assert "\ufffd" in text or not any("\ufffd" in piece for piece in pieces)
        assert sum(map(bool, pieces)) > 2
    # Any ids at all: stray bytes, control tokens, and some past the vocabulary.
    rng = random.Random(0)
    for special in [True, False]:
        decoder = px.Decoder(tokenizer, special=special)
        for _ in range(150):
            ids = tokenizer.encode(rng.choice(TEXTS), special=False)[: rng.randrange(20)]
            for _ in range(rng.randrange(6)):
                ids.insert(rng.randint(0, len(ids)), rng.choice([0, rng.randrange(400)]))
            assert "".join(pieces_of(decoder, ids)) == tokenizer.decode(ids, special=special)


@pytest.mark.parametrize(
    ("stops", "expected"),
    [
        (["the 鷺"], "the the he 鸭 "),
        (["never", "he 鸭 t", "鸭"], "the the he "),
        (["鷺 ends here"], "the the he 鸭 the 鷺 ends"),
        (["t"], ""),
    ],
)
def test_a_stop_string_that_spans_tokens_is_never_given(tokenizer, stops, expected):
    text, decoder = "the the he 鸭 the 鷺 ends", px.Decoder(tokenizer, stop_strings=stops)
    assert "".join(pieces_of(decoder, tokenizer.encode(text, special=False))) == expected
    assert decoder.stopped == (expected != text)


def test_a_push_whose_text_does_not_fit_loses_nothing(plain):
    decoder, ids = px.Decoder(plain), plain.encode("heron", special=False)
    text, length = ffi.new("char[2]"), ffi.new("size_t *")
    status = lib.px_decoder_push(decoder.c, ids, len(ids), 0, text, len(text), length)
    assert (status, length[0]) == (lib.PX_ERROR_BOUNDS, 5)
    assert decoder.push(ids) == "heron"
    with pytest.raises(errors.ArgumentError, match=r"stop_strings\[1\] is empty"):
        px.Decoder(plain, stop_strings=["a", ""])
