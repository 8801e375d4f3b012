"""The source of one kernel: element `i` of some blocks of one size, from the blocks that are in memory."""

from collections.abc import Container

import torch

from pinprick.core.merging.formulas import POSITION, SELECTIONS, TYPES, literal
from pinprick.core.merging.tape import Block, View

_MOST_LINES = 2000
_WIDE_FROM, _WIDTH = 2**19, 4  # From this size on, a thread takes several neighbours and loads them at once.


class Kernel:
    def __init__(self, size: int, in_memory: Container[Block]) -> None:
        self.size, self._in_memory = size, in_memory
        self.width = _WIDTH if size >= _WIDE_FROM and size % _WIDTH == 0 else 1
        self.elements: dict[tuple[Block, str], str] = {}  # The variable that holds a block's element at an index.
        self.pointers: dict[Block, str] = {}
        self._lines: dict[str, str] = {}
        self._stores: list[str] = []

    @property
    def source(self) -> str:
        """Parameters and body. The size is a parameter, so that one compilation serves all batch sizes."""
        types = {name: TYPES[block.dtype][0] for block, name in self.pointers.items()}
        lines = [
            f"(unsigned threads{''.join(f', {kind}* __restrict__ {name}' for name, kind in types.items())}) {{",
            *(f"{name} = ({kind}*)__builtin_assume_aligned({name}, 16);" for name, kind in types.items()),
            "unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;",
            "if (thread >= threads) return;",
            "#pragma unroll",
            f"for (unsigned j = 0; j < {self.width}; j++) {{",
            f"unsigned i = thread * {self.width} + j;",
            *(f"auto {name} = {text};" for text, name in self._lines.items()),
            *self._stores,
            "}}",
        ]
        return "\n".join(lines)

    def store(self, content: Block, place: Block) -> None:
        value = self._element(content, "i")
        self._stores.append(f"{self._pointer(place)}[i] = {'narrow' * (place.dtype == torch.float16)}({value});")

    def _element(self, block: Block, index: str) -> str:
        if (block, index) in self.elements:
            return self.elements[block, index]
        if (formula := block.formula) is None or block in self._in_memory:
            text = f"{'widen' * (block.dtype == torch.float16)}({self._pointer(block)}[{index}])"
        else:
            values = {
                name: self._operand(operand, formula.layout, index, formula.dtype)
                for name, operand in formula.operands.items()
            }
            text = _converted(
                formula.text.format_map(values | {POSITION: index}), block.dtype, formula.text in SELECTIONS
            )
        self.elements[block, index] = self._named(text)
        return self.elements[block, index]

    def _operand(self, operand: View | float, layout: View, index: str, dtype: torch.dtype) -> str:
        if not isinstance(operand, View):
            return f"(({TYPES[dtype][1]}){literal(operand)})"
        place = address(operand, layout, index)
        value = self._element(operand.block, place if place == index else self._named(place))
        return value if operand.dtype == dtype else self._named(_converted(value, dtype, operand.dtype == torch.bool))

    def _named(self, text: str) -> str:
        if len(self._lines) > _MOST_LINES:
            raise NotImplementedError("The kernel is too long to compile quickly.")
        return self._lines.setdefault(text, f"v{len(self._lines)}")

    def _pointer(self, block: Block) -> str:
        return self.pointers.setdefault(block, f"p{len(self.pointers)}")


def address(operand: View, layout: View, index: str) -> str:
    """Where an operand's element lies in its block, for the result's element that lies at `index` in its own."""
    own = zip(operand.shape[::-1], operand.strides[::-1], strict=True)
    axes = zip(layout.strides[::-1], layout.shape[::-1], own, strict=False)
    runs: list[list[int]] = []  # Axes that follow each other in both count as one.
    for period, length, stride in sorted((a, b, stride) for a, b, (side, stride) in axes if side > 1 and stride):
        if runs and (period, stride) == (runs[-1][0] * runs[-1][1], runs[-1][2] * runs[-1][1]):
            runs[-1][1] *= length
        else:
            runs.append([period, length, stride])
    terms = [
        index
        + f" / {period}u" * (period > 1)
        + f" % {length}u" * (period * length < layout.block.size)
        + f" * {stride}u" * (stride > 1)
        for period, length, stride in runs
    ]
    return " + ".join(terms + [f"{operand.offset}u"] * (operand.offset > 0)) or (
        "0u" if layout.block.size > 1 else index
    )


def _converted(text: str, dtype: torch.dtype, exact: bool) -> str:
    return f"widen(narrow({text}))" if dtype == torch.float16 and not exact else f"({TYPES[dtype][1]})({text})"
