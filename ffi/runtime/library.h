// A shared library opened at run time. Linking none lets the module import on any machine.
#pragma once

#include <dlfcn.h>

#include <string>

#include "runtime/error.h"

namespace mircuda {

class Library {
 public:
  Library(const std::string& path, const char* advice) : handle_(dlopen(path.c_str(), RTLD_NOW)) {
    if (!handle_) fail(dlerror(), ". ", advice);
  }

  void* find(const char* name) const {
    void* symbol = dlsym(handle_, name);
    if (!symbol) fail(dlerror(), ". The library is older than CUDA 12.4.");
    return symbol;
  }

 private:
  void* handle_;
};

}  // namespace mircuda

// A member of a struct that has a `library`. The name is expanded first, because cuda.h maps some
// names onto later versions of their function.
#define MIRCUDA_TEXT(name) #name
#define MIRCUDA_IMPORT(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(library.find(MIRCUDA_TEXT(name)))
