// Launches products side by side, each with the arguments that the few-rows kernel would get.
#include <climits>

#include "launch/families.h"
#include "runtime/error.h"

namespace mircuda {
namespace {

std::string prefix_of(int product) { return {'p', char('0' + product), '_'}; }

// Of one product, on its own.
Description of_one(Description description) {
  description.family = "few_rows";
  return description;
}

// Keeps of each product's arguments what a kernel that takes `One` reads.
template <class One>
Launch joined(const Kernel& kernel, Buffers& buffers) {
  Description one = of_one(kernel.description());
  int products = one.number("products");
  require(products >= 1 && products <= kMostSideBySide, "one launch takes up to ", kMostSideBySide,
          " products");
  SideBySideArguments<One, kMostSideBySide> arguments{};
  long long clusters = 0;
  for (int i = 0; i < products; ++i) {
    Buffers own = buffers.part(prefix_of(i), {"a", "a_scales"});
    arguments.each[i] = few_rows_arguments(one, own);
    own.require_all_taken();
    clusters += arguments.each[i].order.tiles;
    require(clusters <= INT_MAX / kernel.cluster_blocks(), "the products have too many tiles");
    arguments.ends[i] = clusters * kernel.cluster_blocks();
  }
  return {clusters, arguments};
}

}  // namespace

Launch prepare_side_by_side(const Kernel& kernel, Buffers& buffers) {
  return kernel.description().number("fused") ? joined<TailedArguments>(kernel, buffers)
                                              : joined<GemmArguments>(kernel, buffers);
}

int side_by_side_alignment(const Description& description, std::string_view slot) {
  if (slot.starts_with('p')) slot.remove_prefix(slot.find('_') + 1);
  return few_rows_alignment(of_one(description), slot);
}

}  // namespace mircuda
