"""The generations of a run, its checkpoints, and its results."""

from __future__ import annotations

import dataclasses
import math
import sys
import time
from pathlib import Path
from typing import Any

from torch import nn

from zogx.cli import folders
from zogx.cli.runs import UsageError
from zogx.control import Rollouts
from zogx.control.command import checkpoints, scores
from zogx.control.command.settings import Settings

_SECONDS_BETWEEN_CHECKPOINTS = 5


class Training:
    """Rank 0 alone plays held-out episodes, and writes."""

    def __init__(
        self,
        settings: Settings,
        policy: nn.Module,
        rollouts: Rollouts,
        saved: dict[str, Any] | None,
        out: Path,
        group: Any,
    ) -> None:
        """The policy comes untrained."""
        self._settings, self._policy, self._rollouts, self._out = settings, policy, rollouts, out
        self._optimizer = settings.optimizer(policy.parameters(), group)
        self._leads, self._is_new = group is None or group.rank() == 0, not saved
        self._curve: list[tuple[int, float]] = saved["curve"] if saved else []
        self._best: dict[str, Any] | None = None
        self._failed = self._failures_in_a_row = 0  # members, and whole generations
        if self._leads:
            self._before = scores.reported(rollouts, settings.seed)
            self._best = scores.best_of(saved, policy, rollouts) if saved else None
        if saved:
            checkpoints.restore(saved, policy, rollouts)
            self._optimizer.load_state_dict(saved["optimizer"])

    def run(self) -> None:
        from tqdm import tqdm

        total, rollouts = self._settings.steps, self._rollouts
        done, saved_at = min(rollouts.steps, total), -float("inf")
        shown: dict[str, Any] = {"unit_scale": True, "disable": not self._leads}
        shown["mininterval"] = 0.1 if sys.stderr.isatty() else 10  # a log gets each redraw
        with tqdm(total=total, initial=done, **shown) as progress:
            while rollouts.steps < total:
                self._generation()
                if self._best:  # the members' own returns vary too much with their starts
                    best = f"best held-out return {self._best['rank'][1]:.4g}"
                    progress.set_postfix_str(best, refresh=False)
                progress.update(min(rollouts.steps, total) - progress.n)
                if self._leads and time.monotonic() > saved_at + _SECONDS_BETWEEN_CHECKPOINTS:
                    self._save()
                    saved_at = time.monotonic()
        if self._leads:
            self._best = scores.better(self._best, self._policy, rollouts)
            self._save()
            self._report(self._best)

    def _generation(self) -> None:
        settings, rollouts, optimizer = self._settings, self._rollouts, self._optimizer
        if "lr" in optimizer.param_groups[0]:
            optimizer.param_groups[0]["lr"] = settings.rate(rollouts.steps)
        steps, population = rollouts.steps, optimizer.ask()
        returns = rollouts(population)
        self._failed += int(returns.isnan().sum())
        mean = optimizer.tell(returns).item()
        if math.isfinite(mean):  # members that start alike may all fail at once
            length = (rollouts.steps - steps) / (len(population) * settings.episodes)
            self._curve.append((rollouts.steps, mean + settings.alive_bonus * length))
        self._failures_in_a_row = 0 if math.isfinite(mean) else self._failures_in_a_row + 1
        if self._failures_in_a_row == 20:
            raise UsageError(
                "for 20 generations, each member had a reward or an observation that is not finite;"
                " mend the environment, or lower --sigma"
            )
        if self._leads and scores.is_due(steps, rollouts.steps):
            self._best = scores.better(self._best, self._policy, rollouts)

    def _save(self) -> None:
        state = {
            "format": checkpoints.FORMAT,
            "settings": dataclasses.asdict(self._settings),
            "policy": [param.detach() for param in self._policy.parameters()],
            "optimizer": self._optimizer.state_dict(),
            "rollouts": self._rollouts.state_dict(),
            "best": self._best and {name: self._best[name] for name in ("policy", "rollouts")},
            "curve": self._curve,
        }
        # An earlier run's files are only renamed once the new checkpoint is on the disk.
        set_aside = checkpoints.set_aside if self._is_new else None
        folders.save(self._out / checkpoints.CHECKPOINT, state, set_aside)
        self._is_new = False

    def _report(self, best: dict[str, Any]) -> None:
        policy, rollouts, steps = self._policy, self._rollouts, self._rollouts.steps
        checkpoints.restore(best, policy, rollouts)
        folders.save(self._out / checkpoints.POLICY, rollouts.export().cpu())
        before, after = self._before, scores.reported(rollouts, self._settings.seed)
        print(f"held-out return: {after}, {before.number(before.mean)} before")
        print(f"policy: {self._out / checkpoints.POLICY} (the best, from step {rollouts.steps})")
        if self._failed:
            print(f"{self._failed} member(s) met a value that is not finite, and ranked worst")
        metrics = {"before": before.metrics(), "after": after.metrics()}
        metrics |= {"evaluations": steps, "best_at": rollouts.steps}  # type: ignore[dict-item]
        labels = {"xlabel": "steps", "ylabel": "the members' mean return"}
        folders.report(self._out, metrics, self._curve, title=self._settings.title, **labels)
