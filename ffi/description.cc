#include "description.h"

#include <charconv>

#include "error.h"

namespace mircuda {
namespace {

constexpr std::string_view kVersion = "v1";

// Only such words reach the generated source.
bool is_plain(std::string_view word) {
  return !word.empty() &&
         word.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") == word.npos;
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
      << "using namespace mircuda;\n"
      << "struct Config {\n";
  for (const auto& [key, value] : constants_) {
    out << "  static constexpr auto " << key << " = " << value << ";\n";
  }
  out << "};\n"
      << "using Kernel = " << kernel << "<Config>;\n"
      << "extern \"C\" __global__ void __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocks)\n"
      << entry_point() << "(const __grid_constant__ Kernel::Arguments arguments) {\n"
      << "  extern __shared__ __align__(1024) Byte shared[];\n"
      << "  Kernel::run(arguments, shared);\n"
      << "}\n";
  return out.str();
}

}  // namespace mircuda
