"""Runs Lightning's `Trainer` with no backward pass. It needs the `lightning` extra."""

from __future__ import annotations

import collections
import copy
import functools
import importlib
import inspect
import numbers
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zogx.guards import in_eval_mode
from zogx.optim import Optimizer, Population
from zogx.population import losses_of

try:
    importlib.import_module(
        "pytorch_lightning" if "pytorch_lightning" in sys.modules else "lightning"
    )
except ImportError as error:
    raise ImportError(f"this needs lightning ({error}): pip install 'zogx[lightning]'") from None

__all__ = ["ForwardOnly"]


def _package_of(cls: type) -> Any:
    """Returns which of Lightning's two packages a module class derives from, if any."""
    packages = filter(None, map(sys.modules.get, ("lightning.pytorch", "pytorch_lightning")))
    return next((p for p in packages if issubclass(cls, p.LightningModule)), None)


class ForwardOnly:
    """Makes a ``LightningModule`` train with one of zogx's optimizers. Put it first in the bases.

    Write ``training_step`` as usual. It then runs once for each member, in ``eval()`` mode and
    without gradients, on its own copy of the batch. Schedulers, ``accumulate_grad_batches``,
    checkpoints and DDP work as they always do. ``self.log`` records the members' mean.

    Example:
        >>> import lightning
        >>> from zogx.integrations.lightning import ForwardOnly
        >>> class Task(ForwardOnly, lightning.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.x = torch.nn.Parameter(torch.zeros(1))
        ...     def training_step(self, batch):
        ...         return (self.x - batch).square().mean()
        ...     def configure_optimizers(self):
        ...         return zogx.optim.SGD([self.x], 0.25, sigma=0.5, distribution="rademacher")
        >>> trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
        >>> trainer.fit(task := Task(), torch.ones(2, 1))
        >>> task.x.item()
        0.75
    """

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if package := _package_of(cls):
            if cls.backward is package.LightningModule.backward:
                raise TypeError(f"ForwardOnly has to come first among the bases of {cls.__name__}")
            cls.training_step = _for_each_member(cls.training_step)  # type: ignore[attr-defined]

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Logs as Lightning does, but inside ``training_step`` logs the mean over the members."""
        log = functools.partial(super().log, name)  # type: ignore[misc]
        step = vars(self).get("_zogx_step")
        if step and step.is_busy and isinstance(value, (Tensor, numbers.Real)):
            step.logged.add(name, value, lambda mean: log(mean, *args, **kwargs))
        else:
            log(value, *args, **kwargs)

    def backward(self, *args: Any, **kwargs: Any) -> None:
        """Skips the backward pass."""

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        """Evaluates the last micro-batch, and updates from the losses of all of them."""
        optimizer_closure()
        module: Any = self
        if (step := vars(module)["_zogx_step"]).losses is not None:
            for callback in module.trainer.callbacks:
                callback.on_before_optimizer_step(module.trainer, module, optimizer.optimizer)
            module.on_before_optimizer_step(optimizer.optimizer)
            step.finish()


class _Logged:
    """Collects what the members log on one batch, and logs the means in their place.

    If a member logs a name twice, its first and second value are averaged separately.
    """

    def __init__(self) -> None:
        self._calls: dict[tuple[str, int], tuple[Callable[[Any], None], list[Any]]] = {}
        self._counts: collections.Counter[str] = collections.Counter()

    def next_member(self) -> None:
        self._counts.clear()

    def add(self, name: str, value: Any, log: Callable[[Any], None]) -> None:
        self._counts[name] += 1
        _, values = self._calls.setdefault((name, self._counts[name]), (log, []))
        # A copy, since the value may be a parameter that the next member overwrites.
        values.append(value.clone() if isinstance(value, Tensor) else value)

    def log_means(self) -> None:
        for log, values in self._calls.values():
            first = torch.as_tensor(values[0])
            fp64 = [torch.as_tensor(x, dtype=torch.float64, device=first.device) for x in values]
            dtype = first.dtype if first.is_floating_point() else torch.get_default_dtype()
            log(torch.stack(fp64).mean(0).to(dtype))


class _Step:
    """Sums the members' losses over a step's micro-batches, and passes them to `optimizer.tell`."""

    def __init__(self, trainer: Any) -> None:
        _check_trainer(trainer)
        self.optimizer: Optimizer = trainer.optimizers[0]
        self.losses: Tensor | None = None
        self.is_busy = False  # a member's training_step is running
        self.logged = _Logged()
        self._ranks = trainer.world_size
        self._share = 1 / trainer.accumulate_grad_batches
        if self._ranks > 1:  # each rank may have drawn another seed
            state = self.optimizer.state_dict()
            state["zogx"] = trainer.strategy.broadcast(state["zogx"])
            self.optimizer.load_state_dict(state)

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()  # pickles as False, so a copy of the module starts a new _Step

    def add(self, module: Any, training_step: Callable[[], Any]) -> Any:
        """Evaluates all members on a micro-batch, and returns the output with their mean loss."""
        outputs: list[Any] = []

        def loss() -> Tensor:
            self.logged.next_member()
            outputs[:] = [output := training_step()]
            output = output["loss"] if isinstance(output, Mapping) else output
            return torch.tensor(torch.nan, device=module.device) if output is None else output

        self.is_busy, self.logged = True, _Logged()
        try:
            with in_eval_mode(module):
                losses = losses_of(self._ask(), loss)
        finally:
            self.is_busy = False
        self.logged.log_means()
        if (last := outputs[0]) is None:  # Lightning's way to skip a batch
            return None
        self.losses = losses * self._share + (0 if self.losses is None else self.losses)
        mean = losses.mean().float()
        return {**last, "loss": mean} if isinstance(last, Mapping) else mean

    def _ask(self) -> Population:
        population = self.optimizer.ask()
        if len(population.local) < len(population):
            raise ValueError(
                "Lightning gives each rank other data, so the ranks cannot split the members; leave"
                " out the optimizer's process_group"
            )
        return population

    def finish(self) -> None:
        """Averages the losses over the ranks, and updates the weights."""
        losses, self.losses = self.losses, None
        assert losses is not None
        if self._ranks > 1:
            dist.all_reduce(losses)
        self.optimizer.tell(losses / self._ranks)


def _check_trainer(trainer: Any) -> None:
    """Raises if the trainer's optimizer, strategy or settings need a backward pass."""
    if not isinstance(optimizer := trainer.optimizers[0], Optimizer):
        raise TypeError(
            f"configure_optimizers() returned {type(optimizer).__name__}, which needs gradients;"
            " return one of zogx.optim, or wrap this one in zogx.optim.ZeroOrder"
        )
    strategies = _package_of(type(trainer.lightning_module)).strategies
    is_plain = isinstance(
        trainer.strategy, (strategies.SingleDeviceStrategy, strategies.DDPStrategy)
    )
    if not is_plain or isinstance(trainer.strategy, strategies.DeepSpeedStrategy):
        name = type(trainer.strategy).__name__
        raise ValueError(f"ForwardOnly does not work with {name}; use one device, or 'ddp'")
    if trainer.gradient_clip_val:
        raise ValueError(
            f"gradient_clip_val is {trainer.gradient_clip_val}, but there is no gradient to clip;"
            " leave it out"
        )
    if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
        raise TypeError("all members need the same batch; take it in place of dataloader_iter")


def _for_each_member(training_step: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a `training_step`, so that during training it runs once for each member."""

    @functools.wraps(training_step)
    def wrapper(module: Any, *args: Any, **kwargs: Any) -> Any:
        run_once = functools.partial(training_step, module, *args, **kwargs)
        try:
            trainer = module.trainer
        except RuntimeError:  # the module is not attached to a trainer
            return run_once()
        if not trainer.training:
            return run_once()
        if (
            not module.automatic_optimization
            or type(module).optimizer_step is not ForwardOnly.optimizer_step
        ):
            raise TypeError(
                "ForwardOnly takes the steps itself, so it does not go with manual optimization or"
                " an optimizer_step of your own; leave it out, and call optimizer.step(closure)"
            )
        step = vars(module).get("_zogx_step")
        if not step or step.optimizer is not trainer.optimizers[0]:
            step = vars(module)["_zogx_step"] = _Step(trainer)
        if step.is_busy:  # a subclass has called super().training_step
            return run_once()
        batch, *rest = args  # each member gets a copy, since a training_step may write to it
        return step.add(
            module, lambda: training_step(module, copy.deepcopy(batch), *rest, **kwargs)
        )

    return wrapper
