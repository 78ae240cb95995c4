#include "runtime/cache.h"

#include <fstream>
#include <iterator>
#include <random>

namespace mircuda {
namespace {

namespace fs = std::filesystem;

std::string digest(std::string_view text) {
  return std::to_string(std::hash<std::string_view>{}(text));
}

fs::path entry_path(const fs::path& folder, const std::string& key) {
  return folder / (digest(key) + ".kernel");
}

// An entry holds its whole key, against collisions, and a checksum, against damage.
std::string entry(const std::string& key, const std::string& cubin) {
  return key + '\0' + digest(cubin) + '\0' + cubin;
}

}  // namespace

std::optional<std::string> read_cache(const fs::path& folder, const std::string& key) {
  std::ifstream file(entry_path(folder, key), std::ios::binary);
  std::string stored(std::istreambuf_iterator<char>(file), {});
  size_t header = stored.find('\0', key.size() + 1);
  if (header == stored.npos) return std::nullopt;
  std::string cubin = stored.substr(header + 1);
  if (stored != entry(key, cubin)) return std::nullopt;
  return cubin;
}

// A rename is atomic, so a reader sees a whole entry or none, however many processes write.
void write_cache(const fs::path& folder, const std::string& key, const std::string& cubin) {
  std::error_code ignored;
  fs::create_directories(folder, ignored);
  fs::path target = entry_path(folder, key), draft = target;
  draft += "." + std::to_string(std::random_device{}());
  std::ofstream file(draft, std::ios::binary);
  file << entry(key, cubin);
  file.close();
  if (file) fs::rename(draft, target, ignored);
  fs::remove(draft, ignored);
}

}  // namespace mircuda
