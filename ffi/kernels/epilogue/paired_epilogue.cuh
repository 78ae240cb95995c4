// The transposed epilogue for threads that hold two neighbouring columns; see decode/channels.cuh.
#pragma once

#include "decode/channels.cuh"
#include "epilogue/transposed_epilogue.cuh"

namespace mircuda {

// Of a gated pair's two tokens, each weight's lanes finish one.
template <class Config>
struct PairedColumns {
  using Own = Channels<Config>;
  static constexpr int kApart = 1;
  static constexpr int kTokens = 2 / Own::kWeights;

  static __forceinline__ int token_shift() { return Own::weight(); }
  static __forceinline__ int column() { return Own::first(); }
};

// With `line_stores`, the tail's one store, of 16 bits, goes through shared memory. A warpgroup
// gathers its columns of all tokens there, and TMA stores them while the next tile is multiplied.
template <class Config>
struct PairedEpilogue : TransposedEpilogue<Config, PairedColumns<Config>> {
  using Base = TransposedEpilogue<Config, PairedColumns<Config>>;
  using Columns = PairedColumns<Config>;
  using Tail = TailOf<Config>;
  using Base::arguments;
  using Base::tile;
  static constexpr bool kInLines = Config::line_stores;
  static constexpr int kLineBytes = 128 / Base::kProducts;
  static_assert(!kInLines || (Tail::output_count == 1 && size_of(Tail::outputs[0].type) == 2 &&
                              Config::aligned_result && Config::split == 1));

  struct Lines {
    alignas(1024) Byte of_warpgroup[Config::tile_n / 64][Config::tile_m * kLineBytes];
  };
  struct Nothing {};
  using Storage = Choose<kInLines, Lines, Nothing>;

  Storage& storage;
  int warp = warp_index();

  __forceinline__ void start() {
    Base::start();
    if constexpr (!Base::kFetchesEarly) {
      this->inputs.each([&]<int I>(typename Base::template Input<I>&, int) { prefetch<I>(); });
    }
  }

  __forceinline__ void store(int piece, const float4 (&sums)[1]) {
    float4 products[Base::kProducts] = {sums[0]};
    if constexpr (Base::kProducts == 2) {
      float4 own = sums[0];
      bool is_up = Columns::Own::weight();
      float first = __shfl_xor_sync(~0u, is_up ? own.x : own.y, 16);
      float second = __shfl_xor_sync(~0u, is_up ? own.z : own.w, 16);
      products[0] = {is_up ? first : own.x, 0, is_up ? second : own.z, 0};
      products[1] = {is_up ? own.y : first, 0, is_up ? own.w : second, 0};
    }
#pragma unroll
    for (int i = 0; i < Columns::kTokens; ++i) {
      float left[Tail::output_count], right[Tail::output_count];
      this->compute(piece, i, products, left);
      this->compute(piece, i + 2, products, right);
      Parts<Base::template Output, Tail::output_count>{}.each([&](auto& output, int index) {
        put_pair(output, stored_array(arguments, index), piece, i, left[index], right[index]);
      });
    }
  }

  // Comes before a tile's first piece.
  __forceinline__ void claim() const {
    if constexpr (kInLines) {
      finish();
      sync_warpgroup();
    }
  }

  // Comes after its last. TMA would run on past a group's end, so the warps copy such rows.
  __forceinline__ void send() const {
    if constexpr (kInLines) {
      publish_shared_stores();
      sync_warpgroup();
      int column = tile.b_row + warp / 4 * (kLineBytes / 2);
      int rows = min(Config::tile_m, this->end() - tile.a_row);
#pragma unroll 1
      for (int row = warp % 4 * 16; row < rows; row += 64) {
        if (Base::kRagged && row + 16 > rows) {
          copy(row, rows, column);
        } else if (elect_one()) {
          tma_store(arguments.result_map, {column, tile.a_row + row, tile.batch},
                    lines() + row * kLineBytes);
        }
      }
    }
  }

  // Comes before the block ends.
  static __forceinline__ void finish() {
    if (kInLines && elect_one()) wait_for_tma_stores<0>();
  }

 private:
  __forceinline__ Byte* lines() const { return storage.of_warpgroup[warp / 4]; }

  template <class Output>
  __forceinline__ void put_pair(Output&, void* array, int piece, int i, float left,
                                float right) const {
    constexpr Type T = Output::kType;
    int down = piece * 8 + i;
    if constexpr (kInLines) {
      int token = lane_index() % 4 * 2 + Columns::token_shift() + i;
      int place = swizzled<kLineBytes>(token, Columns::column() * 2 % kLineBytes);
      *reinterpret_cast<Word*>(lines() + place + piece * 8 * kLineBytes) = pack<T>(left, right);
    } else if constexpr (Config::aligned_result) {
      if (down >= this->tokens_left || this->columns_left <= 0) return;
      void* at = static_cast<Bits<T>*>(array) + this->corner + 1ll * down * arguments.b.rows;
      if constexpr (T == f32) *static_cast<float2*>(at) = {left, right};
      if constexpr (T != f32) *static_cast<Word*>(at) = pack<T>(left, right);
    } else {
      this->template put<T>(array, piece, i, left);
      this->template put<T>(array, piece, i + 2, right);
    }
  }

  __forceinline__ void copy(int first, int end, int column) const {
    constexpr int kAcross = kLineBytes / 16;
    int byte = lane_index() % kAcross * 16;
    if (column + byte / 2 >= arguments.b.rows) return;
    Byte* corner = static_cast<Byte*>(stored_array(arguments, 0)) + column * 2ll + byte;
#pragma unroll 1
    for (int row = first + lane_index() / kAcross; row < end; row += 32 / kAcross) {
      *reinterpret_cast<uint4*>(corner + 2ll * (tile.a_row + row) * arguments.b.rows) =
          *reinterpret_cast<const uint4*>(lines() + swizzled<kLineBytes>(row, byte));
    }
  }

  // A tile input is read only after the products, so this brings it as far as L2.
  template <int I>
  __forceinline__ void prefetch() const {
    if constexpr (Tail::inputs[I].kind == InputKind::tile) {
      constexpr int kStep = 128 / size_of(Tail::inputs[I].type);
      constexpr int kAcross = ceil_div(WeightList<Config>::kRows, kStep);
#pragma unroll 1
      for (int i = threadIdx.x; i < Config::tile_m * kAcross; i += Config::tile_n * 2) {
        long long row = tile.a_row + i / kAcross, column = tile.b_row + i % kAcross * kStep;
        if (row >= this->end() || column >= arguments.b.rows) continue;
        prefetch_to_l2(input_array<Config, I>(arguments, tile) +
                       row * arguments.tail.inputs[I].pitch + column);
      }
    }
  }
};

}  // namespace mircuda
