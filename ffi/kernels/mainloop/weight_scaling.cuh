// The scaling of a tile whose columns are those of a list of weights.
#pragma once

#include "load/gathering.cuh"
#include "load/weights.cuh"
#include "mainloop/scaling.cuh"

namespace mircuda {

// The quads that stream the runs' scales are shared out among the weights.
template <class Config>
struct ListBlockScaled
    : BlockScaled<Config::tile_n, kRowScalesOf<Config>, WeightList<Config>::kCount> {
  using List = WeightList<Config>;
  using Base = BlockScaled<Config::tile_n, kRowScalesOf<Config>, List::kCount>;
  static constexpr int kRunsEach = Base::kRuns / List::kCount;

  List weights;

  explicit __forceinline__ ListBlockScaled(const ArgumentsFor<Config>& arguments)
      : Base{arguments.a, arguments.b}, weights{arguments} {}

  // Whether this quad's weight is that one or a later.
  static __forceinline__ bool reaches(int weight) { return lane_index() / 4 >= weight * kRunsEach; }

  __forceinline__ void start(const Tile& tile) {
    Base::Rows::start(tile);
    int row = tile.b_row + lane_index() / 4 % kRunsEach * Base::kRun, matrix = tile.b_matrix;
#pragma unroll
    for (int i = 1; i < List::kCount; ++i) {
      if (reaches(i)) matrix = weights.matrix(i, tile);
    }
    this->runs.offset = scale_offset(this->b, matrix, row);
    fetch_runs(tile.k_begin, tile);
  }

  __forceinline__ void fetch(int k, const Tile& tile) {
    Base::Rows::fetch(k, tile);
    fetch_runs(k, tile);
  }

  __forceinline__ void fetch_runs(int k, const Tile& tile) {
    ScaleView scales = this->b.scales;
#pragma unroll
    for (int i = 1; i < List::kCount; ++i) {
      if (reaches(i)) scales.data = weights.view(i).scales.data;
    }
    this->runs.fetch(scales, k, tile);
  }
};

// The other scalings find all columns' scales in the stages, whichever weight they belong to.
template <class Config>
__forceinline__ auto weight_scaling(const ArgumentsFor<Config>& arguments) {
  if constexpr (Config::scaling == block_scaled && WeightList<Config>::kCount > 1) {
    return ListBlockScaled<Config>(arguments);
  } else if constexpr (Config::scaling == outer_scaled && kGathersA<Config>) {
    return GatheredOuterScaled{{{arguments.a, arguments.b}}, arguments.gathered};
  } else {
    return ScalingFor<Config::scaling, Config::tile_n, kRowScalesOf<Config>>{arguments.a,
                                                                             arguments.b};
  }
}

}  // namespace mircuda
