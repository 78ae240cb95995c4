// Launches the copy of each token to its slots' rows.
#include <climits>

#include "launch/families.h"
#include "launch/product.h"

namespace mircuda {

Launch prepare_spread_rows(const Kernel& kernel, Buffers& buffers) {
  const std::string& type = kernel.description().word("type");
  Matrices input = buffers.operand("input", type), result = buffers.result("result", type);
  Matrices rows = buffers.operand("rows", "s32");
  require(input.count == 1 && result.count == 1 && rows.count == 1 && rows.lines == input.lines &&
              result.length == input.length,
          "the tokens, their rows and the result do not fit one another");
  require(input.pitch() % 16 == 0 && input.pitch() <= INT_MAX / 2,
          "tokens of this length cannot be copied");

  SpreadArguments arguments{};
  arguments.input = static_cast<const unsigned char*>(input.data);
  arguments.rows = static_cast<const int*>(rows.data);
  arguments.result = static_cast<unsigned char*>(result.data);
  arguments.tokens = input.lines;
  arguments.per_token = rows.length;
  arguments.result_rows = result.lines;
  arguments.line_bytes = input.pitch();
  return {ceil_div(input.lines, kSpreadTokens), arguments};
}

int spread_alignment(const Description&, std::string_view slot) {
  return slot == "input" || slot == "result" ? 16 : 1;
}

}  // namespace mircuda
