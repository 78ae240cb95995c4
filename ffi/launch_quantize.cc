// The arguments of the quantize family.
#include "families.h"

namespace mircuda {
namespace {

QuantizedView take_copy(const Description& description, bool transposed, const Matrices& input,
                        Buffers& operands, Buffers& results) {
  const std::string& extent = description.word(transposed ? "transposed" : "straight");
  if (extent == "no_copy") return {};
  Matrices values = results.next(description.word("storage")), scales = results.next("f32");

  // The copy's lines and their length, and how many scales it has in each of those directions.
  bool k_major = description.number("scales_k_major");
  int lines = transposed ? input.length : input.lines,
      length = transposed ? input.lines : input.length;
  int down = k_major ? scales.lines : scales.length, along = k_major ? scales.length : scales.lines;
  bool scales_fit = extent == "given"
                        ? along == 1 && (down == 1 || down == lines)
                        : along == ceil_div(length, 128) &&
                              down == (extent == "square" ? ceil_div(lines, 128) : lines);
  require(scales_fit && values.lines == lines && values.length == length &&
              values.count == input.count && scales.count == input.count &&
              (length % (transposed ? 16 : 8) == 0 ||
               !description.number(transposed ? "aligned_rows" : "aligned_columns")),
          "a quantized copy does not fit its input's shape");

  const void* maxima = extent == "given" ? operands.next("f32").data : nullptr;
  return {static_cast<unsigned char*>(values.data),
          static_cast<float*>(scales.data),
          static_cast<const float*>(maxima),
          transposed ? along : down,
          transposed ? down : along,
          transposed == k_major};
}

}  // namespace

void launch_quantize(const Kernel& kernel, CUstream stream, Buffers& operands, Buffers& results) {
  const Description& description = kernel.description();
  Matrices input = operands.next(description.word("input"));
  QuantizeArguments arguments{input.data, take_copy(description, false, input, operands, results),
                              take_copy(description, true, input, operands, results), input.lines,
                              input.length};
  kernel.launch(stream, input.count * ceil_div(input.lines, 128) * ceil_div(input.length, 128),
                &arguments);
}

}  // namespace mircuda
