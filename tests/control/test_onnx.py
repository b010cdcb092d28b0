"""An export's ONNX file, in onnxruntime, against the export's own `act`."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.control.common import Recurrent, make
from tests.control.test_spaces import OBSERVATIONS, gym, spaces, trained
from zogx.integrations.gymnasium import Rollouts

onnxruntime = pytest.importorskip("onnxruntime")


def in_onnxruntime(exported, observation, folder):
    exported.to_onnx(folder / "policy.onnx", observation)
    assert [path.name for path in folder.iterdir()] == ["policy.onnx"]
    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs)))


def named(name, value):
    if not isinstance(value, (dict, tuple)):
        return {name: np.asarray(value)}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, part in parts for k, v in named(f"{name}.{key}", part).items()}


def test_a_box_is_clipped_as_act_clips_it(tmp_path):
    nn.init.constant_((policy := nn.Linear(3, 1)).weight, 5)
    exported, x = Rollouts("Pendulum-v1", policy).export(), np.float32([[1, 0, 0], [0, 0, 0]])
    action = in_onnxruntime(exported, x[0], tmp_path)({"observation": x})["action"]
    assert action.tolist() == exported.act(x).tolist() == [[2], [policy.bias.item()]]


@pytest.mark.slow
@pytest.mark.parametrize("flatten", [True, False])
@pytest.mark.parametrize("name", [name for name in OBSERVATIONS if name != "text"])
def test_every_space_acts_alike_for_any_number_of_rows(tmp_path, name, flatten):
    exported = trained(space := OBSERVATIONS[name], flatten=flatten)[0].export()
    run = in_onnxruntime(exported, space.sample(), tmp_path)
    for rows in (1, 7):
        (batches := gym.vector.utils.batch_space(space, rows)).seed(0)
        found = run(named("observation", batch := batches.sample()))
        torch.testing.assert_close(found, named("action", exported.act(batch)), rtol=0, atol=1e-3)


@pytest.mark.slow
def test_a_recurrent_policy_passes_its_state_along(tmp_path):
    rollouts, optimizer, _ = make(Recurrent())
    rollouts(optimizer.ask())
    run = in_onnxruntime(exported := rollouts.export(), torch.ones(1, 3), tmp_path)
    state = [np.zeros((2, 5), np.float32)] * 2
    for x in torch.randn(4, 2, 3):
        found = run({"observation": x.numpy(), "state.0": state[0], "state.1": state[1]})
        state = found["next_state.0"], found["next_state.1"]
        np.testing.assert_allclose(found["action"], exported.act(x), atol=1e-5)


class LearntStart(Recurrent):
    def forward(self, x, state=None):
        return super().forward(x, state or (x.new_ones(len(x), 5),) * 2)


class Previous(nn.Linear):
    def forward(self, x, previous=None):
        return super().forward(x if previous is None else previous), x


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Forgetful(nn.Linear):
    def reset(self):
        pass


@pytest.mark.parametrize(
    ("exported", "observation", "message"),
    [
        (lambda: make(LearntStart())[0].export(), torch.ones(1, 3), "first state is not zero"),
        (lambda: make(Forgetful(3, 2))[0].export(), torch.ones(1, 3), "keeps its state to itself"),
        (lambda: make(Branching(3, 2))[0].export(), torch.ones(1, 3), "in place of if"),
        (lambda: make(Previous(3, 2))[0].export(), np.zeros(3), "first state is not zero"),
        (lambda: trained(spaces.Text(3))[0].export(), "abc", "is no array"),
    ],
)
def test_what_would_act_otherwise_is_refused(tmp_path, exported, observation, message):
    with pytest.raises(ValueError, match=message):
        exported().to_onnx(tmp_path / "policy.onnx", observation)
    assert not list(tmp_path.iterdir())
