// Where each group of a ragged product lies, worked out on the device from the sizes as the user
// gave them: negative ones count as zero, and groups are cut off at the last row.
#pragma once

#include "ptx/instructions.cuh"

namespace mircuda {

// A group's rows, and the first of the units of work that it was counted as.
struct Group {
  int index;
  int begin;
  int end;
  int first_unit;
};

// A whole warp walks through the groups, 32 at a time: each lane holds one.
struct GroupScan {
  const GroupView& groups;
  int first = -32;
  int begin = 0;
  int end = groups.skipped ? clamped(*groups.skipped) : 0;
  int units_before = 0;
  int units_through = 0;
  int next_size = load(0);

  // Moves on to the next 32 groups, if there are any. `units(rows)` counts a group's work.
  template <class Units>
  __forceinline__ bool advance(Units units) {
    if (first + 32 >= groups.count) return false;
    first += 32;
    int size = clamped(next_size), rows_so_far = of_lane(end, 31);
    next_size = load(first + 32);
    end = min(Word(rows_so_far) + running_sum(size, groups.rows), Word(groups.rows));
    begin = __shfl_up_sync(~0u, end, 1);
    if (lane_index() == 0) begin = rows_so_far;
    int own = units(end - begin);
    units_through = of_lane(units_through, 31) + running_sum(own, 0x7fffffff);
    units_before = units_through - own;
    return true;
  }

  __forceinline__ Group group(int lane) const {
    return {first + lane, of_lane(begin, lane), of_lane(end, lane), of_lane(units_before, lane)};
  }

  static __forceinline__ int of_lane(int value, int lane) { return __shfl_sync(~0u, value, lane); }

  // Stops at `limit`, so that nothing overflows.
  static __forceinline__ Word running_sum(Word value, Word limit) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      Word earlier = __shfl_up_sync(~0u, value, step);
      if (lane_index() >= step) value = min(value + earlier, limit);
    }
    return value;
  }

  __forceinline__ int clamped(int size) const { return min(max(size, 0), groups.rows); }

  __forceinline__ int load(int from) const {
    return from + lane_index() < groups.count ? groups.sizes[from + lane_index()] : 0;
  }
};

}  // namespace mircuda
