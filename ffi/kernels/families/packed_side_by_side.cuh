// Several packed few-rows products of the same tokens in one launch.
#pragma once

#include "families/packed_few_rows.cuh"
#include "families/side_by_side.cuh"

namespace mircuda {

template <class Config>
using PackedSideBySide = SideBySide<Config, PackedFewRows<Config>>;

}  // namespace mircuda
