"""The `data` that a MuJoCo task's functions get: MjData's fields, with a row for each episode."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zogx._utils import torch_private

# These are the fields that both back ends have, and that every step computes.
STATE = (
    *("time", "qpos", "qvel", "act", "ctrl", "qfrc_applied", "xfrc_applied"),
    *("mocap_pos", "mocap_quat", "eq_active", "userdata"),
)
_FRAME = "xpos", "xquat", "xmat"
_OF_BODIES = *_FRAME, "xipos", "xiquat", "ximat", "subtree_com", "cinert", "cvel"
_OF_DOFS = "qacc", "qfrc_actuator", "qfrc_constraint"
# These hold values from the last substep, which cannot be computed again from the new state.
OF_SUBSTEP = *_OF_DOFS, "act_dot", "actuator_force", "sensordata"
DERIVED = (
    *_OF_BODIES,
    *(f"{kind}_{name}" for kind in ("geom", "site") for name in _FRAME),
    *("xanchor", "xaxis", "ten_length", "ten_velocity", "actuator_length", "actuator_velocity"),
    *("qfrc_bias", "qfrc_passive", *OF_SUBSTEP),
)
_VIEWS = {  # for each kind of named object, its attributes and the fields that hold them
    "body": {name: name for name in (*_OF_BODIES, "xfrc_applied")},
    "geom": {name: f"geom_{name}" for name in _FRAME},
    "site": {name: f"site_{name}" for name in _FRAME},
    "joint": {x: x for x in ("qpos", "qvel", "qfrc_applied", *_OF_DOFS, "xanchor", "xaxis")},
    "sensor": {"data": "sensordata"},
}
_JOINT_SIZES = (7, 6), (4, 3), (1, 1), (1, 1)  # in qpos and in qvel: free, ball, slide and hinge


class Data:
    """Gives copies of a batch's fields as float32 tensors, each made when it is first read.

    `custom` is a dict for whatever else an episode needs, such as a goal. It lasts for the episode.
    """

    _model: Any
    _read: Callable[[str], Tensor]
    _rows: int
    _in_reset: bool
    _versions: dict[str, int]
    custom: dict[str, Any]

    def __init__(
        self,
        model: Any,
        read: Callable[[str], Tensor],
        rows: int,
        custom: dict[str, Any],
        in_reset: bool = False,
    ) -> None:
        vars(self).update(_model=model, _read=read, _rows=rows, _in_reset=in_reset)
        vars(self).update(_versions={}, custom=custom)

    def __len__(self) -> int:
        return self._rows

    def __getattr__(self, name: str) -> Tensor:
        if name not in STATE and name not in DERIVED:
            raise AttributeError(
                f"data has no field {name!r}. For another quantity of MuJoCo's, add a sensor to the"
                " model. Keep values of your own in the dict data.custom. The fields are"
                f" {', '.join(STATE + DERIVED)}"
            )
        if self._in_reset and name in DERIVED:
            raise ValueError(
                f"reset uses data.{name}, which MuJoCo computes from the start afterwards; it can"
                f" read and write {', '.join(STATE)}"
            )
        if torch.is_inference_mode_enabled():  # whose tensors do not count their writes
            with torch.inference_mode(False):
                return self.__getattr__(name)
        vars(self)[name] = value = self._read(name)
        self._versions[name] = torch_private.version(value)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "custom":
            raise AttributeError("data.custom cannot be replaced; set its keys")
        _assign(getattr(self, name), value)

    def body(self, name: str | int) -> Any:
        return _Named(self, "body", name)

    def geom(self, name: str | int) -> Any:
        return _Named(self, "geom", name)

    def site(self, name: str | int) -> Any:
        return _Named(self, "site", name)

    def joint(self, name: str | int) -> Any:
        return _Named(self, "joint", name)

    def sensor(self, name: str | int) -> Any:
        return _Named(self, "sensor", name)


def written(data: Data, compares: bool = False) -> dict[str, Tensor]:
    """Returns the fields that have been changed since they were read.

    A write through NumPy or `.data` is only seen if it `compares` their values, which is slower.
    """
    fields = vars(data)

    def differs(name: str) -> bool:
        return not fields[name].double().allclose(data._read(name).double(), 0, 0, equal_nan=True)

    return {
        name: fields[name]
        for name, version in data._versions.items()
        if torch_private.version(fields[name]) != version or (compares and differs(name))
    }


class _Named:
    """One object's part of the fields, as `MjData.body(name)` and its kin give it."""

    def __init__(self, data: Data, kind: str, name: str | int) -> None:
        vars(self).update(_data=data, _kind=kind, _object=getattr(data._model, kind)(name))

    def __getattr__(self, name: str) -> Any:
        kind, part = vars(self)["_kind"], vars(self)["_object"]
        if name not in _VIEWS[kind]:
            raise AttributeError(f"a {kind} has no {name!r}; it has {', '.join(_VIEWS[kind])}")
        field = getattr(self._data, _VIEWS[kind][name])
        if kind == "sensor":
            return field.narrow(1, int(part.adr[0]), int(part.dim[0]))
        if kind == "joint" and name.startswith("q"):
            first = part.qposadr if name == "qpos" else part.dofadr
            return field.narrow(1, int(first[0]), _JOINT_SIZES[part.type[0]][name != "qpos"])
        return field[:, part.id]

    def __setattr__(self, name: str, value: Any) -> None:
        _assign(getattr(self, name), value)


def _assign(field: Tensor, value: Any) -> None:
    field.copy_(torch.as_tensor(value))
