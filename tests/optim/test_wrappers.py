"""Other libraries' wrappers and tensors, against the real ones."""

import copy
import gc

import pytest
import torch
from torch import nn

import zogx
from tests.helpers import assert_bits, snapshot
from tests.optim.common import dropout_model, train
from zogx.optim import SGD, SNES, Adam, ZeroOrder

each_optimizer = pytest.mark.parametrize(
    "make",
    [
        lambda params: Adam(params, 0.1, sigma=0.1, seed=1),
        lambda params: SNES(params, sigma=0.1, seed=1),
        lambda params: ZeroOrder(torch.optim.Adam(params, 0.1), sigma=0.1, seed=1),
    ],
)


@each_optimizer
def test_a_wrapper_that_copies_the_attributes_shares_the_run(make):
    results = []
    for wrapped in (False, True):
        model, closure = dropout_model("cpu")
        outer = inner = make(model.parameters())
        if wrapped:
            outer = object.__new__(type(inner))
            vars(outer).update(vars(inner))
        for optimizer in (outer, inner, outer):
            inner.load_state_dict(copy.deepcopy(inner.state_dict()))
            train(optimizer, range(2))
            optimizer.step(closure)
        assert outer.stats is inner.stats and inner.state_dict()["zogx"]["step"] == 9
        results.append(list(model.parameters()))
    assert_bits(*results)


@each_optimizer
def test_fabric_gives_the_bits_of_the_unwrapped_run(make):
    from lightning.fabric import Fabric

    results = []
    for wrapped in (False, True):
        model, closure = dropout_model("cpu")
        optimizer = make(model.parameters())
        if wrapped:
            _, optimizer = Fabric(accelerator="cpu").setup(model, optimizer)
        train(optimizer, range(3))
        means = [optimizer.step(closure) for _ in range(2)]
        optimizer.add_param_group({"params": [extra := nn.Parameter(torch.ones(2))]})
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        train(optimizer, range(3))
        assert optimizer.state_dict()["zogx"]["step"] == 8
        results.append([*model.parameters(), extra, *means])
    assert_bits(*results)


def test_with_accelerate_the_closure_takes_the_micro_batches():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(True)  # an earlier test may have left it on a GPU
    results, batches = [], torch.randn(4, 8, 4)
    for wrapped in (False, True):
        model, _ = dropout_model("cpu")
        optimizer = Adam(model.parameters(), 0.1, sigma=0.1, seed=1)
        if wrapped:
            accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
            model, prepared = accelerator.prepare(model, optimizer)
            with pytest.raises(RuntimeError, match="drop their batches"):
                prepared.step(lambda: 0.0)
            optimizer = prepared.optimizer
        for _ in range(3):
            optimizer.step(lambda model=model: sum(model(x).square().mean() for x in batches) / 4)
        results.append(list(model.parameters()))
    assert_bits(*results)


def test_lightnings_backward_in_the_closure_warns_once():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return SGD(self.parameters(), 0.1, sigma=0.1)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with pytest.warns(RuntimeWarning, match="automatic_optimization = False") as caught:
        lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(Task(), torch.ones(3, 2))
    assert sum("backward" in str(warning.message) for warning in caught) == 1


@pytest.mark.filterwarnings("error")
def test_gradients_from_before_the_step_are_no_reason_to_warn():
    model, closure = dropout_model("cpu")
    closure().backward()
    assert SGD(model.parameters(), 0.1, sigma=0.1).step(closure).isfinite()


def two_layers():
    return nn.Sequential(nn.Linear(32, 32, bias=False), nn.Linear(32, 2))


def by_quanto(model):
    from optimum import quanto

    quanto.quantize(model, weights=quanto.qint8, include="0")
    quanto.freeze(model)


def by_torchao(model):
    from torchao import quantization

    quantization.quantize_(model[:1], quantization.Int8WeightOnlyConfig())


def by_offloading(model):
    import accelerate

    accelerate.cpu_offload(model[0], "cpu")


def test_quantised_weights_cannot_be_trained_or_written():
    by_quanto(model := two_layers())
    with pytest.raises(TypeError, match=r"tensor 0 .* WeightQBytesTensor.*LoRA"):
        SGD(model.parameters(), 0.1, sigma=0.1)
    weight = model[0].weight.requires_grad_(False)
    optimizer = SGD(model.parameters(), 0.1, sigma=0.1)
    weight.requires_grad_()
    with pytest.raises(TypeError, match="LoRA"):
        optimizer.ask()
    with pytest.raises(TypeError, match="quantised values cannot be written"):
        zogx.perturb(weight, 1, 0.1, out=weight)
    with pytest.raises(TypeError, match="quantised values cannot be written"):
        zogx.accumulate(weight, 1, [0.1])


@pytest.mark.parametrize("change", [by_quanto, by_torchao, by_offloading])
def test_a_frozen_base_that_is_not_plain_stacks_and_logs(change, tmp_path):
    change(model := two_layers())
    base, x = model[0].weight.requires_grad_(False), torch.randn(4, 32)
    initial = snapshot(model[1].parameters())
    optimizer = SGD(model.parameters(), 0.1, sigma=0.1, log=tmp_path / "log")
    assert optimizer.ask().stack()[0].shape == (2, 32, 32)
    for _ in range(2):
        optimizer.step(lambda: model(x).square().mean())
    optimizer.state_dict()
    assert not torch.equal(initial[0], model[1].weight)
    assert zogx.replay([base, *initial], tmp_path / "log") == 2
    assert_bits(initial, list(model[1].parameters()))


@pytest.mark.parametrize("drops_other", [False, True])  # whose hooks are as many as the new ones
def test_offloading_after_the_optimizer_was_made_is_an_error(drops_other):
    model, other, x = two_layers(), two_layers(), torch.randn(4, 32)
    optimizer = SGD(model.parameters(), 0.1, sigma=0.1)
    by_offloading(other)
    gc.collect()
    optimizer.step(lambda other=other: (model(x) - other(x)).square().mean())
    if drops_other:
        del other
        gc.collect()
    by_offloading(model)
    with pytest.raises(RuntimeError, match="offloaded after this optimizer was made"):
        optimizer.step(lambda: model(x).square().mean())
