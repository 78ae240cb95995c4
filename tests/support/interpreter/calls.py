"""A custom call as a launcher sees it: a description and named buffers; see ffi/runtime/."""

import copy

import ml_dtypes
import numpy as np

from mircuda_jax import _ffi

DTYPES = {
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "f32": np.float32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "s8": np.int8,
    "s32": np.int32,
    "u8": np.uint8,
    "e8m0": np.uint8,
    "u4": np.uint32,  # words of eight codes
    "e2m1": np.uint32,
}


class Refused(Exception):
    """On a GPU this call would fail to build or to launch, or give a wrong result."""


def ceil_div(value, step):
    return -(-value // step)


class Call:
    def __init__(self, description, operands, results):
        self.description = _ffi.upgraded(description)
        _, self.family, *words = self.description.split()
        self.fields = dict(word.split("=") for word in words if word != ";")
        self._untaken = {}
        operands = [np.broadcast_to(x, x.shape) for x in operands]  # which cannot be written
        for kind, arrays in ("operands", operands), ("results", results):
            names = self.word(kind).split(",")
            self.require(len(set(names)) == len(names) == len(arrays), f"each of the {kind} once")
            self._untaken |= zip(names, arrays, strict=True)
        self._slots = set(self._untaken)
        self.require_fields("max_sms", "dependent_launch")

    def require(self, condition, message):
        if not condition:
            raise Refused(f"{message}, in: {self.description}")

    def require_fields(self, *keys):
        for key in keys:
            self.require(key in self.fields, f"the description lacks '{key}'")

    def word(self, key):
        self.require_fields(key)
        return self.fields[key]

    def number(self, key):
        word = self.word(key)
        return int({"true": 1, "false": 0}.get(word, word))

    def has(self, slot):
        return slot in self._slots

    def shape(self, slot):
        """Of a buffer that has yet to be taken."""
        self.require(slot in self._untaken, f"the call lacks the buffer '{slot}'")
        return (1, 1, 1, *self._untaken[slot].shape)[-3:]

    def take(self, slot, type):
        """A buffer as a stack of matrices, [count, lines, length]."""
        self.require(slot in self._untaken, f"the call lacks the buffer '{slot}'")
        array = self._untaken.pop(slot)
        self.require(array.dtype == DTYPES[type], f"'{slot}' is {array.dtype}, not {type}")
        self.require(array.ndim <= 3, f"'{slot}' has more than three axes")
        self.require(array.size, f"'{slot}' is empty")
        return array.reshape((1,) * (3 - array.ndim) + array.shape)

    def part(self, family, prefix, shared):
        """A call of another family, with the `shared` slots and those that have the prefix."""
        own = copy.copy(self)
        own.family = family
        own._untaken = {slot: self._untaken[slot] for slot in shared if self.has(slot)}
        for slot in [slot for slot in self._untaken if slot.startswith(prefix)]:
            own._untaken[slot.removeprefix(prefix)] = self._untaken.pop(slot)
        own._slots = set(own._untaken)
        return own

    def take_integer(self, slot):
        array = self.take(slot, "s32")
        self.require(array.size == 1, f"'{slot}' is not one number")
        return array.item()

    def take_picks(self, lines):
        picks = self.take("picks", "s32")
        self.require(picks.shape[:2] == (1, 1), "the picks must be a vector")
        return picks.ravel().clip(0, lines - 1)

    def require_aligned(self, name, matrices):
        """As TMA and vector loads do."""
        pitch = matrices.shape[-1] * matrices.itemsize
        self.require(pitch % 16 == 0, f"the rows of '{name}' are {pitch} bytes long")

    def require_all_taken(self):
        self.require(not self._untaken, f"the kernel has no use for {list(self._untaken)}")
