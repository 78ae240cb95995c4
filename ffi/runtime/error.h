// The one exception of the runtime. The handlers turn it into an XLA error, and nanobind into a
// RuntimeError, so its text is what the user reads.
#pragma once

#include <sstream>
#include <stdexcept>

namespace mircuda {

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  message << "mircuda_jax: ";
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

}  // namespace mircuda
