// Several few-rows products of the same tokens in one launch, such as a decoder's q, k and v.
//
// They share a `Config`. The grid has the first product's blocks, then the second's, and so on.
#pragma once

#include "families/few_rows.cuh"

namespace mircuda {

template <class Config, class One = FewRows<Config>>
struct SideBySide {
  using Arguments = SideBySideArguments<typename One::Arguments, Config::products>;
  using Storage = typename One::Storage;
  static constexpr int kThreads = One::kThreads;
  static constexpr int kMinBlocks = One::kMinBlocks;
  static_assert(Config::products <= kMostSideBySide);

  // One product's blocks. They are whole clusters, so a block keeps its rank.
  struct Part {
    unsigned begin;
    unsigned end;

    __forceinline__ unsigned block() const { return blockIdx.x - begin; }
    __forceinline__ unsigned blocks() const { return end - begin; }
  };

  static __forceinline__ void run(const Arguments& arguments, Byte* shared) {
    int product = 0;
    Part part{0, arguments.ends[0]};
#pragma unroll
    for (int i = 1; i < Config::products; ++i) {
      if (blockIdx.x < arguments.ends[i - 1]) continue;
      product = i;
      part = {arguments.ends[i - 1], arguments.ends[i]};
    }
    One::run(arguments.each[product], shared, part);
  }
};

}  // namespace mircuda
