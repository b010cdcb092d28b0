"""Of files for KTO and DPO, only the preferred answers are learnt."""

import csv
import io
import json
import shutil

import pytest

from tests import tiny
from tests.language.common import encoded, finetune, metrics, table, turns, write, zogx
from zogx.cli.runs import UsageError

ASKED, WHOLE = turns("q", "early", "r"), turns("q", "early", "r", "good")
BAD = turns("q", "early", "r", "bad")
SHORT = "<s>user\nq</s>\n<s>assistant\n[good</s>]"
LONG = "<s>user\nq</s>\n<s>assistant\nearly</s>\n<s>user\nr</s>\n<s>assistant\n[good</s>]"


def share_gpt(messages):
    names = {"user": "human", "assistant": "gpt"}
    return [{"from": names[one["role"]], "value": one["content"]} for one in messages]


def as_csv(rows):
    csv.writer(file := io.StringIO()).writerows(
        [rows[0], *([v if isinstance(v, str) else json.dumps(v) for v in r.values()] for r in rows)]
    )
    return file.getvalue()


@pytest.fixture(params=["a.jsonl", "a.csv"])
def read(request, tmp_path):
    name = request.param
    return lambda *rows: table(tmp_path, as_csv(rows) if name == "a.csv" else list(rows), name)


@pytest.mark.parametrize("options", [{}, {"completion_column": "chosen"}])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": ASKED, "chosen": "good"}, LONG),
        ({"messages": ASKED, "chosen": WHOLE[-1], "rejected": BAD[-1]}, LONG),
        ({"conversations": share_gpt(ASKED), "chosen": share_gpt(WHOLE)[-1], "rejected": ""}, LONG),
        ({"prompt": ASKED, "chosen": WHOLE[-1:], "rejected": BAD[-1:]}, LONG),
        ({"prompt": "q", "chosen": WHOLE, "rejected": BAD, "messages": WHOLE}, LONG),
        ({"prompt": "q", "chosen": WHOLE, "rejected": BAD}, LONG),
        ({"question": "q", "chosen": "good", "rejected": "bad", "answer": "other"}, SHORT),
    ],
)
def test_chosen_is_the_answer(read, row, expected, options):
    assert encoded(read(row), True, **options) == [expected]


def test_chosen_may_hold_the_only_prompt(read):
    assert encoded(read({"chosen": WHOLE, "rejected": BAD}), True) == [LONG]


def test_a_chat_that_is_answered_twice_is_not_learnt(read):
    with pytest.raises(UsageError, match="an answer both in 'chosen' and at the end of 'messages'"):
        encoded(read({"messages": BAD, "chosen": "good", "rejected": "bad"}))


def test_an_answer_in_json_stays_text(read):
    answer = json.dumps({"role": "cook", "content": "soup"})
    assert encoded(read({"prompt": "q", "completion": answer})) == [f"q[{answer}</s>]"]


@pytest.mark.parametrize(
    "shape",
    [
        lambda answer: {"messages": turns("q", answer)},
        lambda answer: {"prompt": "q", "completion": answer},
        lambda answer: {"prompt": turns("q"), "completion": turns("q", answer)[1:]},
    ],
)
def test_answers_that_are_marked_false_are_skipped_and_counted(read, capsys, shape):
    def found(*labels):
        return read(*({**shape(a), "label": label} for a, label in zip(("bad", "good"), labels)))

    assert encoded(found(False, True), True) == encoded(found("FALSE", "TRUE"), True) == [SHORT]
    assert "1 of 2 rows: 1 with an answer that 'label' marks as false" in capsys.readouterr().out
    assert encoded(found("", True), True) == [SHORT]
    assert len(encoded(found("sport", "news"), True)) == 2
    for labels in ((0, 1), (0.0, 1.0), (-1, 1), ("no", "yes"), ("bad", "good"), ("false", "ture")):
        with pytest.raises(UsageError, match=r"in 'label'.* write only true and false"):
            encoded(found(*labels), True)


def test_a_model_of_preferences_is_asked_and_scored_as_it_was_trained(tmp_path, capsys):
    def use(command, rows):
        capsys.readouterr()
        data = write(tmp_path / "new.jsonl", rows)
        assert zogx(command, tmp_path / "run", "--data", data, "--max-new-tokens", 4) == 0
        return list(map(json.loads, capsys.readouterr().out.splitlines()))

    rows = [{"prompt": q, "chosen": turns(q, "a"), "rejected": turns(q, "b")} for q in "uvwxyz"]
    data = "--data", write(tmp_path / "a.jsonl", rows[:3])
    data += "--eval-data", write(tmp_path / "b.jsonl", rows[3:])
    assert finetune(tiny.folder(tmp_path / "base"), tmp_path / "run", *data, "--steps", 1) == 0
    loss = metrics(tmp_path / "run")["after"]["loss"]
    assert use("evaluate", rows[3:])[0]["loss"] == pytest.approx(loss)
    as_chats = use("predict", [{"prompt": turns(q)} for q in "uvw"])
    assert use("predict", [{"prompt": q, "label": False} for q in "uvw"]) == as_chats
    rows = [{"messages": turns(q), "chosen": "a", "rejected": "b"} for q in "uvwxyz"]
    shutil.rmtree(tmp_path / "run")
    data = "--data", write(tmp_path / "a.jsonl", rows), "--steps", 1
    assert finetune(tmp_path / "base", tmp_path / "run", *data) == 0
    assert use("predict", [{"prompt": "u"}]) == use("predict", [{"messages": turns("u")}])


def test_verdicts_hold_for_an_answer_in_any_column(read):
    rows = [{"prompt": "q", "reply": a, "label": a == "good"} for a in ("bad", "good")]
    assert encoded(read(*rows), True, completion_column="reply") == [SHORT]


def test_an_instruction_keeps_its_input_beside_a_chosen_message(read):
    row = {"instruction": "q", "input": "more", "chosen": WHOLE[-1:], "rejected": BAD[-1:]}
    assert encoded(read(row), True) == [SHORT.replace("q<", "q\n\nmore<")]


def test_flags_named_chosen_are_no_answers(read):
    row = {"question": "q", "answer": "good", "chosen": True, "rejected": False}
    assert encoded(read(row), True) == [SHORT]


def test_a_prompt_that_looks_like_one_message_stays_text(read):
    prompt = json.dumps({"from": "alice", "value": 5})
    assert encoded(read({"prompt": prompt, "completion": "a"})) == [f"{prompt}[a</s>]"]
