// The arguments of the quantize families.
#include "launch/families.h"
#include "launch/tail.h"

namespace mircuda {
namespace {

QuantizedView take_copy(const Description& description, bool transposed, const Matrices& input,
                        int tiles, Buffers& buffers) {
  std::string name = transposed ? "transposed" : "straight";
  const std::string& extent = description.word(name);
  if (extent == "no_copy") return {};
  long long length = !transposed ? input.length : tiles ? tiles * 128ll : input.lines;
  require(length % (transposed ? 16 : 8) == 0 ||
              !description.number(transposed ? "aligned_rows" : "aligned_columns"),
          "a quantized copy does not fit its input's shape");
  return take_quantized({name, transposed, extent, description.word("storage"),
                         bool(description.number("scales_k_major")), tiles},
                        {input.count, input.lines, input.length}, buffers);
}

QuantizeArguments quantize_arguments(const Description& description, const Matrices& input,
                                     int tiles, Buffers& buffers) {
  QuantizeArguments arguments{};
  arguments.input = input.data;
  arguments.straight = take_copy(description, false, input, tiles, buffers);
  arguments.transposed = take_copy(description, true, input, tiles, buffers);
  arguments.rows = input.lines;
  arguments.columns = input.length;
  arguments.transposed_length = tiles ? tiles * 128ll : input.lines;
  arguments.releases_early =
      description.number("releases_early") && description.number("dependent_launch");
  return arguments;
}

}  // namespace

Launch prepare_quantize(const Kernel& kernel, Buffers& buffers) {
  const Description& description = kernel.description();
  Matrices input = buffers.operand("input", description.word("input"));
  QuantizeArguments arguments = quantize_arguments(description, input, 0, buffers);
  if (buffers.has("sizes")) {
    Matrices sizes = buffers.operand("sizes", "s32");
    require(sizes.length == input.count, "each matrix needs a group size");
    arguments.sizes = static_cast<const int*>(sizes.data);
  }
  return {input.count * ceil_div(input.lines, 128) * ceil_div(input.length, 128), arguments};
}

Launch prepare_quantize_groups(const Kernel& kernel, Buffers& buffers) {
  const Description& description = kernel.description();
  Matrices tiles = buffers.operand("tiles", "s32");
  Matrices input = buffers.operand("input", description.word("input"));
  require(tiles.length == 2 && input.count == 1, "groups need one matrix, and two rows for a tile");
  int lines = input.lines;
  const int* picks = nullptr;
  if (description.number("gathered")) {
    Matrices rows = buffers.operand("picks", "s32");
    picks = static_cast<const int*>(rows.data);
    input.lines = rows.length;
  }
  QuantizeArguments arguments = quantize_arguments(description, input, tiles.lines, buffers);
  arguments.picks = picks;
  arguments.lines = lines;
  arguments.tiles = static_cast<const Span*>(tiles.data);
  return {tiles.lines * ceil_div(input.length, 128), arguments};
}

int quantize_alignment(const Description& description, std::string_view slot) {
  if (slot == "input") return description.number("aligned_columns") ? 16 : 1;
  if (slot == "straight") return description.number("aligned_columns") ? 8 : 1;
  if (slot == "transposed") return description.number("aligned_rows") ? 16 : 1;
  return slot == "tiles" ? alignof(Span) : 1;
}

}  // namespace mircuda
