"""Compiles traced loops, and hands them to TensorFlow as an operation, through its C interface."""

import ctypes
import functools
import math
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import tensorflow as tf
from llvmlite import binding, ir
from tensorflow.python import _pywrap_tensorflow_internal

from cnn_raw.kernels.loops.arrays import Array
from cnn_raw.kernels.loops.code import FEATURES, INT, LONG, POINTER, VOID, Code

TENSORFLOW = ctypes.CDLL(_pywrap_tensorflow_internal.__file__)
AVAILABLE = hasattr(TENSORFLOW, "TF_NewKernelBuilder")  # a build may keep its C interface to itself
MISFIT = b"a convolution's input is not of its static shape\0"
COMPILER = ThreadPoolExecutor(1)  # starts its thread when first used
ENGINES: list[Future] = []  # they own the machine code, which TensorFlow may call until the process ends


def run(loops: Callable, settings: Any, a: tf.Tensor, b: tf.Tensor, shape: tuple[int, ...]) -> tf.Tensor:
    """What loops(code, settings, a, b, result) writes, in float32. Call `finish` before running the graph."""
    name = operation(loops, settings, tuple(a.shape), tuple(b.shape), shape)
    result = tf.compat.v1.get_default_graph().create_op(name, [a, b], [tf.float32] * 2).outputs[0]
    result.set_shape(shape)
    return result


def finish() -> None:
    """Waits for the compiler."""
    for engine in ENGINES:
        engine.result()


@functools.cache
def operation(loops: Callable, settings: Any, *shapes: tuple[int, ...]) -> str:
    """The name of a new operation. It compiles on another core, while tracing goes on."""
    name, code = loops.__name__.title().replace("_", "") + uuid.uuid4().hex, traced(loops, settings, *shapes)
    wrap(code, *shapes)
    declare(name)
    ENGINES.append(COMPILER.submit(implement, name, str(code.function.module)))
    return name


def traced(loops: Callable, settings: Any, *shapes: tuple[int, ...]) -> Code:
    """The function loops(a, b, result, workspace)."""
    code = Code(ir.Module(), "loops", 4)
    loops(code, settings, *(Array(code, *pair) for pair in zip(code.function.args, shapes, strict=False)))
    code.builder.ret_void()
    return code


def wrap(loops: Code, *shapes: tuple[int, ...]) -> None:
    """Adds the function that TensorFlow calls. The workspace is a second output, which nothing reads."""
    code = Code(loops.function.module, "compute", 2)
    builder, call, context = code.builder, code.call, code.function.args[1]
    status, slot = call("TF_NewStatus", POINTER), builder.alloca(LONG, 8)
    tensors: list[ir.Value] = []
    slot.type = POINTER

    def end() -> None:
        for tensor in tensors:
            call("TF_DeleteTensor", VOID, tensor)
        call("TF_DeleteStatus", VOID, status)
        builder.ret_void()

    for k, shape in enumerate(shapes[:2]):  # a static shape may be wrong, and the loops would not notice
        call("TF_GetInput", VOID, context, INT(k), slot, status)
        tensors.append(builder.load(slot, typ=POINTER))
        size = call("TF_TensorElementCount", LONG, tensors[-1])
        with builder.if_then(builder.icmp_signed("!=", size, LONG(math.prod(shape)))):
            builder.store(ir.ArrayType(ir.IntType(8), len(MISFIT))(bytearray(MISFIT)), slot)
            call("TF_SetStatus", VOID, status, INT(tf.errors.INVALID_ARGUMENT), slot)
            call("TF_OpKernelContext_Failure", VOID, context, status)
            end()
    for k, shape in enumerate((shapes[2], (loops.workspace,))):
        builder.store(ir.ArrayType(LONG, len(shape))(list(shape)), slot)
        described = INT(tf.float32.as_datatype_enum), slot, INT(len(shape)), LONG(4 * math.prod(shape))
        output = call("TF_AllocateOutput", POINTER, context, INT(k), *described, status)
        with builder.if_then(builder.icmp_signed("!=", call("TF_GetCode", INT, status), INT(0))):
            call("TF_OpKernelContext_Failure", VOID, context, status)  # out of memory
            end()
        tensors.append(output)
    builder.call(loops.function, [call("TF_TensorData", POINTER, tensor) for tensor in tensors])
    end()


def declare(name: str) -> None:
    definition = call_c("TF_NewOpDefinitionBuilder", name.encode())
    for side, tensor in (("Input", "a"), ("Input", "b"), ("Output", "result"), ("Output", "workspace")):
        call_c(f"TF_OpDefinitionBuilderAdd{side}", definition, f"{tensor}: float".encode())
    unknown = TENSORFLOW.TF_ShapeInferenceContextSetUnknownShape
    call_c("TF_OpDefinitionBuilderSetShapeInferenceFunction", definition, unknown)
    register("TF_RegisterOpDefinition", definition)


def compiled(instructions: str) -> binding.ExecutionEngine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(binding.get_host_cpu_name(), FEATURES.flatten(), jit=True)
    module = binding.parse_assembly(instructions)
    for function in module.functions:
        if function.name.startswith("TF_"):
            binding.add_symbol(function.name, ctypes.cast(TENSORFLOW[function.name], ctypes.c_void_p).value)
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


def implement(name: str, instructions: str) -> binding.ExecutionEngine:
    engine = compiled(instructions)
    compute = ctypes.c_void_p(engine.get_function_address("compute"))
    kernel = call_c("TF_NewKernelBuilder", name.encode(), b"CPU", None, compute, None)
    register("TF_RegisterKernelBuilder", name.encode(), kernel)
    return engine


def register(function: str, *arguments: Any) -> None:
    status = call_c("TF_NewStatus")
    call_c(function, *arguments, status)
    if TENSORFLOW.TF_GetCode(status):
        raise RuntimeError(f"{function} failed: {ctypes.string_at(call_c('TF_Message', status)).decode()}")
    call_c("TF_DeleteStatus", status)


def call_c(function: str, *arguments: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(ctypes.CFUNCTYPE(ctypes.c_void_p)((function, TENSORFLOW))(*arguments))
