// The packed product for a few rows: a tile for each cluster, which splits K as `few_rows` does.
#pragma once

#include "families/packed.cuh"

namespace mircuda {

template <class Config>
using PackedFewRows =
    Packed<Config, SliceScheduler<Config::tile_m, WeightList<Config>::kRows, Config::split>>;

}  // namespace mircuda
