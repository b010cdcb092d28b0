"""Every code block of the manual runs. A tutorial's commands run in full, and a guide's briefly."""

import contextlib
import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from tests import tiny
from tests.helpers import PAGES, ROOT, python, torchrun
from zogx.cli import main

SPECIFICATIONS = "architecture.md", "replay.md", "stream.md"  # their text blocks are no code
BRIEFLY = {
    "control": ["--steps", "2000"],
    "finetune": ["--steps", "2", "--model", "tiny"],
    "bench.results": ["--scale", "0.05"],
    "tests/gpu_check.py": ["--device", "cpu", "--stages", "build"],
}


def blocks(page):
    """Returns each block's language and code, without Sphinx's directives."""
    found = re.findall(r"^```(\S*)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in found if not language.startswith("{")]


def case(page):
    marks = [pytest.mark.slow] * ("sh" in dict(blocks(page)) or page.name == "jax.md")
    marks += [pytest.mark.download] * (page.name == "tutorial-language.md")
    return pytest.param(page, id=page.name, marks=marks)


def write_users_files():
    """The model and the data that the guides' commands name."""
    tiny.folder("tiny", chat=True)
    for name in ("reviews.csv", "test.csv", "new.csv"):
        Path(name).write_text("text,label\n" + "".join(f"film {i},{i % 2}\n" for i in range(20)))
    sums = [(f"{i} + 1 =", str(i + 1)) for i in range(20)]
    Path("sums.tsv").write_text("\n".join(map("\t".join, [("problem", "solution"), *sums])))
    rows = {
        "sums.jsonl": [{"prompt": prompt, "answer": answer} for prompt, answer in sums],
        "chats.jsonl": [
            {"messages": [{"role": r, "content": c} for r, c in zip(("user", "assistant"), pair)]}
            for pair in sums
        ],
    }
    for name, own in rows.items():
        Path(name).write_text("\n".join(map(json.dumps, own)))


def run_command(words, is_brief):
    program, *arguments = words
    if is_brief and "--play" not in words:
        arguments += [flag for word in words for flag in BRIEFLY.get(word, ())]
    if ">" in words:
        with open(words[-1], "w") as file, contextlib.redirect_stdout(file):
            run_command(words[:-2], is_brief)
    elif program == "zogx":
        assert main(arguments) == 0
    elif program == "torchrun":
        assert arguments[:2] == ["--standalone", "--nproc-per-node"]
        torchrun(*arguments[2:], cwd=Path.cwd())
    elif program == "python":
        python(*arguments, "--out", Path.cwd() / "results")
    elif program == "pip":  # tests/release.py installs for real
        result = python("-m", "pip", *arguments, "--dry-run", "--no-build-isolation", "--no-index")
        assert "does not provide" not in result.stderr
    else:  # CI runs these two itself
        assert program == "make" and f"\nmake {arguments[0]}\n" in (ROOT / ".ci/run").read_text()
        subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)


@pytest.mark.parametrize("page", [case(p) for p in PAGES if {"python", "sh"} & {*dict(blocks(p))}])
def test_a_pages_code_runs(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    is_brief, names = not page.name.startswith("tutorial"), {}
    if is_brief and "sh" in dict(blocks(page)):
        write_users_files()
    if "init_process_group" in page.read_text():
        request.getfixturevalue("one_rank")
    for language, code in blocks(page):
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
        elif language == "sh":
            for line in filter(None, code.replace("\\\n", "").splitlines()):
                run_command(shlex.split(line, comments=True), is_brief)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_is_left_out(page):
    """cli/test_finetune_released.py runs the changelog's."""
    others = {"CHANGELOG.md": ["py"]} | {name: ["text"] for name in SPECIFICATIONS}
    assert {*dict(blocks(page))} <= {"python", "sh", *others.get(page.name, ())}
    assert page.read_text().count("```") == 2 * (len(blocks(page)) + page.read_text().count("```{"))
