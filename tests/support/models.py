"""Small models, as ONNX graphs and as Relax modules."""

import numpy as np
import onnx
import onnxruntime
import tvm
import tvm_ffi
from onnx import helper, numpy_helper
from tvm import relax

from tunery.models.tuning import CheckedModel
from tunery_models.graph import bindings, operands, relax_functions


class OnnxGraph:
    def __init__(self, **inputs):
        """Each input is its dtype and its declared dimensions."""
        self.rng = np.random.default_rng(0)
        self._nodes, self._weights = [], []
        self._inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), dims)
            for name, (dtype, dims) in inputs.items()
        ]

    def constant(self, value, dtype="float32"):
        self._weights.append(numpy_helper.from_array(np.asarray(value, dtype), f"w{len(self._weights)}"))
        return self._weights[-1].name

    def weights(self, *shape):
        return self.constant(self.rng.standard_normal(shape) / 3)

    def __call__(self, op, *inputs, results=1, **attributes):
        outputs = [f"v{len(self._nodes)}" + "_" * number for number in range(results)]
        self._nodes.append(helper.make_node(op, inputs, outputs, **attributes))
        return outputs if results > 1 else outputs[0]

    def save(self, path, *outputs, opset=17, **options):
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self._nodes, "model", self._inputs, results, self._weights)
        domains = {node.domain: 1 for node in self._nodes} | {"": opset}
        imports = [helper.make_opsetid(*entry) for entry in domains.items()]
        model = helper.make_model(graph, opset_imports=imports, ir_version=8 if opset < 21 else 10)
        onnx.save(model, path, **options)
        return path


def encoder(path):
    """An embedding, masked attention with two heads, a GELU and a layer norm, spelled as exporters do."""
    g = OnnxGraph(ids=("int64", ["batch", "tokens"]), mask=("int64", ["batch", "tokens"]))
    x = g("Gather", g.weights(50, 16), "ids")
    hidden = g("Sub", g.constant(1), g("Cast", g("Unsqueeze", "mask", g.constant([1, 2], "int64")), to=1))

    def linear(x):
        return g("Add", g.weights(16), g("MatMul", x, g.weights(16, 16)))

    def heads(order):
        return g("Transpose", g("Reshape", linear(x), g.constant([0, 0, 2, 8], "int64")), perm=order)

    scores = g("Div", g("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), g.constant(8**0.5))
    chances = g("Softmax", g("Add", scores, g("Mul", hidden, g.constant(np.finfo("float32").min))))
    mixed = g("Transpose", g("MatMul", chances, heads([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    y = linear(g("Reshape", mixed, g.constant([0, 0, 16], "int64")))
    y = g("Add", g("Mul", y, g("Add", g("Erf", g("Div", y, g.constant(2**0.5))), g.constant(1))), x)
    centred = g("Sub", y, g("ReduceMean", y, axes=[-1]))
    variance = g("ReduceMean", g("Pow", centred, g.constant(2)), axes=[-1])
    normal = g("Div", centred, g("Sqrt", g("Add", variance, g.constant(1e-12))))
    return g.save(path, g("Add", g("Mul", normal, g.weights(16)), g.weights(16)))


def onnx_runtime(path, **inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)


def relax_module(body, **inputs):
    """`body` takes a variable for each input, which is a float32 tensor's shape or a Relax type."""
    builder = relax.BlockBuilder()
    params = [
        relax.Var(name, relax.TensorType(kind, "float32") if isinstance(kind, list) else kind)
        for name, kind in inputs.items()
    ]
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(body(*params))
        builder.emit_func_output(result)
    return builder.get()


def checked(model, shape=None, inputs=None):
    """The check that comes before tuning, of the first function."""
    return CheckedModel(model, shape, inputs).checks[0]


def run(mod, *arguments, target="llvm"):
    """Built by TVM alone. Returns a list of arrays."""
    machine = relax.VirtualMachine(tvm.compile(mod, target), tvm.cpu())
    out = machine["main"](*(tvm.runtime.tensor(a) if isinstance(a, np.ndarray) else a for a in arguments))
    return [part.numpy() for part in ([out] if isinstance(out, tvm.runtime.Tensor) else out)]


def constant_bytes(mod):
    """What a library holds of them: equal ones once."""
    found = {}
    for _, func in relax_functions(mod):
        for constant in (x for binding in bindings(func) for x in operands(binding.value)):
            if isinstance(constant, tvm.ir.GenericConst):
                found[tvm_ffi.structural_hash(constant)] = constant.value.numpy().nbytes
    return sum(found.values())
