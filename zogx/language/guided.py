"""Fine-tuning along a guessed direction, which antithetic differences check and scale.

In a residual network, the loss's error at the top of the stream is a good guess at the error of
each upper layer that adds to the stream. With that guess E for some positions, and a layer's inputs
X and outputs Y there, the layer's matrix moves by::

    Z = X / spread of each column of X
    K = Z Z^T + mean |z - mean z|^2 I
    W = W - rate rms(Y) / rms(E) E^T K^-1 Z / spread

That is ridge regression: it moves the outputs by about `rate` of their size against the error. K
keeps the direction that all inputs share from taking the whole step.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from zogx import guards
from zogx._utils import checks, torch_private
from zogx.directions import Options
from zogx.kernels import compute_dtype
from zogx.language.layers import (
    UNMEASURED,
    Layer,
    Move,
    blocks_of,
    is_trained,
    measure_direction,
    rate_of,
    trained_layers,
)
from zogx.language.recording import Recorder, Sample, Top, Traced
from zogx.optim.diagnostics import Stats
from zogx.optim.inputs import Settings, one_loss, unshaped
from zogx.optim.optimizer import Optimizer, Run
from zogx.population.evaluator import Draw

Closure = Callable[[], Any]

_BANDS = 3  # parameter groups of neighbouring layers, each with a separate rate
_POSITIONS = 512, 1024  # the least and the most that a step may use; between them, the width
_SECOND_CHECK, _STEPS_BETWEEN_CHECKS = 10, 100
_SPREAD_FLOOR = 0.1  # times the mean variance, so that a column that hardly varies stays small


def _gram(x: Tensor, out: Tensor) -> Tensor:
    """Writes a layer's K into `out`, and returns 1 / spread."""
    z = x.to(compute_dtype(x), copy=True)
    variance, tiny = z.var(0, correction=0), torch.finfo(torch.float32).tiny
    floor = _SPREAD_FLOOR * variance.mean() + 1e-6 * z.mean(0).square().mean() + tiny
    scale = (variance + floor).rsqrt()
    z *= scale
    out.copy_(z @ z.T)
    ridge = (variance * scale**2).sum().to(out.device) + 1e-4 * out.diagonal().mean() + tiny
    out.diagonal().add_(ridge)
    return scale


def directions(errors: Tensor, inputs: list[Tensor], sizes: Tensor) -> list[Move]:
    """Returns each layer's move at a rate of 1. It uses up the list of the layers' inputs.

    `sizes` has the root mean square of each layer's outputs. All K are inverted in one call, since
    each such call waits for a GPU.
    """
    matrices = errors.new_empty((len(inputs), len(errors), len(errors)), dtype=torch.float64)
    scales = list(map(_gram, inputs, matrices))
    matrices = torch.linalg.cholesky_ex(matrices).L
    matrices = torch.cholesky_inverse(matrices)
    moves = []
    for inverse, scale, size in zip(matrices, scales, sizes):
        x = inputs.pop(0)
        kept = x.dtype if x.dtype == compute_dtype(x) else torch.bfloat16  # fp16 would underflow
        solved = (inverse.to(scale) @ (x * scale)).mul_(scale)
        moves.append(Move((errors * -size).to(x.device, kept), solved.to(kept)))
    return moves


class _Step:
    """One step's passes through the model. Only `apply` writes to the weights."""

    def __init__(
        self, run: Run, draw: Draw, settings: list[Settings], closures: list[Closure], top: Top
    ) -> None:
        self._run, self._draw, self._settings = run, draw, settings
        self._closures, self._top = closures, top
        self._are_recorded: list[bool] = []  # for each call of the model in a pass

    @contextlib.contextmanager
    def _pass(self) -> Iterator[None]:
        """Sets up one pass over the batch. All passes have the same dropout and buffers."""
        with (
            self._run.propagating_errors(),
            torch_private.without_compilation(),  # compiled code would skip the hooks
            self._run.evaluator.restoring_buffers(self._draw),
            self._draw.seeded(),
            torch.no_grad(),
        ):
            yield

    def _of_all_ranks(self, losses: list[float]) -> list[float]:
        """Returns the mean of each loss over the ranks."""
        ranks, header = self._run.ranks, self._run.header
        if ranks is None:
            return losses
        local = torch.tensor(losses, dtype=torch.float64, device="cpu")
        return ranks.gather(local, len(local), header, self._settings, self._draw.groups).tolist()

    def record(self, recorder: Recorder, hints: Sequence[Tensor | None]) -> tuple[float, Sample]:
        """Returns the loss, and a sample of the positions of all micro-batches and ranks."""
        total, parts = 0.0, []
        with self._pass():
            for closure, hint in zip(self._closures, hints):
                loss, sample = recorder.record(closure, hint)
                total += float(loss)
                parts.append(sample)
                self._are_recorded += recorder.are_recorded
            sample = Sample.joined(parts)
        total = self._of_all_ranks([total, total])[0]
        if self._run.ranks:
            errors, sizes, *inputs = self._run.ranks.concatenate([*sample[:2], *sample.inputs])
            sample = Sample(errors, sizes, inputs)
        return total, sample

    def both_sides(self, moves: dict[Layer, Move], probe: float) -> list[float]:
        """Returns the losses with the layers moved so far each way. No weight is written."""
        return self._of_all_ranks([self._loss_at(moves, sign * probe) for sign in (1, -1)])

    def _loss_at(self, moves: dict[Layer, Move], rate: float) -> float:
        def shift(
            move: Move, calls: Iterator[bool], _: Any, args: Any, kwargs: Any, y: Tensor
        ) -> Tensor:
            if not next(calls, False):
                return y
            return y.add(move.effect_on((*args, *kwargs.values())[0]).to(y.dtype), alpha=rate)

        with self._pass(), contextlib.ExitStack() as hooks:
            hooks.enter_context(self._top.hooked(lambda stream: stream.as_subclass(Traced)))
            for layer, move in moves.items():
                hook = functools.partial(shift, move, iter(self._are_recorded))
                hooks.enter_context(layer.module.register_forward_hook(hook, with_kwargs=True))
            with guards.signals_allowed():
                return sum(float(one_loss(closure())) for closure in self._closures)

    def apply(self, moves: dict[Layer, Move], rate: float) -> None:
        leaves = {param: leaf for leaf, param in enumerate(self._draw.params)}

        def add(param: Tensor, change: Tensor, factor: float) -> None:
            self._draw.directions.add_rounded(leaves[param], param, change, factor)

        with torch.no_grad(), _without_autocast(self._draw.params[0]):
            for layer, move in moves.items() if rate else ():
                layer.apply(move, rate, add)


def _without_autocast(like: Tensor) -> torch.autocast:
    return torch.autocast(like.device.type, enabled=False)


def _moves(layers: Sequence[Layer], sample: Sample) -> dict[Layer, Move] | None:
    """Returns each layer's move, or None if a number is not finite. It uses up the sample."""
    errors = sample.errors / sample.errors.abs().max()  # first, since their squares may underflow
    errors, sizes = errors / errors.square().mean().sqrt(), sample.sizes.mean(0).sqrt()
    with _without_autocast(errors):
        moves = dict(zip(layers, directions(errors, sample.inputs, sizes)))
    sums = [part.sum().to(errors) for move in moves.values() for part in move]
    return moves if torch.stack(sums).isfinite().all() else None


class Guided(Optimizer):
    """Fine-tunes a residual network, such as a transformer, in about one forward pass a step.

    The loss's error at the top of the residual stream is taken as the error of the upper layers
    that add to the stream, and those move against it. Only the head and the loss are
    differentiated. That guess is biased, so now and then antithetic differences along it check
    that it leads downhill, and choose the rate for each of three bands of layers. It keeps no state
    of the weights' size, and rounds half types stochastically.

    The checks come at steps 0 and 10, and then every 100 steps. A band whose guess leads uphill
    stays as it is until the next one. A LoRA adapter becomes nearly the closest matrix of its rank
    to the moved one.

    Args:
        model: The model itself, with or without PEFT's LoRA.
        lr: The share of its own size by which a layer's output moves in a step, such as 0.02. By
            default it is measured, and each group's ``lr`` is a factor on that, which starts at 1.
        layers: The linear layers that add to the residual stream. By default, the last layer of
            each attention and MLP in the upper half of a model from transformers.
        head: The first module after the stream. By default, the stream ends with the last block.
        seed: Picks the positions and rounds half types. By default, from torch's generator.
        nonfinite: For a NaN or infinite loss or direction, ``"raise"`` or ``"skip"`` the step.
        process_group: A group of ``torch.distributed``, whose ranks each have their own data.

    Example:
        >>> import transformers
        >>> config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, initializer_range=0.2)
        >>> model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.arange(16)[None]
        >>> optimizer = zogx.optim.Guided(model)
        >>> losses = [optimizer.step(lambda: model(tokens, labels=tokens).loss) for _ in range(20)]
        >>> bool(losses[-1] < losses[0] - 0.3)
        True
    """

    _name = "Guided"

    def __init__(
        self,
        model: nn.Module,
        lr: float | None = None,
        *,
        layers: Sequence[nn.Module] | None = None,
        head: nn.Module | None = None,
        seed: int | None = None,
        nonfinite: str = "raise",
        process_group: Any = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is {checks.describe(model)}; pass the nn.Module itself")
        if head is not None and not any(head is module for module in model.modules()):
            raise ValueError(f"head is {checks.describe(head)}; give a module of the model")
        checks.choice("nonfinite", nonfinite, ("raise", "skip"))
        trained = trained_layers(model, layers)
        count = min(len(trained), _BANDS)
        edges = [len(trained) * band // count for band in range(count + 1)]
        self._bands = [trained[start:stop] for start, stop in zip(edges, edges[1:])]  # noqa: RUF007
        self._model = model
        self._top = Top(blocks_of(model)[-1], False) if head is None else Top(head, True)
        super().__init__(
            [{"params": [p for layer in band for p in layer.params]} for band in self._bands],
            {"lr": 1.0 if lr is None else lr, "chooses_rate": lr is None, **UNMEASURED},
            Options(1, "antithetic", "uniform", False, nonfinite, None, None, None),
            seed,
            memory="inference",
            process_group=process_group,
            parallel="data",
        )

    def _settings(self, group: Settings) -> dict[str, Any]:
        measured = {name: group[name] for name in (*UNMEASURED, "chooses_rate")}
        return {"lr": checks.setting("lr", group["lr"]), **measured}

    def _noise_factor(self, group: Settings) -> float:
        return 1.0  # its only noise is that of stochastic rounding

    @property
    def max_positions(self) -> int:
        """The most positions that a step learns from, in all micro-batches and ranks together."""
        width = self._bands[-1][-1].width
        return min(max(width, _POSITIONS[0]), _POSITIONS[1])

    @torch_private.uncompiled
    def step(  # type: ignore[override]
        self,
        closure: Closure | Sequence[Closure],
        positions: Tensor | Sequence[Tensor | None] | None = None,
    ) -> Tensor:
        """Takes a step, and returns the loss before it. If it raises, nothing has changed.

        Args:
            closure: Runs the model, and returns a loss that torch can differentiate from the head
                on. It is called again for each check, so draw the batch outside of it. To
                accumulate, pass a list with a closure for each micro-batch. Their losses are added.
            positions: A boolean mask of the tokens whose outputs the loss reads, or a list with one
                for each closure. It only saves time: a large batch with few such tokens would
                otherwise take a second pass. For a causal model it is
                ``(labels != -100).roll(-1, 1)``.
        """
        closures: list[Any] = list(closure) if isinstance(closure, (list, tuple)) else [closure]
        if not closures or not all(map(callable, closures)):
            raise TypeError(
                f"step() needs a function that returns the loss, or a list of them, not"
                f" {checks.describe(closure)}"
            )
        hints: list[Any] = list(positions) if isinstance(positions, (list, tuple)) else [positions]
        hints = hints * len(closures) if positions is None else hints
        is_mask = (h is None or (isinstance(h, Tensor) and h.dtype == torch.bool) for h in hints)
        if len(hints) != len(closures) or not all(is_mask):
            raise TypeError(
                f"positions is {checks.describe(positions)}; give a boolean mask for each closure"
            )
        optimizer = self._run.optimizer()
        with guards.signals_deferred(), optimizer._whole_step():
            return optimizer._guided_step(closures, hints)

    def _guided_step(self, closures: list[Closure], hints: list[Tensor | None]) -> Tensor:
        run = self._run
        with run.propagating_errors():
            draw = run.asked_draw()
            step = _Step(run, draw, self._step_settings(draw), closures, self._top)
        layers = [layer for band in self._bands for layer in band if is_trained(layer)]
        batches = len(closures) * (run.ranks.size if run.ranks else 1)
        limit = max(self.max_positions // batches, 1)
        picker = torch.Generator().manual_seed(draw.torch_seed)
        loss, sample = step.record(Recorder(self._model, layers, self._top, limit, picker), hints)
        count = len(sample.errors)
        moves = _moves(layers, sample) if count else {}
        is_finite = moves is not None and math.isfinite(loss)
        if not is_finite and run.header.options.nonfinite == "raise":
            raise ValueError(
                f"the loss is {loss}, and it or the step's direction is not finite. Nothing has"
                " changed. Mend the objective, or pass nonfinite='skip'."
            )
        moves = moves if moves and is_finite else {}
        bands = [{layer: moves[layer] for layer in band if layer in moves} for band in self._bands]
        groups = self._checked_groups(step, bands, loss)
        steps = [rate_of(group, count) if band else 0.0 for group, band in zip(groups, bands)]
        result = torch.tensor(loss, dtype=torch.float64, device="cpu")
        weighed = unshaped(result[None], "skip")
        weighed.summary[0] = is_finite
        run.diagnostics.check_losses(weighed.summary, False)
        guards.handle_pending_signals()

        for group, checked, band, rate in zip(self.param_groups, groups, bands, steps):
            group.update({name: checked[name] for name in UNMEASURED})
            step.apply(band, rate)
        torch.clear_autocast_cache()
        run.finish_step(Stats(weighed, False))
        return result.to(draw.params[0].device, non_blocking=True)

    def _checked_groups(
        self, step: _Step, bands: list[dict[Layer, Move]], loss: float
    ) -> list[dict[str, Any]]:
        """Returns the groups' settings, with a new slope and curvature where a check is due."""
        taken = self._run.header.step
        groups = list(map(self._settings, self.param_groups))
        is_due = taken == _SECOND_CHECK or taken % _STEPS_BETWEEN_CHECKS == 0
        is_first = all(group["slope"] is None for group in groups)
        for group, band in zip(groups, bands):
            if band and (is_due or group["slope"] is None):
                group |= measure_direction(group, loss, functools.partial(step.both_sides, band))
        if is_first and any(bands) and not any((group["slope"] or 0) > 0 for group in groups):
            raise ValueError(
                "the guessed direction does not lead downhill in any layer, so these do not seem to"
                " add to the head's input; give other layers=, or use zogx.optim.SGD"
            )
        return groups

    def ask(self) -> NoReturn:
        raise TypeError("Guided has no population, since its direction needs a loss; call step()")

    def tell(self, losses: Any) -> NoReturn:
        self.ask()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_run"):
            raise TypeError("Guided makes its own groups; give a new one other layers=")
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("_model", "_bands", "_top")}
        return {**super().__getstate__(), **fields}
