"""PPO by rsl_rl, on batches of environments that start again where an episode ends."""

from __future__ import annotations

import contextlib
import io
import time
from collections.abc import Callable, Iterator
from typing import Any

import mujoco.batch
import numpy as np
import torch
from rsl_rl.algorithms import PPO
from rsl_rl.modules.distribution import Distribution
from tensordict import TensorDict
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from zogx.control import Simulator
from zogx.integrations._mujoco_data import STATE, Data, written


class Environments:
    """Counts each row's steps, and restarts a row whose episode has ended or run out of time."""

    def __init__(self, count: int, actions: int, max_steps: int) -> None:
        self.num_envs, self.num_actions, self.max_steps = count, actions, max_steps
        self.ages = torch.randint(max_steps, (count,))  # so that the rows do not end together

    def observe(self) -> Tensor:
        """Returns the observation, which no later step changes."""
        raise NotImplementedError

    def advance(self, action: Tensor) -> tuple[Tensor, Tensor]:
        """Steps all rows, and returns their rewards and which of them are done."""
        raise NotImplementedError

    def restart(self, rows: Tensor) -> None:
        """Gives these rows new starts."""
        raise NotImplementedError

    def step(self, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the rewards, the rows that ended, and those of them that only ran out of time."""
        reward, done = self.advance(action)
        self.ages += 1
        ended = done | (self.ages >= self.max_steps)
        if len(rows := ended.nonzero()[:, 0]):
            self.ages.index_fill_(0, rows, 0)
            self.restart(rows)
        return reward, ended, ended & ~done


class TorchEnvironments(Environments):
    """Plays a simulator in torch. Starts are drawn many at a time, and each is used once."""

    def __init__(self, simulator: Simulator, count: int) -> None:
        assert simulator.actions and simulator.max_steps
        super().__init__(count, simulator.actions, simulator.max_steps)
        self._simulator = simulator
        self._state, self._observation = simulator.reset(count)
        self._draw_starts()

    def _draw_starts(self) -> None:
        self._starts = pytree.tree_leaves(self._simulator.reset(8 * self.num_envs))
        self._used = 0

    def observe(self) -> Tensor:
        return self._observation

    def advance(self, action: Tensor) -> tuple[Tensor, Tensor]:
        self._state, self._observation, reward, done = self._simulator.step(self._state, action)
        return reward, done

    def restart(self, rows: Tensor) -> None:
        if self._used + len(rows) > len(self._starts[0]):
            self._draw_starts()
        fresh = slice(self._used, self._used + len(rows))
        self._used = fresh.stop
        leaves, structure = pytree.tree_flatten((self._state, self._observation))
        leaves = [x.index_copy(0, rows, start[fresh]) for x, start in zip(leaves, self._starts)]
        self._state, self._observation = structure.unflatten(leaves)


class MuJoCoEnvironments(Environments):
    """Plays the task of a module such as examples/legged.py, on `mujoco.batch`.

    The task's functions may read the state, and the `derived` fields.
    """

    def __init__(self, task: Any, derived: tuple[str, ...], count: int) -> None:
        self._task, self._model = task, mujoco.MjModel.from_xml_path(str(task.MODEL))
        super().__init__(count, self._model.nu, task.MAX_STEPS)
        self._batch = mujoco.batch.Batch(self._model, count, 1)
        self._fields = {name: self._batch.bind(name) for name in (*STATE, *derived)}
        self.restart(torch.arange(count))

    def _data(self, rows: Any, count: int) -> Data:
        def read(name: str) -> Tensor:
            return torch.from_numpy(self._fields[name][rows].astype(np.float32))

        return Data(self._model, read, count, {})

    def observe(self) -> Tensor:
        return self._task.observe(self._data(..., self.num_envs))

    def advance(self, action: Tensor) -> tuple[Tensor, Tensor]:
        self._fields["ctrl"][...] = action.numpy()
        self._batch.step(None, self._task.SUBSTEPS, mujoco.mjtStage.mjSTAGE_VEL)
        data = self._data(..., self.num_envs)
        return self._task.reward(data), self._task.done(data)

    def restart(self, rows: Tensor) -> None:
        ids = rows.numpy()
        self._batch.reset(ids, stage=mujoco.mjtStage.mjSTAGE_NONE)
        self._task.reset(data := self._data(ids, len(ids)))
        for name, value in written(data).items():
            self._fields[name][ids] = value.numpy()
        self._batch.forward(ids, mujoco.mjtStage.mjSTAGE_VEL)


class Choices(Distribution):
    """Several categorical choices, which rsl_rl lacks. A sample has a one-hot vector for each.

    The options lie on axis 0 and the rows on the last, where torch's softmax is far quicker.
    """

    def __init__(self, output_dim: int, options: int) -> None:
        super().__init__(output_dim)
        self._options = options

    def _by_option(self, x: Tensor) -> Tensor:
        return x.view(len(x), -1, self._options).permute(2, 1, 0)

    def update(self, mlp_output: Tensor) -> None:
        self._logs = self._by_option(mlp_output).contiguous().log_softmax(0)

    def sample(self) -> Tensor:
        totals = self._logs.detach().exp().cumsum(0)
        chosen = (totals[:-1] < torch.rand(totals.shape[1:])).sum(0)
        return torch.eye(self._options)[chosen.T].flatten(1)

    def deterministic_output(self, mlp_output: Tensor) -> Tensor:
        return mlp_output

    @property
    def input_dim(self) -> int:
        return self.output_dim

    @property
    def std(self) -> Tensor:  # PPO reads it for its log alone
        return torch.zeros(())

    @property
    def entropy(self) -> Tensor:
        return -(self._logs.exp() * self._logs).sum((0, 1))

    @property
    def params(self) -> tuple[Tensor, ...]:
        return (self._logs.permute(2, 1, 0),)

    def log_prob(self, outputs: Tensor) -> Tensor:
        return (self._logs * self._by_option(outputs)).sum((0, 1))

    def kl_divergence(self, old: tuple[Tensor, ...], new: tuple[Tensor, ...]) -> Tensor:
        return (old[0].exp() * (old[0] - new[0])).sum((1, 2))


def train(
    environments: Environments,
    options: int | None,
    reward_size: float,
    seconds: float,
    *,
    steps: int,
    epochs: int,
    batches: int,
    gamma: float,
    lam: float,
    kl: float,
    entropy: float,
    std: float,
    hidden: list[int],
    critic: list[int],
    activation: str,
) -> Iterator[Callable[[], nn.Module]]:
    """Trains without end, and after each update yields a function that returns the policy.

    This is the loop of rsl_rl's runner without its log and its checks for NaN. An action is a
    choice among `options` in each group of outputs, or else Gaussian. The rewards are scaled so
    that steady ones of `reward_size` have a value of 3. The rate adapts to keep an update's
    divergence near `kl`. After a quarter of the `seconds`, the size of an update and the bonus
    for entropy fall linearly, to next to nothing at the end.
    """

    def observed() -> TensorDict:
        return TensorDict({"all": environments.observe()}, [environments.num_envs])

    gaussian = {"class_name": "GaussianDistribution", "init_std": std, "std_type": "log"}
    distribution = {"class_name": Choices, "options": options} if options else gaussian
    model = {"class_name": "MLPModel", "activation": activation, "obs_normalization": True}
    config: dict[str, Any] = {
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": epochs,
            "num_mini_batches": batches,
            "gamma": gamma,
            "lam": lam,
            "desired_kl": kl,
            "entropy_coef": entropy,
            "learning_rate": 3e-3,
            "use_clipped_value_loss": False,
        },
        "actor": {**model, "hidden_dims": hidden, "distribution_cfg": distribution},
        "critic": {**model, "hidden_dims": critic},
        "obs_groups": {"actor": ["all"], "critic": ["all"]},
        "num_steps_per_env": steps,
        "multi_gpu": None,
    }
    with contextlib.redirect_stdout(io.StringIO()):  # it prints its models
        ppo = PPO.construct_algorithm(observation := observed(), environments, config, "cpu")
    ppo.optimizer = torch.optim.Adam(ppo.optimizer.param_groups[0]["params"], 3e-3, fused=True)
    with torch.no_grad():
        for param in ppo.actor.mlp.output_layer.parameters():
            param *= 0.01
    scale = 3 * (1 - gamma) / reward_size
    end = time.process_time() + seconds
    while True:
        left = min(max((end - time.process_time()) / (0.75 * seconds), 0.01), 1)
        ppo.desired_kl, ppo.entropy_coef = kl * left**2, entropy * left
        with torch.inference_mode():
            for _ in range(steps):
                reward, ended, timed_out = environments.step(ppo.act(observation))
                observation = observed()
                ppo.process_env_step(observation, scale * reward, ended, {"time_outs": timed_out})
            ppo.compute_returns(observation)
        ppo.update()
        yield lambda: nn.Sequential(ppo.actor.obs_normalizer, *ppo.actor.mlp)
