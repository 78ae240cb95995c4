// The Python module. mircuda_jax/_ffi.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "compiler.h"
#include "families.h"
#include "handlers.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace mircuda;

namespace {

std::string source_of(const std::string& kernel) {
  Description description(kernel);
  return description.source(find_family(description.family()).kernel_template);
}

}  // namespace

NB_MODULE(_ffi, module) {
  module.def("handlers", [] {
    nb::dict stages;
    stages["initialize"] = nb::capsule(reinterpret_cast<void*>(mircuda_initialize));
    stages["execute"] = nb::capsule(reinterpret_cast<void*>(mircuda_execute));
    return stages;
  });
  module.def(
      "set_toolchain",
      [](std::string nvrtc, std::string advice, std::vector<std::string> include_folders,
         std::string headers_digest, std::string cache_folder) {
        set_toolchain({nvrtc, advice, include_folders, headers_digest, cache_folder});
      },
      "nvrtc"_a, "advice"_a, "include_folders"_a, "headers_digest"_a, "cache_folder"_a);
  module.def("compile", [](const std::string& kernel, int capability) {
    Compilation compiled;
    {
      nb::gil_scoped_release unlocked;
      compiled = compile(source_of(kernel), capability);
    }
    return nb::make_tuple(nb::bytes(compiled.cubin.data(), compiled.cubin.size()), compiled.log);
  });
  module.def(
      "fill_cache",
      [](const std::string& kernel, int capability) {
        find_or_compile(source_of(kernel), capability);
      },
      nb::call_guard<nb::gil_scoped_release>());
  module.def("compilation_count", compilation_count);
  module.def("launch_counts", launch_counts);
}
