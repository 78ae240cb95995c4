#include "runtime/compiler.h"

#include <nvrtc.h>

#include <atomic>
#include <memory>
#include <mutex>

#include "runtime/cache.h"
#include "runtime/library.h"

namespace mircuda {
namespace {

struct Nvrtc {
  Library library;
  MIRCUDA_IMPORT(nvrtcCompileProgram);
  MIRCUDA_IMPORT(nvrtcCreateProgram);
  MIRCUDA_IMPORT(nvrtcDestroyProgram);
  MIRCUDA_IMPORT(nvrtcGetCUBIN);
  MIRCUDA_IMPORT(nvrtcGetCUBINSize);
  MIRCUDA_IMPORT(nvrtcGetErrorString);
  MIRCUDA_IMPORT(nvrtcGetProgramLog);
  MIRCUDA_IMPORT(nvrtcGetProgramLogSize);
  MIRCUDA_IMPORT(nvrtcVersion);

  void check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS) fail("NVRTC failed with ", nvrtcGetErrorString(result));
  }
};

std::mutex toolchain_mutex;
Toolchain shared_toolchain;
std::atomic<long> compilations;

Toolchain current_toolchain() {
  std::lock_guard lock(toolchain_mutex);
  return shared_toolchain;
}

Nvrtc open_nvrtc(const Toolchain& toolchain) {
  require(!toolchain.nvrtc.empty(), "NVRTC, which compiles the kernels, was not found. ",
          toolchain.advice);
  return {Library(toolchain.nvrtc, toolchain.advice.c_str())};
}

// The options that decide the machine code. wgmma exists only on the "a" variant of sm_90.
std::vector<std::string> code_options(int capability) {
  return {"--gpu-architecture=sm_" + std::to_string(capability) + (capability == 90 ? "a" : ""),
          "--std=c++20", "--device-as-default-execution-space", "--define-macro=NDEBUG",
          "--ptxas-options=--verbose"};
}

std::string cache_key(const Toolchain& toolchain, const std::string& source, int capability) {
  Nvrtc nvrtc = open_nvrtc(toolchain);
  int major, minor;
  nvrtc.check(nvrtc.nvrtcVersion(&major, &minor));
  std::ostringstream key;
  key << "nvrtc " << major << '.' << minor << "\nheaders " << toolchain.headers_digest << '\n';
  for (const std::string& option : code_options(capability)) key << option << '\n';
  key << source;
  return key.str();
}

}  // namespace

void set_toolchain(Toolchain toolchain) {
  std::lock_guard lock(toolchain_mutex);
  shared_toolchain = std::move(toolchain);
}

Compilation compile(const std::string& source, int capability) {
  Toolchain toolchain = current_toolchain();
  Nvrtc nvrtc = open_nvrtc(toolchain);
  std::vector<std::string> options = code_options(capability);
  for (const std::string& folder : toolchain.include_folders) {
    options.push_back("--include-path=" + folder);
  }
  std::vector<const char*> pointers;
  for (const std::string& option : options) pointers.push_back(option.c_str());

  nvrtcProgram program;
  nvrtc.check(nvrtc.nvrtcCreateProgram(&program, source.c_str(), "kernel.cu", 0, nullptr, nullptr));
  std::unique_ptr<nvrtcProgram, decltype(nvrtc.nvrtcDestroyProgram)> owner(
      &program, nvrtc.nvrtcDestroyProgram);
  ++compilations;
  nvrtcResult result = nvrtc.nvrtcCompileProgram(program, pointers.size(), pointers.data());

  Compilation compiled;
  size_t size;
  nvrtc.check(nvrtc.nvrtcGetProgramLogSize(program, &size));
  compiled.log.resize(size);
  nvrtc.check(nvrtc.nvrtcGetProgramLog(program, compiled.log.data()));
  compiled.log.resize(size ? size - 1 : 0);
  if (result != NVRTC_SUCCESS) {
    bool lacks_header = compiled.log.find("open source file") != std::string::npos;
    fail("NVRTC failed with ", nvrtc.nvrtcGetErrorString(result), ":\n", compiled.log,
         lacks_header ? toolchain.advice : source);
  }
  nvrtc.check(nvrtc.nvrtcGetCUBINSize(program, &size));
  compiled.cubin.resize(size);
  nvrtc.check(nvrtc.nvrtcGetCUBIN(program, compiled.cubin.data()));
  return compiled;
}

std::string find_or_compile(const std::string& source, int capability) {
  Toolchain toolchain = current_toolchain();
  std::string key = cache_key(toolchain, source, capability);
  if (auto cubin = read_cache(toolchain.cache_folder, key)) return *cubin;
  std::string cubin = compile(source, capability).cubin;
  write_cache(toolchain.cache_folder, key, cubin);
  return cubin;
}

bool is_cached(const std::string& source, int capability) {
  Toolchain toolchain = current_toolchain();
  return read_cache(toolchain.cache_folder, cache_key(toolchain, source, capability)).has_value();
}

long compilation_count() { return compilations; }

}  // namespace mircuda
