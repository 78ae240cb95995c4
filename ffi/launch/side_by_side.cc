// Launches products side by side, each with the arguments that the few-rows kernel would get.
#include <climits>

#include "launch/families.h"
#include "runtime/error.h"

namespace mircuda {
namespace {

std::string prefix_of(int product) { return {'p', char('0' + product), '_'}; }

// Of one product, on its own.
Description of_one(Description description) {
  description.family = description.family == "side_by_side" ? "few_rows" : "packed_few_rows";
  return description;
}

// Keeps of each product's arguments what a kernel that takes `One` reads.
template <class One>
Launch joined(const Kernel& kernel, Buffers& buffers, auto arguments_of_one) {
  Description one = of_one(kernel.description());
  int products = one.number("products");
  require(products >= 1 && products <= kMostSideBySide, "one launch takes up to ", kMostSideBySide,
          " products");
  SideBySideArguments<One, kMostSideBySide> arguments{};
  long long clusters = 0;
  for (int i = 0; i < products; ++i) {
    Buffers own = buffers.part(prefix_of(i), {"a", "a_scales"});
    arguments.each[i] = arguments_of_one(one, own);
    own.require_all_taken();
    clusters += arguments.each[i].order.tiles;
    require(clusters <= INT_MAX / kernel.cluster_blocks(), "the products have too many tiles");
    arguments.ends[i] = clusters * kernel.cluster_blocks();
  }
  return {clusters, arguments};
}

}  // namespace

Launch prepare_side_by_side(const Kernel& kernel, Buffers& buffers) {
  return kernel.description().number("fused")
             ? joined<TailedArguments>(kernel, buffers, few_rows_arguments)
             : joined<GemmArguments>(kernel, buffers, few_rows_arguments);
}

Launch prepare_packed_side_by_side(const Kernel& kernel, Buffers& buffers) {
  return joined<PackedArguments>(kernel, buffers, packed_few_rows_arguments);
}

int side_by_side_alignment(const Description& description, std::string_view slot) {
  if (slot.starts_with('p')) slot.remove_prefix(slot.find('_') + 1);
  Description one = of_one(description);
  return find_family(one.family).alignment(one, slot);
}

}  // namespace mircuda
