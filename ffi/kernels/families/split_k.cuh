// The Hopper product, in which idle clusters take the end of K from the last wave of tiles.
#pragma once

#include "families/hopper.cuh"
#include "schedule/split.cuh"

namespace mircuda {

template <class Config>
using SplitK =
    Hopper<Config, SplitScheduler<Config::tile_m, WeightList<Config>::kRows, Config::cluster_m>,
           WorkspaceHandover<Config>>;

}  // namespace mircuda
