// The sources of a product whose weights are decoded in registers; see sources.cuh.
//
// A stage holds `depth` values of K, whatever their width, and a tile counts K in stages.
#pragma once

#include "load/sources.cuh"

namespace mircuda {

// Operand a, as panels of 128 bytes. Each of a cluster's `Sharers` blocks loads its share for all.
template <class Config, int Sharers>
struct PanelSource {
  static constexpr int kPanelDepth = kStageBits / bits_of(Config::a);
  static constexpr int kPanels = Config::depth / kPanelDepth;
  using Operand = OperandTile<Config::a, Config::tile_m, kPanelDepth, true>;

  struct Tiles {
    Operand stages[Config::stages][kPanels];
  };

  const GemmArguments& arguments;
  Tiles& tiles;
  const Tile& tile;

  static __forceinline__ void prefetch_maps(const GemmArguments& arguments) {
    prefetch_map(arguments.a_map);
  }

  __forceinline__ int bytes(int) const { return kPanels * arguments.a_bytes; }

  __forceinline__ void load(int k, int stage, Barrier& full) const {
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      Corner at = Operand::corner(tile.a_row, k * kPanels + i, tile.a_matrix);
      tiles.stages[stage][i].template load_share<Sharers>(arguments.a_map, at, full, Reuse::likely,
                                                          blockIdx.x % Sharers, (1 << Sharers) - 1);
    }
  }
};

// The list of weights as codes, or as plain f32. Those of four bits bring their groups' scales and
// zero points.
template <class Config, Reuse Policy>
struct PackedSource {
  using List = WeightList<Config>;
  static constexpr bool kNibbles = bits_of(Config::b) == 4;
  static constexpr int kRowBytes = Config::depth * bits_of(Config::b) / 8;
  static constexpr int kRowElements = kNibbles ? kRowBytes / 4 : kRowBytes;
  static_assert(kRowBytes == 32 || kRowBytes == 64 || kRowBytes == 128);

  // A `group` of 0 is the whole of K.
  static constexpr int kGroupDepth =
      Config::group && Config::group < Config::depth ? Config::group : Config::depth;
  static constexpr int kGroups = Config::depth / kGroupDepth;  // in a stage
  static_assert(Config::depth % kGroupDepth == 0 && Config::group % kGroupDepth == 0);

  template <class Element>
  struct alignas(128) ByGroup {
    Element values[kGroups][List::kRows];
  };
  using Scales = ByGroup<Bits<Config::b_scales>>;
  using Zeros = ByGroup<Byte>;

  struct alignas(1024) Tiles {
    Byte stages[Config::stages][Config::tile_n * kRowBytes];
  };

  // An array may not be empty.
  struct Factors {
    Scales scales[kNibbles ? Config::stages : 1][List::kCount];
    Zeros zeros[Config::zero_points ? Config::stages : 1][List::kCount];
  };

  const PackedArguments& arguments;
  Tiles& tiles;
  Factors& factors;
  const Tile& tile;
  int matrices[2] = {tile.b_matrix, List{arguments}.matrix(List::kCount - 1, tile)};

  static __forceinline__ void prefetch_maps(const PackedArguments& arguments) {
#pragma unroll
    for (int i = 0; i < List::kCount; ++i) {
      prefetch_map(List{arguments}[i].map);
      if constexpr (kNibbles) prefetch_map(arguments.packing[i].scales_map);
      if constexpr (Config::zero_points) prefetch_map(arguments.packing[i].zeros_map);
    }
  }

  template <int Threads>
  static __forceinline__ void take_head_start(const PackedArguments& arguments, Tile tile) {
    if constexpr (Config::b_k_major) {
      tile.k_begin = tile.k_begin * kRowBytes / 128;
      tile.k_end = ceil_div(tile.k_end * kRowBytes, 128);
      WeightSource<Config, Policy>::template take_head_start<Threads>(arguments, tile);
    }
  }

  __forceinline__ int bytes(int) const {
    int of_a_group = kNibbles * size_of(Config::b_scales) + Config::zero_points;
    return Config::tile_n * (kRowBytes + kGroups * of_a_group);
  }

  __forceinline__ void load(int k, int stage, Barrier& full) const {
    int group = 0;
    if constexpr (Config::group > 0) group = k * Config::depth / Config::group;
#pragma unroll
    for (int i = 0; i < List::kCount; ++i) {
      Byte* part = tiles.stages[stage] + i * List::kRows * kRowBytes;
      const TensorMap& map = List{arguments}[i].map;
      if constexpr (Config::b_k_major) {
        tma_load(part, map, {k * kRowElements, tile.b_row, matrices[i]}, full, Policy);
      } else {
#pragma unroll
        for (int row = 0; row < List::kRows; row += 32) {  // see decode/column_reader.cuh
          Corner panel{tile.b_row + row, k * Config::depth, matrices[i]};
          tma_load(part + row * kRowBytes, map, panel, full, Policy);
        }
      }
      const PackingView& packing = arguments.packing[i];
      Corner at{tile.b_row, group, matrices[i]};
      if constexpr (kNibbles) {
        tma_load(&factors.scales[stage][i], packing.scales_map, at, full, Reuse::likely);
      }
      if constexpr (Config::zero_points) {
        tma_load(&factors.zeros[stage][i], packing.zeros_map, at, full, Reuse::likely);
      }
    }
  }
};

}  // namespace mircuda
