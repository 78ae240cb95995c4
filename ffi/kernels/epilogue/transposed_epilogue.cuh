// How sums whose rows are the result's columns become results, in the few-rows and packed kernels.
#pragma once

#include "epilogue/tail_parts.cuh"
#include "ptx/wgmma.cuh"

namespace mircuda {

// Where a thread's elements of a piece lie in the tile, if its columns are its accumulators' rows.
struct AccumulatorColumns {
  static constexpr int kApart = 8;

  static __forceinline__ int token_shift() { return 0; }
  static __forceinline__ int column() { return accumulator_row(); }
};

// A thread has two columns of the result for each of its tokens.
// It finishes them a piece at a time: two tokens of each eight. All outputs are stores.
template <class Config, class Columns = AccumulatorColumns>
struct TransposedEpilogue {
  using Tail = TailOf<Config>;
  static constexpr int kProducts = WeightList<Config>::kCount;
  static constexpr bool kRagged = requires { Config::ragged; };
  static constexpr int kPieces = Config::tile_m / 8;
  // What differs between tokens is fetched so many pieces at a time, before the products if that is
  // all of them.
  static constexpr int kGroup = kPieces < 4 ? kPieces : 4;
  static constexpr bool kFetchesEarly = kPieces <= 2;

  template <int I>
  struct Input {
    static constexpr InputKind kKind = Tail::inputs[I].kind;
    static constexpr Type kType = Tail::inputs[I].type;
    static constexpr bool kByToken = kKind == InputKind::tile || kKind == InputKind::row;
    static constexpr bool kByColumn = kKind == InputKind::tile || kKind == InputKind::column;

    Word words[kByToken ? kGroup * 2 : 1][kByColumn ? 2 : 1];

    __forceinline__ float at(int piece, int i) const {
      if constexpr (kKind == InputKind::absent) return 0;
      int token = kByToken ? piece % kGroup * 2 + i % 2 : 0;
      return unpack<kKind == InputKind::absent ? f32 : kType>(&words[token][kByColumn * (i / 2)],
                                                              0);
    }
  };

  template <int I>
  struct Output {
    static_assert(Tail::outputs[I].kind == OutputKind::store);
    static constexpr Type kType = Tail::outputs[I].type;
  };

  const ArgumentsFor<Config>& arguments;
  const Tile& tile;
  Parts<Input, Tail::input_count> inputs;
  // Where this thread's first element lies, and how far the result goes on from it.
  long long corner;
  int tokens_left;
  int columns_left;

  // Of element `i` of a piece.
  __forceinline__ int token(int piece, int i) const {
    return tile.a_row + piece * 8 + lane_index() % 4 * 2 + Columns::token_shift() + i % 2;
  }

  __forceinline__ int column(int i) const {
    return tile.b_row + Columns::column() + i / 2 * Columns::kApart;
  }

  // Of the tokens that the tile may store.
  __forceinline__ int end() const { return kRagged ? tile.a_end : arguments.a.rows; }

  // Works while the first weights are on their way, which shortens the kernel's end.
  __forceinline__ void start() {
    int m = arguments.a.rows, n = arguments.b.rows;
    corner = (1ll * tile.batch * m + token(0, 0)) * n + column(0);
    tokens_left = end() - token(0, 0);
    columns_left = n - column(0);
    asm volatile("" : "+l"(corner), "+r"(tokens_left), "+r"(columns_left));
    inputs.each([&]<int I>(Input<I>& input, int) {
      if constexpr (kFetchesEarly || !Input<I>::kByToken) fetch(input, 0);
    });
  }

  // Comes before each piece, whether or not this block stores it.
  __forceinline__ void prepare(int piece) {
    inputs.each([&]<int I>(Input<I>& input, int) {
      if (!kFetchesEarly && Input<I>::kByToken && piece % kGroup == 0) fetch(input, piece);
    });
  }

  // Past an edge, this reads the last row or column.
  template <int I>
  __forceinline__ void fetch(Input<I>& input, int first_piece) const {
    using In = Input<I>;
    if constexpr (In::kKind != InputKind::absent) {
      int m = arguments.a.rows, n = arguments.b.rows;
      long long pitch = In::kByColumn ? arguments.tail.inputs[I].pitch : 1;
#pragma unroll
      for (int down = 0; down < (In::kByToken ? kGroup * 2 : 1); ++down) {
#pragma unroll
        for (int across = 0; across < (In::kByColumn ? 2 : 1); ++across) {
          long long at = In::kByColumn ? min(column(across * 2), n - 1) : 0;
          if (In::kByToken) at += min(token(first_piece + down / 2, down), m - 1) * pitch;
          input.words[down][across] =
              load_bits<In::kType>(input_array<Config, I>(arguments, tile), at);
        }
      }
    }
  }

  // `products` has the piece's four elements for each weight.
  __forceinline__ void store(int piece, const float4 (&products)[kProducts]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float out[Tail::output_count];
      compute(piece, i, products, out);
      Parts<Output, Tail::output_count>{}.each([&]<int I>(Output<I>&, int) {
        put<Output<I>::kType>(stored_array(arguments, I), piece, i, out[I]);
      });
    }
  }

  // The outputs of element `i`.
  __forceinline__ void compute(int piece, int i, const float4 (&products)[kProducts], float* out) {
    auto product = [&](int weight) { return reinterpret_cast<const float*>(&products[weight])[i]; };
    float in[Tail::input_count + 1];
    inputs.each([&](auto& input, int index) { in[index] = input.at(piece, i); });
    Tail::tail(product(0), product(kProducts - 1), in, out);
  }

  template <Type T>
  __forceinline__ void put(void* array, int piece, int i, float value) const {
    int down = piece * 8 + i % 2, across = i / 2 * Columns::kApart;
    if (down < tokens_left && across < columns_left) {
      long long at = corner + 1ll * down * arguments.b.rows + across;
      static_cast<Bits<T>*>(array)[at] = narrow<T>(value);
    }
  }
};

}  // namespace mircuda
