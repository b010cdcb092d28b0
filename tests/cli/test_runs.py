"""What the commands share."""

import sys

import pytest

from tests.helpers import python
from zogx.cli import runs


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name in ("users_score", "score", "score_helper"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("as_script", [False, True])
def test_a_users_file_imports_those_beside_it(folder, as_script):
    (folder / "score.py").write_text("import sys, score_helper\npath = sys.path")
    (folder / "score_helper.py").write_text("")
    expected = [str(folder), *sys.path] if as_script else [*sys.path, str(folder)]
    assert runs.run_file(str(folder / "score.py"), as_script).path == expected


@pytest.mark.parametrize(
    ("file", "source", "message"),
    [
        ("other.py", "", "there is no file"),
        ("score.py", "", "defines no 'f'"),
        ("score.py", "\n1 / 0", "score.py, line 2: ZeroDivisionError"),
    ],
)
def test_a_file_that_does_not_load_is_a_usage_error(folder, file, source, message):
    (folder / "score.py").write_text(source)
    with pytest.raises(runs.UsageError, match=message):
        runs.defined_in(runs.run_file(str(folder / file)), file, "f")


def test_help_needs_no_transformers_and_a_command_names_its_extra():
    code = "import sys; sys.modules['transformers'] = None; from zogx.cli import main"
    result = python("-c", f"{code}; main(['finetune']); main(['--help'])")
    assert "pip install 'zogx[finetune]'" in result.stderr and "predict" in result.stdout
