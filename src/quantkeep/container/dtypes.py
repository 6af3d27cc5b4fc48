"""The element types that a safetensors file can hold."""

from typing import NamedTuple


class DType(NamedTuple):
    code: str
    """The name in a safetensors header."""
    name: str
    """The name in torch."""
    bits: int


DTYPES = {
    dtype.code: dtype
    for dtype in (
        DType("F64", "float64", 64),
        DType("F32", "float32", 32),
        DType("F16", "float16", 16),
        DType("BF16", "bfloat16", 16),
        DType("F8_E4M3", "float8_e4m3fn", 8),
        DType("F8_E4M3FNUZ", "float8_e4m3fnuz", 8),
        DType("F8_E5M2", "float8_e5m2", 8),
        DType("F8_E5M2FNUZ", "float8_e5m2fnuz", 8),
        DType("F8_E8M0", "float8_e8m0fnu", 8),
        # Torch has no 6-bit floats, but other tools' files can still be inspected.
        DType("F6_E2M3", "float6_e2m3", 6),
        DType("F6_E3M2", "float6_e3m2", 6),
        # A header counts 4-bit values where torch counts pairs of them.
        DType("F4", "float4_e2m1fn_x2", 4),
        DType("C64", "complex64", 64),
        DType("I64", "int64", 64),
        DType("I32", "int32", 32),
        DType("I16", "int16", 16),
        DType("I8", "int8", 8),
        DType("U64", "uint64", 64),
        DType("U32", "uint32", 32),
        DType("U16", "uint16", 16),
        DType("U8", "uint8", 8),
        DType("BOOL", "bool", 8),
    )
}
