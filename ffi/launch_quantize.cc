// The arguments of the quantize families.
#include "families.h"

namespace mircuda {
namespace {

// `tiles` is how many follow the groups, or zero if there are no groups.
QuantizedView take_copy(const Description& description, bool transposed, const Matrices& input,
                        int tiles, Buffers& operands, Buffers& results) {
  const std::string& extent = description.word(transposed ? "transposed" : "straight");
  if (extent == "no_copy") return {};
  Matrices values = results.next(description.word("storage")), scales = results.next("f32");

  // The copy's lines and their length, and how many scales it has in each of those directions.
  bool k_major = description.number("scales_k_major");
  int lines = transposed ? input.length : input.lines;
  long long length = !transposed ? input.length : tiles ? tiles * 128ll : input.lines;
  int down = k_major ? scales.lines : scales.length, along = k_major ? scales.length : scales.lines;
  bool is_given = extent == "given";
  bool down_fits = tiles && !transposed ? down == lines
                   : is_given ? down == 1 || down == lines
                              : down == (extent == "square" ? ceil_div(lines, 128) : lines);
  bool along_fits = along == (is_given && !(tiles && transposed) ? 1 : ceil_div(length, 128));
  require(down_fits && along_fits && values.lines == lines && values.length == length &&
              values.count == input.count && scales.count == input.count &&
              (length % (transposed ? 16 : 8) == 0 ||
               !description.number(transposed ? "aligned_rows" : "aligned_columns")),
          "a quantized copy does not fit its input's shape");

  const void* maxima = is_given ? operands.next("f32").data : nullptr;
  return {static_cast<unsigned char*>(values.data),
          static_cast<float*>(scales.data),
          static_cast<const float*>(maxima),
          transposed ? along : down,
          transposed ? down : along,
          transposed == k_major};
}

QuantizeArguments quantize_arguments(const Description& description, const Matrices& input,
                                     int tiles, Buffers& operands, Buffers& results) {
  QuantizeArguments arguments{};
  arguments.input = input.data;
  arguments.straight = take_copy(description, false, input, tiles, operands, results);
  arguments.transposed = take_copy(description, true, input, tiles, operands, results);
  arguments.rows = input.lines;
  arguments.columns = input.length;
  arguments.transposed_length = tiles ? tiles * 128ll : input.lines;
  return arguments;
}

}  // namespace

void launch_quantize(const Kernel& kernel, CUstream stream, Buffers& operands, Buffers& results) {
  const Description& description = kernel.description();
  Matrices input = operands.next(description.word("input"));
  QuantizeArguments arguments = quantize_arguments(description, input, 0, operands, results);
  if (description.flag("skips_idle")) {
    Matrices sizes = operands.next("s32");
    require(sizes.length == input.count, "each matrix needs a group size");
    arguments.sizes = static_cast<const int*>(sizes.data);
  }
  kernel.launch(stream, input.count * ceil_div(input.lines, 128) * ceil_div(input.length, 128),
                &arguments);
}

void launch_quantize_groups(const Kernel& kernel, CUstream stream, Buffers& operands,
                            Buffers& results) {
  const Description& description = kernel.description();
  Matrices tiles = operands.next("s32"), input = operands.next(description.word("input"));
  require(tiles.length == 2 && input.count == 1, "groups need one matrix, and two rows for a tile");
  QuantizeArguments arguments =
      quantize_arguments(description, input, tiles.lines, operands, results);
  arguments.tiles = static_cast<const Span*>(tiles.data);
  kernel.launch(stream, tiles.lines * ceil_div(input.length, 128), &arguments);
}

}  // namespace mircuda
