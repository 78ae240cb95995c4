"""Makes a Python function the handler of a custom call, through XLA's xla/ffi/api/c_api.h.

JAX's own callbacks would replace the call that is under test, and cannot be emitted while XLA
partitions a program.
"""

import ctypes
import math
import traceback
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p

import ml_dtypes
import numpy as np

_DTYPES = {
    2: np.int8,
    4: np.int32,
    6: np.uint8,
    8: np.uint32,
    10: np.float16,
    11: np.float32,
    16: ml_dtypes.bfloat16,
    19: ml_dtypes.float8_e5m2,
    20: ml_dtypes.float8_e4m3fn,
}
_ASKS_FOR_METADATA = 1
_INTERNAL_ERROR = 13


def _struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


def _extensible(**fields):
    return _struct(struct_size=c_size_t, extension=c_void_p, **fields)


_Version = _extensible(major=c_int, minor=c_int)
_Metadata = _struct(struct_size=c_size_t, version=_Version, traits=c_int, state_type=c_int64)
_Extension = _struct(struct_size=c_size_t, type=c_int, next=c_void_p, metadata=POINTER(_Metadata))
_Error = _extensible(message=c_char_p, code=c_int)
_Api = _extensible(
    version=_Version, internal=c_void_p, create_error=ctypes.CFUNCTYPE(c_void_p, POINTER(_Error))
)
_Buffer = _extensible(dtype=c_int, data=c_void_p, rank=c_int64, dims=POINTER(c_int64))
_Buffers = _extensible(count=c_int64, types=c_void_p, each=POINTER(POINTER(_Buffer)))
_Text = _struct(data=c_void_p, length=c_size_t)
_Texts = _extensible(count=c_int64, types=c_void_p, names=c_void_p, each=POINTER(POINTER(_Text)))
_Frame = _extensible(
    api=POINTER(_Api),
    context=c_void_p,
    stage=c_int,
    operands=_Buffers,
    results=_Buffers,
    attributes=_Texts,
)


def _array(buffer):
    """A view of XLA's memory."""
    assert buffer.dtype in _DTYPES, f"no kernel takes XLA's element type {buffer.dtype}"
    dtype, shape = np.dtype(_DTYPES[buffer.dtype]), buffer.dims[: buffer.rank]
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(buffer.data or 0)
    return np.frombuffer(memory, dtype).reshape(shape)


def _arrays(buffers):
    return [_array(buffers.each[i].contents) for i in range(buffers.count)]


def as_ffi_handler(function):
    """For `function(text, operands, results)`, where the text is the call's one attribute."""

    @ctypes.CFUNCTYPE(c_void_p, POINTER(_Frame))
    def handler(pointer):
        frame = pointer.contents
        api = frame.api.contents
        extension = frame.extension and _Extension.from_address(frame.extension)
        if extension and extension.type == _ASKS_FOR_METADATA:
            metadata = extension.metadata.contents
            metadata.version, metadata.traits, metadata.state_type = api.version, 0, 0
            return None
        try:
            attribute = frame.attributes.each[0].contents
            text = ctypes.string_at(attribute.data, attribute.length).decode()
            function(text, _arrays(frame.operands), _arrays(frame.results))
        except Exception:
            message = traceback.format_exc().encode()
            return api.create_error(_Error(ctypes.sizeof(_Error), None, message, _INTERNAL_ERROR))
        return None

    return handler
