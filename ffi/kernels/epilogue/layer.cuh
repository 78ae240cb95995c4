// What both epilogues compute, and from and into which arrays.
//
// A fused layer's result is `Config::tail(product, up, bias, residual)`, element by element. With
// `keeps_products` the bare products are stored too, for the backward pass.
#pragma once

#include "load/weights.cuh"

namespace mircuda {

// An array that is shaped like the result.
struct Output {
  const TensorMap& map;
  void* array;
};

template <class Config>
struct Layer {
  static constexpr int kProducts = WeightList<Config>::kCount;
  static constexpr int kKept = Config::keeps_products ? kProducts : 0;

  const ArgumentsFor<Config>& arguments;

  // The tile's matrix of the result.
  static __forceinline__ int matrix(const Tile& tile) {
    return Config::fused && !Config::batched ? 0 : tile.batch;
  }

  __forceinline__ Output result() const { return {arguments.result_map, arguments.result}; }

  __forceinline__ Output kept(int i) const {
    return {arguments.product_maps[i], arguments.products[i]};
  }

  __forceinline__ const Bits<Config::bias>* bias(const Tile& tile) const {
    return static_cast<const Bits<Config::bias>*>(arguments.bias) +
           1ll * matrix(tile) * arguments.bias_stride;
  }

  __forceinline__ const Bits<Config::residual>* residual(const Tile& tile) const {
    return static_cast<const Bits<Config::residual>*>(arguments.residual) +
           1ll * matrix(tile) * arguments.a.rows * arguments.b.rows;
  }

  static __forceinline__ float finish(float first_product, float last_product, float bias,
                                      float residual) {
    if constexpr (Config::fused) {
      return Config::tail(first_product, last_product, bias, residual);
    } else {
      return first_product;
    }
  }
};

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
