"""From files to tokens and losses."""

import json

import pytest
import torch
import torch.nn.functional as F

from tests import tiny
from zogx._cli.finetune import scoring, task
from zogx._cli.finetune.encoding import UNSCORED, Choices, Encoder, collate, with_fewer_targets
from zogx._cli.finetune.examples import Example, from_table, label_words, split, without
from zogx._cli.finetune.settings import Settings
from zogx._cli.finetune.tables import read
from zogx._cli.runs import UsageError

datasets = pytest.importorskip("datasets")


def table(folder, content, name="data.jsonl"):
    if isinstance(content, list):
        content = "\n".join(map(json.dumps, content))
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read(str(folder / name))


def shown(row, tokenizer):
    """The row as text, with each scored token in brackets."""
    ids, targets = row.tolist()
    assert all(t in (UNSCORED, following) for t, following in zip(targets, ids[1:]))
    text = tokenizer.decode(ids[:1])
    for token, target in zip([*ids[1:], targets[-1]], targets):
        text += ("{}" if target == UNSCORED else "[{}]").format(tokenizer.decode([token]))
    return text.replace("][", "")


def encoded(found, chat=False, longest=200, template=None):
    tokenizer = tiny.tokenizer(chat)
    rows = Encoder(tokenizer, longest, None).all(from_table(found, None, None, template), "data")
    return [shown(row, tokenizer) for _, row in rows]


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


AS_CHAT, AS_PLAIN = "<s>user\nq</s>\n<s>assistant\n[a</s>]", "User: q\nAssistant: [a</s>]"
SHARE_GPT = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]


@pytest.mark.parametrize(
    ("row", "with_template", "without_one"),
    [
        ({"prompt": "q", "completion": "a"}, AS_CHAT, "q[a</s>]"),
        ({"Prompt": "q", "COMPLETION": "a", "id": 1}, AS_CHAT, "q[a</s>]"),
        ({"prompt": turns("q"), "completion": turns("q", "a")[1:]}, AS_CHAT, AS_PLAIN),
        ({"messages": turns("q", "a")}, AS_CHAT, AS_PLAIN),
        ({"messages": turns(*([{"type": "text", "text": t}] for t in "qa"))}, AS_CHAT, AS_PLAIN),
        ({"conversations": SHARE_GPT}, AS_CHAT, AS_PLAIN),
        ({"instruction": "q", "input": "", "output": "a"}, AS_CHAT, AS_PLAIN),
        ({"input": "q", "output": "a"}, AS_CHAT, AS_PLAIN),
        ({"text": "q", "response": "a"}, AS_CHAT, AS_PLAIN),
        (
            {"system": "s", "messages": turns("q", "a")},
            f"<s>system\ns</s>\n{AS_CHAT}",
            f"System: s\n{AS_PLAIN}",
        ),
        ({"text": "abc"}, "a[bc</s>]", "a[bc</s>]"),
    ],
)
def test_each_shape_of_row(tmp_path, row, with_template, without_one):
    found = table(tmp_path, [row])
    assert (encoded(found, True), encoded(found)) == ([with_template], [without_one])


def test_only_answers_count_in_every_turn_and_what_is_skipped_is_said(tmp_path, capsys):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "clock"}}]}
    rows = [turns("a", "a", "assistant", "a", "b"), [*turns("q"), call], turns("q"), []]
    assert encoded(table(tmp_path, [{"messages": row} for row in rows]), True) == [
        "<s>user\na</s>\n<s>assistant\n[a</s>]\n<s>user\nassistant</s>\n<s>assistant\n[a</s>]"
    ]
    assert "skipped 3 of 4 rows: 2 with no answer" in capsys.readouterr().out


def test_a_template_replaces_the_chat_format_and_an_input_joins_its_instruction(tmp_path):
    found = table(tmp_path, [{"instruction": "q", "input": "{x}", "output": 7}])
    assert encoded(found) == ["User: q\n\n{x}\nAssistant: [7</s>]"]
    assert encoded(found, True, template="{input}/{instruction}=") == ["{x}/q=[7</s>]"]


def test_columns_that_are_left_out_are_named_and_chats_differ_by_all_their_questions(
    tmp_path, capsys
):
    rows = [{"messages": turns("hi", "hi", text, "a"), "score": 1} for text in "xy"]
    assert [e.key for e in from_table(table(tmp_path, rows), None, None, None)] == ["hi x", "hi y"]
    assert "using the columns ['messages'], and not ['score']" in capsys.readouterr().out


def test_long_rows_are_cut_and_counted(tmp_path, capsys):
    pairs = ("0123456789", "a"), ("0123456789", "abcdefghij"), ("0", "abcdefghij"), ("0", "a")
    found = table(tmp_path, [{"prompt": p, "completion": c} for p, c in pairs])
    assert encoded(found, longest=8) == ["3456789[a</s>]", "56789[abcd]", "0[abcdefgh]", "0[a</s>]"]
    assert "cut 3 of 4 rows to --max-length 8; the longest has 20" in capsys.readouterr().out


ROWS = [{"text": text, "label": label} for text, label in (("007", "NA"), ('é, "b"', "null"))]
CSV = 'text,label\n007,NA\n"é, ""b""",null\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        (
            "a [1].CSV",
            "\ufeff" + CSV.replace("text,label", "Text,Label ").replace("\n", "\r\n\r\n") + ",\r\n",
        ),
        ("a.tsv", 'text\tlabel\n007\tNA\né, "b"\tnull'),
        ("a.json", json.dumps(ROWS, indent=1, ensure_ascii=False)),
        ("a.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS))),
        ("a.parquet", None),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    if content is None:
        datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / name)
        content = (tmp_path / name).read_bytes()
    found = from_table(table(tmp_path, content, name), None, None, "{text}")
    assert [{"text": example.prompt, "label": example.answer} for example in found] == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV.encode("cp1252"), "is not UTF-8"),
        ("a.jsonl", json.dumps(ROWS[0]).encode("utf-16"), "is not UTF-8"),
        ("a.csv", "text;label\na;b\n", "needs commas as its separator"),
        ("a.csv", "text,label\na,b,c\nd,e,f\n", "separated by commas"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "one JSON object on each line"),
        ("a.jsonl", '{"text": "1.50"}\n{"text": 2}', "one type for each key"),
        ("a.jsonl", "", "cannot be read"),
        ("a.xlsx", "PK", r"\.parquet"),
        ("a.jsonl", '{"title": "a"}', r"has the columns \['title'\], but needs"),
        ("a.jsonl", '{"text": " "}', "no row that can be used: 1 with nothing in 'text'"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        from_table(table(tmp_path, content, name), None, None, None)


def test_a_data_set_by_name_gives_its_own_words_for_the_labels(tmp_path):
    kinds = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["sad", "glad"])}
    rows = {"text": list("abc"), "label": [1, 0, -1]}
    datasets.Dataset.from_dict(rows, datasets.Features(kinds)).to_parquet(
        tmp_path / "set/train.parquet"
    )
    job = task.load(Settings(str(tiny.folder(tmp_path / "model")), str(tmp_path / "set")))
    assert len(job.training + job.held_out) == 2
    assert {k: job.tokenizer.decode(v.ids) for k, v in job.choices.words.items()} == {
        "0": " s",
        "1": " g",
    }


def test_label_words_follow_the_sorted_values():
    rows = [Example("", value) for value in ("10", "9.5", "-1")]
    assert label_words(rows, "a, b,c", []) == {"-1": "a", "9.5": "b", "10": "c"}
    with pytest.raises(UsageError, match="has 3 values"):
        label_words(rows, "a,b", [])
    with pytest.raises(UsageError, match="spell each label in one way"):
        label_words([Example("", "Yes"), Example("", "yes")], None, [])


def test_no_held_out_prompt_is_trained_on(capsys):
    rows = [Example(f"{'Qq'[i % 2]} {i % 25}" + " " * (i % 3), str(i)) for i in range(100)]
    training, held_out = split(rows, key := lambda row: row.key)
    assert (len(training), len(held_out)) == (92, 8)
    assert not {row.prompt.split()[1] for row in training} & {r.prompt.split()[1] for r in held_out}
    assert without(rows, held_out[:], key) == training
    assert "skipped 8 training rows" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
def test_the_loss_is_the_models_own_from_few_logits_at_a_time(kind, monkeypatch):
    monkeypatch.setitem(scoring._LOGITS_AT_ONCE, "cpu", 3 * 259)
    model, sizes = tiny.model(kind).eval(), []
    pairs = [Example("a long prompt " * 9, "yes"), Example("b", "a longer answer")]
    rows = [row for _, row in Encoder(tiny.tokenizer(), 200, None).all(pairs, "data")]
    expected = torch.cat(
        [
            F.cross_entropy(model(ids[None]).logits[0], targets, ignore_index=-1, reduction="none")[
                targets >= 0
            ]
            for ids, targets in (row.long() for row in rows)
        ]
    ).mean()
    scorer = scoring.Scorer(model)
    model.lm_head.register_forward_hook(lambda _, __, out: sizes.append(out.numel() // 259))
    assert scorer.loss(collate(rows)).item() == pytest.approx(expected.item(), rel=1e-5)
    assert sum(sizes) == 20 and max(sizes) == (20 if kind == "gemma2" else 3)
    for_guided = scorer.loss(collate(rows, 150), for_guided=True)  # padded further, as on a GPU
    assert for_guided.item() == pytest.approx(expected.item(), rel=1e-5)
    assert scorer.evaluate(rows, 1) == pytest.approx({"loss": expected.item()}, rel=1e-5)


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_the_labels_probabilities_sum_to_one_and_one_of_them_is_chosen(kind):
    tokenizer, words = tiny.tokenizer(masked=kind == "bert"), ["card", "card lost", "cat", "dog"]
    choices = Choices(tokenizer, dict(zip(words, words)), " ")
    encoder = Encoder(tokenizer, 200, choices, kind == "bert")
    rows = [row for _, row in encoder.all([Example("it is", word) for word in words], "data")]
    scorer = scoring.Scorer(tiny.model(kind).eval(), choices)
    chances = [scorer.tokens(collate([row]))[0].sum().neg().exp().item() for row in rows]
    assert sum(chances) == pytest.approx(1, rel=1e-5)
    assert scorer.evaluate(rows, 3)["accuracy"] == 1 / 4


def test_the_loss_for_a_guided_step_has_the_plain_ones_gradient(monkeypatch):
    monkeypatch.setitem(scoring._LOGITS_AT_ONCE, "cpu", 3 * 259)
    model, pairs = tiny.model().eval(), [Example("a", "yes"), Example("b", "a longer answer")]
    batch = collate([row for _, row in Encoder(tiny.tokenizer(), 200, None).all(pairs, "data")])
    losses = [scoring.Scorer(model).loss(batch, for_guided) for for_guided in (True, False)]
    torch.testing.assert_close(*(torch.autograd.grad(x, model.model.norm.weight) for x in losses))


def test_a_sample_of_a_batchs_targets_keeps_them_in_their_places():
    pairs = [Example("a", "yes"), Example("b", "a longer answer")]
    batch = collate([row for _, row in Encoder(tiny.tokenizer(), 200, None).all(pairs, "data")])
    fewer = with_fewer_targets(batch, 7, seed=0)
    kept = fewer["targets"] != UNSCORED
    assert kept.flatten().nonzero()[:, 0].tolist() == fewer["places"].tolist() and kept.sum() == 7
    assert torch.equal(fewer["targets"][kept], batch["targets"][kept])


def test_on_a_gpu_lengths_are_rounded_up_to_a_multiple_within_the_models_limit(monkeypatch):
    monkeypatch.setitem(scoring._LENGTH_STEP, "cpu", scoring._LENGTH_STEP["cuda"])
    scorer = scoring.Scorer(tiny.model(), longest=200)
    batches = (scorer.collate([torch.ones(2, length)]) for length in (3, 64, 65, 195))
    assert [batch["input_ids"].shape[1] for batch in batches] == [64, 64, 128, 200]
