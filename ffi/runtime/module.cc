// The Python module. mircuda_jax/_ffi.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "launch/families.h"
#include "runtime/compiler.h"
#include "runtime/handlers.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace mircuda;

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
  module.def("upgraded", [](const std::string& kernel) { return Description(kernel).text(); });
  module.def("alignment", [](const std::string& kernel, const std::string& slot) {
    Description description(kernel);
    return find_family(description.family).alignment(description, slot);
  });
  module.def(
      "compile",
      [](const std::string& kernel, int capability, bool copying) {
        Compilation compiled;
        {
          nb::gil_scoped_release unlocked;
          Variant variant = copying ? Variant::copying : Variant::plain;
          compiled = compile(kernel_source(Description(kernel), variant), capability);
        }
        const std::string& cubin = compiled.cubin;
        return nb::make_tuple(nb::bytes(cubin.data(), cubin.size()), compiled.log);
      },
      "kernel"_a, "capability"_a, "copying"_a = false);
  module.def("shared_bytes", [](nb::bytes cubin) {
    return shared_bytes_of(std::string(cubin.c_str(), cubin.size()));
  });
  module.def(
      "fill_cache",
      [](const std::string& kernel, int capability) {
        find_or_compile(kernel_source(Description(kernel)), capability);
      },
      nb::call_guard<nb::gil_scoped_release>());
  module.def("is_cached", [](const std::string& kernel, int capability) {
    return is_cached(kernel_source(Description(kernel)), capability);
  });
  module.def("compilation_count", compilation_count);
  module.def("launch_counts", launch_counts);
}
