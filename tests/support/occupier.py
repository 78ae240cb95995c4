"""A kernel that holds multiprocessors on a stream of its own, as a collective does.

It leaves by itself after two seconds, so whatever waits for it is late and does not hang.
"""

import contextlib
import ctypes
import time

# A block's word is 0 before it runs, 1 while it does, and 2 once it is told to leave or has left.
PTX = b"""
.version 8.0
.target sm_90
.address_size 64
.visible .entry occupy(.param .u64 words) .explicitcluster .reqnctapercluster 2, 1, 1 {
  .reg .b32 block, state;
  .reg .b64 word, now, deadline;
  .reg .pred stays;
  ld.param.u64 word, [words];
  mov.u32 block, %ctaid.x;
  mad.wide.u32 word, block, 4, word;
  mov.u64 now, %globaltimer;
  add.u64 deadline, now, 2000000000;
  st.volatile.u32 [word], 1;
  fence.sc.sys;
again:
  nanosleep.u32 10000;
  ld.volatile.u32 state, [word];
  mov.u64 now, %globaltimer;
  setp.lt.u64 stays, now, deadline;
  setp.eq.and.u32 stays, state, 1, stays;
  @stays bra again;
  st.volatile.u32 [word], 2;
  ret;
}
"""
_SHARED_BYTES = 227 * 1024  # all that a multiprocessor has
_MAX_DYNAMIC_SHARED_SIZE_BYTES, _NON_BLOCKING, _DEVICE_MAP, _URGENT = 8, 1, 2, -1


def _call(name, *arguments):
    status = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    assert status == 0, f"{name} gave CUDA error {status}"


def _made(name, *arguments):
    _call(name, ctypes.byref(handle := ctypes.c_void_p()), *arguments)
    return handle


@contextlib.contextmanager
def occupying(count):
    """Holds an even number of the first GPU's, and fails unless the block ends while it does."""
    with contextlib.ExitStack() as stack:
        _call("cuCtxPushCurrent_v2", _made("cuDevicePrimaryCtxRetain", 0))
        stack.callback(_call, "cuDevicePrimaryCtxRelease_v2", 0)
        stack.callback(_made, "cuCtxPopCurrent_v2")
        module = _made("cuModuleLoadData", PTX)
        stack.callback(_call, "cuModuleUnload", module)
        kernel = _made("cuModuleGetFunction", module, b"occupy")
        _call("cuFuncSetAttribute", kernel, _MAX_DYNAMIC_SHARED_SIZE_BYTES, _SHARED_BYTES)
        memory = _made("cuMemHostAlloc", ctypes.c_size_t(4 * count), _DEVICE_MAP)
        stack.callback(_call, "cuMemFreeHost", memory)
        stream = _made("cuStreamCreateWithPriority", _NON_BLOCKING, _URGENT)
        stack.callback(_call, "cuStreamDestroy_v2", stream)
        stack.callback(_call, "cuStreamSynchronize", stream)

        words = (ctypes.c_uint32 * count).from_address(memory.value)
        words[:] = [0] * count
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(memory))
        grid, block = (count, 1, 1), (1, 1, 1)
        _call("cuLaunchKernel", kernel, *grid, *block, _SHARED_BYTES, stream, parameters, None)
        try:
            deadline = time.monotonic() + 1
            while set(words) != {1}:
                assert time.monotonic() < deadline, "the occupier's blocks did not all start"
            yield
            assert set(words) == {1}, "the work waited until the multiprocessors were free"
        finally:
            words[:] = [2] * count
