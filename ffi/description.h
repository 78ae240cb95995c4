// The text by which a custom call names its kernel:
//
//   v1 hopper a=bf16 tile_m=128 ... ; band=8 max_sms=0 ...
//
// A format version, a kernel family, the constants that are compiled into the kernel, and after the
// semicolon the settings of its launch. Exported modules hold this text, so every later release
// must still build and run it.
//
// A fused layer's constants include its `steps`, as in `steps=add.0.2,constant.0,max.4.5`. Each is
// a function of kernels/steps.cuh and the values that it takes: 0 to 3 are the product, the second
// product, the bias and the residual, and each step makes the next. A constant takes its bits.
#pragma once

#include <map>
#include <string>
#include <string_view>

namespace mircuda {

class Description {
 public:
  explicit Description(std::string_view text);

  const std::string& family() const { return family_; }

  // A constant or a setting. `true` and `false` are numbers too.
  const std::string& word(std::string_view key) const;
  int number(std::string_view key) const;

  // False if the description lacks it, as those of earlier releases may.
  bool flag(std::string_view key) const;

  void set_constant(const std::string& key, int value) { constants_[key] = std::to_string(value); }

  // The kernel's CUDA source, in which the family's header defines the template `kernel`.
  std::string source(std::string_view kernel) const;
  std::string entry_point() const { return "mircuda_" + family_; }

 private:
  using Fields = std::map<std::string, std::string, std::less<>>;

  std::string family_;
  Fields constants_;
  Fields settings_;
  std::string tail_;  // the source of the function that the steps make, if there are any
};

}  // namespace mircuda
