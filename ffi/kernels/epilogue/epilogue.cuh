// How the persistent kernel's sums become its results, whether the tile is plain, fused, ragged or
// split. It stores only what the scheduler says that the tile owns.
#pragma once

#include "epilogue/bias.cuh"
#include "epilogue/chunk_writer.cuh"
#include "epilogue/residual.cuh"

namespace mircuda {

// Each warp finishes its own 16 rows, a chunk of columns at a time. The sums have `kColumns` for
// each weight.
template <class Config, class Scheduler>
struct Epilogue {
  using Results = Layer<Config>;
  static constexpr int kColumns = WeightList<Config>::kRows;
  using Writer = ChunkWriter<Config::result, kColumns, Config::store_buffers,
                             Config::aligned_result, Scheduler::kRagged>;
  using WarpStorage = typename Writer::WarpStorage;
  static constexpr int kChunkColumns = Writer::kChunkColumns;
  // A residual takes the registers in which the bias would wait.
  static constexpr bool kLoadsBiasEarly = Config::residual == none;

  Results layer;
  Writer writer;
  ResidualInput<Config, kColumns, Writer> residual;
  BiasInput<Config, kColumns> bias;

  __forceinline__ Epilogue(const ArgumentsFor<Config>& arguments, WarpStorage& storage)
      : layer{arguments}, writer{arguments, storage}, residual{layer}, bias{layer} {}

  // Comes before the tile's products, which hide the wait for memory.
  __forceinline__ void start(const Tile& tile) {
    if constexpr (kLoadsBiasEarly) bias.load(tile);
    residual.start(tile);
  }

  __forceinline__ void store(const float (&sum)[Config::tile_n / 2], const Tile& tile) {
    if constexpr (!kLoadsBiasEarly) bias.load(tile);
    residual.resume(tile);
    int row = tile.a_row + warp_index() * 16;
    if (!Scheduler::owns_rows(tile, row)) return;
#pragma unroll
    for (int chunk = 0; chunk < kColumns / kChunkColumns; ++chunk) {
      int column = chunk * kChunkColumns;
      auto put = [&](const float* values, Output output) {
        if (!Scheduler::owns_columns(tile, tile.b_row + column)) return;
        writer.store(values, output, {tile.b_row + column, row, Results::matrix(tile)}, tile.a_end);
      };
      auto product = [&](int weight) { return sum + (weight * kColumns + column) / 2; };
      residual.approach(tile, chunk);
      if constexpr (Results::kKept > 0) {
#pragma unroll
        for (int i = 0; i < Results::kKept; ++i) put(product(i), layer.kept(i));
      }
      residual.arrange(chunk, writer);
      float values[kChunkColumns / 2];
#pragma unroll
      for (int i = 0; i < kChunkColumns / 2; i += 4) {
        float biases[] = {bias.at(tile, column + i * 2, 0), bias.at(tile, column + i * 2, 1)};
#pragma unroll
        for (int j = i; j < i + 4; ++j) {
          values[j] = Results::finish(product(0)[j], product(Results::kProducts - 1)[j],
                                      biases[j % 2], residual.at(chunk, j));
        }
      }
      residual.pass(tile, chunk);
      put(values, layer.result());
    }
  }

  __forceinline__ void finish() { writer.finish(); }
};

}  // namespace mircuda
