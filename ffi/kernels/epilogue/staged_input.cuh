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
  struct Panels {
    static constexpr int kFirst = panels_before(I), kEnd = panels_before(I + 1);
    static constexpr int kMap = count_inputs<Tail>(InputKind::tile, I);
  };

  // Calls `action` with the map and the corner of one of a chunk's panels.
  template <class Action>
  static __forceinline__ void find(const FusedArguments& arguments, const Tile& tile, int chunk,
                                   int index, Action action) {
    Parts<Panels, Tail::input_count>{}.each([&]<int I>(Panels<I>&, int) {
      if (index < Panels<I>::kFirst || index >= Panels<I>::kEnd) return;
      // Only an f32 input has a second.
      int column = tile.b_row + chunk * Chunks::kColumns + (index - Panels<I>::kFirst) * 32;
      action(arguments.input_maps[Panels<I>::kMap],
             Corner{column, tile.a_row, result_matrix<Config>(tile)});
    });
  }

  // A source, as in load/sources.cuh, that brings the panels as far as L2, spread evenly over the
  // tile's last blocks. All at once they would keep DRAM from the operands for several stages.
  struct Prefetcher {
    static constexpr int kAll = Chunks::kCount * kPanels;
    static constexpr int kBlocksEach = 4, kLeadBlocks = 2;

    const FusedArguments& arguments;
    const Tile& tile;
    int span = min(max(tile.k_end - tile.k_begin - kLeadBlocks, 1), kAll* kBlocksEach);
    mutable int credit = span - 1;
    mutable int done = 0;

    __forceinline__ int bytes(int) const { return 0; }

    __forceinline__ void load(int k, int, Barrier&) const {
      if (k < tile.k_end - kLeadBlocks - span) return;
#pragma unroll 1
      for (credit += kAll; credit >= span && done < kAll; credit -= span, ++done) {
        find(arguments, tile, done / kPanels, done % kPanels,
             [](const TensorMap& map, Corner at) { tma_prefetch_to_l2(map, at); });
      }
    }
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
#pragma unroll
      for (int i = 0; i < kPanels; ++i) {
        find(arguments, tile, chunk, i, [&](const TensorMap& map, Corner corner) {
          tma_load(panel(at(first, ring.stage), chunk, i), map, corner, ring.full(), Reuse::never);
        });
      }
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
    finish_shared_reads();  // ptxas moves the steps that need them below the release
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
