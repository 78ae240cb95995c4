// Launches the sort of a mixture of experts' slots.
#include <climits>

#include "launch/families.h"
#include "launch/product.h"

namespace mircuda {
namespace {

int* integers(const Matrices& array, int lines, int length) {
  require(array.count == 1 && array.lines == lines && array.length == length,
          "an array of the sort does not fit its slots and experts");
  return static_cast<int*>(array.data);
}

}  // namespace

Launch prepare_sort_slots(const Kernel& kernel, Buffers& buffers) {
  const Description& description = kernel.description();
  Matrices experts = buffers.operand("experts", "s32");
  require(experts.lines <= (INT_MAX - 4095) / experts.length, "the sort has too many slots");
  int tokens = experts.lines, per_token = experts.length, slots = tokens * per_token;
  int count = description.number("count"), per_block = description.number("per_block");
  require(count >= 1 && count >> description.number("key_bits") == 0,
          "the sort's keys cannot hold ", count, " experts");
  require(per_block > 0 && per_block % 256 == 0,
          "a block of the sort takes a multiple of 256 slots");
  int blocks = ceil_div(slots, per_block);
  require(blocks <= 1024, "the sort has too many blocks");

  SortArguments arguments{};
  arguments.experts = integers(experts, tokens, per_token);
  arguments.length = slots;
  arguments.count = count;
  arguments.per_block = per_block;
  arguments.per_token = divisor(per_token);
  if (description.number("counts")) {
    arguments.block_counts = integers(buffers.result("block_counts", "s32"), blocks, count + 1);
    return {blocks, arguments};
  }
  if (blocks > 1) {
    arguments.block_counts = integers(buffers.operand("block_counts", "s32"), blocks, count + 1);
  }
  arguments.sizes = integers(buffers.result("sizes", "s32"), 1, count);
  arguments.slots = integers(buffers.result("slots", "s32"), 1, slots);
  arguments.tokens = integers(buffers.result("tokens", "s32"), 1, slots);
  arguments.rows = integers(buffers.result("rows", "s32"), tokens, per_token);
  return {blocks, arguments};
}

int sort_alignment(const Description&, std::string_view) { return 1; }

}  // namespace mircuda
