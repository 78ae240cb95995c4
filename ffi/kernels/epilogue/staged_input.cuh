// Tile inputs that TMA brings through the operands' stages, as if they were more blocks of K.
//
// They arrive during a tile's last products and take no registers while they wait. Each stage goes
// back to the next tile's operands as soon as its chunks have been read.
#pragma once

#include "epilogue/chunks.cuh"

namespace mircuda {

// A panel is 128 bytes of each of a tile's rows. The first takes the place of a stage's tokens, and
// the others that of its weights. A stage holds the panels of one or more whole chunks.
template <class Chunks>
struct InputStages {
  using Config = typename Chunks::Config;
  using Tail = typename Chunks::Tail;
  static constexpr int kPanelBytes = Config::tile_m * 128;

  // How many panels of a chunk come before this input's.
  static constexpr int panels_before(int input) {
    return Chunks::kColumns * count_tile_bytes<Tail>(input) / 128;
  }

  static constexpr int kPanels = panels_before(Tail::input_count);
  static constexpr int kChunksEach = (1 + Config::tile_n / Config::tile_m) / kPanels;
  static constexpr int kCount = ceil_div(Chunks::kCount, kChunksEach);

  static __forceinline__ Byte* panel(StageMemory stage, int chunk, int index) {
    int place = chunk % kChunksEach * kPanels + index;
    return place == 0 ? stage.tokens : stage.weights + (place - 1) * kPanelBytes;
  }

  static __forceinline__ StageMemory at(StageMemory first, int stage) {
    return {first.tokens + stage * kPanelBytes, first.weights + stage * Config::tile_n * 128};
  }

  template <int I>
  struct Source {
    static constexpr int kFirst = panels_before(I), kCount = panels_before(I + 1) - kFirst;
  };

  // By the thread that drives TMA, after a tile's last block.
  template <class Ring>
  static __forceinline__ void load(const FusedArguments& arguments, const Tile& tile, Ring& ring,
                                   StageMemory first) {
#pragma unroll
    for (int chunk = 0; chunk < Chunks::kCount; ++chunk) {
      if (chunk % kChunksEach == 0) {
        ring.wait_until_empty();
        int chunks = min(kChunksEach, Chunks::kCount - chunk);
        ring.full().arrive_expecting(chunks * kPanels * kPanelBytes);
      }
      Parts<Source, Tail::input_count>{}.each([&]<int I>(Source<I>&, int) {
        constexpr int kMap = count_inputs<Tail>(InputKind::tile, I);
        for (int i = 0; i < Source<I>::kCount; ++i) {
          int column = tile.b_row + chunk * Chunks::kColumns + i * 32;
          tma_load(panel(at(first, ring.stage), chunk, Source<I>::kFirst + i),
                   arguments.input_maps[kMap], {column, tile.a_row, result_matrix<Config>(tile)},
                   ring.full(), Reuse::never);
        }
      });
      if (ends_stage(chunk)) ring.advance();
    }
  }

  // The rest is for the warps that multiply: before a chunk's steps, and after them.
  template <class Ring>
  static __forceinline__ StageMemory wait(Ring& ring, StageMemory first, int chunk) {
    if (chunk % kChunksEach == 0) ring.wait_until_full();
    return at(first, ring.stage);
  }

  template <class Ring>
  static __forceinline__ void release(Ring& ring, int chunk) {
    if (!ends_stage(chunk)) return;
    __syncwarp();
    ring.release(ring.stage);
    ring.advance();
  }

  // In place of both, for a warp that has no rows in the tile.
  template <class Ring>
  static __forceinline__ void skip(Ring& ring) {
#pragma unroll 1
    for (int i = 0; i < kCount; ++i, ring.advance()) {
      ring.wait_until_full();
      __syncwarp();
      ring.release(ring.stage);
    }
  }

  static constexpr bool ends_stage(int chunk) {
    return (chunk + 1) % kChunksEach == 0 || chunk + 1 == Chunks::kCount;
  }
};

template <class Chunks, int Index>
struct StagedInput : NoInput<Chunks> {
  using Stages = InputStages<Chunks>;
  static constexpr Type kType = Chunks::Config::inputs[Index].type;
  static constexpr int kFirstPanel = Stages::panels_before(Index);
  using Lines = Slab<kType, Chunks::kTileColumns>;
  static_assert(Chunks::template kHolds<kType> && Lines::kRowBytes == 128);

  Word words[4];

  // So that DRAM works during the products, and not all at their end.
  __forceinline__ void start(const Chunks& at) { prefetch_tile<Index>(at); }

  __forceinline__ float4 four(const Chunks& at, int chunk, int i) {
    const Byte* slab =
        Stages::panel(at.stage, chunk, kFirstPanel + i / Lines::kValues) + warp_index() * 16 * 128;
    if constexpr (kType == f32) {
      auto pair = [&](int j) {
        return *reinterpret_cast<const float2*>(slab + Lines::place(i % Lines::kValues / 2 + j));
      };
      float2 upper = pair(0), lower = pair(1);
      return {upper.x, upper.y, lower.x, lower.y};
    } else {
      if (i % 8 == 0) load_matrices(slab + Lines::place(i / 8), words);
      auto value = [&](int j) { return unpack<kType>(words, i % 8 + j); };
      return {value(0), value(1), value(2), value(3)};
    }
  }
};

}  // namespace mircuda
