// Compiled kernels on disk, shared by all of a user's processes.
//
// The cache only ever saves time: an entry that is missing, damaged or cannot be written costs a
// compilation and nothing else.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace mircuda {

std::optional<std::string> read_cache(const std::filesystem::path& folder, const std::string& key);

void write_cache(const std::filesystem::path& folder, const std::string& key,
                 const std::string& cubin);

}  // namespace mircuda
