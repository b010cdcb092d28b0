"""Lists the operators of one step, with all that they get from outside of the batch.

Python may decide anything in a step, from numbers that the user changes. So a kernel is used only
while a record of one small step equals that of the step it was traced from. The record also brings
the tensors and the numbers that the kernel takes as arguments.

`Twins` extends the recorder for tracing: it keeps what each tensor holds in terms of the graph.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx._utils import torch_private
from zogx.control.kernel.graph import (
    CTYPES,
    WIDE,
    Graph,
    Level,
    UnsupportedError,
    Value,
    arange,
    codes_of,
)

LIFT_FRESH = torch.ops.aten.lift_fresh.default  # torch calls it on a tensor just made from a list
NUMBERS = float, int, bool
MOST_ELEMENTS = 1 << 22  # the limit for any tensor that the step reads or makes, on the traced rows


@dataclasses.dataclass
class Needs:
    """How a kernel depends on the step's operators, each given by its position in the step."""

    numbers: set[int] = dataclasses.field(default_factory=set)  # it takes their Python numbers
    results: set[int] = dataclasses.field(default_factory=set)  # it takes their results
    # It has the values of these tensors among their arguments built in, as for an index.
    built_in: dict[int, set[int]] = dataclasses.field(default_factory=dict)


def tensors_in(values: Any) -> list[Tensor]:
    """Returns the tensors among an operator's arguments or results."""
    if isinstance(values, (list, tuple)):
        return [tensor for value in values for tensor in tensors_in(value)]
    return [values] if isinstance(values, Tensor) else []


def by_storage(params: Sequence[Tensor]) -> dict[int, list[int]]:
    """Maps the address of a storage to the numbers of the parameters that lie in it."""
    numbers: dict[int, list[int]] = {}
    for number, param in enumerate(params):
        numbers.setdefault(param.untyped_storage().data_ptr(), []).append(number)
    return numbers


class Recorder(torch_private.DispatchMode):
    """Records a step. `entries` has a tuple for each operator, and `sources` what a kernel reads.

    Use it in inference mode, where an operator such as `einsum` is one entry and not ten.
    """

    def __init__(self, needs: Needs, inputs: Sequence[Tensor], params: Sequence[Tensor]) -> None:
        super().__init__()
        self.entries: list[tuple[Any, ...]] = []
        self.sources: dict[Any, Any] = {}
        self.first_uses: dict[int, int] = {}  # of the tensors from outside, by their numbers
        self._needs, self._trained = needs, by_storage(params)
        self._tensors = list(inputs)  # they are kept alive, so that no id is used twice
        self.numbers = {id(tensor): number for number, tensor in enumerate(inputs)}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        position, needs = len(self.entries), self._needs
        kwargs = kwargs or {}
        values = (*args, *kwargs.values()) if kwargs else args
        entry = [op, *kwargs, *map(self.described, values)]
        if position in needs.numbers or position in needs.results:
            for place, value in enumerate(values):
                if type(value) in NUMBERS:
                    entry[place - len(values)] = type(value)
                    self.sources["number", position, place] = value
        if position in needs.built_in:
            tensors = tensors_in(values)
            entry += [tensors[place].tolist() for place in needs.built_in[position]]
        result = self.run(op, args, kwargs)
        results = [result] if type(result) is Tensor else tensors_in(result)
        for tensor in results:
            self._number(tensor)
        if position in needs.results:
            for place, tensor in enumerate(results):
                entry.append((tensor.shape, tensor.dtype))
                copy = tensor.clone(memory_format=torch.contiguous_format)  # the step may write it
                self.sources["result", position, place] = copy
        self.entries.append(tuple(entry))
        return result

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        return args[0].clone() if op is LIFT_FRESH else op(*args, **kwargs)

    def _number(self, tensor: Tensor) -> int:
        self._tensors.append(tensor)
        return self.numbers.setdefault(id(tensor), len(self._tensors) - 1)

    def described(self, value: Any) -> Any:
        """Returns what has to stay the same about an argument."""
        if (number := self.numbers.get(id(value))) is not None:
            return number
        if isinstance(value, NUMBERS):
            return repr(value)  # repr tells 1 from 1.0, and makes a NaN equal to itself
        if isinstance(value, (list, tuple)):
            return [self.described(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        number = self._number(value)
        self.sources["tensor", number] = value
        self.first_uses[number] = len(self.entries)
        params = self._trained.get(value.untyped_storage().data_ptr())
        layout = value.shape, value.stride(), params and value.storage_offset()
        return layout, value.dtype, value.device, params


class StorageTwin(NamedTuple):
    """The twin of a tensor's storage. Its views share it, so it sees their writes."""

    codes: Tensor
    offset: int  # in the real storage, of the first of the codes
    is_outside: bool = False


class Twins(Recorder):
    """Gives each tensor a twin. `changed` are operators whose numbers or indices have changed.

    Their numbers become the kernel's arguments, where those of the others are built into it.
    """

    def __init__(
        self, inputs: Sequence[Tensor], params: Sequence[Tensor], changed: Collection[int]
    ) -> None:
        super().__init__(Needs(), inputs, params)
        self.graph = Graph()
        self.needs = Needs()  # for later records to follow
        self.fixed: dict[Any, Tensor] = {}  # sources that never change, such as a long `arange`
        self.arithmetic: set[int] = set()  # the operators that compute with their Python numbers
        self.arguments: list[Tensor] = []  # the arguments of the operator that the step called
        self._written: set[int] = set()  # the ids of the storages' codes that were changed in place
        self._params, self._changed = params, changed
        self._made: dict[torch.UntypedStorage, StorageTwin] = {}
        # The kernel gets each tensor from outside by itself, whatever storage it lies in.
        self._given: dict[int, tuple[Tensor, StorageTwin]] = {}

    @property
    def position(self) -> int:
        """The number of the step's operator that is being traced."""
        return len(self.entries)

    @property
    def is_changed(self) -> bool:
        return self.position in self._changed

    def storage_of(self, tensor: Tensor) -> StorageTwin:
        if (twin := self._known(tensor)) is None:
            twin = self._outside(tensor)
            self._given[id(tensor)] = tensor, twin
        return twin

    def value(self, tensor: Tensor) -> Value:
        codes, offset, _ = self.storage_of(tensor)
        return Value(self.graph, view_like(codes, tensor, offset), tensor.dtype)

    def level(self, tensor: Tensor) -> Level:
        is_new = self._known(tensor) is None and not self._params_in(tensor)
        return Level.CONSTANT if is_new else self.value(tensor).level

    def is_outside(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() not in self._made

    def is_written(self, tensor: Tensor) -> bool:
        return id(self.storage_of(tensor).codes) in self._written

    def assign(self, tensor: Tensor, value: Value) -> None:
        """Sets the twin of a tensor that the step has made, or has got in its batch."""
        storage = tensor.untyped_storage()
        size = _limited(storage.nbytes() // tensor.itemsize)
        self.graph.spend(0, tensor.numel())
        if storage not in self._made or len(self._made[storage].codes) < size:
            self._made[storage] = StorageTwin(torch.zeros(size, dtype=torch.int64, device="cpu"), 0)
        codes = value.to(tensor.dtype).codes.clone()
        self._made[storage].codes[_places(tensor)] = codes.expand(tensor.shape)

    def write(self, target: Tensor, value: Value) -> None:
        """Sets the twin of a tensor that an operator has changed in place."""
        self.assign(target, value)
        self._written.add(id(self.storage_of(target).codes))

    def share(self, result: Tensor, tensors: Sequence[Tensor]) -> bool:
        """Returns whether a result is a view of one of the tensors, whose twin it then shares."""
        storage = result.untyped_storage()
        if (base := next((x for x in tensors if x.untyped_storage() is storage), None)) is None:
            return False
        if base.dtype != result.dtype:
            raise UnsupportedError("reads a tensor's bits as another dtype")
        if self.is_outside(base):
            self._given[id(result)] = result, self.storage_of(base)
        return True

    def source(self, key: Any, shape: Sequence[int], dtype: torch.dtype, level: Level) -> Value:
        """Returns an array that the kernel reads from memory."""
        ctype = CTYPES.get(dtype, "")  # another dtype may be viewed and converted, but not read
        size = _limited(torch.Size(shape).numel())
        node = self.graph.add("source", ctype, size, detail=(key, dtype), level=level)
        return Value(self.graph, codes_of(node).view(shape), dtype)

    def literals(self, tensor: Tensor) -> Value:
        """Builds a tensor's present values into the kernel."""
        if tensor.numel() < 2 * WIDE:
            return self.graph.literals(tensor)
        key = "fixed", len(self.fixed)
        self.fixed[key] = tensor.clone(memory_format=torch.contiguous_format)
        return self.source(key, tensor.shape, tensor.dtype, Level.LITERAL)

    def number(self, number: Any, dtype: torch.dtype, place: int | None) -> Value:
        """Returns a Python number. It has a place if it is an argument of the step's operator."""
        self.arithmetic.add(self.position)
        if place is None or not self.is_changed:
            return self.graph.literal(number, dtype)
        self.needs.numbers.add(self.position)
        stored = torch.float64 if isinstance(number, float) else torch.int64
        return self.source(("number", self.position, place), (), stored, Level.CONSTANT).to(dtype)

    def build_in(self, tensor: Tensor) -> bool:
        """Returns whether the graph may rely on a tensor's present values, and notes it if so.

        It may if they never change, or lie in an argument that each generation can compare.
        """
        if (level := self.level(tensor)) != Level.CONSTANT:
            return level == Level.LITERAL
        places = {
            place
            for place, x in enumerate(self.arguments)
            if x.untyped_storage() is tensor.untyped_storage() and self.level(x) == Level.CONSTANT
        }
        if places:
            self.needs.built_in.setdefault(self.position, set()).update(places)
        return bool(places)

    def _known(self, tensor: Tensor) -> StorageTwin | None:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            raise UnsupportedError(f"reads a {type(tensor).__name__}, which is no plain tensor")
        return self._made.get(tensor.untyped_storage()) or self._given.get(id(tensor), (0, None))[1]

    def _params_in(self, tensor: Tensor) -> list[int]:
        return self._trained.get(tensor.untyped_storage().data_ptr(), [])

    def _outside(self, tensor: Tensor) -> StorageTwin:
        """Makes the twin of a tensor that is neither in the batch nor made by the step."""
        if numbers := self._params_in(tensor):
            return StorageTwin(self._of_params(tensor, numbers), 0, True)
        span = span_of(tensor)
        if (key := ("tensor", self.numbers.get(id(tensor)))) in self.sources:
            value = self.source(key, span.shape, tensor.dtype, Level.CONSTANT)
        else:  # one of torch's operators has made it from a list
            value = self.literals(span)
        return StorageTwin(value.codes, int(tensor.storage_offset()), True)

    def _of_params(self, tensor: Tensor, numbers: list[int]) -> Tensor:
        """Returns the codes of a storage in which these parameters lie."""
        size = _limited(tensor.untyped_storage().nbytes() // tensor.itemsize)
        codes = torch.zeros(size, dtype=torch.int64, device="cpu")
        for number in numbers:
            param = self._params[number]
            value = self.source(("param", number), param.shape, param.dtype, Level.MEMBER)
            view_like(codes, param).copy_(value.codes)
        if not view_like(codes, tensor).all():
            raise UnsupportedError("reads a tensor that shares its memory with a trained one")
        return codes


def reads_its_writes(target: Tensor, source: Tensor) -> bool:
    """Returns whether an operator that fills the target in order may read a changed source."""
    if target.untyped_storage() is not source.untyped_storage():
        return False
    written, read = _places(target), _places(source)
    is_ahead = target.stride() == source.stride() and written.shape == read.shape
    is_ahead = is_ahead and source.storage_offset() >= target.storage_offset()
    return not is_ahead and bool(torch.isin(read.flatten(), written.flatten()).any())


def span_of(tensor: Tensor) -> Tensor:
    """Returns the part of a tensor's storage from its first element to its last, as a vector."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.as_strided((reach + 1 if tensor.numel() else 0,), (1,))


def view_like(vector: Tensor, tensor: Tensor, offset: int = 0) -> Tensor:
    """Views a vector as `tensor` views its storage, in which the vector begins at `offset`."""
    return vector.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() - offset)


def _places(tensor: Tensor) -> Tensor:
    """Returns where each of a tensor's elements is in its storage."""
    return view_like(arange(tensor.untyped_storage().nbytes() // tensor.itemsize), tensor)


def _limited(size: int) -> int:
    if size > MOST_ELEMENTS:
        raise UnsupportedError(f"has a tensor of more than {MOST_ELEMENTS:,} elements")
    return size
