"""The operators that some work runs, noted so that each piece of memory is written once."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from string import Formatter
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from pinprick.core.merging import formulas
from pinprick.core.merging.rewrites import REWRITES

_aten = torch.ops.aten
_MOST_BYTES = 2**32  # Indices are unsigned 32-bit numbers.


@dataclass(eq=False)
class Block:
    """A piece of memory with one content."""

    dtype: torch.dtype
    size: int
    given: UntypedStorage | None = None  # If it is older than the work.
    formula: "Formula | None" = None
    readers: list["Block | None"] = field(default_factory=list)  # None stands for a `Call`.


@dataclass(frozen=True)
class View:
    block: Block
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass
class Formula:
    text: str
    operands: dict[str, View | float]
    dtype: torch.dtype  # To which they are converted.
    layout: View  # The result, to whose shape they are broadcast.


@dataclass(eq=False)
class Call:
    """An operator that torch itself has to run."""

    operator: Any
    args: Any
    kwargs: dict[str, Any]
    results: list[View | None]

    @property
    def reads(self) -> list[Block]:
        return [view.block for view in leaves([self.args, *self.kwargs.values()]) if isinstance(view, View)]


def leaves(nested: Any) -> Iterator[Any]:
    for part in nested if isinstance(nested, list | tuple) else [nested]:
        yield from leaves(part) if isinstance(part, list | tuple) else [part]


def replaced(nested: Any, kind: type, change: Any) -> Any:
    if isinstance(nested, dict):
        return {key: replaced(part, kind, change) for key, part in nested.items()}
    if isinstance(nested, list | tuple):
        return [replaced(part, kind, change) for part in nested]
    return change(nested) if isinstance(nested, kind) else nested


class Tape(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device = device
        self.calls: list[Call] = []
        self._given: dict[int, Block] = {}
        self._latest: dict[int, Block] = {}  # By address, which a later tensor may take over.

    @property
    def changes(self) -> dict[Block, Block]:
        """What each older piece of memory holds at the end, where that is new."""
        return {block: self._latest[at] for at, block in self._given.items() if self._latest[at] is not block}

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = REWRITES[func](self._run, *args, **kwargs) if func in REWRITES else None
        return self._run(func, *args, **kwargs) if result is None else result

    def _run(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        result = operator(*args, **kwargs)
        if operator.is_view or operator is _aten._unsafe_view.default or torch.Tag.inplace_view in operator.tags:
            return result
        schema = operator._schema.arguments
        arguments = {entry.name: entry.default_value for entry in schema if entry.has_default_value()}
        arguments |= {entry.name: value for entry, value in zip(schema, args, strict=False)} | kwargs
        if not self._note_formula(operator.overloadpacket.__name__.removesuffix("_"), arguments, result):
            for entry in schema:
                if entry.alias_info is not None and entry.alias_info.is_write:
                    replaced(arguments[entry.name], Tensor, self._make_private)
            self._note_call(operator, args, kwargs, result)
        return result

    def _note_formula(self, name: str, arguments: dict[str, Any], result: Any) -> bool:
        if not isinstance(result, Tensor) or not self._suits(result) or not _fills_its_memory(result):
            return False
        dtype = formulas.number_format(name, arguments, result)
        if (text := formulas.formula(name, arguments, dtype)) is None:
            return False
        fields = [key for _, key, _, _ in Formatter().parse(text) if key and key != formulas.POSITION]
        operands = {key: arguments[key] for key in fields}
        if not all(isinstance(value, int | float) or self._suits(value) for value in operands.values()):
            return False
        views = replaced(operands, Tensor, self._view)
        if any(view.dtype != view.block.dtype for view in views.values() if isinstance(view, View)):
            return False
        if any(result is value for value in arguments.values()):
            self._view(result)  # Its memory may be older than the work, though this formula does not read it.
        self._define(text, views, dtype, self._new(result))
        return True

    def _note_call(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        call = Call(operator, replaced(args, Tensor, self._view), replaced(kwargs, Tensor, self._view), [])
        for block in call.reads:
            block.readers.append(None)
        old = {_address(value) for value in leaves([args, *kwargs.values()]) if isinstance(value, Tensor)}
        for value in leaves(result):
            call.results.append(self._new(value) if isinstance(value, Tensor) and _address(value) not in old else None)
        self.calls.append(call)

    def _make_private(self, tensor: Tensor) -> None:
        """Formulas are computed late, so torch may overwrite only what none of them can still want."""
        block = self._view(tensor).block
        if block.given is None and not block.readers:
            return
        if not self._suits(tensor) or tensor.dtype != block.dtype:
            raise NotImplementedError(f"A {tensor.dtype} tensor on {tensor.device} is changed in place.")
        copy = self._latest[_address(tensor)] = Block(block.dtype, block.size)
        old, new = (View(each, block.dtype, 0, (block.size,), (1,)) for each in (block, copy))
        self._define("{self}", {"self": old}, block.dtype, new)

    def _define(self, text: str, operands: dict[str, View | float], dtype: torch.dtype, layout: View) -> None:
        layout.block.formula = Formula(text, operands, dtype, layout)
        for operand in operands.values():
            if isinstance(operand, View):
                operand.block.readers.append(layout.block)

    def _suits(self, value: object) -> bool:
        if not isinstance(value, Tensor) or value.device != self.device or value.dtype not in formulas.TYPES:
            return False
        return value.numel() > 0 and value.untyped_storage().nbytes() < _MOST_BYTES

    def _new(self, tensor: Tensor) -> View:
        self._latest[_address(tensor)] = Block(tensor.dtype, tensor.untyped_storage().nbytes() // tensor.itemsize)
        return self._view(tensor)

    def _view(self, tensor: Tensor) -> View:
        address, storage = _address(tensor), tensor.untyped_storage()
        if address not in self._latest or not address:
            given = Block(tensor.dtype, storage.nbytes() // tensor.itemsize, storage)
            self._latest[address] = self._given[address] = given
        block = self._latest[address]
        if block.size != storage.nbytes() // block.dtype.itemsize:
            raise NotImplementedError("A tensor's memory changed its size unseen.")
        return View(block, tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _fills_its_memory(tensor: Tensor) -> bool:
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.nbytes == tensor.untyped_storage().nbytes() and tensor.permute(order).is_contiguous()
