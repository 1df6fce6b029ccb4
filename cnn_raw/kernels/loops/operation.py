"""The two operations that are added to TensorFlow, through its C interface, to run a table of jobs.

One allocates the outputs. The other is a core's part in the team, and a graph has one for each core.
"""

import ctypes
import functools
import math
import re
import sys
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from llvmlite import binding
from tensorflow.python import _pywrap_tensorflow_internal

from cnn_raw.kernels.loops import compiler
from cnn_raw.kernels.loops.code import Code, Index, Position
from cnn_raw.kernels.loops.team import (
    ADDRESSES,
    ARENA,
    INPUTS,
    OUTPUTS,
    TENSORS,
    Table,
    Words,
    stack,
    take_part,
)

LIBRARY = Path(_pywrap_tensorflow_internal.__file__)
if sys.platform == "win32":
    TENSORFLOW = ctypes.CDLL(str(LIBRARY.with_name("_pywrap_tensorflow_common.dll")))
    LET_OTHERS_RUN = ctypes.windll.kernel32.SwitchToThread
else:
    TENSORFLOW, LET_OTHERS_RUN = ctypes.CDLL(str(LIBRARY)), ctypes.CDLL(None).sched_yield
MISFIT = "an input of the fast kernels is not of its static shape"


def run(table: Table, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Adds the operations to the graph that is being built, and returns the table's outputs."""
    outputs = [(shape, tf.as_dtype(dtype)) for shape, dtype in table.outputs]
    table.numbers[OUTPUTS] = table.listed(
        (dtype.as_datatype_enum, math.prod(shape) * dtype.size, table.listed(zip(shape)))
        for shape, dtype in outputs
    )
    numbers = tf.constant(np.array(table.numbers, np.int64))
    allocated = add(allocate, [numbers, *inputs], outputs)
    own, results = allocated[: ARENA + 1], allocated[ARENA + 1 :]

    def core(k: int, handed_on: list[tf.Tensor], *held: tf.Tensor) -> list[tf.Tensor]:
        given = [numbers, tf.constant([k, len(handed_on)], tf.int64), own[0], *handed_on, *held]
        return add(work, given, [(x.shape, x.dtype) for x in handed_on])

    # The last operation comes after all the cores. Until then it holds the memory that they use.
    team = [core(k, own[:1])[0] for k in range(table.cores)] if table.cores > 1 else []
    return core(0, results, *team, *own, *inputs)


def add(kind: Callable, inputs: list[tf.Tensor], outputs: list[tuple[Any, tf.DType]]) -> list[tf.Tensor]:
    types = [dtype for _, dtype in outputs]
    attributes = {
        side: tf.compat.v1.AttrValue(list={"type": [dtype.as_datatype_enum for dtype in dtypes]})
        for side, dtypes in (("Tin", [x.dtype for x in inputs]), ("Tout", types))
    }
    graph = tf.compat.v1.get_default_graph()
    op = graph.create_op(registered(kind), inputs, types, name=kind.__name__, attrs=attributes)
    for tensor, (shape, _) in zip(op.outputs, outputs, strict=True):
        tensor.set_shape(shape)
    return list(op.outputs)


class Context:
    """The calls that a running operation makes to TensorFlow, as they are traced."""

    def __init__(self, code: Code) -> None:
        self.code, self.slot = code, code.emit("alloca ptr")
        self.status = f"ptr {code.call('ptr', 'TF_NewStatus')}"

    def call(self, result: str, function: str, *arguments: str) -> str:
        return self.code.call(result, function, "ptr %context", *arguments, self.status)

    def int32(self, number: Index) -> str:
        return f"i32 {self.code.emit(f'trunc i64 {number} to i32')}"

    def input(self, k: Index) -> str:
        self.call("void", "TF_GetInput", self.int32(k), f"ptr {self.slot}")
        return f"ptr {self.code.emit(f'load ptr, ptr {self.slot}')}"

    def data(self, tensor: str) -> Words:
        """TensorFlow holds the memory, so the handle can go."""
        address = self.code.call("ptr", "TF_TensorData", tensor)
        self.code.call("void", "TF_DeleteTensor", tensor)
        return Words(self.code, address)

    def fail_if(self, condition: str, message: str = "") -> None:
        code = self.code
        with code.when(condition):
            if message:
                code.preamble[f'@message = private constant [{len(message) + 1} x i8] c"{message}\\00"'] = (
                    None
                )
                code.call(
                    "void", "TF_SetStatus", self.status, f"i32 {tf.errors.INVALID_ARGUMENT}", "ptr @message"
                )
            self.call("void", "TF_OpKernelContext_Failure")
            self.close()
            code.lines.append("ret void")
            code.label()

    def close(self) -> None:
        self.code.call("void", "TF_DeleteStatus", self.status)


def allocate(code: Code, context: Context) -> None:
    """Takes the table and the inputs. Its first output is the board, with the address of every tensor."""

    def address(tensor: str) -> Position:
        return Position(code, code.emit(f"ptrtoint ptr {context.data(tensor).start} to i64"))

    table = context.data(context.input(0))
    addresses = stack(code, table[TENSORS])
    for k, dtype, size, shape in table.records(table[OUTPUTS], 3):
        described = context.int32(dtype), table.address(shape + 1), context.int32(table[shape]), f"i64 {size}"
        tensor = context.call("ptr", "TF_AllocateOutput", context.int32(k), *described)
        context.fail_if(f"icmp ne i32 {code.call('i32', 'TF_GetCode', context.status)}, 0")  # out of memory
        addresses[k] = address(f"ptr {tensor}")
    for k, size in table.records(table[INPUTS], 1):  # the loops would not notice a wrong static shape
        tensor = context.input(k + 1)
        found = code.call("i64", "TF_TensorByteSize", tensor)
        addresses[table[table[OUTPUTS]] + k] = address(tensor)
        context.fail_if(f"icmp ne i64 {found}, {size}", MISFIT)
    board, (_, size, _) = Words(code, code.pointer(addresses[0])), table.record(table[OUTPUTS], 3, 0)
    code.call("ptr", "memset", f"ptr {board.start}", "i32 0", f"i64 {size}")
    for k in code.range(table[TENSORS]):
        board[k + ADDRESSES] = addresses[k]


def work(code: Code, context: Context) -> None:
    """Takes the table, [its core, n], the board, and other tensors, of which it hands on the first n."""
    table, own, board = (context.data(context.input(k)) for k in range(3))
    take_part(code, table, board, own[0])
    for k in code.range(own[1]):
        tensor = context.input(k + 3)
        context.call("void", "TF_SetOutput", context.int32(k), tensor)
        code.call("void", "TF_DeleteTensor", tensor)


def instructions(kind: Callable, name: str) -> str:
    code = Code()
    kind(code, context := Context(code))
    context.close()
    return code.module(name, "ptr %kernel, ptr %context")


@functools.cache
def registered(kind: Callable) -> str:
    """The operation's name, which no other process knows: its tables hold addresses."""
    name = f"Loops{uuid.uuid4().hex}"
    text = instructions(kind, name)
    functions = {function: TENSORFLOW[function] for function in re.findall(r"@(TF_\w+)", text)}
    for function, pointer in (functions | {"let_others_run": LET_OTHERS_RUN}).items():
        binding.add_symbol(function, ctypes.cast(pointer, ctypes.c_void_p).value)
    compute = compiler.COMPILER.submit(lambda: compiler.load(name, compiler.assembled(text))).result()

    definition = call_c("TF_NewOpDefinitionBuilder", name.encode())
    parts = {
        "Attr": (b"Tin: list(type)", b"Tout: list(type)"),
        "Input": (b"x: Tin",),
        "Output": (b"y: Tout",),
    }
    for part, entries in parts.items():
        for entry in entries:
            call_c(f"TF_OpDefinitionBuilderAdd{part}", definition, entry)
    # Or TensorFlow would run it ahead of time on constant inputs, and keep addresses that are gone.
    call_c("TF_OpDefinitionBuilderSetIsStateful", definition, ctypes.c_bool(kind is allocate))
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
