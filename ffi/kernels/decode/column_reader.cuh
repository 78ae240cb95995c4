// Reads f32 weights that are not K-major, for the main loop in mainloop/register_loop.cuh. From
// shared memory wgmma takes only K-major f32, but registers can be filled in any order.
//
// A stage has a panel for each 32 channels, with a line for each value of K. TMA has rounded them
// to tf32.
#pragma once

#include "decode/channels.cuh"
#include "load/packed_source.cuh"

namespace mircuda {

template <class Config, class Source>
struct ColumnReader {
  using Own = Channels<Config>;
  static_assert(Config::a == f32 && Config::b == f32 && Config::depth == 32);

  const PackedArguments& arguments;
  const typename Source::Tiles& tiles;
  const typename Source::Factors& unused;
  int places[2] = {kept(place_of(0)), kept(place_of(1))};
  const Byte* weights;

  // Of a step's eight lines, lane c needs c and c + 4. Odd lanes load the later one first, or they
  // would meet the others' banks.
  static __forceinline__ bool is_turned() { return lane_index() % 2; }

  static __forceinline__ int place_of(int load) {
    int line = lane_index() % 4 + (load ^ is_turned()) * 4;
    return swizzled<128>(Own::row() / 32 * 32 + line, Own::row() % 32 * 4);
  }

  __forceinline__ void start(const Tile&) {}
  __forceinline__ void open(int stage, int) { weights = tiles.stages[stage]; }

  template <int Steps>
  __forceinline__ void decode(int first_step, Word (&fragments)[Steps][4]) const {
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      const Byte* lines = weights + (first_step + step) * 8 * 128;
      uint2 first = *reinterpret_cast<const uint2*>(lines + places[0]);
      uint2 second = *reinterpret_cast<const uint2*>(lines + places[1]);
      uint2 early = is_turned() ? second : first, late = is_turned() ? first : second;
      fragments[step][0] = early.x, fragments[step][1] = early.y;
      fragments[step][2] = late.x, fragments[step][3] = late.y;
    }
  }

  __forceinline__ float last_factor(int) const { return 1.0f; }
};

}  // namespace mircuda
