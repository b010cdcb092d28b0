"""Steps many simulations of one model, on `mujoco.batch` or on MuJoCo Warp.

Both classes have the same methods. After a step, positions, velocities and their sensors are those
of the new state, and forces and accelerations are those of the last substep.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import mujoco
import mujoco.batch
import numpy as np
import torch
from torch import Tensor

from zogx.integrations._mujoco_data import OF_SUBSTEP, STATE

_UNSTABLE = "the simulation is unstable; try a shorter timestep, or limit the controls"
_NO_MEMORY = 'the contacts or constraints do not fit; raise <size memory="..."/> in the model'
_WARNINGS = {
    "mjWARN_INERTIA": "the inertia matrix is nearly singular; give the joints some armature",
    "mjWARN_BADCTRL": "a control is NaN or huge; check the policy, or set a ctrlrange",
    "mjWARN_CONTACTFULL": _NO_MEMORY,
    "mjWARN_CNSTRFULL": _NO_MEMORY,
}


def defaults(model: mujoco.MjModel) -> dict[str, Tensor]:
    """Returns the state of a simulation that has just been reset, without an axis for the rows."""
    data = mujoco.MjData(model)
    return {name: _copied(name, np.asarray(getattr(data, name))) for name in STATE}


def _copied(name: str, values: np.ndarray) -> Tensor:
    with np.errstate(over="ignore"):
        return torch.from_numpy(values.astype(bool if name == "eq_active" else np.float32))


class BatchPhysics:
    """Runs `mujoco.batch` on the CPU."""

    def __init__(self, model: mujoco.MjModel, rows: int, substeps: int, threads: int) -> None:
        # Sleep, IPC and plugins keep state in the MjData, which a thread's rows otherwise share.
        keeps_state = int(mujoco.mjtEnableBit.mjENBL_SLEEP) | int(mujoco.mjtEnableBit.mjENBL_IPC)
        persistent = bool(model.opt.enableflags & keeps_state or model.nplugin or model.nflex)
        self._batch = mujoco.batch.Batch(model, rows, threads, persistent)
        self._fields = {name: self._batch.bind(name) for name in STATE + OF_SUBSTEP}
        self._kept: dict[str, np.ndarray] = {}  # stands in for those fields until the next call
        self._substeps = substeps
        self._errors: set[str] = set()
        self._silent = mujoco.MjLogConfig.get()
        self._silent.logto_console = self._silent.logto_file = False

    def read(self, name: str) -> Tensor:
        """Returns a copy of a field."""
        if name not in self._fields:
            # A new field is zero until a call fills it, and that call spoils the substep's fields.
            kept = self._kept or {x: self._fields[x].copy() for x in OF_SUBSTEP}
            self._fields[name] = self._batch.bind(name)
            self._call(self._batch.forward, stage=mujoco.mjtStage.mjSTAGE_VEL)
            self._kept = kept
        return _copied(name, self._kept.get(name, self._fields[name]))

    def start(self, fields: dict[str, Tensor]) -> None:
        """Resets all rows, writes these fields, and computes the others."""
        self._live = np.ones(self._batch.nsim, bool)
        self._call(self._batch.reset, stage=mujoco.mjtStage.mjSTAGE_NONE)
        for name, value in fields.items():
            self._fields[name][...] = value.numpy(force=True)
        self._call(self._batch.forward)

    def step(self, action: Tensor) -> Tensor | None:
        """Steps the live rows. Returns a mask of those that fail, or None if none does."""
        batch, live, ctrl = self._batch, self._live, self._fields["ctrl"]
        ctrl[...] = (action.float() if action.dtype == torch.bfloat16 else action).numpy(force=True)
        self._call(batch.step, live, self._substeps, mujoco.mjtStage.mjSTAGE_VEL)
        # MuJoCo resets a simulation that diverges, and only its counters of warnings show that.
        # It also clips an infinite control.
        if not (batch.warning.any() or batch.status.any()) and np.isfinite(ctrl).all():
            return None
        failed = batch.warning[:, :, 1].any(1) | (batch.status != 0) | ~np.isfinite(ctrl).all(1)
        return torch.from_numpy(failed & live) if (failed & live).any() else None

    def end(self, *masks: Tensor | None) -> Tensor:
        """Ends the rows in these masks, and returns a mask of all that have ended."""
        for mask in masks:
            if mask is not None:
                self._live = self._live & (mask.numpy(force=True) == 0)
        return torch.from_numpy(~self._live)

    def is_over(self) -> bool:
        """Returns whether all rows are known to have ended."""
        return not self._live.any()

    def failures(self) -> set[str]:
        """Returns the causes of failures so far. Those of earlier episodes may be left out."""
        kinds = np.flatnonzero(self._batch.warning[:, :, 1].any(0))
        return self._errors | {_WARNINGS.get(mujoco.mjtWarning(k).name, _UNSTABLE) for k in kinds}

    def _call(self, method: Callable[..., None], *args: Any, **keywords: Any) -> None:
        """Calls the batch with MuJoCo's log off, which has a line for each row that fails."""
        before, self._kept = mujoco.MjLogConfig.get(), {}
        try:
            self._silent.set()
            method(*args, **keywords)
        except mujoco.batch.SimulationError as error:  # the other rows have taken their step
            self._errors = self._errors or {self._batch.error(int(error.ids[0]))}
        finally:
            before.set()


class WarpPhysics:
    """Runs MuJoCo Warp on a device. A step is one graph, and only `failures` waits for it."""

    def __init__(
        self,
        model: mujoco.MjModel,
        rows: int,
        substeps: int,
        device: torch.device,
        sizes: dict[str, int | None],
    ) -> None:
        try:
            import mujoco_warp as mjw
            import warp as wp
        except ImportError as error:
            raise ImportError(
                "MuJoCo Warp is missing: pip install 'zogx[mujoco-warp]', or pass backend=\"batch\""
                " for physics on the CPU"
            ) from error
        wp.init()
        self._device, self._warp_device = device, wp.device_from_torch(device)
        # A row that has ended is reset at each step. It would otherwise diverge or fall over, and
        # fill the buffer of contacts that all rows share.
        self._ended = torch.ones(rows, dtype=torch.bool, device=device)
        self._causes = torch.zeros(rows, dtype=torch.int32, device=device)
        self._kinds = mjw.OverflowType
        limits = mjw.OverflowType.ITERATIONS | mjw.OverflowType.LS_ITERATIONS  # these are no faults
        self._faults = int(mjw.OverflowType.ALL & ~limits)
        with self._on_warps_stream():
            m = mjw.put_model(model)
            m.opt.warn_overflow = False
            self._data = d = mjw.make_data(model, rows, **sizes)
            ended = wp.from_torch(self._ended)

            def step() -> None:
                mjw.reset_data(m, d, ended)
                for _ in range(substeps):
                    mjw.step(m, d)
                mjw.step1(m, d)

            self._reset = lambda: mjw.reset_data(m, d, ended)
            self._forward = lambda: mjw.forward(m, d)
            self._step = step
            if device.type == "cpu" or wp.is_mempool_enabled(self._warp_device):
                step()  # compiles and loads the kernels, before they are captured
                with wp.ScopedCapture() as capture:
                    step()
                self._captured = step  # it holds the arrays that the graph uses
                self._step = lambda: wp.capture_launch(capture.graph)

    @contextlib.contextmanager
    def _on_warps_stream(self) -> Iterator[None]:
        """Orders the block's launches after torch's earlier work, and before its later work."""
        import warp as wp

        with wp.ScopedDevice(self._warp_device):
            if self._device.type != "cuda":
                yield
                return
            ours = torch.cuda.current_stream(self._device)
            theirs = wp.stream_to_torch(self._warp_device)
            theirs.wait_stream(ours)
            try:
                yield
            finally:
                ours.wait_stream(theirs)

    def _field(self, name: str) -> Tensor:
        import warp as wp

        return wp.to_torch(getattr(self._data, name))

    def read(self, name: str) -> Tensor:
        if name.endswith("mat"):  # Warp keeps only the quaternions
            return _matrices(self._field(name.replace("mat", "quat")))
        return self._field(name).clone()

    def start(self, fields: dict[str, Tensor]) -> None:
        self._ended.fill_(True)
        self._causes.zero_()
        with self._on_warps_stream():
            self._reset()
        self._ended.fill_(False)
        for name, value in fields.items():
            self._field(name).copy_(value)
        with self._on_warps_stream():
            self._forward()

    def step(self, action: Tensor) -> Tensor:
        is_bad = ~self._field("ctrl").copy_(action.detach()).isfinite().all(1)
        self._ended |= is_bad
        with self._on_warps_stream():
            self._step()
        state = torch.cat([self._field("qpos"), self._field("qvel")], 1)
        is_unstable = ~(state.abs() <= mujoco.mjMAXVAL).all(1)
        causes = self._field("overflow") & self._faults | is_unstable * int(self._kinds.BADQACC)
        self._causes |= causes.masked_fill_(self._ended, 0)
        return is_bad | (self._causes != 0)

    def end(self, *masks: Tensor | None) -> Tensor:
        for mask in masks:
            if mask is not None:
                self._ended.logical_or_(mask)
        return self._ended.clone()

    def is_over(self) -> bool:
        return self._ended.is_cpu and bool(self._ended.all())

    def failures(self) -> set[str]:
        d, flags = self._data, set(self._causes.tolist())
        contacts = f"the contacts do not fit; raise nconmax from {d.naconmax // d.nworld}"
        known = dict.fromkeys(("BROADPHASE", "NARROWPHASE", "CCD"), contacts)
        known["NEFC"] = f"the constraints do not fit; raise njmax from {d.njmax}"
        known["NJMAX_NNZ"] = "the constraints' Jacobian does not fit; raise nconmax and njmax"
        known["BADQACC"] = _UNSTABLE
        return {
            known.get(kind.name, f"MuJoCo Warp's buffer for {kind.name} is too small")
            for flag in flags
            for kind in self._kinds(flag)
        }


def _matrices(quaternions: Tensor) -> Tensor:
    """Returns the rotation matrices of unit quaternions, flattened row by row as MuJoCo's are."""
    w, x, y, z = quaternions.unbind(-1)
    halves = (
        *(0.5 - y * y - z * z, x * y - w * z, x * z + w * y),
        *(x * y + w * z, 0.5 - x * x - z * z, y * z - w * x),
        *(x * z - w * y, y * z + w * x, 0.5 - x * x - y * y),
    )
    return 2 * torch.stack(halves, -1)
