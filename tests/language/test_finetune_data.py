"""From files to tokens and losses."""

import pytest
import torch
import torch.nn.functional as F

from tests import tiny
from tests.language.common import encoded, examples_of, table, turns, write
from zogx.cli.runs import UsageError
from zogx.language import encoding, examples, task
from zogx.language.encoding import UNSCORED, Choices, Encoder, label_words
from zogx.language.examples import Example, keys_of, parted, split, without
from zogx.language.losses import _LENGTH_STEP, _LOGITS_AT_ONCE, Scorer, collate, with_fewer_targets
from zogx.language.settings import Settings

AS_CHAT, AS_PLAIN = "<s>user\nq</s>\n<s>assistant\n[a</s>]", "User: q\nAssistant:[ a</s>]"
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
    assert (
        "skipped 3 of 4 rows: 2 with no answer from the assistant (first: row 3)"
        in capsys.readouterr().out
    )


def test_a_template_replaces_the_chat_format_and_an_input_joins_its_instruction(tmp_path):
    found = table(tmp_path, [{"instruction": "q", "input": "{x}", "output": 7}])
    assert encoded(found) == ["User: q\n\n{x}\nAssistant:[ 7</s>]"]
    assert encoded(found, True, template="{input}/{instruction}=") == ["{x}/q=[ 7</s>]"]


PROBLEM = {"problem": "q", "solution": "a"}
DOLLY = {"instruction": "q", "context": "", "response": "a", "category": "c"}


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        (PROBLEM, {"text_column": "problem", "completion_column": "Solution"}, AS_PLAIN),
        (PROBLEM, {"template": "Q: {problem}", "completion_column": "solution"}, "Q: q[ a</s>]"),
        ({"question": "q", "solution": "a"}, {"completion_column": "solution"}, AS_PLAIN),
        (DOLLY, {}, AS_PLAIN),
        (DOLLY, {"text_column": "instruction"}, AS_PLAIN),
        ({"text": "q", "label": "a", "target": "b"}, {"completion_column": "label"}, AS_PLAIN),
        ({"prompt": "q ", "completion": "a"}, {}, "q[ a</s>]"),
        ({"prompt": "q", "completion": " a"}, {}, "q[ a</s>]"),
        (
            {"text": "t", "question": "q", "answer": "a"},
            {"template": "{text}{question}"},
            "tq[ a</s>]",
        ),
        ({"q": "q", "answer": "a"}, {"template": "{q}: "}, "q:[ a</s>]"),
    ],
)
def test_any_column_can_be_the_completion(tmp_path, row, options, expected):
    assert encoded(table(tmp_path, [row]), **options) == [expected]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (PROBLEM, {}, "--completion-column"),
        ({"question": "q", "solution": "a"}, {}, "--completion-column"),
        (
            {"question": "q", "answer": "a"},
            {"template": "{question} {answer}"},
            "in the prompt too",
        ),
        ({"text": "q", "label": "a"}, {"template": "{text} {label}"}, "in the prompt too"),
    ],
)
def test_a_task_that_is_unclear_is_refused(tmp_path, row, options, message):
    with pytest.raises(UsageError, match=message):
        examples_of(table(tmp_path, [row]), **options)


def test_it_shows_the_task_the_unused_columns_and_a_row(tmp_path, capsys):
    data = write(tmp_path / "a.jsonl", [{**PROBLEM, "problem": f"q{i}"} for i in range(3)])
    settings = Settings(str(tiny.folder(tmp_path / "model")), str(data), text_column="problem")
    assert task.load_task(settings).layout == examples.Layout("text", "problem")
    said = capsys.readouterr().out
    assert "task: to write all of the column 'problem'" in said and "  | q[[0</s>]]" in said
    assert "not using the columns ['solution']; to learn one as the answer, give --compl" in said


@pytest.mark.parametrize("end", [" Module:", " It was "])
def test_a_prompt_without_an_answer_is_refused_unless_the_run_is_resumed(tmp_path, end):
    data = write(tmp_path / "a.csv", "Sentence;Module\na;x\nb;y\nc;x\n")
    settings = Settings(
        str(tiny.folder(tmp_path / "model")), str(data), template="{Sentence}" + end
    )
    with pytest.raises(UsageError, match=r"\['Module'\] are not used.* --label-column"):
        task.load_task(settings)
    assert task.load_task(settings, {"task": None}).layout.task == "text"
    settings.template += "."
    assert task.load_task(settings).layout.task == "text"


def test_what_is_no_label_is_no_class(tmp_path, capsys):
    labels = "bad", "good", "NaN", "n/a", "NULL", "label", "NA", "None", "bad", "good"
    content = "text,label\n" + "".join(f"text,{label}\n" for label in labels)
    found = [example.answer for example in examples_of(table(tmp_path, content, "a.csv"))]
    assert list(label_words(found, None, [])) == ["NA", "None", "bad", "good"]
    said = capsys.readouterr().out
    assert "skipped 4 of 10 rows" in said and "each of the labels ['NA', 'None']" in said
    label_words("abcdefgg", None, [])
    assert "give --completion-column" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("end", "expected"), [(":", "q:[ 51"), (": ", "q:[ 51"), (":\n", "q:\n[51"), ("", "q[ 51")]
)
def test_a_label_and_a_completion_follow_a_template_alike(tmp_path, end, expected):
    found, template = table(tmp_path, [{"q": "q", "a": 51}]), "{q}" + end
    assert encoded(found, template=template, completion_column="a") == [expected + "</s>]"]
    encoder = Encoder(tiny.tokenizer(), 200)
    encoder.choices = task.choices_for({"51": "51", "7": "7"}, Settings(template=template), encoder)
    (example,) = examples_of(found, encoder, template=template, label_column="a")
    assert encoder.shown(example, encoder.row(example)) == expected.replace("[", "[[") + "]]"


def test_a_completion_with_a_space_of_its_own_gets_no_second_one(tmp_path):
    found = table(tmp_path, [{"q": "q", "answer": answer} for answer in (" a", "\n  a")])
    assert encoded(found, template="{q}:") == ["q:[ a</s>]", "q:[\n  a</s>]"]


def test_a_list_or_an_object_in_a_template_is_its_json(tmp_path):
    found = table(tmp_path, [{"n": [3, 7, 25], "o": {"é": None}, "answer": "a"}, {"answer": "a"}])
    assert encoded(found, template="{n} {o}=") == ['[3, 7, 25] {"é": null}=[ a</s>]']


def test_a_tokenizer_that_was_lent_the_plain_template_reads_prompts_as_before(tmp_path):
    found = table(tmp_path, [{"prompt": "q", "completion": "a"}])
    assert encoded(found, encoding.PLAIN_CHAT) == encoded(found) == ["q[a</s>]"]


def test_a_huge_cell_is_cut_before_it_is_tokenized(tmp_path):
    found = table(tmp_path, "prompt,completion\n" + "a" * 3_000_000 + "z,b\n", "a.csv")
    assert len(examples_of(found)[0].prompt) < 10_000
    assert encoded(found, longest=8) == ["aaaaaaz[b</s>]"]


def test_long_rows_are_cut_and_counted(tmp_path, capsys):
    pairs = ("0123456789", "a"), ("0123456789", "abcdefghij"), ("0", "abcdefghij"), ("0", "a")
    found = table(tmp_path, [{"prompt": p, "completion": c} for p, c in pairs])
    assert encoded(found, longest=8) == ["3456789[a</s>]", "56789[abcd]", "0[abcdefgh]", "0[a</s>]"]
    assert "cut 3 of 4 rows to --max-length 8" in capsys.readouterr().out


def test_a_data_set_by_name_gives_its_own_words_for_the_labels(tmp_path):
    datasets = pytest.importorskip("datasets")
    kinds = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["sad", "glad"])}
    rows = {"text": list("abc"), "label": [1, 0, -1]}
    datasets.Dataset.from_dict(rows, datasets.Features(kinds)).to_parquet(
        tmp_path / "set/train.parquet"
    )
    job = task.load_task(Settings(str(tiny.folder(tmp_path / "model")), str(tmp_path / "set")))
    assert len(job.training + job.held_out) == 2
    assert {k: tiny.tokenizer().decode(v.ids) for k, v in job.choices.words.items()} == {
        "0": " s",
        "1": " g",
    }


def test_label_words_follow_the_sorted_values():
    rows = ["10", "9.5", "-1"]
    assert label_words(rows, "a, b,c", []) == {"-1": "a", "9.5": "b", "10": "c"}
    with pytest.raises(UsageError, match="has 3 values"):
        label_words(rows, "a,b", [])
    for twin in ("yes", "Yes.", "\uff39es"):
        with pytest.raises(UsageError, match="spell each label in one way"):
            label_words(["Yes", twin], None, [])


def test_no_held_out_prompt_is_trained_on(capsys):
    rows = [Example(f"{'Qq'[i % 2]} {i % 25}" + " " * (i % 3), str(i)) for i in range(100)]
    training, held_out = parted(rows, keys := keys_of([rows])[0], split(keys))
    assert (len(training), len(held_out)) == (92, 8)
    assert not {row.prompt.split()[1] for row in training} & {r.prompt.split()[1] for r in held_out}
    assert without(rows, keys, keys_of([held_out])[0]) == (training, 0)
    assert "skipped 8 training rows" in capsys.readouterr().out
    assert without(rows, keys, keys) == (rows, 100)


def test_chats_with_one_first_prompt_stay_on_one_side_unless_all_have_it():
    rows = [Example(messages=turns(str(i), "a", *more)) for i in range(10) for more in ("", "qb")]
    _, held_out = parted(rows, keys := keys_of([rows])[0], split(keys))
    assert len(held_out) == 2 and held_out[0].messages == held_out[1].messages[:2]
    assert keys_of([[Example(messages=turns("hi", "hi", q, "a")) for q in "xy"]]) == [
        ["hi x", "hi y"]
    ]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
def test_the_loss_is_the_models_own_from_few_logits_at_a_time(kind, monkeypatch):
    monkeypatch.setitem(_LOGITS_AT_ONCE, "cpu", 3 * 259)
    model, sizes = tiny.model(kind).eval(), []
    pairs = [Example("a long prompt " * 9, "yes"), Example("b", "a longer answer")]
    rows = Encoder(tiny.tokenizer(), 200).all(pairs, "data")[1]
    expected = torch.cat(
        [
            F.cross_entropy(model(ids[None]).logits[0], targets, ignore_index=-1, reduction="none")[
                targets >= 0
            ]
            for ids, targets in (row.long() for row in rows)
        ]
    ).mean()
    scorer = Scorer(model)
    model.lm_head.register_forward_hook(lambda _, __, out: sizes.append(out.numel() // 259))
    assert scorer.loss(collate(rows)).item() == pytest.approx(expected.item(), rel=1e-5)
    assert sum(sizes) == 21 and max(sizes) == (21 if kind == "gemma2" else 3)
    for_guided = scorer.loss(collate(rows, 150), for_guided=True)  # padded further, as on a GPU
    assert for_guided.item() == pytest.approx(expected.item(), rel=1e-5)
    assert scorer.evaluate(rows, 1) == pytest.approx({"loss": expected.item()}, rel=1e-5)


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_the_labels_probabilities_sum_to_one_and_one_of_them_is_chosen(kind):
    tokenizer, words = tiny.tokenizer(masked=kind == "bert"), ["card", "card lost", "cat", "dog"]
    choices = Choices(tokenizer, dict(zip(words, words)), " ")
    encoder = Encoder(tokenizer, 200, kind == "bert")
    encoder.choices = choices
    rows = [encoder.row(Example("it is", word)) for word in words]
    scorer = Scorer(tiny.model(kind).eval(), choices)
    chances = [scorer.tokens(collate([row]))[0].sum().neg().exp().item() for row in rows]
    assert sum(chances) == pytest.approx(1, rel=1e-5)
    assert scorer.evaluate(rows, 3)["accuracy"] == 1 / 4


def test_the_loss_for_a_guided_step_has_the_plain_ones_gradient(monkeypatch):
    monkeypatch.setitem(_LOGITS_AT_ONCE, "cpu", 3 * 259)
    model, pairs = tiny.model().eval(), [Example("a", "yes"), Example("b", "a longer answer")]
    batch = collate(Encoder(tiny.tokenizer(), 200).all(pairs, "data")[1])
    losses = [Scorer(model).loss(batch, for_guided) for for_guided in (True, False)]
    torch.testing.assert_close(*(torch.autograd.grad(x, model.model.norm.weight) for x in losses))


def test_a_sample_of_a_batchs_targets_keeps_them_in_their_places():
    pairs = [Example("a", "yes"), Example("b", "a longer answer")]
    batch = collate(Encoder(tiny.tokenizer(), 200).all(pairs, "data")[1])
    fewer = with_fewer_targets(batch, 7, seed=0)
    kept = fewer["targets"] != UNSCORED
    assert kept.flatten().nonzero()[:, 0].tolist() == fewer["places"].tolist() and kept.sum() == 7
    assert torch.equal(fewer["targets"][kept], batch["targets"][kept])


def test_on_a_gpu_lengths_are_rounded_up_to_a_multiple_within_the_models_limit(monkeypatch):
    monkeypatch.setitem(_LENGTH_STEP, "cpu", _LENGTH_STEP["cuda"])
    scorer = Scorer(tiny.model(), longest=200)
    batches = (scorer.collate([torch.ones(2, length)]) for length in (3, 64, 65, 195))
    assert [batch["input_ids"].shape[1] for batch in batches] == [64, 64, 128, 200]
