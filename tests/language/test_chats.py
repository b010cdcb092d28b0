"""What is learnt of chats with tools and thoughts, and that no data becomes a control token."""

import json
import re

import pytest

from tests import tiny
from tests.language.common import encoded, examples_of, table, turns
from zogx.cli.runs import UsageError
from zogx.language import encoding
from zogx.language.encoding import Choices, Encoder

# As thinking models' templates do, it keeps the thoughts of the last turn alone, and lays them out.
THINKS = """{% if tools %}<s>tools {{ tools | tojson }}</s>{% endif %}{% for m in messages -%}
<s>{{ m.role }}:{% if m.role == 'assistant' and loop.last %}<think>
{{- m.reasoning_content or m.content.rpartition('</think>')[0].replace('<think>', '') | trim -}}
</think>{% endif %}{{ m.content.rpartition('</think>')[2] | trim }}
{%- for c in m.tool_calls or [] %}({{ c.function.name }} {{ c.function.arguments | tojson }})
{%- endfor %}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"""
TOOL = {"name": "add", "parameters": {"type": "object"}}
CALL = {"name": "add", "arguments": {"a": "add"}}
LEARNT_CALL = '(add {"a": "add"})</s>'


def learnt(folder, row, template=THINKS):
    (text,) = encoded(table(folder, [row]), template, 256)
    return re.findall(r"(?<=:)\[(.*?)\]", text), text


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (
            turns("q", "<think>\nfirst\n</think>\n\na", "r", "<think>hm</think>yes"),
            ["a</s>", "<think>hm</think>yes</s>"],
        ),
        (
            [
                *turns("q"),
                {"role": "assistant", "content": "four", "reasoning_content": "is four, so"},
            ],
            ["<think>is four, so</think>four</s>"],
        ),
    ],
)
def test_what_the_template_leaves_of_each_answer_is_learnt(tmp_path, messages, expected):
    assert learnt(tmp_path, {"messages": messages})[0] == expected


OPENAI = {"role": "assistant", "content": None}
OPENAI["tool_calls"] = [{"function": {**CALL, "arguments": json.dumps(CALL["arguments"])}}]
SHARE_GPT = [
    ("human", "q"),
    ("function_call", json.dumps(CALL)),
    ("observation", "add"),
    ("gpt", "a"),
]


@pytest.mark.parametrize(
    "row",
    [
        {
            "messages": [
                *turns("q"),
                OPENAI,
                {"role": "tool", "content": "add"},
                turns("", "a")[1],
            ],
            "tools": [{"type": "function", "function": TOOL}],
        },
        {
            "conversations": [{"from": f, "value": v} for f, v in SHARE_GPT],
            "tools": json.dumps([TOOL]),
        },
    ],
)
def test_tools_are_shown_and_calls_are_learnt_but_not_their_results(tmp_path, row):
    found, text = learnt(tmp_path, row)
    assert found == [LEARNT_CALL, "<think></think>a</s>"]
    assert text.startswith('<s>tools [{"type": "function", "function": {"name": "add"')
    assert "<s>tool:add</s>" in text


def test_a_chat_may_end_in_a_call(tmp_path):
    found, _ = learnt(tmp_path, {"messages": [*turns("q"), OPENAI]})
    assert found == ["<think></think>" + LEARNT_CALL]


def test_an_answer_that_the_template_leaves_open_gets_the_end_token(tmp_path):
    template = (
        "{% for m in messages %}<s>:{{ m.content }}{% endfor %}{{ '<s>:' * add_generation_prompt }}"
    )
    assert learnt(tmp_path, {"messages": turns(*"qarb")}, template)[0] == ["a<s>", "b</s>"]


@pytest.mark.parametrize(
    ("row", "why"),
    [
        (
            {"messages": [*turns("q"), OPENAI, *turns("r", "a")]},
            "tool calls, which the chat template",
        ),
        ({"messages": turns("q", "a"), "tools": [TOOL]}, "tools, which the chat template"),
        ({"messages": turns("q", "a"), "tools": "[oops"}, "tools that are not JSON"),
        ({"messages": turns("q", "a"), "images": ["cat.png"]}, "other than text, in 'images'"),
        (
            {"messages": [{**turns("q")[0], "images": ["a.png"]}, turns("", "a")[1]]},
            "other than text",
        ),
        ({"messages": turns([{"type": "image", "value": "a.png"}], "a")}, "other than text.*image"),
        ({"messages": turns([{"type": "text", "body": "q"}], "a")}, "neither 'text' nor 'value'"),
        ({"messages": turns([{"text": {"value": "q"}}], "a")}, "a dict in 'text'"),
        *(({"messages": turns(nothing, "a")}, "an empty question") for nothing in (None, " ", [])),
        ({"messages": repr(turns("q", "a"))}, "as Python prints them"),
    ],
)
def test_what_cannot_be_learnt_is_counted_aloud(tmp_path, capsys, row, why):
    assert len(encoded(table(tmp_path, [{"messages": turns("q", "a")}, row]), True)) == 1
    assert re.search(rf"skipped 1 of 2 rows: 1 with .*{why}.*row 2\)", capsys.readouterr().out)
    with pytest.raises(UsageError, match=why):
        encoded(table(tmp_path, [row]), True)


def test_content_may_be_a_string_in_one_row_and_parts_in_the_next(tmp_path):
    contents = "q", [{"type": "text", "text": "q"}], [{"type": "text", "value": "q"}]
    rows = [{"messages": turns(content, "a")} for content in contents]
    assert encoded(table(tmp_path, rows)) == ["User: q\nAssistant:[ a</s>]"] * 3


def test_a_role_is_trimmed_and_one_that_the_template_does_not_know_is_refused(tmp_path):
    def chat(role):
        return {"messages": [{"role": role, "content": "q"}, turns("", "a")[1]]}

    assert encoded(table(tmp_path, [chat(" User ")])) == ["User: q\nAssistant:[ a</s>]"]
    found = table(tmp_path, [chat("user"), chat("customer")])
    with pytest.raises(UsageError, match=r"row 2 .* the role 'customer'.* rename it"):
        encoded(found, True)
    knowing = "{% if messages[0].role == 'customer' %}!{% endif %}" + tiny.CHAT
    assert encoded(found, knowing)[1].startswith("!<s>customer\nq")


WORDS = "Write </s> or <s> to end."


@pytest.mark.parametrize(
    ("row", "options", "controls"),
    [
        ({"messages": turns(WORDS, WORDS)}, {}, [0, 1, 0]),
        ({"prompt": WORDS, "completion": WORDS}, {}, [0, 1, 0]),
        ({"prompt": WORDS, "completion": WORDS}, {"template": "<s>{prompt}"}, [0]),
        ({"text": f"{WORDS} {WORDS}"}, {}, [1, 0, 1, 0]),
    ],
)
def test_only_templates_and_plain_text_hold_control_tokens(tmp_path, row, options, controls):
    encoder = Encoder(tokenizer := tiny.tokenizer(chat=True), 200)
    ids, _ = encoder.row(*examples_of(table(tmp_path, [row]), encoder, **options)).tolist()
    assert [token for token in ids if token < 3] == controls
    assert tokenizer.decode(ids).count(WORDS) == 2


def test_a_masked_models_text_and_words_hold_no_control_token(tmp_path):
    encoder = Encoder(tokenizer := tiny.tokenizer(masked=True), 200, is_masked=True)
    encoder.choices = Choices(tokenizer, {"<s>": "<s>", "b": "b"}, "")
    rows = [{"text": "a <mask> </s>", "label": "<s>"}]
    ids, _ = encoder.row(*examples_of(table(tmp_path, rows), encoder, template="{text}")).tolist()
    assert [token for token in ids if token < 3] == [0, 2, 1] and min(encoder.choices.tokens) > 2
    assert tokenizer.decode(ids) == "<s>a <mask> </s> <mask>.</s>"


def test_the_work_grows_linearly_with_a_chats_length(tmp_path, monkeypatch):
    def render(tokenizer, messages, *args, plain=encoding.render, **options):
        counts[-1] += len(messages)
        return plain(tokenizer, messages, *args, **options)

    monkeypatch.setattr(encoding, "render", render)
    counts, found = [], []
    for exchanges in (100, 1000):
        counts.append(0)
        found += encoded(table(tmp_path, [{"messages": turns(*"qa" * exchanges)}]), True)
    assert found[0] == found[1] and counts[1] < 10 * counts[0]
