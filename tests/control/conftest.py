import pytest

from zogx.control.kernel import program


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
    return calls


@pytest.fixture
def compilations(monkeypatch):
    return counted(monkeypatch, program.Program, "compile")


@pytest.fixture
def launches(monkeypatch):
    return counted(monkeypatch, program.Program, "launch")
