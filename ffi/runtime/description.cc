#include "runtime/description.h"

#include <algorithm>
#include <charconv>

#include "runtime/error.h"
#include "runtime/upgrade.h"

namespace mircuda {
namespace {

constexpr std::string_view kVersion = "v2";

// A tail's lists are checked when they are read.
bool is_well_formed(std::string_view key, std::string_view value) {
  if (is_of_tail(key)) return true;
  if (key == "operands" || key == "results")
    return std::ranges::all_of(split(value, ','), is_plain);
  return is_plain(key) && is_plain(value);
}

}  // namespace

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (size_t end; (end = text.find(separator)) != text.npos; text.remove_prefix(end + 1)) {
    parts.push_back(text.substr(0, end));
  }
  parts.push_back(text);
  return parts;
}

bool is_plain(std::string_view word) {
  return !word.empty() &&
         word.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") == word.npos;
}

bool is_of_tail(std::string_view key) {
  return key == "inputs" || key == "steps" || key == "outputs";
}

Description::Description(std::string_view text) {
  std::istringstream words{std::string(text)};
  std::string version;
  words >> version >> family;
  require(version == kVersion || version == "v1", "this program describes its kernels in format '",
          version, "', and this release reads up to '", kVersion, "'. Upgrade mircuda_jax.");
  Fields* fields = &constants;
  for (std::string field; words >> field;) {
    if (field == ";") {
      fields = &settings;
      continue;
    }
    size_t equals = field.find('=');
    std::string key = field.substr(0, equals);
    std::string value = equals == field.npos ? "" : field.substr(equals + 1);
    require(is_well_formed(key, value), "malformed field '", field, "' in '", text, "'");
    (*fields)[key] = value;
  }
  if (version == "v1") upgrade_from_v1(*this);
}

std::string Description::text() const {
  std::ostringstream out;
  out << kVersion << ' ' << family;
  for (const auto& [key, value] : constants) out << ' ' << key << '=' << value;
  out << " ;";
  for (const auto& [key, value] : settings) out << ' ' << key << '=' << value;
  return out.str();
}

const std::string& Description::word(std::string_view key) const {
  for (const Fields* fields : {&constants, &settings}) {
    if (auto found = fields->find(key); found != fields->end()) return found->second;
  }
  fail("the description of a ", family, " kernel lacks '", key, "'");
}

int Description::number(std::string_view key) const {
  const std::string& text = word(key);
  if (text == "true" || text == "false") return text == "true";
  int value;
  auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  require(error == std::errc() && !*end, "'", key, "' must be a number, not '", text, "'");
  return value;
}

}  // namespace mircuda
