"""All members see the same buffers, which move once when the step succeeds."""

import pytest
import torch
from torch import nn

import zogx
from tests.helpers import assert_bits, randn, snapshot

each_memory = pytest.mark.parametrize("memory", ["copy", "inference"])


def problem(device, kind=zogx.optim.SGD, **keywords):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device)
    optimizer = kind(model.parameters(), 0.01, sigma=0.1, num_samples=4, **keywords)
    return model, optimizer, randn((8, 4), device=device)


def by_step(model, optimizer, x):
    optimizer.step(lambda: model(x)[0, 0])


def by_member(model, optimizer, x):
    population, losses = optimizer.ask(), []
    for i in population.local:
        with population.member(i), torch.no_grad():
            losses.append(model(x)[0, 0])
    optimizer.tell(torch.stack(losses))


def by_members(model, optimizer, x):
    with optimizer.ask().members(rows=8):
        losses = model(x.repeat(8, 1))[::8, 0]
    optimizer.tell(losses)


each_way = pytest.mark.parametrize("way", [by_step, by_member, by_members])


@each_way
@each_memory
@pytest.mark.parametrize("kind", [zogx.optim.SGD, zogx.optim.PGPE])
def test_each_member_sees_the_same_buffers_and_they_move_once(device, way, memory, kind):
    (model, optimizer, x), seen = problem(device, kind, memory=memory), []
    norm = model[1]
    norm.register_forward_pre_hook(lambda *_: seen.append(snapshot(norm.buffers())))
    for step in (1, 2):
        before = snapshot(norm.buffers())
        way(model, optimizer, x)
        assert_bits(seen, [before] * len(seen))
        assert norm.num_batches_tracked == step and (norm.running_mean != before[0]).all()
        seen.clear()


@each_way
@each_memory
def test_a_failed_step_leaves_the_buffers(device, way, memory):
    model, optimizer, x = problem(device, memory=memory)
    before = snapshot(model.buffers())
    with pytest.raises((ValueError, FloatingPointError, RuntimeError), match="Nothing has changed"):
        way(model, optimizer, x.index_fill(0, x.new_zeros(1).long(), torch.nan))
    assert_bits(list(model.buffers()), before)


def test_a_skipped_step_leaves_the_statistics_finite(device):
    model, optimizer, x = problem(device, nonfinite="skip")
    by_step(model, optimizer, x * torch.nan)
    assert all(buffer.isfinite().all() for buffer in model.buffers())


@each_way
def test_writes_are_refused_where_they_are_forbidden(device, way):
    model, optimizer, x = problem(device)
    optimizer._run.evaluator.forbids_buffer_updates = True
    before = snapshot(model.state_dict().values())
    with pytest.raises(RuntimeError, match=r"'running_mean' of a BatchNorm1d.*model\.eval\(\)"):
        way(model, optimizer, x)
    assert_bits(list(model.state_dict().values()), before)
    model.eval()[1].register_buffer("constant", x.clone())
    model[1].training, model[1].forward = True, lambda x: x  # it could write, but does not
    way(model, optimizer, x)


class Counting(nn.Linear):
    def __init__(self, write, state):
        super().__init__(2, 2)
        self.write = write
        self.register_buffer("state", state)

    def forward(self, x):
        self.state = self.write(self.state)
        return super().forward(x) * 0 + self.state[0]


@pytest.mark.parametrize(
    ("write", "state"),
    [
        (lambda state: state.add_(1), torch.zeros(1)),
        (lambda state: state.add_(1), torch.zeros(300_000)),
        (lambda state: state + 1, torch.zeros(1)),
        (lambda state: torch.ones(1) if state is None else state + 1, None),
        (lambda state: torch.cat([state + 1, state]), torch.zeros(1)),
    ],
)
def test_any_write_in_eval_mode_counts_once(write, state):
    model, x = Counting(write, state if state is None else state.clone()).eval(), torch.ones(1, 2)
    optimizer = zogx.optim.SGD(model.parameters(), 0.1, sigma=0.1, num_samples=2)
    assert [optimizer.step(lambda: model(x).mean()).item() for _ in range(2)] == [1, 2]
    assert optimizer.ask().call(model, x, shared=True, chunk_size=1).unique().tolist() == [3]
    assert model.state[0] == 2


def test_a_write_that_cannot_be_undone_is_an_error():
    model = Counting(lambda state: state.add_(1), torch.zeros(300_000, dtype=torch.int8))
    optimizer = zogx.optim.SGD(model.parameters(), 0.1, sigma=0.1)
    with pytest.raises(RuntimeError, match="too large to be restored"):
        optimizer.step(lambda: model(torch.ones(1, 2)).mean())


def test_a_change_between_the_members_and_tell_stays(device):
    model, optimizer, x = problem(device)
    model[1].register_buffer("constant", x.clone())
    with optimizer.ask().member(0):
        model(x)
    model[1].constant.zero_()
    optimizer.tell(torch.arange(8.0))
    assert not model[1].constant.any() and model[1].num_batches_tracked == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [torch.jit.script, lambda m: torch.compile(m, backend="eager")])
def test_compiled_and_scripted_models_move_their_buffers_once(device, wrap):
    model, optimizer, x = problem(device)
    by_step(wrap(model), optimizer, x)
    assert model[1].num_batches_tracked == 1


@pytest.mark.parametrize("whole_closure", [False, True])
def test_looking_for_modules_compiles_once_more_at_most(device, whole_closure):
    (model, optimizer, x), graphs = problem(device), []
    torch.compiler.reset()
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    run = torch.compile((lambda x: model(x)) if whole_closure else model, **options)
    for _ in range(3):
        by_step(run, optimizer, x)
    assert 1 <= len(graphs) <= 2
