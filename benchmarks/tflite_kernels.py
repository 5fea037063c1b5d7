"""Checks the Ethos-U emulator against TensorFlow Lite's reference kernels, with no TOSA and no ExecuTorch between.

    pip install ai-edge-litert
    python benchmarks/tflite_kernels.py [TARGET...]

It writes small .tflite models with seeded weights, and has Vela compile each for every NPU that the emulator models.
Those that need the U85's further operators and formats are compiled only for that.
Every element of every output must be equal, but for two models in which Vela computes other constants.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from etsuite.flows.arm.emulator.npu import Npu
from etsuite.flows.arm.vela.compiling import read_output

MACS = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}
TARGETS = [f"ethos-{npu}-{macs}" for npu, counts in MACS.items() for macs in counts]
SAMPLES = 3
SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
RELU6 = schema.ActivationFunctionType.RELU6
IMAGE = (1, 13, 11, 19)


class Model:
    """Builds a quantized model, one operator at a time. A tensor is its index."""

    def __init__(self, dtype):
        self.dtype, self.random = np.dtype(dtype), np.random.default_rng(0)
        self.draw_weights = lambda shape: self.random.integers(-127, 128, shape)
        self.graph = schema.SubGraphT()
        self.graph.tensors, self.graph.operators, self.graph.inputs = [], [], []
        self.buffers, self.codes = [schema.BufferT()], []

    def tensor(self, shape, dtype, scales, zero_point=0, data=None, axis=0):
        tensor = schema.TensorT()
        tensor.name, tensor.shape = f"t{len(self.graph.tensors)}", list(shape)
        tensor.type = getattr(schema.TensorType, np.dtype(dtype).name.upper())
        tensor.quantization = schema.QuantizationParametersT()
        tensor.quantization.scale, tensor.quantization.quantizedDimension = list(scales), axis
        tensor.quantization.zeroPoint = [zero_point] * len(scales)
        tensor.buffer = len(self.buffers)
        self.buffers.append(schema.BufferT())
        if data is not None:
            self.buffers[-1].data = np.frombuffer(data.astype(dtype).tobytes(), np.uint8)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def activation(self, shape, scale, zero_point):
        """The scale and zero point are those for 8 bits. With 16, the range is the same, and symmetric."""
        if self.dtype == np.int16:
            scale, zero_point = scale / 256, 0
        return self.tensor(shape, self.dtype, [scale], zero_point)

    def input(self, shape=IMAGE, scale=0.031, zero_point=-7):
        self.graph.inputs.append(self.activation(shape, scale, zero_point))
        return self.graph.inputs[-1]

    def shape_of(self, tensor):
        return self.graph.tensors[tensor].shape

    def operator(self, name, inputs, output, options=None, **fields):
        code = schema.OperatorCodeT()
        code.builtinCode = getattr(schema.BuiltinOperator, name)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        operator = schema.OperatorT()
        operator.opcodeIndex, operator.inputs, operator.outputs = len(self.codes), inputs, [output]
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            operator.builtinOptions = getattr(schema, f"{options}T")()
            vars(operator.builtinOptions).update(fields)
        self.codes.append(code)
        self.graph.operators.append(operator)
        self.graph.outputs = [output]
        return output

    def weights_and_bias(self, source, shape, axis):
        channels = shape[axis]
        scales = self.random.uniform(0.5, 1, channels) / 100 / np.sqrt(np.prod(shape) / channels)
        weights = self.tensor(shape, np.int8, scales, data=self.draw_weights(shape), axis=axis)
        bias_scales = np.float32(scales) * np.float32(self.graph.tensors[source].quantization.scale[0])
        bias_type = np.int64 if self.dtype == np.int16 else np.int32
        bias = self.tensor([channels], bias_type, bias_scales, data=self.random.integers(-4000, 4000, channels))
        return weights, bias

    def windowed_shape(self, source, size, stride, padding, channels):
        lost = 0 if padding == SAME else size - 1
        return [1, *(-(-(extent - lost) // stride) for extent in self.shape_of(source)[1:3]), channels]

    def conv(self, source, size, channels=None, stride=1, padding=SAME, dilation=1, activation=0):
        """Without `channels`, it is depthwise."""
        depth = self.shape_of(source)[3]
        shape = self.windowed_shape(source, (size - 1) * dilation + 1, stride, padding, channels or depth)
        output = self.activation(shape, 0.043, 5)
        fields = {"padding": padding, "strideH": stride, "strideW": stride, "fusedActivationFunction": activation}
        fields |= {"dilationHFactor": dilation, "dilationWFactor": dilation}
        if channels:
            inputs = [source, *self.weights_and_bias(source, (channels, size, size, depth), 0)]
            return self.operator("CONV_2D", inputs, output, "Conv2DOptions", **fields)
        inputs = [source, *self.weights_and_bias(source, (1, size, size, depth), 3)]
        return self.operator("DEPTHWISE_CONV_2D", inputs, output, "DepthwiseConv2DOptions", depthMultiplier=1, **fields)

    def pool(self, name, source, size, stride, padding):
        output = self.activation(self.windowed_shape(source, size, stride, padding, self.shape_of(source)[3]), 1, 0)
        self.graph.tensors[output].quantization = self.graph.tensors[source].quantization
        fields = {"padding": padding, "strideH": stride, "strideW": stride, "filterHeight": size, "filterWidth": size}
        return self.operator(name, [source], output, "Pool2DOptions", **fields)

    def elementwise(self, name, sources, scale, zero_point, options=None, **fields):
        output = self.activation(self.shape_of(sources[0]), scale, zero_point)
        return self.operator(name, sources, output, options, **fields)

    def binary(self, name, options, other_shape=IMAGE):
        return self.elementwise(name, [self.input(), self.input(other_shape, 0.017, 11)], 0.052, -3, options)

    def residual_block(self):
        source = self.input((1, 24, 24, 16))
        narrow = self.conv(self.conv(self.conv(source, 1, 96, activation=RELU6), 3, activation=RELU6), 1, 16)
        return self.pool("MAX_POOL_2D", self.elementwise("ADD", [source, narrow], 0.06, 2, "AddOptions"), 2, 2, VALID)

    def conv_of(self, values, is_sparse=False):
        """A wide convolution whose weights are drawn from `values`. Vela chooses their format by what they are."""

        def draw(shape):
            is_kept = self.random.permuted(
                np.tile([1, 1, not is_sparse, not is_sparse], (np.prod(shape) // 4, 1)), axis=1
            )
            return self.random.choice(values, shape) * is_kept.reshape(shape)

        self.draw_weights = draw
        return self.conv(self.input((1, 2, 2, 256)), 3, 160)

    def integers(self, values):
        return self.tensor(np.shape(values), np.int32, [], data=np.array(values))

    def moved(self, name, argument, shape, options=None, **fields):
        """An operator that keeps the scale of its input, and takes one constant argument."""
        inputs = [self.input(), self.integers(argument)]
        return self.operator(name, inputs, self.activation(shape, 0.031, -7), options, **fields)

    def argmax(self):
        inputs, output = [self.input(), self.integers(3)], self.tensor(IMAGE[:3], np.int32, [])
        return self.operator("ARG_MAX", inputs, output, "ArgMaxOptions", outputType=schema.TensorType.INT32)

    def matmul(self):
        inputs = [self.input((2, 9, 70)), self.input((2, 70, 21), 0.017, 11)]
        return self.operator("BATCH_MATMUL", inputs, self.activation((2, 9, 21), 0.4, 3), "BatchMatMulOptions")

    def select_greater(self):
        first, second = self.input(), self.input()
        is_greater = self.operator("GREATER", [first, second], self.tensor(IMAGE, np.bool_, []))
        return self.operator("SELECT_V2", [is_greater, second, first], self.activation(IMAGE, 0.031, -7))

    def chain(self):
        added = self.elementwise("ADD", [self.conv(self.input(), 3, 19), self.input()], 0.06, 2, "AddOptions")
        constant = self.tensor([1], self.dtype, [0.01], 0 if self.dtype == np.int16 else -20, data=np.array([70]))
        return self.elementwise("MUL", [added, constant], 0.05, -9, "MulOptions")

    def serialize(self):
        model, builder = schema.ModelT(), flatbuffers.Builder()
        model.version, model.operatorCodes, model.subgraphs, model.buffers = 3, self.codes, [self.graph], self.buffers
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


MODELS = {
    "conv 1x1": lambda m: m.conv(m.input(), 1, 37),
    "conv 3x3, padded": lambda m: m.conv(m.input(), 3, 24),
    "conv 3x3, stride 2, relu6": lambda m: m.conv(m.input(), 3, 9, stride=2, padding=VALID, activation=RELU6),
    "conv 3x3, dilated": lambda m: m.conv(m.input(), 3, 8, dilation=2),
    "conv 9x9, 3 channels": lambda m: m.conv(m.input((1, 20, 20, 3)), 9, 16, stride=3),
    "conv 3x3, 130 channels": lambda m: m.conv(m.input((1, 6, 6, 70)), 3, 130),
    "depthwise 3x3": lambda m: m.conv(m.input(), 3),
    "depthwise 5x5, stride 2": lambda m: m.conv(m.input(), 5, stride=2),
    "max pool 2x2": lambda m: m.pool("MAX_POOL_2D", m.input(), 2, 2, VALID),
    "max pool 3x3, padded": lambda m: m.pool("MAX_POOL_2D", m.input(), 3, 2, SAME),
    "average pool 2x2": lambda m: m.pool("AVERAGE_POOL_2D", m.input(), 2, 2, VALID),
    "average pool 7x7": lambda m: m.pool("AVERAGE_POOL_2D", m.input(), 7, 1, VALID),
    "average pool 3x3, padded": lambda m: m.pool("AVERAGE_POOL_2D", m.input(), 3, 1, SAME),
    "add": lambda m: m.binary("ADD", "AddOptions"),
    "add, broadcast": lambda m: m.binary("ADD", "AddOptions", (1, 1, 1, 19)),
    "subtract, broadcast": lambda m: m.binary("SUB", "SubOptions", (1, 13, 1, 1)),
    "multiply": lambda m: m.binary("MUL", "MulOptions"),
    "minimum": lambda m: m.elementwise("MINIMUM", [m.input(), m.input()], 0.031, -7),
    "maximum": lambda m: m.elementwise("MAXIMUM", [m.input(), m.input()], 0.031, -7),
    "logistic": lambda m: m.elementwise("LOGISTIC", [m.input()], 1 / 256, -128),
    "tanh": lambda m: m.elementwise("TANH", [m.input()], 1 / 128, 0),
    "hard swish": lambda m: m.elementwise("HARD_SWISH", [m.input()], 0.02, -100),
    "leaky relu": lambda m: m.elementwise("LEAKY_RELU", [m.input()], 0.02, -80, "LeakyReluOptions", alpha=0.2),
    "softmax": lambda m: m.elementwise("SOFTMAX", [m.input((6, 40))], 1 / 256, -128, "SoftmaxOptions", beta=1.0),
    "residual block": Model.residual_block,
}
U85_MODELS = {
    "conv 3x3, stride 4": lambda m: m.conv(m.input(), 3, 24, stride=4),
    "conv, 3 weights": lambda m: m.conv_of([-90, 0, 127]),
    "conv, 15 weights": lambda m: m.conv_of(np.arange(-7, 8) * 18),
    "conv, all weights": lambda m: m.conv_of(np.arange(-127, 128)),
    "conv, sparse weights": lambda m: m.conv_of(np.arange(-127, 128), is_sparse=True),
    "average pool 9x9": lambda m: m.pool("AVERAGE_POOL_2D", m.input(), 9, 1, VALID),
    "conv, add and multiply": Model.chain,
    "matmul": Model.matmul,
    "argmax": Model.argmax,
    "select the smaller": Model.select_greater,
    "bilinear resize": lambda m: m.moved("RESIZE_BILINEAR", [26, 44], (1, 26, 44, 19), "ResizeBilinearOptions"),
    "nearest resize": lambda m: m.moved(
        "RESIZE_NEAREST_NEIGHBOR", [26, 44], (1, 26, 44, 19), "ResizeNearestNeighborOptions", halfPixelCenters=True
    ),
    "transpose": lambda m: m.moved("TRANSPOSE", [0, 3, 1, 2], (1, 19, 13, 11)),
    "reverse": lambda m: m.moved("REVERSE_V2", [3], IMAGE),
    "gather": lambda m: m.moved("GATHER", [[12, 0, 5, 5]], (1, 4, 11, 19), "GatherOptions", axis=1, batchDims=1),
}
WITH_16_BITS = ["conv 3x3, padded", "depthwise 3x3", "max pool 2x2", "average pool 2x2", "multiply"]
# In these, Vela's own constants are not TensorFlow Lite's. A few elements may then be off by one.
EXPLAINED = {
    ("leaky relu", "int8"): "the NPU only looks up a table, which Vela fills",
    ("multiply", "int16"): "Vela works out the multiplier in float32, and the kernel in float64",
}


def compile_for(target, model):
    """Return the program that Vela makes of a .tflite file."""
    vela = Path(sys.executable).with_name("vela")
    options = [f"--accelerator-config={target}", "--output-format=raw", f"--output-dir={model.parent}"]
    if "u85" in target:  # with the weights in SRAM, Vela often chooses the fast decoder
        options += ["--config=Arm/vela.ini", "--system-config=Ethos_U85_SYS_DRAM_Mid", "--memory-mode=Sram_Only"]
    subprocess.run([vela, *options, model], check=True, stdout=subprocess.DEVNULL)
    return read_output(model.with_name(f"{model.stem}_vela.npz"))


def reference_runs(model):
    """Yield seeded inputs over their whole range, with the output of the reference kernels."""
    interpreter = Interpreter(str(model), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()
    random = np.random.default_rng(1)
    for _ in range(SAMPLES):
        inputs = []
        for port in interpreter.get_input_details():
            limits = np.iinfo(port["dtype"])
            inputs.append(random.integers(limits.min, limits.max + 1, port["shape"]).astype(port["dtype"]))
            interpreter.set_tensor(port["index"], inputs[-1])
        interpreter.invoke()
        yield inputs, interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def errors_on(target, model, runs):
    """Return how far each element of the emulator's outputs is from the reference kernels'."""
    npu = Npu(compile_for(target, model))
    got = [np.frombuffer(npu.run([x.tobytes() for x in inputs])[0], wanted.dtype) for inputs, wanted in runs]
    return np.abs(np.concatenate(got).astype(int) - np.concatenate([wanted.ravel() for _, wanted in runs]))


def main(targets):
    builders, u85_targets = MODELS | U85_MODELS, [target for target in targets if "u85" in target]
    models = [
        *((name, "int8") for name in (builders if u85_targets else MODELS)),
        *((name, "int16") for name in WITH_16_BITS),
    ]
    equal = unexplained = 0
    with tempfile.TemporaryDirectory() as folder:
        for name, dtype in models:
            built, path = Model(dtype), Path(folder, "model.tflite")
            builders[name](built)
            path.write_bytes(built.serialize())
            runs = list(reference_runs(path))
            own_targets = u85_targets if name in U85_MODELS else targets
            errors = np.concatenate([errors_on(target, path, runs) for target in own_targets])
            outcome = "equal"
            if errors.any():
                reason = EXPLAINED.get((name, dtype)) if errors.max() == 1 else None
                outcome = f"{np.mean(errors > 0):.2%} differ, by up to {errors.max()}: {reason or 'UNEXPLAINED'}"
                unexplained += not reason
            equal += not errors.any()
            levels = len(np.unique([wanted for _, wanted in runs]))
            print(f"{name:28} {dtype:6} {levels:6} distinct values  {outcome}", flush=True)
    print(f"{equal} of {len(models)} models are equal on {', '.join(targets)}")
    return int(unexplained > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or TARGETS))
