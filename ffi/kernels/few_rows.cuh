// The Hopper product for a few rows, which is bound by reading the weights.
//
// The weights (operand b) take wgmma's 64-row side and the tokens (operand a) its narrow side, so
// no tensor-core work or shared memory goes to padding. A block computes one tile. The `split`
// blocks of a cluster each take a slice of K, so that all multiprocessors pull on memory, and add
// their sums in a fixed order.
//
// After the warpgroups that multiply come one warp that drives TMA, and then either several that
// quantize the tokens as they arrive or one that copies their scales.
#pragma once

#include "head_start.cuh"
#include "mainloop.cuh"
#include "token_quantizer.cuh"

namespace mircuda {

template <class Config>
struct FewRows {
  using Arguments = GemmArguments;
  using Scaling = ScalingFor<Config::scaling, Config::tile_m>;

  static constexpr int kStages = Config::stages;
  static constexpr int kSplit = Config::split;
  static constexpr int kTokens = Config::tile_m;
  static constexpr bool kQuantizes = Config::a != Config::a_storage;
  static constexpr int kMultiplyingWarps = Config::tile_n / 16;
  static constexpr bool kCopiesScales = Scaling::kStaged && !kQuantizes;
  using Quantizer = TokenQuantizer<Config::a, Config::a_storage, Config::power_of_two, kTokens>;
  static constexpr int kHelperWarps = kQuantizes ? Quantizer::kWarps : kCopiesScales;
  static constexpr int kThreads = (kMultiplyingWarps + 1 + kHelperWarps) * 32;
  static constexpr bool kOverlaps = kTokens == 32 || kTokens == 64;  // see Mainloop
  static constexpr int kMinBlocks = Config::resident;
  static_assert(Config::scaling != block_scaled, "the tokens' scales change from column to column");
  static_assert(!kQuantizes || Config::scaling == column_scaled);

  using WeightTile = OperandTile<Config::b, Config::tile_n, Config::b_k_major>;
  using TokenTile = OperandTile<Config::a_storage, kTokens, true>;
  using Stages = Ring<kStages>;
  using Sum = float[kTokens / 2];

  // A piece is one warp's accumulators for eight tokens. Pieces are dealt out to the cluster's
  // blocks in turn, and the owner gets every block's version.
  static constexpr int kPiecesPerWarp = kTokens / 8;
  static constexpr int kPieces = kMultiplyingWarps * kPiecesPerWarp;
  static constexpr int kRawBytes = kQuantizes ? kTokens * 128 * size_of(Config::a) : 0;
  static constexpr int kInboxBytes = Config::inbox_pieces * 32 * sizeof(float4);
  static_assert(kSplit == 1 || Config::inbox_pieces >= ceil_div(kPieces, kSplit) * kSplit);

  struct Storage {
    WeightTile weights[kStages];
    TokenTile tokens[kStages];
    Byte raw_tokens_and_inbox[kStages * kRawBytes + kInboxBytes + 16];
    float token_scales[kStages][kTokens];
    Barriers<kStages> barriers;
    Barrier raw_full[kStages];
    Barrier inbox_full;

    __forceinline__ Byte* raw_tokens(int stage) { return raw_tokens_and_inbox + stage * kRawBytes; }

    __forceinline__ float4& inbox(int piece, int sender) {
      float4* slots = reinterpret_cast<float4*>(raw_tokens(kStages));
      return slots[(piece / kSplit * kSplit + sender) * 32 + lane_index()];
    }
  };
  static_assert(sizeof(Storage) == Config::shared_bytes, "the planner's figure differs");

  static __forceinline__ int rank() { return blockIdx.x % kSplit; }

  // In wgmma's terms, so that side a is the weights.
  static __forceinline__ Tile find_tile(const Arguments& arguments) {
    int index = blockIdx.x / kSplit;
    int batch = divide(index, arguments.order.per_batch);
    int in_batch = index - batch * arguments.order.per_batch.value;
    int column = divide(in_batch, arguments.order.band_height);
    int row = in_batch - column * arguments.order.band_height.value;
    return {batch,
            matrix_of(arguments.b, batch),
            matrix_of(arguments.a, batch),
            column * Config::tile_n,
            row * kTokens,
            rank() * arguments.k_blocks / kSplit,
            (rank() + 1) * arguments.k_blocks / kSplit};
  }

  static __forceinline__ void run(const Arguments& arguments, Byte* shared) {
    Storage& storage = *reinterpret_cast<Storage*>(shared);
    int warp = warp_index();
    if (warp == kMultiplyingWarps && elect_one()) {
      prefetch_map(arguments.b_map);
      prefetch_map(arguments.a_map);
    }
    if (warp == kMultiplyingWarps) init_barriers(storage);
    if (warp < kMultiplyingWarps) {
      prefetch_small_arrays(arguments.head_start);
      if (arguments.head_start.blocks) {
        Tile first = find_tile(arguments);
        prefetch_first_blocks<WeightTile, kMultiplyingWarps * 32>(
            arguments.head_start, first.a_matrix, first.a_row, first.k_begin, first.k_end);
      }
    }
    __syncthreads();
    // No block sends before all have set up their barriers; the wait comes much later.
    if constexpr (kSplit > 1) cluster_arrive();
    wait_for_previous_kernel();

    Tile tile = find_tile(arguments);
    Stages ring{storage.barriers};
    if (warp < kMultiplyingWarps) {
      Mainloop<WeightTile, TokenTile, Scaling, Stages, kOverlaps, kOverlaps> loop{
          storage.weights, storage.tokens, storage.token_scales, Scaling{arguments.b, arguments.a},
          ring};
      Sum sum;
      loop.scaling.start(tile);
      loop.multiply(sum, tile);
      add_and_store(sum, arguments, storage, tile);
      return;
    }
    if (warp == kMultiplyingWarps) {
      if (elect_one()) load_operands(arguments, storage, tile, ring);
    } else if constexpr (kQuantizes) {
      quantize_tokens(storage, tile, warp - kMultiplyingWarps - 1);
    } else if constexpr (kCopiesScales) {
      stage_column_scales<Scaling>(storage.token_scales, arguments.a, tile, ring);
      wait_for_copies();
    }
    if constexpr (kSplit > 1) cluster_wait();
  }

  static __forceinline__ void init_barriers(Storage& storage) {
    storage.barriers.init(1 + 32 * kCopiesScales + kQuantizes * Quantizer::kTeamWarps,
                          kMultiplyingWarps);
    if (kQuantizes && lane_index() < kStages) storage.raw_full[lane_index()].init(1);
    if (kSplit > 1 && lane_index() == 0) {
      int owned = ceil_div(kPieces - rank(), kSplit);
      storage.inbox_full.init(1);
      storage.inbox_full.arrive_expecting(owned * kSplit * 32 * sizeof(float4));
    }
    publish_barriers();
  }

  static __forceinline__ void load_operands(const Arguments& arguments, Storage& storage,
                                            const Tile& tile, Stages& ring) {
#pragma unroll 1
    for (int k = tile.k_begin; k < tile.k_end; ++k, ring.advance()) {
      ring.wait_until_empty();
      ring.full().arrive_expecting(sizeof(WeightTile) + (kQuantizes ? 0 : sizeof(TokenTile)));
      if constexpr (kQuantizes) {
        Barrier& raw_full = storage.raw_full[ring.stage];
        raw_full.arrive_expecting(kRawBytes);
        tma_load(storage.raw_tokens(ring.stage), arguments.a_map,
                 {k * 128, tile.b_row, tile.b_matrix}, raw_full, Reuse::likely);
      } else {
        storage.tokens[ring.stage].load(arguments.a_map, tile.b_row, k, tile.b_matrix, ring.full(),
                                        Reuse::likely);
      }
      storage.weights[ring.stage].load(arguments.b_map, tile.a_row, k, tile.a_matrix, ring.full(),
                                       Reuse::never);
    }
  }

  // The raw tokens' arrival also says that their stage is free.
  static __forceinline__ void quantize_tokens(Storage& storage, const Tile& tile, int warp) {
    static_assert(kStages % Quantizer::kTeams == 0, "a team must see every phase of its barriers");
#pragma unroll 1
    for (int block = warp / Quantizer::kTeamWarps; block < tile.k_end - tile.k_begin;
         block += Quantizer::kTeams) {
      int stage = block % kStages;
      storage.raw_full[stage].wait(block / kStages % 2);
      Quantizer::run(storage.raw_tokens(stage), storage.tokens[stage].bytes,
                     storage.token_scales[stage], warp % Quantizer::kTeamWarps);
      publish_shared_stores();
      __syncwarp();
      if (lane_index() == 0) storage.barriers.full[stage].arrive();
    }
  }

  static __forceinline__ void add_and_store(const Sum& sum, const Arguments& arguments,
                                            Storage& storage, const Tile& tile) {
    int first_piece = warp_index() * kPiecesPerWarp;
    if constexpr (kSplit > 1) {
      cluster_wait();
#pragma unroll
      for (int i = 0; i < kPiecesPerWarp; ++i) {
        int piece = first_piece + i;
        send_to_block(piece % kSplit, &storage.inbox(piece, rank()), sum + i * 4,
                      storage.inbox_full);
      }
      storage.inbox_full.wait(0);
    }
#pragma unroll
    for (int i = 0; i < kPiecesPerWarp; ++i) {
      int piece = first_piece + i;
      if (piece % kSplit != rank()) continue;
      float4 total{sum[i * 4], sum[i * 4 + 1], sum[i * 4 + 2], sum[i * 4 + 3]};
      if constexpr (kSplit > 1) {
        total = storage.inbox(piece, 0);
#pragma unroll
        for (int sender = 1; sender < kSplit; ++sender) {
          float4 part = storage.inbox(piece, sender);
          total = {add(total.x, part.x), add(total.y, part.y), add(total.z, part.z),
                   add(total.w, part.w)};
        }
      }
      int token = tile.b_row + i * 8 + lane_index() % 4 * 2,
          column = tile.a_row + accumulator_row();
      store(total.x, arguments, tile.batch, token, column);
      store(total.y, arguments, tile.batch, token + 1, column);
      store(total.z, arguments, tile.batch, token, column + 8);
      store(total.w, arguments, tile.batch, token + 1, column + 8);
    }
  }

  static __forceinline__ float add(float first, float second) {
    if constexpr (Config::result != s32) return first + second;
    return __uint_as_float(__float_as_uint(first) + __float_as_uint(second));
  }

  static __forceinline__ void store(float value, const Arguments& arguments, int batch, int token,
                                    int column) {
    int m = arguments.a.rows, n = arguments.b.rows;
    if (token < m && column < n) {
      long long at = (static_cast<long long>(batch) * m + token) * n + column;
      static_cast<Bits<Config::result>*>(arguments.result)[at] = narrow<Config::result>(value);
    }
  }
};

}  // namespace mircuda
