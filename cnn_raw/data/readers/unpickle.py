"""Reads a pickle of plain values and arrays, and calls nothing that the pickle names.

NumPy's own constructors trust their arguments, so the pickle gets stand-ins that only record them.
"""

import io
import pickle
import pickletools
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cnn_raw.errors import UserError

ALLOWED = {("numpy", "ndarray"), ("numpy", "dtype"), ("_codecs", "encode")} | {
    (f"numpy.{core}.{module}", name)
    for core in ("core", "_core")
    for module, name in [("multiarray", "_reconstruct"), ("multiarray", "scalar"), ("numeric", "_frombuffer")]
}


class Call:
    """A call that the pickle asked for."""

    def __init__(self, name: str, *arguments: Any) -> None:
        self.name, self.arguments = name, arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def unpickle(path: Path) -> dict[str, Any]:
    """The dictionary in a file written by Python 2 or 3."""

    class Restricted(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) not in ALLOWED:
                raise UserError(
                    f"{path} names {f'{module}.{name}'[:80]!r}, and a pickle may name only arrays; "
                    f"nothing was run. Use the official files"
                )
            return partial(Call, name)

    content = path.read_bytes()
    for opcode, argument, _ in pickletools.genops(content):  # pickle allocates what a length or slot claims
        if opcode.name.endswith("PUT") and argument > len(content):  # type: ignore[operator]
            raise pickle.UnpicklingError("a slot is out of range")
    stored = Restricted(io.BytesIO(content), encoding="latin1").load()
    return {text(key): [*map(built, v)] if isinstance(v, list) else built(v) for key, v in stored.items()}


def built(value: Any) -> Any:
    """The array, number or text that a stand-in describes."""
    if not isinstance(value, Call):
        return value
    if value.name == "encode":
        return value.arguments[0]
    if value.name == "scalar":
        (dtype, content), shape, fortran = value.arguments, (), False
    elif value.name == "_frombuffer":
        content, dtype, shape, order = value.arguments
        fortran = order == "F"
    else:
        _, shape, dtype, fortran, content = value.state
    content = built(content)
    content = content.encode("latin1") if isinstance(content, str) else content
    kind = np.dtype(text(dtype.state[1]) + text(dtype.arguments[0]))  # frombuffer refuses objects
    return np.frombuffer(content, kind).reshape(shape, order="F" if fortran else "C")


def text(value: Any) -> str:
    value = built(value)
    return value if isinstance(value, str) else value.decode(errors="replace")
