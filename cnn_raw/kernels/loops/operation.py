"""The one operation that is added to TensorFlow, through its C interface: it calls compiled loops in turn."""

import ctypes
import functools
import math
import re
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from llvmlite import binding
from tensorflow.python import _pywrap_tensorflow_internal

from cnn_raw.kernels.loops import compiler
from cnn_raw.kernels.loops.code import Code, Position

LIBRARY = Path(_pywrap_tensorflow_internal.__file__)
TENSORFLOW = ctypes.CDLL(
    str(LIBRARY.with_name("_pywrap_tensorflow_common.dll") if sys.platform == "win32" else LIBRARY)
)
MISFIT = "an input of the fast kernels is not of its static shape"


class Call(NamedTuple):
    address: int
    places: list[tuple[int, int]]  # of its workspace and each array: a tensor's number, and bytes into it


class Table:
    """What `driver` reads: the bytes of each input, the shape and type of each output, and the calls.

    Tensors are numbered from 0: the table itself, the inputs, and then the outputs.
    """

    def __init__(
        self, inputs: list[int], outputs: list[tuple[tuple[int, ...], str]], calls: list[Call]
    ) -> None:
        self.shapes, self.dtypes = [shape for shape, _ in outputs], [tf.as_dtype(name) for _, name in outputs]
        head = [1 + len(inputs) + len(outputs), max(len(call.places) for call in calls), 1 + len(inputs)]
        rest = list(inputs)
        for shape, dtype in zip(self.shapes, self.dtypes, strict=True):
            rest += [dtype.as_datatype_enum, math.prod(shape) * dtype.size, len(shape), *shape]
        rest.append(len(calls))
        for address, places in calls:
            rest += [address, len(places), *(number for place in places for number in place)]
        own_bytes = 8 * (len(head) + 1 + len(rest))
        self.numbers = tf.constant(np.array([*head, own_bytes, *rest], np.int64))

    def run(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Adds the operation to the graph that is being built."""
        attributes = {
            side: tf.compat.v1.AttrValue(list={"type": [dtype.as_datatype_enum for dtype in dtypes]})
            for side, dtypes in (("Tin", [x.dtype for x in inputs]), ("Tout", self.dtypes))
        }
        graph = tf.compat.v1.get_default_graph()
        op = graph.create_op(
            registered(), [self.numbers, *inputs], self.dtypes, name="Loops", attrs=attributes
        )
        for tensor, shape in zip(op.outputs, self.shapes, strict=True):
            tensor.set_shape(shape)
        return op.outputs


def driver(code: Code) -> None:
    """The function that TensorFlow calls. It gets the inputs, allocates the outputs, and makes the calls."""
    emit, call, context = code.emit, code.call, "ptr %context"
    status, cursor, slot = f"ptr {call('ptr', 'TF_NewStatus')}", emit("alloca ptr"), emit("alloca ptr")
    code.preamble[f'@misfit = private constant [{len(MISFIT) + 1} x i8] c"{MISFIT}\\00"'] = None

    def load(kind: str, array: str, k: object = 0) -> str:
        return emit(f"load {kind}, ptr {emit(f'getelementptr {kind}, ptr {array}, i64 {k}')}")

    def store(pointer: str, array: str, k: object = 0) -> None:
        code.lines.append(f"store ptr {pointer}, ptr {emit(f'getelementptr ptr, ptr {array}, i64 {k}')}")

    def skip(count: object) -> str:
        """Moves on in the table, and returns where it was."""
        here = load("ptr", cursor)
        store(emit(f"getelementptr i64, ptr {here}, i64 {count}"), cursor)
        return here

    def read() -> str:
        return load("i64", skip(1))

    def int32(number: object) -> str:
        return f"i32 {emit(f'trunc i64 {number} to i32')}"

    def get_input(k: object) -> str:
        call("void", "TF_GetInput", context, int32(k), f"ptr {slot}", status)
        return load("ptr", slot)

    def data(tensor: str) -> str:
        """TensorFlow holds the memory until the operation ends, so the handle can go."""
        address = call("ptr", "TF_TensorData", f"ptr {tensor}")
        call("void", "TF_DeleteTensor", f"ptr {tensor}")
        return address

    def leave_if(condition: str, label: str) -> None:
        code.lines.append(f"br i1 {emit(condition)}, label %{label}, {code.next_label()}")
        code.label()

    store(data(get_input(0)), cursor)
    tensors, places, inputs = read(), read(), read()
    starts, arrays = emit(f"alloca ptr, i64 {tensors}"), emit(f"alloca ptr, i64 {places}")
    for k in code.range(
        Position(code, inputs)
    ):  # a static shape may be wrong, and the loops would not notice
        tensor = get_input(k)
        size = call("i64", "TF_TensorByteSize", f"ptr {tensor}")
        store(data(tensor), starts, k)
        leave_if(f"icmp ne i64 {size}, {read()}", "misfit")
    for k in code.range(Position(code, emit(f"sub i64 {tensors}, {inputs}"))):
        dtype, size, rank = read(), read(), read()
        described = int32(k), int32(dtype), f"ptr {skip(rank)}", int32(rank), f"i64 {size}"
        tensor = call("ptr", "TF_AllocateOutput", context, *described, status)
        leave_if(f"icmp ne i32 {call('i32', 'TF_GetCode', status)}, 0", "failed")  # out of memory
        store(data(tensor), starts, k + Position(code, inputs))
    for _ in code.range(Position(code, read())):
        function = load("ptr", skip(1))
        for k in code.range(Position(code, read())):
            start = load("ptr", starts, read())
            store(emit(f"getelementptr i8, ptr {start}, i64 {read()}"), arrays, k)
        after_workspace = emit(f"getelementptr ptr, ptr {arrays}, i64 1")
        code.lines.append(f"call void {function}(ptr {after_workspace}, ptr {load('ptr', arrays)})")
    code.lines += ["br label %done", "misfit:"]
    call("void", "TF_SetStatus", status, f"i32 {tf.errors.INVALID_ARGUMENT}", "ptr @misfit")
    code.lines += ["br label %failed", "failed:"]
    call("void", "TF_OpKernelContext_Failure", context, status)
    code.lines += ["br label %done", "done:"]
    call("void", "TF_DeleteStatus", status)


@functools.cache
def registered() -> str:
    """The operation's name, which no other process knows: its tables hold addresses."""
    name, code = f"Loops{uuid.uuid4().hex}", Code()
    driver(code)
    instructions = code.module(name, "ptr %kernel, ptr %context")
    for function in set(re.findall(r"@(TF_\w+)", instructions)):
        binding.add_symbol(function, ctypes.cast(TENSORFLOW[function], ctypes.c_void_p).value)
    compute = compiler.COMPILER.submit(lambda: compiler.load(name, compiler.assembled(instructions))).result()

    definition = call_c("TF_NewOpDefinitionBuilder", name.encode())
    parts = {
        "Attr": (b"Tin: list(type) >= 0", b"Tout: list(type)"),
        "Input": (b"table: int64", b"inputs: Tin"),
        "Output": (b"outputs: Tout",),
    }
    for part, entries in parts.items():
        for entry in entries:
            call_c(f"TF_OpDefinitionBuilderAdd{part}", definition, entry)
    unknown = TENSORFLOW.TF_ShapeInferenceContextSetUnknownShape
    call_c("TF_OpDefinitionBuilderSetShapeInferenceFunction", definition, unknown)
    register("TF_RegisterOpDefinition", definition)
    kernel = call_c("TF_NewKernelBuilder", name.encode(), b"CPU", None, ctypes.c_void_p(compute), None)
    register("TF_RegisterKernelBuilder", name.encode(), kernel)
    return name


def register(function: str, *arguments: Any) -> None:
    status = call_c("TF_NewStatus")
    call_c(function, *arguments, status)
    if TENSORFLOW.TF_GetCode(status):
        raise RuntimeError(f"{function} failed: {ctypes.string_at(call_c('TF_Message', status)).decode()}")
    call_c("TF_DeleteStatus", status)


def call_c(function: str, *arguments: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(ctypes.CFUNCTYPE(ctypes.c_void_p)((function, TENSORFLOW))(*arguments))
