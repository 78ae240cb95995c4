// Turns a kernel's source into machine code, with NVRTC. No GPU is needed.
#pragma once

#include <string>
#include <vector>

namespace mircuda {

// What Python found on this machine.
struct Toolchain {
  std::string nvrtc;   // the library's path; empty if there is none
  std::string advice;  // what to install if NVRTC, or a header, is missing
  std::vector<std::string> include_folders;
  std::string headers_digest;
  std::string cache_folder;
};

void set_toolchain(Toolchain toolchain);

struct Compilation {
  std::string cubin;
  std::string log;  // with ptxas's report of registers, spills and serialised wgmma
};

// `capability` is 90 for sm_90.
Compilation compile(const std::string& source, int capability);

// The same through the disk cache.
std::string find_or_compile(const std::string& source, int capability);
bool is_cached(const std::string& source, int capability);

// How many times this process has run the compiler.
long compilation_count();

}  // namespace mircuda
