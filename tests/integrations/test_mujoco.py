"""MuJoCo models, against plain loops over mujoco.mj_step and mujoco_warp.step.

The tests that run on both back ends share one model, since Warp compiles kernels for each.
"""

import copy
import functools
import os
import pickle
import sys

import numpy as np
import pytest
import torch
from torch import nn

import zogx
from examples import legged
from tests.conftest import need_gpu
from tests.helpers import SIGMAS
from zogx.control import Rollouts
from zogx.integrations import mujoco as zm
from zogx.integrations._mujoco_data import DERIVED, STATE

mujoco = pytest.importorskip("mujoco.batch").mujoco

SLIDER = """
<mujoco>
  <option timestep="0.01"/>
  <worldbody>
    <body name="cart"><joint name="x" type="slide" axis="1 0 0"/><geom size="0.1" mass="2"/></body>
  </worldbody>
  <actuator><motor joint="x"/></actuator>
</mujoco>"""
SLOW, GPU = pytest.mark.slow, pytest.mark.gpu
WARPS = [pytest.param("cpu", marks=SLOW, id="warp"), pytest.param("cuda", marks=[SLOW, GPU])]


class Place:
    """A back end and a device. `tolerance` is for rounding, which a GPU does in any order."""

    def __init__(self, device):
        if device == "cuda":
            need_gpu()
        if device:
            pytest.importorskip("mujoco_warp")
        self.backend = "warp" if device == "cpu" else None
        self.device, self.is_warp = device or "cpu", bool(device)
        self.tolerance = {"rtol": 1e-3, "atol": 1e-3} if device == "cuda" else {}

    def simulator(self, **changed):
        task = {"observe": pose, "reward": legged.reward, "reset": legged.reset, "max_steps": 6}
        return zm.simulator(robot(), substeps=2, backend=self.backend, **task | changed)

    def rollouts(self, policy=None, **changed):
        policy = (policy or small_policy()).to(self.device)
        return Rollouts(self.simulator(**changed), policy, normalize=False)


@pytest.fixture(params=[pytest.param(None, id="batch"), *WARPS])
def place(request):
    return Place(request.param)


@pytest.fixture(params=WARPS)
def warp(request):
    return Place(request.param)


@functools.cache
def robot():
    spec = mujoco.MjSpec.from_file(str(legged.MODEL))
    foot = {"objtype": mujoco.mjtObj.mjOBJ_SITE, "objname": "hind_left_foot"}
    spec.add_sensor(name="place", type=mujoco.mjtSensor.mjSENS_FRAMEPOS, **foot)
    spec.add_sensor(name="shock", type=mujoco.mjtSensor.mjSENS_ACCELEROMETER, **foot)
    return spec.compile()


def pose(data):
    return torch.cat([data.qpos, data.qvel], 1)


def position(data):
    return data.qpos[:, 0]


def scatter(data):
    data.qpos.normal_()


def slider(model=SLIDER, **changed):
    return zm.simulator(model, **{"observe": pose, "reward": position, "max_steps": 5} | changed)


def small_policy(inputs=29, outputs=8):
    policy = nn.Linear(inputs, outputs)
    policy.weight.data *= 0.2
    return policy


def constant(value):
    policy = nn.Linear(2, 1)
    nn.init.zeros_(policy.weight)
    nn.init.constant_(policy.bias, value)
    return policy


def ask(policy, pairs=3, **options):
    settings = {"sigma": 0.05, "num_samples": pairs, "maximize": True, "seed": 1} | options
    return zogx.optim.Adam(policy.parameters(), 0.01, **settings).ask()


def data_at(start):
    data = mujoco.MjData(robot())
    data.qpos, data.qvel = start[:15].numpy(force=True), start[15:].numpy(force=True)
    return data


@torch.no_grad()
def plain_episode(policy, start, steps, limit):
    """The reward is the torso's height and speed, and the end is a height below `limit`."""
    data, total = data_at(start), 0.0
    for step in range(steps):
        data.ctrl = policy(torch.tensor([*data.qpos, *data.qvel]).float()).numpy()
        mujoco.mj_step(robot(), data, 2)
        total += data.qpos[2] + data.qvel[0]
        if data.qpos[2] < limit:
            return total, step + 1
    return total, steps


def height_and_speed(data):
    return data.body("torso").xpos[:, 2] + data.qvel[:, 0]


def test_members_returns_are_those_of_a_plain_loop():
    seen, policy = [], small_policy()

    def observe(data):
        seen.append(pose(data))
        return seen[-1]

    task = {"reward": height_and_speed, "done": lambda data: data.xpos[:, 1, 2] < 0.268}
    simulator = Place(None).simulator(observe=observe, max_steps=20, **task)
    rollouts, population = Rollouts(simulator, policy, normalize=False, episodes=2), ask(policy)
    returns = rollouts(population)
    starts = next(x for x in seen if len(x) == 12).view(6, 2, -1)
    assert starts[0].equal(starts[1]) and len(starts.flatten(0, 1).unique(dim=0)) == 6
    assert len(rollouts.last.lengths.unique()) > 2
    for i in range(6):
        with population.member(i):
            totals, lengths = zip(*(plain_episode(policy, x, 20, 0.268) for x in starts[i]))
        assert list(lengths) == rollouts.last.lengths[i].tolist()
        assert returns[i].item() == pytest.approx(np.mean(totals), abs=1e-4)


@torch.no_grad()
def test_warps_returns_are_those_of_a_plain_loop(warp):
    import mujoco_warp as mjw
    import warp as wp

    policy = small_policy()
    rollouts = warp.rollouts(policy, reward=height_and_speed, max_steps=10)
    starts = rollouts.record(4).observations[:, 0]
    returns, totals = rollouts.play(4)[0], 0
    with wp.ScopedDevice(warp.device):
        m, d = mjw.put_model(robot()), mjw.make_data(robot(), 4)
        qpos, qvel, ctrl = map(wp.to_torch, (d.qpos, d.qvel, d.ctrl))
        qpos[:], qvel[:] = starts[:, :15], starts[:, 15:]
        for _ in range(10):
            ctrl[:] = policy(torch.cat([qpos, qvel], 1))
            mjw.step(m, d)
            mjw.step(m, d)
            totals += qpos[:, 2] + qvel[:, 0]
    torch.testing.assert_close(returns.float(), totals, **warp.tolerance)


def test_a_constant_force_gives_the_closed_form():
    """After n of Euler's steps, x is a·dt²·n·(n + 1) / 2."""
    returns, lengths = Rollouts(slider(substeps=3), constant(4.0)).play(2)
    expected = sum(2 * 0.01**2 * n * (n + 1) / 2 for n in range(3, 16, 3))
    assert returns.tolist() == pytest.approx([expected] * 2) and lengths.tolist() == [5, 5]


def test_each_field_is_current_even_when_it_is_first_read(place):
    def extras(data):
        if len(data) == 3 and data.time[0] > 0.29:
            seen.update({name: getattr(data, name) for name in STATE + DERIVED})
        return {}

    seen = {}
    trajectory = place.rollouts(extras=extras, max_steps=15).record(3)
    assert len(seen) == len(STATE + DERIVED)
    tolerance = {"rtol": 1e-2, "atol": 1e-2} if place.is_warp else {"rtol": 1e-6, "atol": 1e-9}
    for row in range(3):
        data = data_at(trajectory.observations[row, 0])
        for action in trajectory.actions[row]:
            data.ctrl = action.numpy(force=True)
            mujoco.mj_step(robot(), data, 2)
        lagging = data.site_xpos.copy()
        mujoco.mj_step1(robot(), data)
        assert data.ncon and abs(data.site_xpos - lagging).max() > 2e-4
        for name, value in seen.items():
            assert value.dtype == (torch.bool if name == "eq_active" else torch.float32)
            assert value[row].shape == np.shape(getattr(data, name)), name
            is_position = name.endswith(("pos", "quat", "mat"))
            np.testing.assert_allclose(
                value[row].cpu(),
                getattr(data, name),
                err_msg=name,
                **{"atol": 1e-4} if is_position else tolerance,
            )


def test_the_first_observation_has_the_starts_derived_fields(place):
    def observe(data):
        return torch.cat([data.qpos, data.qvel, data.sensordata], 1)

    for start in place.rollouts(small_policy(35), observe=observe).record(2).observations[:, 0]:
        mujoco.mj_forward(robot(), data := data_at(start[:29]))
        np.testing.assert_allclose(start[29:].cpu(), data.sensordata, rtol=1e-3, atol=1e-4)


def test_named_views_are_mujocos():
    views = [("body", "front_right_shin", "xmat"), ("body", 1, "cvel"), ("geom", 3, "xpos")]
    views += [("site", "hind_left_foot", "xquat"), ("sensor", "shock", "data")]
    views += [("joint", j, x) for j in (0, "hind_left_knee") for x in ("qpos", "qvel", "xaxis")]

    def reset(data):
        legged.reset(data)
        data.joint("hind_left_knee").qpos = 0.25

    def observe(data):
        return [pose(data), *(getattr(getattr(data, kind)(key), x) for kind, key, x in views)]

    _, (starts, *parts) = Place(None).simulator(observe=observe, reset=reset).reset(2)
    mujoco.mj_forward(robot(), data := data_at(starts[1]))
    assert data.joint("hind_left_knee").qpos == 0.25
    for (kind, key, name), part in zip(views, parts):
        expected = getattr(getattr(data, kind)(key), name)
        np.testing.assert_allclose(part[1], expected, rtol=1e-6, atol=1e-9)


def test_observations_do_not_change_with_later_steps(place):
    simulator = place.simulator(observe=lambda data: (data.qpos, data.xpos))
    _, first = simulator.start(0, torch.arange(2), slice(0, 2), torch.device(place.device))
    kept = copy.deepcopy(first)
    second = simulator.step(None, torch.zeros(2, 8, device=place.device))[1]
    assert all(a.equal(b) and not a.equal(c) for a, b, c in zip(first, kept, second))


def noisy(data):
    return pose(data) + 0.1 * torch.randn(len(data), 29, device=data.qpos.device)


def test_a_held_out_episode_does_not_depend_on_the_others_or_on_earlier_ones(place):
    rollouts = place.rollouts(observe=noisy, done=lambda data: data.qvel[:, 0] > 0.1)
    state = torch.get_rng_state()
    five, three, again = rollouts.play(5), rollouts.play(3, first=2), rollouts.play(5)
    assert len(five[0].unique()) == 5 and len(five[1].unique()) > 1
    torch.testing.assert_close(five[0][2:].float(), three[0].float(), **place.tolerance)
    torch.testing.assert_close(five[0].float(), again[0].float(), **place.tolerance)
    assert torch.get_rng_state().equal(state)


def test_rows_that_start_alike_meet_the_same_noise_which_is_new_at_each_step():
    simulator = slider(observe=lambda data: torch.randn(len(data), 500))
    _, first = simulator.start(3, torch.tensor([0, 0, 1, 1]), slice(0, 4), torch.device("cpu"))
    noise = torch.stack([first, *(simulator.step(None, torch.zeros(4, 1))[1] for _ in range(2))])
    assert noise[:, ::2].equal(noise[:, 1::2])
    vectors = noise[:, ::2].flatten(0, 1)
    assert (vectors @ vectors.T / 500 - torch.eye(6)).abs().max() < SIGMAS * (2 / 500) ** 0.5
    _, part = simulator.start(3, torch.tensor([0, 0, 1, 1]), slice(1, 3), torch.device("cpu"))
    assert part.equal(first[1:3])


def test_the_physics_follows_torchs_threads_and_the_returns_do_not(monkeypatch):
    threads, real, results = [], mujoco.batch.Batch, []
    monkeypatch.setattr(mujoco.batch, "Batch", lambda *x: threads.append(x[2]) or real(*x))
    extras = {"extras": lambda data: {name: getattr(data, name) for name in DERIVED}}
    rollouts = Place(None).rollouts(done=lambda data: data.qvel[:, 0] > 0.1, **extras)
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append(rollouts.record(9))
    assert threads == [1, 3]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_torch_has_one_thread_during_the_episodes_and_all_again_after_an_error():
    def reward(data):
        if len(data) == 2:
            raise KeyError(torch.get_num_threads())
        return data.time

    torch.set_num_threads(3)
    with pytest.raises(KeyError, match="1"):
        Rollouts(slider(reward=reward), constant(1)).play(2)
    assert torch.get_num_threads() == 3


def test_rows_that_have_ended_are_not_stepped():
    def reset(data):
        data.qvel[:, 0] = torch.arange(len(data))

    simulator = slider(reset=reset, observe=lambda x: x.time, done=lambda x: x.qpos[:, 0] > 0.025)
    simulator.reset(4)
    for _ in range(5):
        _, times, _, done, _ = simulator.step(None, torch.zeros(4, 1))
    assert times.tolist() == pytest.approx([0.05, 0.03, 0.02, 0.01])
    assert done.tolist() == [False, True, True, True] and not simulator.is_over(None)


def test_a_model_that_sleeps_plays():
    model = SLIDER.replace('"0.01"/>', '"0.01"><flag sleep="enable"/></option>')
    returns = [Rollouts(slider(x), constant(1.0)).evaluate() for x in (model, SLIDER)]
    assert returns[0] == returns[1] > 0


@pytest.fixture
def silent(tmp_path, monkeypatch, capfd):
    """Checks that MuJoCo prints and writes nothing, and that its log is on again afterwards."""
    monkeypatch.chdir(tmp_path)
    yield
    assert not os.listdir() and "unstable" not in "".join(capfd.readouterr())
    assert mujoco.MjLogConfig.get().logto_console and mujoco.MjLogConfig.get().logto_file


@pytest.mark.parametrize("field, value", [("qfrc_applied", 1e15), ("qvel", torch.nan)])
def test_a_row_that_diverges_gets_nan_and_harms_no_other(place, field, value, silent):
    def reset(data):
        legged.reset(data)
        getattr(data, field)[1::2, 7] = value

    torch.set_num_threads(2)
    policy = small_policy()
    task = {"observe": lambda data: pose(data).nan_to_num(0, 0, 0), "reward": lambda x: x.time}
    rollouts = place.rollouts(policy, reset=reset, max_steps=20, **task)
    with pytest.warns(RuntimeWarning, match="unstable") as caught:
        (returns, lengths), _ = rollouts.play(4), rollouts.play(4)
    assert sum("MuJoCo" in str(warning.message) for warning in caught) == 1
    assert returns[1::2].isnan().all() and lengths.tolist() == [20, 1, 20, 1]
    assert returns[::2].tolist() == pytest.approx([0.02 * 210] * 2, rel=1e-5)


@pytest.mark.filterwarnings("ignore:MuJoCo failed.*a control is NaN")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_control_that_is_not_finite_gets_nan(place, value, silent):
    simulator = place.simulator(reward=lambda data: data.time)
    simulator.start(0, torch.arange(3), slice(0, 3), torch.device(place.device))
    action = torch.zeros(3, 8, device=place.device)
    assert simulator.step(None, action)[2].isfinite().all()
    action[1, 5] = value
    _, _, reward, done, _ = simulator.step(None, action)
    assert reward.isnan().tolist() == done.tolist() == [False, True, False]


@pytest.mark.parametrize("force, cause", [(1e9, "unstable"), (1e11, "a control")])
def test_a_divergence_follows_nonfinite(force, cause, silent):
    """MuJoCo resets the simulation for the first force, and ignores the second."""
    policy = constant(force)
    rollouts = Rollouts(slider(SLIDER.replace('mass="2"', 'mass="0.01"')), policy)
    optimizer = zogx.optim.SNES(policy.parameters(), sigma=1, maximize=True, nonfinite="raise")
    with pytest.warns(RuntimeWarning, match=cause):
        returns = rollouts(optimizer.ask())
    assert returns.isnan().all() and rollouts.steps == 0
    with pytest.raises(ValueError, match="not finite"):
        optimizer.tell(returns)


@pytest.mark.parametrize(
    "memory, cause", [("12K", "raise <size memory"), ("30K", "stack overflow")]
)
def test_an_error_of_mujocos_or_a_full_arena_gets_nan(memory, cause, silent):
    balls = "".join(f'<geom size="0.1" pos="{i} 0 0"/>' for i in range(1, 30))
    model = f"""<mujoco><size memory="{memory}"/><worldbody><geom type="plane" size="0 0 1"/>
        <body pos="0 0 1"><joint name="z" type="slide"/>{balls}</body></worldbody>
        <actuator><motor joint="z"/></actuator></mujoco>"""

    def reset(data):
        data.qpos[1::2] = -0.89

    with pytest.warns(RuntimeWarning, match=cause):
        returns, lengths = Rollouts(slider(model, reset=reset, substeps=10), constant(0)).play(2)
    assert returns.isnan().tolist() == [False, True] and lengths.tolist() == [5, 3]


@pytest.mark.parametrize("size", ["nconmax", "njmax"])
def test_warps_overflow_gets_nan_and_names_the_keyword(warp, size):
    with pytest.warns(RuntimeWarning, match=f"raise {size} from 1$"):
        assert warp.rollouts(max_steps=16, **{size: 1}).play(4)[0].isnan().all()


def test_custom_values_follow_their_rows_and_last_for_one_episode(place):
    def reset(data):
        legged.reset(data)
        data.custom["x"] = data.qpos[:, 0].normal_()
        data.custom["first"] = data.qpos[:, 0]

    def progress(data):
        before, data.custom["x"] = data.custom["x"], data.qpos[:, 0]
        return data.qpos[:, 0] - before

    def extras(data):
        return {"moved": data.qpos[:, 0] - data.custom["first"]}

    policy = small_policy()
    rollouts = place.rollouts(policy, reset=reset, reward=progress, extras=extras)
    for _ in range(2):
        returns = rollouts(ask(policy))
        torch.testing.assert_close(returns.float(), rollouts.last.final["moved"][:, 0])
        assert 0 < returns.abs().max() < 0.1


class Progress:
    """Keeps the last position to itself."""

    last = 0

    def reset(self, data):
        self.last = data.qpos[:, 0].clone()

    def __call__(self, data):
        before, self.last = self.last, data.qpos[:, 0]
        return self.last - before


@pytest.mark.parametrize("has_reset", [False, True])
def test_a_reward_that_keeps_state_is_refused(has_reset):
    reward = Progress()
    rollouts = Rollouts(
        slider(reward=reward, reset=reward.reset if has_reset else None), constant(1)
    )
    for _ in range(2):
        with pytest.raises(ValueError, match=r"data\.custom"):
            rollouts.evaluate()


def assigns(name):
    return lambda data: setattr(data, name, 1.0) or data.time


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "task, error, message",
    [
        ({"reset": assigns("xpos")}, ValueError, r"data\.xpos, which MuJoCo computes"),
        ({"reset": lambda x: x.body("cart").xpos}, ValueError, "which MuJoCo computes"),
        ({"reset": assigns("goal")}, AttributeError, r"no field 'goal'.*data\.custom"),
        ({"reset": lambda x: x.qpos + 1}, ValueError, "wrote nothing"),
        ({"reset": lambda x: x.custom.update(goal=3)}, ValueError, r"custom\['goal'\] to 3"),
        ({"reward": assigns("xpos")}, ValueError, r"data\.xpos was changed outside of reset"),
        ({"observe": lambda x: x.qvel.mul_(2)}, ValueError, r"data\.qvel was changed"),
        ({"observe": lambda x: x.cfrc_ext}, AttributeError, "add a sensor"),
        ({"observe": lambda x: x.body("cart").qpos}, AttributeError, "a body has no 'qpos'"),
        ({"observe": lambda x: x.body("car").xpos}, KeyError, "cart"),
        ({"observe": lambda x: x.qpos.numpy()}, TypeError, "must be a tensor"),
        ({"observe": lambda x: x.qpos[0]}, ValueError, "rows on axis 0"),
        ({"reward": lambda x: x.qpos}, ValueError, "reward returned .* one value for each row"),
        ({"done": lambda x: False}, ValueError, "done returned False"),
        ({"extras": lambda x: x.qpos}, TypeError, "a dict of"),
        ({"reward": None}, TypeError, "reward must be a function"),
        ({"substeps": 0}, ValueError, "substeps is 0"),
        ({"backend": "mjx"}, ValueError, "backend is 'mjx'"),
        ({"model": "missing.xml"}, FileNotFoundError, r"no file '.*missing\.xml'"),
        ({"model": 3}, TypeError, "pass a path"),
        ({"model": "<mujoco/>"}, ValueError, "no actuator"),
    ],
)
def test_a_mistake_is_named(task, error, message, mode):
    with mode(), pytest.raises(error, match=message):
        Rollouts(slider(**task), constant(1)).evaluate()


def test_an_action_of_the_wrong_width_is_refused():
    """One output would otherwise be broadcast to all of the controls."""
    with pytest.raises(ValueError, match=r"shape \[4, 1\], but the model has 8 controls"):
        Place(None).rollouts(small_policy(outputs=1)).evaluate(4)


@pytest.mark.parametrize(
    "module, extra", [("mujoco.batch", "mujoco"), ("mujoco_warp", "mujoco-warp")]
)
def test_a_missing_library_names_its_extra(module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"zogx\[{extra}\]"):
        slider(backend="warp").reset(1)


def test_a_model_comes_in_any_form_and_is_copied(tmp_path):
    model, path, binary = mujoco.MjModel.from_xml_string(SLIDER), tmp_path / "a.xml", "a.mjb"
    path.write_text(SLIDER)
    mujoco.mj_saveModel(model, str(tmp_path / binary))
    forms = SLIDER, model, mujoco.MjSpec.from_string(SLIDER), path, str(path), tmp_path / binary
    simulators = list(map(slider, forms))
    model.opt.timestep = 1
    assert len({Rollouts(x, constant(1)).evaluate() for x in simulators}) == 1
    assert simulators[0].actions == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_rollouts_plays_the_same_episodes(place, clone):
    rollouts = place.rollouts(observe=noisy)
    with torch.inference_mode():
        expected = rollouts.play(4)[0]
    other = clone(rollouts)
    torch.testing.assert_close(rollouts.play(4)[0], expected, **place.tolerance)
    rollouts.close()
    for each in (other, rollouts):
        torch.testing.assert_close(each.play(4)[0], expected, **place.tolerance)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_policy_may_have_another_dtype(place, dtype):
    policy = small_policy()
    expected = place.rollouts(copy.deepcopy(policy), reward=height_and_speed).play(4)[0]
    returns = place.rollouts(policy.to(dtype), reward=height_and_speed).play(4)[0]
    torch.testing.assert_close(returns, expected, rtol=0, atol=0.05)


def sliding(**functions):
    xml = """<mujoco><worldbody><body><joint name="x" type="slide"/><geom size="0.1"/></body>
        </worldbody><actuator><motor joint="x"/></actuator></mujoco>"""
    functions = {"observe": lambda data: data.qpos, "reward": lambda data: data.time} | functions
    return Rollouts(zm.simulator(xml, max_steps=5, **functions), nn.Linear(1, 1))


def test_a_write_through_numpy_counts_as_one():
    def write(data):
        data.qpos.numpy()[:] = 3
        return data.time

    assert sliding(reset=write).record(2).observations[:, 0].tolist() == [[3], [3]]
    with pytest.raises(ValueError, match="qpos was changed outside of reset"):
        sliding(reward=write).play()


def test_the_trial_leaves_no_trace_and_sees_state_in_the_first_observation():
    kept = {}

    def late(data):
        kept["steps"] += 1
        return data.time * 0 + (kept["steps"] > 3)

    assert sliding(reset=lambda data: kept.update(steps=0), reward=late).evaluate(1) == 2

    def storing(data):
        kept["last"] = data.time.mean()
        return data.time

    with pytest.raises(ValueError, match="another result on the same data"):
        sliding(observe=lambda data: data.qpos + kept.get("last", 0), reward=storing).play()
