#include "runtime/tail.h"

#include <algorithm>
#include <charconv>
#include <span>

#include "runtime/error.h"

namespace mircuda {
namespace {

using Words = std::vector<std::string_view>;

// Each in its enumeration's order.
constexpr std::string_view kTypes[] = {"bf16", "f16", "f32", "e4m3", "e5m2", "s8", "s32", "none"};
constexpr std::string_view kExtents[] = {"no_copy", "line", "square", "given"};
constexpr std::string_view kInputKinds[] = {"absent", "tile", "row", "column", "scalar"};
constexpr std::string_view kOutputKinds[] = {"store", "row_sums", "column_sums", "quantized"};

template <class Enumeration>
Enumeration named(std::span<const std::string_view> names, std::string_view name) {
  auto found = std::ranges::find(names, name);
  require(found != names.end(), "a tail cannot have '", name, "' where it does");
  return Enumeration(found - names.begin());
}

Type float_type(std::string_view name) { return named<Type>({kTypes, 3}, name); }

unsigned number_of(std::string_view word) {
  unsigned number;
  auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
  require(error == std::errc() && end == word.data() + word.size(), "a tail has '", word,
          "' in the place of a number");
  return number;
}

// The entries of a list, each cut at its dots.
std::vector<Words> entries(const Description& description, std::string_view key) {
  std::vector<Words> list;
  if (description.word(key) == "none") return list;
  for (std::string_view entry : split(description.word(key), ',')) {
    list.push_back(split(entry, '.'));
  }
  return list;
}

}  // namespace

std::string_view name_of(Type type) { return kTypes[type]; }

std::string_view name_of(Extent extent) { return kExtents[extent]; }

std::vector<TailInput> tail_inputs(const Description& description) {
  std::vector<TailInput> inputs;
  for (const Words& words : entries(description, "inputs")) {
    auto kind = named<InputKind>(kInputKinds, words[0]);
    bool is_absent = kind == InputKind::absent;
    require(words.size() == (is_absent ? 1 : 2), "a tail's input is malformed");
    inputs.push_back({kind, is_absent ? none : float_type(words[1])});
  }
  require(inputs.size() <= kMostTailInputs, "a tail has too many inputs");
  return inputs;
}

std::vector<TailOutput> tail_outputs(const Description& description) {
  std::vector<TailOutput> outputs;
  for (const Words& words : entries(description, "outputs")) {
    auto kind = named<OutputKind>(kOutputKinds, words[0]);
    bool is_quantized = kind == OutputKind::quantized;
    require(words.size() == (is_quantized ? 7 : 3), "a tail's output is malformed");
    TailOutput output{kind, int(number_of(words[1])), float_type(words[2])};
    if (is_quantized) {
      output.storage = named<Type>(kTypes, words[3]);
      output.straight = named<Extent>(kExtents, words[4]);
      output.transposed = named<Extent>(kExtents, words[5]);
      output.power_of_two = number_of(words[6]);
    }
    outputs.push_back(output);
  }
  require(!outputs.empty() && outputs.size() <= kMostTailOutputs, "a tail must have 1 to ",
          kMostTailOutputs, " outputs");
  return outputs;
}

// A step's name is looked up in `Steps` alone, and everything else is printed afresh.
std::string tail_source(const Description& description) {
  std::vector inputs = tail_inputs(description);
  std::vector outputs = tail_outputs(description);
  std::ostringstream out;
  out << "  static constexpr int input_count = " << inputs.size()
      << ", output_count = " << outputs.size() << ";\n  static constexpr TailInput inputs[] = {";
  for (const TailInput& input : inputs) {
    out << "{InputKind::" << kInputKinds[int(input.kind)] << ", " << name_of(input.type) << "}, ";
  }
  // An array cannot be empty.
  out << "{InputKind::absent, none}};\n  static constexpr TailOutput outputs[] = {";
  for (const TailOutput& output : outputs) {
    out << "{OutputKind::" << kOutputKinds[int(output.kind)] << ", " << output.value << ", "
        << name_of(output.type) << ", " << name_of(output.storage) << ", "
        << name_of(output.straight) << ", " << name_of(output.transposed) << ", "
        << output.power_of_two << "}, ";
  }
  out << "};\n  static __forceinline__ void tail(float v0, float v1, const float* in, float* out) "
         "{\n";
  unsigned values = 2;
  for (size_t i = 0; i < inputs.size(); ++i)
    out << "    float v" << values++ << " = in[" << i << "];\n";
  for (const Words& step : entries(description, "steps")) {
    require(step.size() > 1 && is_plain(step[0]), "malformed step '", step[0], "'");
    bool is_constant = step[0] == "constant";
    out << "    float v" << values << " = Steps<rough>::" << step[0] << "(";
    for (size_t i = 1; i < step.size(); ++i) {
      unsigned number = number_of(step[i]);
      require(is_constant || number < values, "malformed step '", step[0], "'");
      out << (i > 1 ? ", " : "") << (is_constant ? "" : "v") << number;
    }
    out << ");\n";
    ++values;
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    require(unsigned(outputs[i].value) < values, "a tail's output is a value that it lacks");
    out << "    out[" << i << "] = v" << outputs[i].value << ";\n";
  }
  out << "  }\n";
  return out.str();
}

}  // namespace mircuda
