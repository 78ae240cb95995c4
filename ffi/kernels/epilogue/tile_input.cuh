// An input of the epilogue that is shaped like the result, and that each warp loads for itself.
// staged_input.cuh has the other way.
#pragma once

#include "epilogue/chunks.cuh"
#include "mainloop/scaling.cuh"

namespace mircuda {

template <class Chunks, int Index>
struct TileInput : NoInput<Chunks> {
  using Config = typename Chunks::Config;
  static constexpr Type kType = Config::inputs[Index].type;
  using Lines = Slab<kType, Chunks::kTileColumns>;
  static constexpr int kChunks = Chunks::kCount;
  static constexpr int kWords = Chunks::kValues * size_of(kType) / 4;  // of a chunk

  // Where it can be, it is read in whole lines, and put in the accumulators' order through the
  // store buffers. Reading it in that order takes eight times the cache accesses. The rows of a
  // type that is narrower than the result may not be whole vectors.
  static constexpr bool kReadsLines = Config::aligned_result && Chunks::template kHolds<kType> &&
                                      size_of(kType) >= size_of(Config::result);

  // How many chunks of it the registers hold, and whether they can while the products run.
  static constexpr bool kIsAlone = count_inputs<Config>(InputKind::tile) == 1;
  static constexpr bool kHasOthers = Config::input_count >
                                     1 + count_inputs<Config>(InputKind::absent);
  static constexpr bool kIsCrowded = Config::output_count > 1 || Config::batched;
  static constexpr int kRoom = !kReadsLines || !kIsAlone || Config::tile_m > 128 || kType == f32
                                   ? 1
                                   : 3 - kHasOthers - kIsCrowded;
  static constexpr int kAhead = kChunks < kRoom ? kChunks : kRoom;
  static constexpr bool kReadsEarly =
      kReadsLines && kIsAlone && Config::scaling == unscaled && !is_fp8(Config::a);

  Word chunks[kChunks][kWords];

  // Where there are no registers to spare, it only comes as far as L2.
  __forceinline__ void start(const Chunks& at) {
    if constexpr (kReadsEarly) load_first_chunks(at);
    if constexpr (!(kReadsEarly && kAhead == kChunks)) prefetch(at);
  }

  __forceinline__ void resume(const Chunks& at) {
    if constexpr (!kReadsEarly) load_first_chunks(at);
  }

  __forceinline__ void approach(const Chunks& at, int chunk) {
    if (!kReadsLines && chunk + 1 < kChunks) load(at, chunk + 1);
  }

  // From the order of lines into that of the accumulators.
  __forceinline__ void arrange(const Chunks& at, int chunk) {
    if constexpr (kReadsLines) {
#pragma unroll
      for (int i = 0; i < kWords; i += Lines::kWords) reorder(chunks[chunk] + i, at.buffers.free());
    }
  }

  __forceinline__ void pass(const Chunks& at, int chunk) {
    if (kReadsLines && chunk + kAhead < kChunks) load(at, chunk + kAhead);
  }

  __forceinline__ float4 four(const Chunks&, int chunk, int i) const {
    auto value = [&](int j) { return unpack<kType>(chunks[chunk], i + j); };
    return {value(0), value(1), value(2), value(3)};
  }

 private:
  // Rows past the edge read the last.
  static __forceinline__ const Bits<kType>* row_start(const Chunks& at, int row) {
    return input_array<Config, Index>(at.arguments, at.tile) +
           1ll * min(row, at.rows() - 1) * at.arguments.tail.inputs[Index].pitch;
  }

  static __forceinline__ void prefetch(const Chunks& at) {
    constexpr int kLine = 128 / size_of(kType);
    const auto* start = row_start(at, at.tile.a_row + threadIdx.x / 2);
#pragma unroll
    for (int column = 0; column < Chunks::kTileColumns; column += 2 * kLine) {
      int wanted = min(column + lane_index() % 2 * kLine, Chunks::kTileColumns - 1);
      prefetch_to_l2(start + min(at.tile.b_row + wanted, at.columns() - 1));
    }
  }

  __forceinline__ void load_first_chunks(const Chunks& at) {
#pragma unroll
    for (int chunk = 0; chunk < kAhead; ++chunk) load(at, chunk);
  }

  __forceinline__ void load(const Chunks& at, int chunk) {
    if constexpr (kReadsLines) {
#pragma unroll
      for (int i = 0; i < kWords / Lines::kWords; ++i) {
        load_slab(at, chunk * Chunks::kColumns + i * Lines::kColumns,
                  chunks[chunk] + i * Lines::kWords);
      }
    } else {
      load_in_order(at, chunk * Chunks::kColumns, chunks[chunk]);
    }
  }

  static __forceinline__ void load_slab(const Chunks& at, int column, Word* words) {
    int first = at.tile.b_row + lane_index() % Lines::kAcross * 16 / size_of(kType);
#pragma unroll
    for (int i = 0; i < Lines::kAcross / 2; ++i) {
      int row = at.tile.a_row + warp_index() * 16 + (i * 32 + lane_index()) / Lines::kAcross;
      load_vector(row_start(at, row) + first + column, words + i * 4,
                  column < at.columns() - first);
    }
  }

  static __forceinline__ void load_in_order(const Chunks& at, int column, Word* words) {
    int first = at.tile.b_row + lane_index() % 4 * 2, room = at.columns() - first;
#pragma unroll
    for (int pair = 0; pair < Chunks::kValues / 2; ++pair) {
      const auto* start = row_start(at, at.row(pair % 2)) + first;
      int offset = column + pair / 2 * 8;
      auto element = [&](int i) { return load_bits<kType>(start, i, i < room); };
      if constexpr (kType == f32) {
        words[pair * 2] = element(offset);
        words[pair * 2 + 1] = element(offset + 1);
      } else if constexpr (Config::aligned_result) {
        words[pair] = load_bits<kType, 2>(start, offset, offset < room);
      } else {
        words[pair] = element(offset) | element(offset + 1) << 16;
      }
    }
  }

  static __forceinline__ void reorder(Word* words, Byte* buffer) {
#pragma unroll
    for (int i = 0; i < Lines::kAcross / 2; ++i) {
      int piece = i * 32 + lane_index();
      int place = swizzled<Lines::kRowBytes>(piece / Lines::kAcross, piece % Lines::kAcross * 16);
      *reinterpret_cast<uint4*>(buffer + place) = {words[i * 4], words[i * 4 + 1], words[i * 4 + 2],
                                                   words[i * 4 + 3]};
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Lines::kValues / (kType == f32 ? 2 : 8); ++i) {
      if constexpr (kType == f32) {
        uint2 pair = *reinterpret_cast<const uint2*>(buffer + Lines::place(i));
        words[i * 2] = pair.x;
        words[i * 2 + 1] = pair.y;
      } else {
        load_matrices(buffer + Lines::place(i), words + i * 4);
      }
    }
  }
};

}  // namespace mircuda
