// Reads a fused layer's bias and residual.
#pragma once

#include "types.cuh"

namespace mircuda {

// The bits of `Count` elements from `index` on, which together fit a word; or zero. The load is
// volatile so that it stays well ahead of its use. Behind an `if`, each would work out its address
// afresh.
template <Type T, int Count = 1>
__forceinline__ Word load_bits(const void* array, long long index, bool is_inside = true) {
  const Bits<T>* source = static_cast<const Bits<T>*>(array) + index;
  Word word = 0;
  if constexpr (size_of(T) * Count == 4) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b32 %0, [%1]; }"
                 : "+r"(word)
                 : "l"(source), "r"(int(is_inside))
                 : "memory");
  } else {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u16 %0, [%1]; }"
                 : "+r"(word)
                 : "l"(source), "r"(int(is_inside))
                 : "memory");
  }
  return word;
}

// The same for 16 bytes, which are read only once.
__forceinline__ void load_vector(const void* source, Word* words, bool is_inside) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0;\n"
      "@p ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(words[0] = 0), "+r"(words[1] = 0), "+r"(words[2] = 0), "+r"(words[3] = 0)
      : "l"(source), "r"(int(is_inside))
      : "memory");
}

// The bias and the residual of one entry of the batch.
template <class Config>
__forceinline__ const Bits<Config::bias>* bias_in(const FusedArguments& layer, int batch) {
  const auto* bias = static_cast<const Bits<Config::bias>*>(layer.bias);
  return Config::batched ? bias + 1ll * batch * layer.bias_stride : bias;
}

template <class Config>
__forceinline__ const Bits<Config::residual>* residual_in(const FusedArguments& layer, int batch) {
  const auto* residual = static_cast<const Bits<Config::residual>*>(layer.residual);
  return Config::batched ? residual + 1ll * batch * layer.a.rows * layer.b.rows : residual;
}

// An element of the bias or the residual, which a layer may lack.
template <Type T>
__forceinline__ float addend(const Word* words, int index = 0) {
  if constexpr (T == none) {
    return 0;
  } else {
    return unpack<T>(words, index);
  }
}

}  // namespace mircuda
