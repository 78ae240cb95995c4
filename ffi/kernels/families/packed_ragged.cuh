// The packed product of a mixture of experts. An expert with no tokens has no tile, and is not
// read.
#pragma once

#include "families/packed.cuh"
#include "schedule/grouped.cuh"

namespace mircuda {

template <class Config>
using PackedRagged =
    Packed<Config, RowGroupScheduler<Config::tile_m, WeightList<Config>::kRows, 1, Config::fused>>;

}  // namespace mircuda
