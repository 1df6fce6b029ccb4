"""Compiles traced loops, and hands them to TensorFlow as an operation, through its C interface."""

import ctypes
import functools
import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from llvmlite import binding, ir
from tensorflow.python import _pywrap_tensorflow_internal

from cnn_raw.kernels.loops.arrays import Array
from cnn_raw.kernels.loops.code import FEATURES, INT, LONG, POINTER, VOID, Code

TENSORFLOW = ctypes.CDLL(_pywrap_tensorflow_internal.__file__)
NUMBERS = itertools.count()


def run(loops: Callable, settings: Any, a: tf.Tensor, b: tf.Tensor, shape: tuple[int, ...]) -> tf.Tensor:
    """The result of loops(code, settings, a, b, result), which has `shape`. All are float32."""
    name, _ = operation(loops, settings, tuple(a.shape), tuple(b.shape), shape)
    result = tf.compat.v1.get_default_graph().create_op(name, [a, b], [tf.float32] * 2).outputs[0]
    result.set_shape(shape)
    return result


@functools.cache
def operation(loops: Callable, settings: Any, *shapes: tuple[int, ...]) -> tuple[str, object]:
    """The name of a new operation, and its machine code, which the cache keeps alive."""
    module, name = ir.Module(), f"{loops.__name__.title().replace('_', '')}Loops{next(NUMBERS)}"
    code = Code(module, "loops", 4)
    loops(code, settings, *(Array(code, *pair) for pair in zip(code.function.args, shapes, strict=False)))
    code.builder.ret_void()
    wrap(code, shapes[-1])
    engine = compiled(module)
    register(name, engine.get_function_address("compute"))
    return name, engine


def wrap(loops: Code, shape: tuple[int, ...]) -> None:
    """Adds the function that TensorFlow calls. The workspace is a second output, which nothing reads."""
    code = Code(loops.function.module, "compute", 2)
    builder, context = code.builder, code.function.args[1]

    def call(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        binding.add_symbol(name, ctypes.cast(TENSORFLOW[name], ctypes.c_void_p).value)
        return code.call(name, result, *arguments)

    status, slot, tensors = call("TF_NewStatus", POINTER), builder.alloca(LONG, 4), []
    slot.type = POINTER
    for k in range(2):
        call("TF_GetInput", VOID, context, INT(k), slot, status)
        tensors.append(builder.load(slot, typ=POINTER))
    for k, sizes in enumerate((shape, (loops.workspace,))):
        builder.store(ir.ArrayType(LONG, len(sizes))(list(sizes)), slot)
        described = INT(tf.float32.as_datatype_enum), slot, INT(len(sizes)), LONG(0)
        tensors.append(call("TF_AllocateOutput", POINTER, context, INT(k), *described, status))
        with builder.if_then(builder.icmp_signed("!=", call("TF_GetCode", INT, status), INT(0))):
            call("TF_OpKernelContext_Failure", VOID, context, status)  # out of memory
            builder.ret_void()
    builder.call(loops.function, [call("TF_TensorData", POINTER, tensor) for tensor in tensors])
    for tensor in tensors:
        call("TF_DeleteTensor", VOID, tensor)
    call("TF_DeleteStatus", VOID, status)
    builder.ret_void()


def compiled(module: ir.Module) -> binding.ExecutionEngine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        binding.get_host_cpu_name(), FEATURES.flatten(), opt=2, jit=True
    )
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    return engine


def register(name: str, compute: int) -> None:
    def call(function: str, *arguments: Any) -> ctypes.c_void_p:
        return ctypes.c_void_p(ctypes.CFUNCTYPE(ctypes.c_void_p)((function, TENSORFLOW))(*arguments))

    status, definition = call("TF_NewStatus"), call("TF_NewOpDefinitionBuilder", name.encode())
    for side, tensor in (("Input", "a"), ("Input", "b"), ("Output", "result"), ("Output", "workspace")):
        call(f"TF_OpDefinitionBuilderAdd{side}", definition, f"{tensor}: float".encode())
    unknown = TENSORFLOW.TF_ShapeInferenceContextSetUnknownShape
    call("TF_OpDefinitionBuilderSetShapeInferenceFunction", definition, unknown)
    call("TF_RegisterOpDefinition", definition, status)
    kernel = call("TF_NewKernelBuilder", name.encode(), b"CPU", None, ctypes.c_void_p(compute), None)
    call("TF_RegisterKernelBuilder", name.encode(), kernel, status)
    call("TF_DeleteStatus", status)
