"""What each of TensorFlow's elementwise operations does to a vector.

Arithmetic rounds after every step, as IEEE 754 says, so a value that is computed twice is the same twice.
exp, log, tanh and erf come from polynomials, good to a few units of the last place, and pass a NaN on.
"""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from cnn_raw.kernels.loops.code import FEATURES, TYPES, Vector

ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which is then the sum's lowest bits
LOG_2 = 355 / 512, math.log(2) - 355 / 512  # the first part is short, so its multiples are exact
SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def where(condition: Vector, a: Vector | float, b: Vector | float) -> Vector:
    """One of `a` and `b` must be a vector."""
    some = a if isinstance(a, Vector) else b
    assert isinstance(some, Vector)
    return some.new(f"select {condition}, {some.like(a)}, {some.like(b)}")


def at_least(x: Vector, low: Vector | float) -> Vector:
    return where(x < low, low, x)


def at_most(x: Vector, high: Vector | float) -> Vector:
    return where(x > high, high, x)


def maximum(a: Vector, b: Vector) -> Vector:
    return where(b.differs(b), b, at_least(a, b))


def minimum(a: Vector, b: Vector) -> Vector:
    return where(b.differs(b), b, at_most(a, b))


def absolute(x: Vector) -> Vector:
    return x.intrinsic("fabs") if x.dtype == "float32" else where(x < 0, -x, x)


def cast(x: Vector, dtype: str = "float32") -> Vector:
    if dtype == "bool":
        return x.differs(0)
    if TYPES[x.dtype] == TYPES[dtype]:
        return Vector(x.code, x.name, dtype, x.lanes)
    if dtype == "float32":
        return x.convert("sitofp" if x.dtype == "int32" else "uitofp", dtype)
    if x.dtype == "float32":  # beyond the integers' range the result is arbitrary, as in TensorFlow
        whole = x.convert("fptoui" if dtype == "uint32" else "fptosi", "int32")
        return cast(whole.new(f"freeze {whole}"), dtype)
    return x.convert("trunc" if np.dtype(x.dtype).itemsize > np.dtype(dtype).itemsize else "zext", dtype)


def fitted(function: Callable, points: np.ndarray, below: int = 0) -> Callable[[Vector], Vector]:
    """The polynomial that meets `function` at the points, over one of degree `below` if that is given."""
    x, y = points[:, None], np.vectorize(function)(points)
    above = len(points) - below
    powers = np.hstack([x ** np.arange(above), -y[:, None] * x ** np.arange(1, below + 1)])
    terms = np.linalg.solve(powers, y).tolist()

    def horner(x: Vector, terms: list[float]) -> Vector:
        return functools.reduce(lambda y, c: y.intrinsic("fmuladd", x, c), terms[-2::-1], x.like(terms[-1]))

    if below:
        return lambda x: horner(x, terms[:above]) / horner(x, [1, *terms[above:]])
    return lambda x: horner(x, terms)


def chebyshev(count: int, low: float, high: float) -> np.ndarray:
    """The points through which a polynomial strays least."""
    return low + (high - low) * (1 + np.polynomial.chebyshev.chebpts1(count)) / 2


EXP = fitted(lambda r: (math.expm1(r) - r) / r**2, chebyshev(5, -0.347, 0.348))
LOG = fitted(lambda z: 2 * math.atanh(z**0.5) / z**0.5, chebyshev(4, 0, 0.03))
ERF = fitted(lambda z: math.erf(z**0.5) / z**0.5, chebyshev(11, 0, 4) ** 2, below=5)
ERFC = fitted(lambda t: math.log(math.erfc(2 / t - 2) / t) + (2 / t - 2) ** 2, chebyshev(10, 1 / 6, 1))


def exp_parts(x: Vector) -> tuple[Vector, Vector]:
    """An integer n and a small p, such that exp(x) = 2**n * (1 + p)."""
    shifted = x.intrinsic("fmuladd", 1 / math.log(2), ROUNDER)
    n = shifted - ROUNDER
    r = n.intrinsic("fmuladd", -LOG_2[1], n.intrinsic("fmuladd", -LOG_2[0], x))
    whole = shifted.convert("bitcast", "int32") - int(np.float32(ROUNDER).view(np.int32))
    return whole, EXP(r).intrinsic("fmuladd", r * r, r)


def power_of_two(n: Vector) -> Vector:
    return ((n + 127) << 23).convert("bitcast", "float32")


def exp(x: Vector) -> Vector:
    n, p = exp_parts(at_most(at_least(x, -104), 89))
    half = n >> 1  # 2**n itself may be out of range
    return (p + 1) * power_of_two(half) * power_of_two(n - half)


def small_expm1(x: Vector) -> Vector:
    """exp(x) - 1, for x between -80 and 80."""
    n, p = exp_parts(x)
    scale = power_of_two(n)
    return p.intrinsic("fmuladd", scale, scale - 1)


def log(x: Vector) -> Vector:
    """x = 2**n * m with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1))."""
    bits = x.convert("bitcast", "int32")
    n = (bits - int(np.float32(0.5**0.5).view(np.int32))) >> 23
    m = (bits - (n << 23)).convert("bitcast", "float32")
    s = (m - 1) / (m + 1)
    y = cast(n).intrinsic("fmuladd", math.log(2), s * LOG(s * s))
    return where(x < 0, math.nan, where(x.equals(0), -math.inf, where(x < math.inf, y, x)))


def log1p(x: Vector) -> Vector:
    u = x + 1  # the quotient makes up for how this rounds
    return where(u.equals(1) | u.equals(math.inf), x, log(u) * (x / (u - 1)))


def tanh(x: Vector) -> Vector:
    e = small_expm1(2 * at_most(absolute(x), 10))
    return (e / (e + 2)).intrinsic("copysign", x)


def erf(x: Vector) -> Vector:
    a = absolute(x)
    return where(a >= 4, 1, at_most(a * ERF(a * a), 1)).intrinsic("copysign", x)


def erfc(x: Vector) -> Vector:
    a = at_most(absolute(x), 11)
    t = 2 / (a + 2)
    tail = t * exp(ERFC(t) - a * a)
    return where(x < 0, 2 - tail, tail)


def elu(x: Vector, alpha: float = 1) -> Vector:
    return where(x < 0, alpha * small_expm1(at_least(x, -80)), x)


def rounded_bits(x: Vector) -> Vector:
    """Their upper half is the nearest bfloat16, or on a tie the even one."""
    bits = x.convert("bitcast", "uint32")
    return where(x.differs(x), 0x7FC00000, bits + 0x7FFF + (bits >> 16 & 1))


def pack16(x: Vector) -> Vector:
    """The bits of the nearest bfloat16."""
    if not (FEATURES.get("avx512bf16") and x.lanes == 16):
        return cast(rounded_bits(x) >> 16, "uint16")
    halves = x.code.call("<16 x bfloat>", "llvm.x86.avx512bf16.cvtneps2bf16.512", str(x))
    return x.new(f"bitcast <16 x bfloat> {halves} to <16 x i16>", "uint16")


def shift(by: Vector) -> Vector:
    return at_most(at_least(by, 0), 8 * np.dtype(by.dtype).itemsize - 1)


# Each takes the operation's inputs, and then its setting if it has one.
ANY_TYPE: dict[str, Callable[..., Vector]] = {
    "Identity": lambda x: x,
    "Cast": cast,
    "SelectV2": where,
    "Add": operator.add,
    "AddV2": operator.add,
    "AddN": lambda *xs: functools.reduce(operator.add, xs),
    "BiasAdd": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": absolute,
    "Square": lambda x: x * x,
    "SquaredDifference": lambda a, b: (a - b) * (a - b),
    "Maximum": maximum,
    "Minimum": minimum,
    "Equal": Vector.equals,
    "NotEqual": Vector.differs,
    "Less": operator.lt,
    "LessEqual": operator.le,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "LogicalAnd": operator.and_,
    "LogicalOr": operator.or_,
    "LogicalNot": lambda x: x ^ 1,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "LeftShift": lambda x, by: x << shift(by),
    "RightShift": lambda x, by: x >> shift(by),
}
FLOATS: dict[str, Callable[..., Vector]] = {
    "RealDiv": operator.truediv,
    "DivNoNan": lambda a, b: where(b.equals(0), 0, a / b),
    "MulNoNan": lambda a, b: where(b.equals(0), 0, a * b),
    "Reciprocal": lambda x: 1 / x,
    "Sqrt": lambda x: x.intrinsic("sqrt"),
    "Rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "Floor": lambda x: x.intrinsic("floor"),
    "Ceil": lambda x: x.intrinsic("ceil"),
    "Round": lambda x: x.intrinsic("rint"),
    "Sign": lambda x: where(x > 0, 1, where(x < 0, -1, x + 0)),
    "IsFinite": lambda x: absolute(x) < math.inf,
    "IsNan": lambda x: x.differs(x),
    "Exp": exp,
    "Expm1": lambda x: where(x > 80, exp(x), small_expm1(at_least(x, -80))),
    "Log": log,
    "Log1p": log1p,
    "Tanh": tanh,
    "Erf": erf,
    "Erfc": erfc,
    "Sigmoid": lambda x: 1 / (exp(-x) + 1),
    "Softplus": lambda x: at_least(x, 0) + log1p(exp(-absolute(x))),
    "Relu": lambda x: at_least(x, 0),
    "Relu6": lambda x: at_most(at_least(x, 0), 6),
    "LeakyRelu": lambda x, alpha: where(x > 0, x, x * alpha),
    "Elu": elu,
    "Selu": lambda x: SELU_SCALE * elu(x, SELU_ALPHA),
    "ReluGrad": lambda dy, x: dy * cast(x > 0),
    "Relu6Grad": lambda dy, x: dy * cast((x > 0) & (x < 6)),
    "LeakyReluGrad": lambda dy, x, alpha: where(x > 0, dy, dy * alpha),
    "EluGrad": lambda dy, y: where(y < 0, (y + 1) * dy, dy),
    "SeluGrad": lambda dy, y: dy * where(y >= 0, SELU_SCALE, y + SELU_SCALE * SELU_ALPHA),
    "SoftplusGrad": lambda dy, x: dy / (exp(-x) + 1),
    "SigmoidGrad": lambda y, dy: dy * (y * (1 - y)),
    "TanhGrad": lambda y, dy: dy * (1 - y * y),
    "SqrtGrad": lambda y, dy: where(dy.equals(0), 0, 0.5 * dy / y),
    "RsqrtGrad": lambda y, dy: where(dy.equals(0), 0, -0.5 * (dy * y) * (y * y)),
    "ReciprocalGrad": lambda y, dy: where(dy.equals(0), 0, -(dy * (y * y))),
}
FUNCTIONS: dict[str, Callable[..., Vector]] = (
    ANY_TYPE
    | FLOATS
    | {
        "Round16": lambda x: (rounded_bits(x) & 0xFFFF0000).convert("bitcast", "float32"),
        "Pack16": pack16,
        "Pair16": lambda low, high: cast(low, "uint32") | cast(high, "uint32") << 16,
        "Unpack16": lambda x: (cast(x, "uint32") << 16).convert("bitcast", "float32"),
    }
)
