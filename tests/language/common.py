"""What the tests of `zogx finetune`, `evaluate` and `predict` share."""

import json

from tests import tiny
from zogx.cli import main
from zogx.language import examples, tables, task
from zogx.language.encoding import Encoder
from zogx.language.settings import Settings


def write(path, content):
    """Takes rows, text or bytes."""
    if isinstance(content, list):
        content = "\n".join(map(json.dumps, content))
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def table(folder, content, name="data.jsonl", **keywords):
    return tables.read(str(write(folder / name, content)), **keywords)


def examples_of(found, encoder=None, **options):
    settings, encoder = Settings(**options), encoder or Encoder(tiny.tokenizer(), 200)
    columns = examples.layout_of(found, settings, examples.task_of(found, settings))
    return task.converter_for(found, columns, encoder).all()


def encoded(found, chat=False, longest=200, **options):
    """Each row as text, with what is learnt in brackets. `chat` may be a template."""
    encoder = Encoder(tiny.tokenizer(chat), longest)
    pairs = zip(*encoder.all(examples_of(found, encoder, **options), "data"))
    return [encoder.shown(*pair).replace("[[", "[").replace("]]", "]") for pair in pairs]


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def zogx(command, *arguments):
    return main([command, "--device", "cpu", *map(str, arguments)])


def finetune(model, out, *arguments):
    return zogx("finetune", "--model", model, "--out", out, *arguments)


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def assert_one_line(status, capsys, *words):
    said = capsys.readouterr().err
    error = said[said.rindex("\nzogx") + 1 :] if "\nzogx" in said else said  # after any progress
    assert status != 0 and error.startswith("zogx") and error.count("\n") == 1
    assert all(str(word) in error for word in words), error
