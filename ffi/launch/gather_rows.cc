// Launches the copy of a matrix's picked rows.
#include <climits>

#include "launch/families.h"
#include "launch/product.h"

namespace mircuda {

Launch prepare_gather_rows(const Kernel& kernel, Buffers& buffers) {
  const std::string& type = kernel.description().word("type");
  Matrices input = buffers.operand("input", type), result = buffers.result("result", type);
  Matrices picks = buffers.operand("picks", "s32");
  require(input.count == 1 && result.count == 1 && picks.count == 1 && picks.lines == 1 &&
              result.lines == picks.length && result.length == input.length,
          "the result does not fit the picked rows");
  require(input.pitch() % 16 == 0 && input.pitch() <= INT_MAX / 2,
          "rows of this length cannot be gathered");

  GatherArguments arguments{};
  arguments.source = {static_cast<const unsigned char*>(input.data),
                      static_cast<const int*>(picks.data), input.lines, unsigned(input.pitch())};
  arguments.live_rows = static_cast<const int*>(buffers.operand("live_rows", "s32").data);
  arguments.result = static_cast<unsigned char*>(result.data);
  arguments.rows = result.lines;
  return {ceil_div(result.lines, kGatheredRows), arguments};
}

int gather_alignment(const Description&, std::string_view slot) {
  return slot == "input" || slot == "result" ? 16 : 1;
}

}  // namespace mircuda
