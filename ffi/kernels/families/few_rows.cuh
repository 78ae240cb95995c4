// The Hopper product for a few rows, which is bound by reading the weights.
//
// The weights (operand b) take wgmma's 64-row side and the tokens (operand a) its narrow side, so
// no tensor-core work or shared memory goes to padding. A block computes one tile. The `split`
// blocks of a cluster each take a slice of K, so that all multiprocessors pull on memory, and add
// their sums in a fixed order.
//
// After the warpgroups that multiply come one warp that drives TMA, and then either several that
// quantize the tokens as they arrive or one that copies their scales.
//
// A gated layer has a warpgroup for each weight. The second hands its sums to the first.
#pragma once

#include "epilogue/few_rows_epilogue.cuh"
#include "load/gating.cuh"
#include "load/scale_loading.cuh"
#include "mainloop/mainloop.cuh"
#include "quantize/token_quantizer.cuh"

namespace mircuda {

template <class Config>
struct FewRows {
  using Arguments = ArgumentsFor<Config>;
  using Epilogue = FewRowsEpilogue<Config>;
  using Scaling = ScalingFor<Config::scaling, Config::tile_m>;

  static constexpr int kStages = Config::stages;
  static constexpr int kSplit = Config::split;
  static constexpr int kTokens = Config::tile_m;
  static constexpr bool kQuantizes = Config::a != Config::a_storage;
  static constexpr int kMultiplyingWarps = Config::tile_n / 16;
  static constexpr int kWeights = 1 + Config::gated;
  static constexpr int kStoringWarps = kMultiplyingWarps / kWeights;
  static constexpr bool kCopiesScales = Scaling::kStaged && !kQuantizes;
  using Quantizer = TokenQuantizer<Config::a, Config::a_storage, Config::power_of_two, kTokens>;
  static constexpr int kHelperWarps = kQuantizes ? Quantizer::kWarps : kCopiesScales;
  static constexpr int kThreads = (kMultiplyingWarps + 1 + kHelperWarps) * 32;
  static constexpr bool kOverlaps = kTokens <= 64;  // see Mainloop
  static constexpr int kMinBlocks = Config::resident;
  static_assert(Config::scaling != block_scaled, "the tokens' scales change from column to column");
  static_assert(kStoringWarps % 4 == 0, "a warpgroup multiplies by one weight");
  static_assert(!kQuantizes || Config::scaling == column_scaled);

  using WeightTile = OperandTile<Config::b, Config::tile_n, Config::b_k_major>;
  using TokenTile = OperandTile<Config::a_storage, kTokens, true>;
  using Stages = Ring<kStages, 1, Scaling::kStaged>;
  using Sum = float[kTokens / 2];

  // A piece is one warp's accumulators for eight tokens. Pieces are dealt out to the cluster's
  // blocks in turn, and the owner gets every block's version of it, for each weight.
  static constexpr int kPiecesPerWarp = kTokens / 8;
  static constexpr int kPieces = kStoringWarps * kPiecesPerWarp;
  static constexpr int kRawBytes = kQuantizes ? kTokens * 128 * size_of(Config::a) : 0;
  static constexpr int kInboxBytes = Config::inbox_pieces * 32 * sizeof(float4);
  static_assert(kSplit * kWeights == 1 ||
                Config::inbox_pieces >= ceil_div(kPieces, kSplit) * kSplit * kWeights);

  struct Storage {
    WeightTile weights[kStages];
    TokenTile tokens[kStages];
    Byte raw_tokens_and_inbox[kStages * kRawBytes + kInboxBytes + 16];
    float token_scales[kStages][kTokens];
    Barriers<kStages> barriers;
    Barrier raw_full[kStages];
    Barrier inbox_full;

    __forceinline__ Byte* raw_tokens(int stage) { return raw_tokens_and_inbox + stage * kRawBytes; }

    __forceinline__ float4& inbox(int piece, int sender, int weight) {
      float4* slots = reinterpret_cast<float4*>(raw_tokens(kStages));
      return slots[((piece / kSplit * kSplit + sender) * kWeights + weight) * 32 + lane_index()];
    }
  };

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
            column * WeightPart<Config>::kRows,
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
      if constexpr (Config::gated) prefetch_map(arguments.up_map);
    }
    if (warp == kMultiplyingWarps) init_barriers(storage);
    if (warp < kMultiplyingWarps) {
      prefetch_small_arrays(arguments.head_start);
      if (arguments.head_start.blocks) {
        Tile first = find_tile(arguments);
        prefetch_weights<Config, kMultiplyingWarps * 32>(arguments, first.a_matrix, first.a_row,
                                                         first);
      }
    }
    __syncthreads();
    if (kSplit > 1 && warp == 0 && elect_one()) open_inbox(storage);
    // No block sends before all have set up their barriers; the wait comes much later.
    if constexpr (kSplit > 1) cluster_arrive();
    wait_for_previous_kernel();

    Tile tile = find_tile(arguments);
    Stages ring{storage.barriers};
    if (warp < kMultiplyingWarps) return multiply(arguments, storage, tile, ring);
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

  // Which weight this warp multiplies by.
  static __forceinline__ int weight_index() {
    return Config::gated && warp_index() >= kStoringWarps;
  }

  static __forceinline__ void multiply(const Arguments& arguments, Storage& storage,
                                       const Tile& tile, Stages& ring) {
    OperandView weight = arguments.b;
    Tile own = tile;
    if constexpr (Config::gated) {
      if (weight_index()) {
        weight.scales.data = arguments.up.scales.data;
        own.a_matrix = up_matrix<Config>(arguments, tile.batch);
        own.a_row -= WeightPart<Config>::kRows;  // which `accumulator_row` adds again
      }
    }
    Mainloop<WeightTile, TokenTile, Scaling, Stages, kOverlaps> loop{
        storage.weights, storage.tokens, storage.token_scales, Scaling{weight, arguments.a}, ring};
    Epilogue epilogue{arguments, tile};
    Sum sum;
    loop.scaling.start(own);
    epilogue.start();
    loop.multiply(sum, own);
    add_and_store(sum, storage, epilogue);
  }

  static __forceinline__ void init_barriers(Storage& storage) {
    storage.barriers.init(1 + 32 * kCopiesScales + kQuantizes * kTokens,
                          kMultiplyingWarps * Stages::kArrivals);
    if (kQuantizes && lane_index() < kStages) storage.raw_full[lane_index()].init(1);
    if (kSplit > 1 && lane_index() == 0) storage.inbox_full.init(1);
    publish_barriers();
  }

  static __forceinline__ void open_inbox(Storage& storage) {
    int owned = ceil_div(kPieces - rank(), kSplit);
    storage.inbox_full.arrive_expecting(owned * kSplit * kWeights * 32 * sizeof(float4));
  }

  static __forceinline__ void load_operands(const Arguments& arguments, Storage& storage,
                                            const Tile& tile, Stages& ring) {
    int up = up_matrix<Config>(arguments, tile.batch);
#pragma unroll 1
    for (int k = tile.k_begin; k < tile.k_end; ++k, ring.advance()) {
      ring.wait_until_empty();
      ring.full().arrive_expecting(sizeof(WeightTile) + (kQuantizes ? 0 : arguments.a_bytes));
      if constexpr (kQuantizes) {
        Barrier& raw_full = storage.raw_full[ring.stage];
        raw_full.arrive_expecting(arguments.a_bytes);
        tma_load(storage.raw_tokens(ring.stage), arguments.a_map,
                 {k * 128, tile.b_row, tile.b_matrix}, raw_full, Reuse::likely);
      } else {
        storage.tokens[ring.stage].load(arguments.a_map, tile.b_row, k, tile.b_matrix, ring.full(),
                                        Reuse::likely);
      }
      WeightTile& weights = storage.weights[ring.stage];
      weight_part<Config>(weights, 0)
          .load(arguments.b_map, tile.a_row, k, tile.a_matrix, ring.full(), Reuse::never);
      if constexpr (Config::gated) {
        weight_part<Config>(weights, 1)
            .load(arguments.up_map, tile.a_row, k, up, ring.full(), Reuse::never);
      }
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
      if (Quantizer::writes_a_scale()) storage.barriers.full[stage].arrive();
    }
  }

  static __forceinline__ float4 piece_of(const Sum& sum, int i) {
    return {sum[i * 4], sum[i * 4 + 1], sum[i * 4 + 2], sum[i * 4 + 3]};
  }

  static __forceinline__ void add_and_store(const Sum& sum, Storage& storage, Epilogue& epilogue) {
    int weight = weight_index();
    int first_piece = (warp_index() - weight * kStoringWarps) * kPiecesPerWarp;
    if constexpr (kSplit > 1) {
      cluster_wait();
#pragma unroll
      for (int i = 0; i < kPiecesPerWarp; ++i) {
        int piece = first_piece + i;
        send_to_block(piece % kSplit, &storage.inbox(piece, rank(), weight), sum + i * 4,
                      storage.inbox_full);
      }
      storage.inbox_full.wait(0);
    } else if constexpr (Config::gated) {
#pragma unroll
      for (int i = 0; i < kPiecesPerWarp; ++i) {
        if (weight) storage.inbox(first_piece + i, 0, 1) = piece_of(sum, i);
      }
      sync_first_threads<kMultiplyingWarps * 32>();
    }
    if (weight) return;
#pragma unroll
    for (int i = 0; i < kPiecesPerWarp; ++i) {
      int piece = first_piece + i;
      epilogue.prepare(i);
      if (piece % kSplit != rank()) continue;
      float4 product = kSplit > 1 ? total(storage, piece, 0) : piece_of(sum, i);
      float4 up = Config::gated ? total(storage, piece, 1) : product;
      epilogue.store(i, 0, product.x, up.x);
      epilogue.store(i, 1, product.y, up.y);
      epilogue.store(i, 2, product.z, up.z);
      epilogue.store(i, 3, product.w, up.w);
    }
  }

  static __forceinline__ float4 total(Storage& storage, int piece, int weight) {
    float4 sum = storage.inbox(piece, 0, weight);
#pragma unroll
    for (int sender = 1; sender < kSplit; ++sender) {
      float4 part = storage.inbox(piece, sender, weight);
      sum = {add(sum.x, part.x), add(sum.y, part.y), add(sum.z, part.z), add(sum.w, part.w)};
    }
    return sum;
  }

  static __forceinline__ float add(float first, float second) {
    if constexpr (Config::result != s32) return first + second;
    return __uint_as_float(__float_as_uint(first) + __float_as_uint(second));
  }
};

}  // namespace mircuda
