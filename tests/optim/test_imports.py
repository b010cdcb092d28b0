"""Torch's compiler and sympy take over a second to import, and training needs neither."""

from tests.helpers import python

REFUSING = """
import sys

class Refusing:
    def find_spec(self, name, *_):
        assert name not in ("torch._dynamo", "sympy"), f"{name} is imported"

sys.meta_path.insert(0, Refusing())
"""
MODEL = """
import torch, zogx
from torch import nn

model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)), torch.ones(8, 3)
"""
TRAINING = """
def train(optimizer):
    optimizer.zero_grad()
    optimizer.step(lambda: model(x).square().mean())
    optimizer.load_state_dict(optimizer.state_dict())

for name in ("SGD", "Adam", "PGPE", "SNES", "SepCMA", "CMA", "LMMA"):
    rate = {"lr": 0.1} if name in ("SGD", "Adam", "PGPE") else {}
    optimizer = getattr(zogx.optim, name)(model.parameters(), sigma=0.1, num_samples=4, **rate)
    train(optimizer)
    population = optimizer.ask()
    rows = x[:1].expand(len(population), 3)
    population.verify(model, rows)
    population.stack()
    with population.members():
        losses = model(rows).square().mean(1)
    optimizer.tell(losses)

train(zogx.optim.Guided(model, 0.01, layers=[model[0]], head=model[1]))

alias = model[0].weight.detach()  # with it, a dispatch mode checks every operator
train(zogx.optim.SGD(model.parameters(), 0.1, sigma=0.1, memory="inference"))
"""
COMPILING = """
optimizer = zogx.optim.SGD(model.parameters(), 0.1, sigma=0.5, num_samples=4, memory="inference")
with optimizer.ask().members():
    torch.testing.assert_close(torch.compile(model, backend="aot_eager")(x), members := model(x))
assert not torch.allclose(members, model(x))
assert torch.compile(lambda x: x * torch.compiler.is_compiling(), backend="eager")(x).all()
"""


def test_training_imports_neither_the_compiler_nor_sympy():
    python("-c", REFUSING + MODEL + TRAINING)


def test_a_compiler_that_is_first_imported_inside_a_block_is_off_only_there():
    python("-c", MODEL + COMPILING)
