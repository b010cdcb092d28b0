"""`zogx evaluate` and `zogx predict`."""

import itertools
import json
import shutil

import pytest
import torch
from sklearn.metrics import f1_score

from tests import tiny
from tests.helpers import ROOT
from tests.language.common import assert_one_line, finetune, metrics, turns, write, zogx
from tests.tiny import transformers
from zogx.language import examples
from zogx.language.inference import Writer
from zogx.language.losses import mean_of

WORDS = {"0": "ab", "1": "ac", "2": "b"}
LABELLED = [{"Body": f"{i}{'xyz'[i % 3] * 3}", "y": i % 3} for i in range(90)]
OPTIONS = "--text-column", "body", "--label-column", "y", "--template", "{text} is", "--labels"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.folder(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def sorter(base, tmp_path_factory):
    """It is trained too briefly to be always right, and its data is gone."""
    data = write((folder := tmp_path_factory.mktemp("sorter")) / "data.jsonl", LABELLED)
    assert finetune(base, folder / "run", "--data", data, *OPTIONS, "ab,ac,b", "--steps", 3) == 0
    data.unlink()
    return folder / "run"


@pytest.fixture
def use(tmp_path, capsys):
    def run(command, folder, rows, *more):
        capsys.readouterr()
        assert zogx(command, folder, "--data", write(tmp_path / "new.jsonl", rows), *more) == 0
        lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
        return lines[0] if command == "evaluate" else [line["prediction"] for line in lines]

    return run


def by_hand(folder, rows):
    """Returns each row's label, and the loss of the true ones, from transformers alone."""
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(folder), tiny.tokenizer()
    labels, losses = [], []
    for row in rows:
        logits = model(torch.tensor([tokenizer.encode(row["Body"] + " is a")])).logits[0]
        first, second = (
            logits[at, tokenizer.encode(w)].log_softmax(0) for at, w in ((-2, "ab"), (-1, "bc"))
        )
        labels.append("2" if first.argmax() else str(second.argmax().item()))
        losses += [first[1]] if row["y"] == 2 else [first[0], second[row["y"]]]
    return labels, -torch.stack(losses).mean().item()


def test_labels_are_what_the_model_chooses_and_need_no_label_column(sorter, use, tmp_path):
    expected, loss = by_hand(sorter / "model", LABELLED)
    assert len(set(expected)) > 1
    assert use("predict", sorter, [{"Body": row["Body"]} for row in LABELLED]) == expected
    truths = [str(row["y"]) for row in LABELLED]
    accuracy = sum(map(str.__eq__, truths, expected)) / 90
    wanted = {"rows": 90, "loss": loss, "accuracy": accuracy}
    wanted["macro_f1"] = f1_score(truths, expected, average="macro")
    copy = shutil.copytree(sorter / "model", tmp_path / "elsewhere")
    assert use("evaluate", copy, LABELLED) == pytest.approx(wanted, rel=1e-5) and accuracy < 1
    card = json.loads((copy / "zogx.json").read_text())
    assert (card["labels"], card["settings"]["template"]) == (WORDS, "{text} is")


def test_a_row_that_cannot_be_read_keeps_its_line(sorter, use):
    rows = [LABELLED[0], {"Body": ""}, {"Body": "a" * 5000, "y": None}]
    assert [found is None for found in use("predict", sorter, rows, "--batch", 2)] == [
        False,
        True,
        False,
    ]


def test_prompts_that_are_cut_are_counted(base, sorter, tmp_path, capsys):
    data = write(tmp_path / "a.jsonl", [{"prompt": str(i), "completion": "a"} for i in range(20)])
    assert finetune(base, tmp_path / "writer", "--data", data, "--steps", 1) == 0
    for folder, column in ((sorter, "Body"), (tmp_path / "writer", "prompt")):
        data = write(tmp_path / "new.jsonl", [{column: "a" * count} for count in (9, 300, 200)])
        assert zogx("predict", folder, "--data", data, "--max-new-tokens", 2) == 0
        assert "1 of 3 prompts are too long" in capsys.readouterr().err


def test_an_empty_cell_and_one_like_the_header_keep_their_lines(sorter, tmp_path, capsys):
    assert (
        zogx("predict", sorter, "--data", write(tmp_path / "a.csv", 'Body\na\n""\nbody\nb\n')) == 0
    )
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    assert [line["prediction"] is None for line in lines] == [False, True, False, False]


def test_a_row_that_is_all_empty_keeps_its_line(sorter, use, tmp_path, capsys):
    expected = use("predict", sorter, [{"Body": text} for text in ("1xxx", "", "2yyy", "3zzz")])
    data = write(tmp_path / "a.csv", "Body,id\n1xxx,1\n,\n2yyy,3\n3zzz,4\n")
    assert zogx("predict", sorter, "--data", data) == 0
    found = [json.loads(line)["prediction"] for line in capsys.readouterr().out.splitlines()]
    assert found == expected and [one is None for one in found] == [False, True, False, False]


@pytest.mark.parametrize(
    ("command", "rows", "words"),
    [
        ("evaluate", [{"Body": "a"}], "none is 'y'"),
        ("evaluate", [{"Body": "a", "y": 7}], "row 1 has the label '7'"),
        ("predict", [{"other": "a"}], "none is 'Body'"),
    ],
)
def test_a_file_that_does_not_fit_is_one_line(sorter, tmp_path, capsys, command, rows, words):
    status = zogx(command, sorter, "--data", write(tmp_path / "new.jsonl", rows))
    assert_one_line(status, capsys, words)


def test_a_folder_without_a_whole_model_is_one_line(sorter, tmp_path, capsys):
    data = write(tmp_path / "new.jsonl", LABELLED)
    assert_one_line(zogx("predict", tmp_path, "--data", data), capsys, "there is no run")
    weights = shutil.copytree(sorter, tmp_path / "run") / "model/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    assert_one_line(
        zogx("predict", tmp_path / "run", "--data", data), capsys, weights, "is damaged"
    )


@pytest.mark.parametrize("kind", ["columns", "chats", "lora"])
def test_completions_are_written_and_matched(tmp_path, use, kind):
    def row(i, answer):
        return (
            {"messages": turns(str(i), answer)}
            if kind == "chats"
            else {"problem": f"{i}:", "solution": answer}
        )

    model, rows = (
        tiny.folder(tmp_path / "base", chat=kind == "chats"),
        [row(i, "aaaaaa") for i in range(10, 60)],
    )
    options = ("--template", "{problem}", "--completion-column", "solution") * (kind != "chats")
    options += ("--lora", 8) * (kind == "lora")
    data = write(tmp_path / "data.jsonl", rows)
    assert finetune(model, tmp_path / "run", "--data", data, *options, "--steps", 20) == 0
    import peft

    reader = peft.AutoPeftModelForCausalLM if kind == "lora" else transformers.AutoModelForCausalLM
    tuned, tokenizer, expected = (
        reader.from_pretrained(tmp_path / "run/model"),
        tiny.tokenizer(),
        [],
    )
    for i in (7, 777, 78, 79):
        ids = tokenizer.encode(f"<s>user\n{i}</s>\n<s>assistant\n" if kind == "chats" else f"{i}:")
        tokens = tuned.generate(torch.tensor([ids]), max_new_tokens=5)[0, len(ids) :]
        expected.append(tokenizer.decode(tokens, skip_special_tokens=True))
    new = list(map(row, (7, 777, 78, 79), [*expected[:3], "other"]))
    assert use("predict", tmp_path / "run", new, "--max-new-tokens", 5) == expected
    bare = {"messages": turns("7")} if kind == "chats" else {"problem": "7:"}
    assert use("predict", tmp_path / "run", [bare], "--max-new-tokens", 1) == ["a"]
    if kind == "chats":
        prompts = [{"prompt": str(i)} for i in (7, 777, 78, 79)]
        assert use("predict", tmp_path / "run", prompts, "--max-new-tokens", 5) == expected
    assert use("evaluate", tmp_path / "run", new, "--max-new-tokens", 5)["exact_match"] == 0.75


def test_a_masked_model_and_the_held_out_rows_give_the_runs_own_figures(tmp_path, use):
    model, held_out = (
        tiny.folder(tmp_path / "base", "bert"),
        write(tmp_path / "b.jsonl", LABELLED[:30]),
    )
    data = "--data", write(tmp_path / "a.jsonl", LABELLED[30:]), "--eval-data", held_out
    assert finetune(model, tmp_path / "run", *data, *OPTIONS, "ab,ac,b", "--steps", 3) == 0
    found, expected = (
        use("evaluate", tmp_path / "run", LABELLED[:30]),
        metrics(tmp_path / "run")["after"],
    )
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_a_run_of_release_0_2_is_used_as_it_is(tmp_path, monkeypatch, use):
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(ROOT / "tests/fixtures/0.2.0/finetune/stopped", tmp_path / "run")
    before = sorted(run.rglob("*"))
    rows = [{"prompt": "2 times 2 is", "completion": " 4"}]
    model, tokenizer = (
        kind.from_pretrained(run / "model")
        for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    prompt = tokenizer.encode(rows[0]["prompt"])
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=False)[
        0, len(prompt) :
    ]
    found = use("predict", run, [{"prompt": rows[0]["prompt"]}], "--max-new-tokens", 3)
    assert found == [tokenizer.decode(tokens, skip_special_tokens=True).strip()]
    assert use("evaluate", run, rows)["loss"] > 0 and sorted(run.rglob("*")) == before


def test_labels_of_release_0_2_come_from_its_data_or_its_words(sorter, tmp_path, use, capsys):
    run = shutil.copytree(sorter, tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    for path in itertools.chain(run.glob("*/checksums.json"), run.glob("*/zogx.json")):
        path.unlink()
    del record["task"], record["base"], record["space"]
    expected = use("predict", sorter, LABELLED)

    def as_of_0_2(**settings):
        old = {**record, "format": 1, "settings": {**record["settings"], **settings}}
        (run / "run.json").write_text(json.dumps(old))
        return run

    data = str(write(tmp_path / "data.jsonl", LABELLED))
    assert use("predict", as_of_0_2(data=data), LABELLED[:1]) == expected[:1]
    unlabelled = [{"Body": row["Body"]} for row in LABELLED]
    assert use("predict", as_of_0_2(), unlabelled) == [WORDS[value] for value in expected]
    assert use("evaluate", as_of_0_2(), LABELLED) == use("evaluate", sorter, LABELLED)
    status = zogx("predict", as_of_0_2(labels=None), "--data", data)
    assert_one_line(status, capsys, "did not record this run's labels")


def test_the_runs_figures_and_their_errors_are_those_of_the_test_rows(base, tmp_path, use):
    held_out = [{"Body": f"{i}!{'xyz'[i % 3] * 3}", "y": i % 3} for i in range(50)]
    files = write(tmp_path / "data.jsonl", LABELLED), write(tmp_path / "held.jsonl", held_out)
    options = "--data", files[0], "--eval-data", files[1], *OPTIONS, "ab,ac,b", "--steps", 5
    assert finetune(base, tmp_path / "run", *options) == 0
    choosing = examples.for_choosing([f"{row['Body']} is" for row in held_out])
    rows = [row for row in held_out if f"{row['Body']} is" not in choosing]
    found, expected = metrics(tmp_path / "run"), use("evaluate", tmp_path / "run", rows)
    assert found["test_rows"] == len(rows) == 25
    after, share = found["after"], expected["accuracy"]
    assert (after["loss"], after["accuracy"]) == pytest.approx((expected["loss"], share), rel=1e-5)
    assert after["accuracy_error"] == pytest.approx((share * (1 - share) / 24) ** 0.5)
    assert after["loss_error"] > 0 and set(found["before"]) == set(after)


def test_the_error_of_a_mean_over_tokens_is_its_spread_over_samples_of_rows():
    generator = torch.Generator().manual_seed(0)
    counts = torch.randint(1, 20, (400, 200), generator=generator).double()
    totals = counts * (counts / 10 + torch.randn(400, 200, generator=generator))
    found = [mean_of("loss", *rows, True) for rows in zip(totals, counts)]
    means, errors = torch.tensor([list(figures.values()) for figures in found]).T
    assert errors.mean().item() == pytest.approx(means.std().item(), rel=4 / (2 * 400) ** 0.5)


@pytest.mark.parametrize("are_control_tokens", [False, True])
def test_a_thinking_models_prediction_has_no_thoughts(
    tmp_path, use, monkeypatch, are_control_tokens
):
    model, tokenizer = tiny.model(layers=1), tiny.tokenizer("{# </think> #}" + tiny.CHAT)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=are_control_tokens)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "base")
    rows = [{"messages": turns(text, "yes")} for text in "abc"]
    options = "--data", write(tmp_path / "data.jsonl", rows), "--steps", 1, "--lr", 1e-6
    assert finetune(tmp_path / "base", tmp_path / "run", *options) == 0
    written = ["<think>hm</think>\n\nyes</s>", "yes</s>", "<think>hm, or"]
    monkeypatch.setattr(Writer, "tokens", lambda *_: list(map(tokenizer.encode, written)))
    assert use("predict", tmp_path / "run", rows) == ["yes", "yes", None]
