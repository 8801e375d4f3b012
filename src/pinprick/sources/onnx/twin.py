"""An ONNX graph as a torch module with gradients. It only guides, so it need not round as ONNX Runtime does."""

import warnings
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import ModelProto, NodeProto
from onnx2pytorch import ConvertModel
from torch import Tensor, nn
from torch.nn.functional import interpolate

from pinprick.sources.code_files import AnyBatch
from pinprick.sources.onnx.editing import Editor, attributes_of
from pinprick.sources.onnx.floats import InFloats, is_quantised
from pinprick.sources.onnx.runtime import Layout, Runtime, scores_among, session_options

_TRIAL_IMAGES, _USUAL_SHAPE = 3, (3, 224, 224)
_MOST_ERROR, _MOST_QUANTISED_ERROR = 0.02, 0.5  # These are shares of the norm of the runtime's scores.

# The converter's layers use torch in ways that it warns of on every pass, and that a user can do nothing about.
warnings.filterwarnings("ignore", module="onnx2pytorch")
warnings.filterwarnings("ignore", "Using a non-tuple sequence", module="pinprick")


class Twin(nn.Module):
    def __init__(self, model: ModelProto, layout: Layout) -> None:
        super().__init__()
        self.graph, self.layout = ConvertModel(model), layout
        # The converter keeps the graph to walk it, and has copied the weights. Quicker forms copy the module again.
        model.graph.ClearField("initializer")

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.graph(self.layout.arranged(images))
        return scores_among(outputs) if isinstance(outputs, list) else outputs


def twin_of(file: Path, runtime: Runtime) -> nn.Module:
    """Raises an exception of any kind if the graph cannot be converted, or if the result computes something else."""
    layout, model = runtime.layout, _simplified(onnx.load(file))
    if (quantised := is_quantised(model.graph)) or layout.dtype == torch.uint8:
        editor = InFloats(model.graph)
        editor.rewrite(editor.replacement)
        model = _simplified(model)
    shape = [side or usual for side, usual in zip(layout.shape, _USUAL_SHAPE, strict=True)]
    blotches = torch.rand(_TRIAL_IMAGES, shape[0], 8, 8, generator=torch.Generator().manual_seed(0))
    images = interpolate(blotches, shape[1:], mode="bilinear")
    expected = AnyBatch(runtime, layout.batch or 1, layout.batch or _TRIAL_IMAGES)(images).float()
    expected = expected.reshape(_TRIAL_IMAGES, -1)

    def checked(twin: nn.Module) -> nn.Module:
        with torch.enable_grad():
            scores = twin.eval().requires_grad_(False)(images.clone().requires_grad_()).reshape(expected.shape)
        error = ((scores.detach() - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-3)).median()
        if not (scores.requires_grad and error <= (_MOST_QUANTISED_ERROR if quantised else _MOST_ERROR)):
            raise ValueError("it gives other scores" if scores.requires_grad else "no gradient reaches its output")
        return twin

    if layout.batch is None:
        return checked(Twin(model, layout))
    # Exporters fix the batch size by default, and a search that takes one image at a time is several times slower.
    with suppress(Exception):
        return checked(Twin(_for_any_batch(model, layout.batch), layout))
    return checked(AnyBatch(Twin(model, layout), layout.batch, layout.batch))


def _simplified(model: ModelProto) -> ModelProto:
    """With its constants folded, since the converter needs each layer's weights as such."""
    with TemporaryDirectory() as folder:
        options = session_options()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(Path(folder, "model.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return onnx.load(options.optimized_model_filepath)


def _for_any_batch(fixed: ModelProto, batch: int) -> ModelProto:
    """A copy in which reshapes leave the first axis open, and a transformer's class token follows it."""
    model = ModelProto()
    model.CopyFrom(fixed)
    editor = Editor(model.graph)

    def for_each_image(name: str) -> str:
        if (token := editor.value(name)) is None or token.ndim < 2:
            return name
        count = editor.node("Gather", editor.node("Shape", model.graph.input[0].name), editor.constant([0], np.int64))
        shape = editor.node("Concat", count, editor.constant(token.shape[1:], np.int64), axis=0)
        return editor.node("Expand", editor.constant(token[:1], token.dtype), shape)

    def replacement(node: NodeProto) -> list[str] | None:
        if node.op_type == "Concat":
            return [editor.node("Concat", *map(for_each_image, node.input), **attributes_of(node))]
        if node.op_type != "Reshape" or (shape := editor.value(node.input[1])) is None:
            return None
        # In a shape, -1 stands for what is left, and 0 for the input's own side.
        first = -1 if -1 not in shape else 0 if shape[0] == batch else shape[0]
        return [editor.node("Reshape", node.input[0], editor.constant([first, *shape[1:]], np.int64))]

    editor.rewrite(replacement)
    return model
