#include "description.h"

#include <charconv>
#include <vector>

#include "error.h"

namespace mircuda {
namespace {

constexpr std::string_view kVersion = "v1";

// Only such words reach the generated source.
bool is_plain(std::string_view word) {
  return !word.empty() &&
         word.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") == word.npos;
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::istringstream stream(text);
  std::vector<std::string> parts;
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

// A name is looked up in `Steps` alone, and everything else is a number that is printed afresh.
std::string tail_source(const std::string& steps) {
  constexpr unsigned kInputs = 4;
  std::ostringstream out;
  out << "  static __forceinline__ float tail(float v0, float v1, float v2, float v3) {\n";
  unsigned values = kInputs;
  for (const std::string& step : split(steps, ',')) {
    std::vector<std::string> parts = split(step, '.');
    require(parts.size() > 1 && is_plain(parts[0]), "malformed step '", step, "'");
    bool is_constant = parts[0] == "constant";
    out << "    float v" << values << " = Steps<result>::" << parts[0] << "(";
    for (size_t i = 1; i < parts.size(); ++i) {
      unsigned number;
      auto [end, error] =
          std::from_chars(parts[i].data(), parts[i].data() + parts[i].size(), number);
      require(error == std::errc() && !*end && (is_constant || number < values), "malformed step '",
              step, "'");
      out << (i > 1 ? ", " : "") << (is_constant ? "" : "v") << number;
    }
    out << ");\n";
    ++values;
  }
  require(values > kInputs, "a fused layer needs at least one step");
  out << "    return v" << values - 1 << ";\n  }\n";
  return out.str();
}

}  // namespace

Description::Description(std::string_view text) {
  std::istringstream words{std::string(text)};
  std::string version;
  words >> version >> family_;
  require(version == kVersion, "this program describes its kernels in format '", version,
          "', and this release reads '", kVersion, "'. Upgrade mircuda_jax.");
  Fields* fields = &constants_;
  for (std::string field; words >> field;) {
    if (field == ";") {
      fields = &settings_;
      continue;
    }
    size_t equals = field.find('=');
    std::string key = field.substr(0, equals);
    std::string value = equals == field.npos ? "" : field.substr(equals + 1);
    if (key == "steps") {
      tail_ = tail_source(value);
      continue;
    }
    require(is_plain(key) && is_plain(value), "malformed field '", field, "' in '", text, "'");
    (*fields)[key] = value;
  }
}

const std::string& Description::word(std::string_view key) const {
  for (const Fields* fields : {&constants_, &settings_}) {
    if (auto found = fields->find(key); found != fields->end()) return found->second;
  }
  fail("the description of a ", family_, " kernel lacks '", key, "'");
}

int Description::number(std::string_view key) const {
  const std::string& text = word(key);
  if (text == "true" || text == "false") return text == "true";
  int value;
  auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  require(error == std::errc() && !*end, "'", key, "' must be a number, not '", text, "'");
  return value;
}

bool Description::flag(std::string_view key) const {
  return (constants_.contains(key) || settings_.contains(key)) && number(key);
}

std::string Description::source(std::string_view kernel) const {
  std::ostringstream out;
  out << "#include \"" << family_ << ".cuh\"\n"
      << (tail_.empty() ? "" : "#include \"steps.cuh\"\n") << "using namespace mircuda;\n"
      << "struct Config : DefaultConfig {\n";
  for (const auto& [key, value] : constants_) {
    out << "  static constexpr auto " << key << " = " << value << ";\n";
  }
  out << tail_ << "};\n"
      << "using Kernel = " << kernel << "<Config>;\n"
      << "extern \"C\" __global__ void __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocks)\n"
      << entry_point() << "(const __grid_constant__ Kernel::Arguments arguments) {\n"
      << "  extern __shared__ __align__(1024) Byte shared[];\n"
      << "  Kernel::run(arguments, shared);\n"
      << "}\n";
  return out.str();
}

}  // namespace mircuda
