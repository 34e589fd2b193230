"""Takes ids out of the tokenizer without making a Python int of each.

`Encoding.ids` costs more than the tokenizing itself, and holds the interpreter meanwhile. The library also
exports them through DLPack, whose C layout is a published standard.
"""

import ctypes

from tokenizers import Encoding


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("dimensions", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def id_bytes(encoding: Encoding) -> bytes:
    """The ids as 64-bit integers in this machine's byte order."""
    if len(encoding) == 0:
        return b""
    capsule = encoding.ids_dlpack.__dlpack__()  # The memory lives as long as the capsule.
    tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    if tensor.bits != 64:
        raise TypeError(f"tokenizers exports ids of {tensor.bits} bits, not 64")
    return ctypes.string_at(tensor.data + tensor.byte_offset, 8 * len(encoding))
