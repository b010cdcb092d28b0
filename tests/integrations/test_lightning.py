"""Against the real Lightning. Run as a program, it is one rank of two."""

import copy
import os
import sys

import pytest
import torch
from torch import nn

import zogx
from tests.helpers import assert_bits, torchrun

lightning = pytest.importorskip("lightning")
from lightning.pytorch.plugins.environments import LightningEnvironment  # noqa: E402

from zogx.integrations.lightning import ForwardOnly  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
DATA = torch.randn(32, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


class Ordinary(lightning.LightningModule):
    def __init__(self, seed=3):
        super().__init__()
        torch.manual_seed(0)
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)
        self.net, self.seed = nn.Sequential(*layers).double(), seed

    def training_step(self, batch):
        self.log("loss", loss := self.net(batch).square().mean(), on_epoch=True)
        return loss

    def configure_optimizers(self):
        optimizer = zogx.optim.Adam(
            self.parameters(), 0.1, sigma=0.1, num_samples=2, seed=self.seed
        )
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Task(ForwardOnly, Ordinary):
    pass


class Derived(Task):
    def training_step(self, batch, batch_idx):
        assert not torch.is_grad_enabled()
        return {"loss": super().training_step(batch), "index": batch_idx}


def fit(task, batch=8, resume=None, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    quiet |= {"enable_model_summary": False, "accelerator": "cpu", "max_epochs": 2}
    trainer = lightning.Trainer(**quiet | options)
    loader = torch.utils.data.DataLoader(DATA, batch)
    trainer.fit(task, loader, ckpt_path=resume)
    assert all(param.grad is None for param in task.parameters())
    return [param.detach() for param in task.parameters()]


def on(device):
    """Given an environment, Lightning does not start MPI to look for a cluster."""
    return {"accelerator": device.type, "devices": 1, "plugins": [LightningEnvironment()]}


@pytest.mark.parametrize("kind", [Task, Derived])
def test_the_weights_are_a_plain_loops_in_eval_mode(device, kind):
    found, plain = fit(task := kind(), **on(device)), Ordinary().to(device).eval()
    assert task.trainer.strategy.root_device.type == device.type
    (optimizer,), (schedule,) = plain.configure_optimizers()
    for batch in DATA.to(device).split(8) * 2:
        optimizer.step(lambda batch=batch: plain.net(batch).square().mean())
        schedule["scheduler"].step()
    assert_bits(found, list(plain.parameters()))
    assert task.trainer.global_step == 8 and task.trainer.callback_metrics["loss"] > 0
    assert task.net[1].num_batches_tracked == 0 and task.net.training
    assert_bits(list(copy.deepcopy(task).parameters()), found)


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_what_is_logged_is_the_members_mean(micro_batches):
    class Logging(ForwardOnly, lightning.LightningModule):
        def training_step(self, batch):
            self.log("loss", loss := self.x.square().sum(), on_epoch=True)
            self.log_dict({"x": self.x, "above": int(self.x > 1), "number": loss.item()})
            for _ in range(2):
                self.log("sum", loss, on_step=False, on_epoch=True, reduce_fx="sum")
            return loss

        def configure_optimizers(self):
            return zogx.optim.SGD([self.x], 0.0, sigma=0.5, distribution="rademacher")

    task = Logging()
    task.x = nn.Parameter(torch.ones(1))
    fit(task, max_epochs=1, accumulate_grad_batches=micro_batches)
    found = {name: value.item() for name, value in task.trainer.callback_metrics.items()}
    expected = dict.fromkeys(["loss", "loss_step", "loss_epoch", "number"], 1.25)
    assert found == expected | {"x": 1, "above": 0.5, "sum": 4 * 2 * 1.25}


def test_four_micro_batches_are_one_batch():
    torch.testing.assert_close(fit(Task(), 2, accumulate_grad_batches=4), fit(Task()))


def test_a_resume_is_exact(device, tmp_path):
    fit(task := Task(), max_epochs=1, **on(device))
    task.trainer.save_checkpoint(tmp_path / "half.ckpt")
    resumed = fit(Task(seed=9), resume=tmp_path / "half.ckpt", **on(device))
    assert_bits(resumed, fit(Task(), **on(device)))


def test_a_batch_without_a_loss_is_skipped():
    class Skipping(Task):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch) if batch_idx < 2 else None

    assert_bits(fit(Skipping(), max_epochs=1), fit(Task(), max_steps=2))


def test_the_other_package_name_and_a_step_that_writes_to_its_batch():
    other = pytest.importorskip("pytorch_lightning")

    class Writing(ForwardOnly, other.LightningModule):
        configure_optimizers, hooks = Ordinary.configure_optimizers, 0

        def training_step(self, batch):
            return self.net(batch.mul_(2) / 2).square().mean()

        def on_before_optimizer_step(self, optimizer):
            self.hooks += 1

    task = Writing()
    task.net, task.seed = Ordinary().net, 3
    trainer = other.Trainer(accelerator="cpu", max_epochs=2, barebones=True)
    trainer.fit(task, torch.utils.data.DataLoader(DATA, 8))
    assert_bits(list(task.parameters()), fit(Task()))
    assert task.hooks == 8


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="an optimizer_step of your own"):
        fit(type("Own", (Task,), {"optimizer_step": Ordinary.optimizer_step})())
    with pytest.raises(TypeError, match="ForwardOnly has to come first"):
        type("Backwards", (Ordinary, ForwardOnly), {})
    with pytest.raises(ValueError, match="gradient_clip_val is 1"):
        fit(Task(), gradient_clip_val=1)
    task = Task()
    task.configure_optimizers = lambda: torch.optim.AdamW(task.parameters())
    with pytest.raises(TypeError, match="returned AdamW"):
        fit(task)


@pytest.mark.slow
def test_two_ranks_agree_with_each_other_and_with_one_process(tmp_path):
    torchrun(2, "-m", __name__, tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_bits(first, second)
    torch.testing.assert_close(first, fit(Task()))


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    DATA = DATA[rank::2]
    weights = fit(Task(seed=3 + rank), 4, devices=2, strategy="ddp", use_distributed_sampler=False)
    torch.save(weights, f"{sys.argv[1]}/{rank}.pt")
