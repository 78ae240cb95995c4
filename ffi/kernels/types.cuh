// Element types, and conversions between them and f32.
#pragma once

#include "arguments.h"
#include "tail.h"

namespace mircuda {

using Byte = unsigned char;
using Word = unsigned;

constexpr int bits_of(Type type) {
  if (type == u4 || type == e2m1) return 4;
  return type == f32 || type == s32 ? 32 : type == bf16 || type == f16 ? 16 : 8;
}

// In bytes, for the code that addresses single elements.
constexpr int size_of(Type type) { return bits_of(type) / 8; }

constexpr bool is_fp8(Type type) { return type == e4m3 || type == e5m2; }

constexpr int ceil_div(int value, int step) { return (value + step - 1) / step; }

template <bool Condition, class Then, class Else>
struct Choice {
  using Result = Then;
};
template <class Then, class Else>
struct Choice<false, Then, Else> {
  using Result = Else;
};
template <bool Condition, class Then, class Else>
using Choose = typename Choice<Condition, Then, Else>::Result;

template <class Config>
constexpr bool kIsPersistent = requires { Config::store_buffers; };

template <class Config>
using ArgumentsFor =
    Choose<Config::fused, Choose<kIsPersistent<Config>, FusedArguments, TailedArguments>,
           GemmArguments>;

// An integer as wide as one element, for moving it without looking at it.
template <Type T>
using Bits = Choose<size_of(T) == 4, Word, Choose<size_of(T) == 2, unsigned short, Byte>>;

// Rounds two values to a 16-bit type; the first takes the low half.
template <Type T>
__forceinline__ Word pack(float low, float high) {
  Word word;
  if constexpr (T == bf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

// An accumulator as an element of the result. An s32 accumulator travels in a float's bits.
template <Type T>
__forceinline__ Bits<T> narrow(float value) {
  if constexpr (size_of(T) == 4) {
    return __float_as_uint(value);
  } else {
    return pack<T>(value, 0.0f);
  }
}

// Element `index` of an array of packed words.
template <Type T>
__forceinline__ float unpack(const Word* words, int index) {
  if constexpr (T == f32) {
    return __uint_as_float(words[index]);
  } else if constexpr (T == bf16) {
    Word word = words[index / 2];
    return __uint_as_float(index % 2 ? word & 0xffff0000u : word << 16);
  } else {
    float value;
    unsigned short half = words[index / 2] >> (index % 2 * 16);
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
  }
}

// Indexing with what is not a constant would move the array from registers to memory.
template <class T, int Count>
__forceinline__ T element_at(const T (&values)[Count], int index) {
  T value = values[0];
#pragma unroll
  for (int i = 1; i < Count; ++i) value = index >= i ? values[i] : value;
  return value;
}

__forceinline__ int divide(int value, const Divisor& divisor) {
  return (__umulhi(value, divisor.multiplier) + value) >> divisor.shift;
}

__forceinline__ int lane_index() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the value is the same across the warp, so that what derives
// from it stays in uniform registers.
__forceinline__ int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// Programmatic dependent launch starts a kernel before the previous one has finished. Every thread
// calls this before its first access to global memory.
__forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start before this one has written anything. XLA's kernels may read their
// operands before they wait, so this is only for results that none but ours read.
__forceinline__ void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace mircuda
