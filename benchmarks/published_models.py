"""Published models, each as an ONNX file with sample inputs. They are fetched from Hugging Face."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

TOKENS = 128
_MINILM = "Xenova/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Published:
    path: Path
    inputs: dict[str, np.ndarray]
    # The float32 model, if this one rounds its activations.
    original: Path | None = None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.inputs.items()}


def minilm(folder: Path, tokens: int = TOKENS) -> Published:
    """One text, the last eighth of it padding."""
    ids = np.random.default_rng(0).integers(1000, 30000, (1, tokens))
    mask = (np.arange(tokens) < tokens - tokens // 8).astype(np.int64)[None]
    inputs = {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    return Published(Path(hf_hub_download(_MINILM, "onnx/model.onnx")), inputs)


def minilm_int8(folder: Path, tokens: int = TOKENS) -> Published:
    whole = minilm(folder, tokens)
    return Published(Path(hf_hub_download(_MINILM, "onnx/model_quantized.onnx")), whole.inputs, whole.path)


def minilm_w4a32(folder: Path, tokens: int = TOKENS, level: int | None = None) -> Published:
    """By ONNX Runtime's own tool, with the defaults of its command line."""
    # Or its import would turn on every library's log.
    logging.basicConfig(level=logging.WARNING)
    from onnxruntime.quantization import matmul_nbits_quantizer as tool

    whole, path = minilm(folder, tokens), folder / f"minilm_4_bits_{level}.onnx"
    quantizer = tool.MatMulNBitsQuantizer(
        onnx.load(whole.path), block_size=32, is_symmetric=True, accuracy_level=level
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))
    return Published(path, whole.inputs, whole.path if level == 4 else None)


def minilm_w4a8(folder: Path, tokens: int = TOKENS) -> Published:
    return minilm_w4a32(folder, tokens, level=4)


def resnet18(folder: Path) -> Published:
    """Only its weights are published, so the graph is written out here."""
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    graph = helper.make_graph(
        _resnet_nodes(weights),
        "resnet18",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, image.shape)],
        [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, (1, 1000))],
        [numpy_helper.from_array(array, name) for name, array in weights.items() if array.ndim],
    )
    path = folder / "resnet18.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return Published(path, {"image": image})


def _resnet_nodes(weights: dict[str, np.ndarray]) -> list[onnx.NodeProto]:
    nodes = []

    def node(op: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(op, inputs, [f"{op}_{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def conv(x: str, name: str, norm: str, stride: int) -> str:
        pad = weights[f"{name}.weight"].shape[-1] // 2
        x = node("Conv", x, f"{name}.weight", strides=[stride] * 2, pads=[pad] * 4)
        parts = ("weight", "bias", "running_mean", "running_var")
        return node("BatchNormalization", x, *(f"{norm}.{part}" for part in parts))

    x = node("Relu", conv("image", "conv1", "bn1", 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{layer}.{number}" for layer in (1, 2, 3, 4) for number in (0, 1)):
        narrows = f"{block}.downsample.0.weight" in weights
        y = node("Relu", conv(x, f"{block}.conv1", f"{block}.bn1", 2 if narrows else 1))
        y = conv(y, f"{block}.conv2", f"{block}.bn2", 1)
        if narrows:
            x = conv(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = node("Relu", node("Add", y, x))
    x = node("Flatten", node("GlobalAveragePool", x))
    nodes.append(helper.make_node("Gemm", [x, "fc.weight", "fc.bias"], ["logits"], transB=1))
    return nodes


TEXT_MODELS = {model.__name__: model for model in (minilm, minilm_int8, minilm_w4a32, minilm_w4a8)}
MODELS: dict[str, Callable[[Path], Published]] = {**TEXT_MODELS, "resnet18": resnet18}
