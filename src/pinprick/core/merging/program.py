"""A tape as torch's own calls with kernels between them. A formula is computed only when a call needs it."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

from pinprick.core.merging import nvrtc
from pinprick.core.merging.kernel import Kernel
from pinprick.core.merging.tape import Block, Call, Tape, View, leaves, replaced


class Program:
    def __init__(self, tape: Tape) -> None:
        self.device = tape.device
        self.stages: list[Kernel | Call] = []
        self._stored: set[Block] = set()
        self._computed: set[Block] = set()
        self._changes = tape.changes
        for content in self._changes.values():
            content.readers.append(None)
        for call in tape.calls:
            self._compute(call.reads)
            self.stages.append(call)
        self._write_back()
        self._sources = {stage: stage.source for stage in self.stages if isinstance(stage, Kernel)}
        self._launchers = nvrtc.compiled(list(self._sources.values()), self.device)

    def __call__(self) -> None:
        memory: dict[Block, UntypedStorage] = {}

        def storage(block: Block) -> UntypedStorage:
            if block.given is None and block not in memory:
                memory[block] = torch.empty(block.size, dtype=block.dtype, device=self.device).untyped_storage()
            return memory[block] if block.given is None else block.given

        def tensor(view: View) -> Tensor:
            held = storage(view.block)
            blank = torch.empty(0, dtype=view.dtype, device=held.device)
            return blank.set_(held, view.offset, view.shape, view.strides)

        last_use = {block: stage for stage in self.stages for block in _blocks(stage)}
        for stage in self.stages:
            if isinstance(stage, Kernel):
                pieces = [storage(block) for block in stage.pointers]
                self._launchers[self._sources[stage]](stage.size // stage.width, pieces)
            else:
                results = stage.operator(*replaced(stage.args, View, tensor), **replaced(stage.kwargs, View, tensor))
                for view, result in zip(stage.results, leaves(results), strict=True):
                    if view is not None:
                        memory[view.block] = result.untyped_storage()
                        if memory[view.block].nbytes() < view.block.size * view.dtype.itemsize:
                            raise NotImplementedError(f"{stage.operator} gave a smaller result than before.")
            for block in _blocks(stage):
                if last_use[block] is stage:
                    memory.pop(block, None)

    def _compute(self, blocks: Iterable[Block]) -> None:
        """Put these blocks in memory, with whatever is computed on the way and wanted again."""
        wanted = dict.fromkeys(block for block in blocks if block.formula is not None)
        for size in sorted({block.size for block in wanted}):
            due = [block for block in wanted if block.size == size and block not in self._stored]
            if not due:
                continue
            kernel = self._kernel({block: block for block in due})
            self._computed.update(block for block, _ in kernel.elements)
            for block, index in list(kernel.elements):
                whole = index == "i" and block.size == size and block.formula is not None
                wanted_again = not self._computed.issuperset(block.readers)
                if whole and wanted_again and block not in self._stored and block not in due:
                    kernel.store(block, block)
                    due.append(block)
            self._stored.update(due)
            self.stages.append(kernel)

    def _write_back(self) -> None:
        """Overwrite older memory, the largest first. What another thread or kernel still reads has to wait."""
        late: dict[Block, Block] = {}
        for kernel in self._kernels_by_size(self._changes):
            for block, index in kernel.elements:
                if block in self._changes and (
                    block.size > kernel.size or (block.size == kernel.size and index != "i")
                ):
                    late[block] = self._changes[block]
        self._compute(late.values())
        early = {place: content for place, content in self._changes.items() if place not in late}
        self.stages += self._kernels_by_size(early) + self._kernels_by_size(late)

    def _kernels_by_size(self, contents: dict[Block, Block]) -> list[Kernel]:
        return [
            self._kernel({place: content for place, content in contents.items() if place.size == size})
            for size in sorted({place.size for place in contents}, reverse=True)
        ]

    def _kernel(self, contents: dict[Block, Block]) -> Kernel:
        kernel = Kernel(next(iter(contents)).size, self._stored)
        for place, content in contents.items():
            kernel.store(content, place)
        return kernel


def _blocks(stage: Kernel | Call) -> list[Block]:
    if isinstance(stage, Kernel):
        return list(stage.pointers)
    return stage.reads + [view.block for view in stage.results if view is not None]
