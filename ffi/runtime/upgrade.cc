#include "runtime/upgrade.h"

#include "runtime/error.h"

namespace mircuda {
namespace {

// A v1 buffer, in its place in the order, and whether this call has it.
struct Slot {
  const char* name;
  bool is_present = true;
};

std::string names(std::initializer_list<Slot> slots) {
  std::string list;
  for (const Slot& slot : slots) {
    if (slot.is_present) list.append(list.empty() ? "" : ",").append(slot.name);
  }
  return list;
}

// Takes a field out, and says whether it had this value.
bool remove(Description::Fields& fields, const char* key, const char* value = "true") {
  auto field = fields.extract(key);
  return field && field.mapped() == value;
}

void upgrade_quantizer(Description& description) {
  Description::Fields& settings = description.settings;
  std::string straight = description.word("straight"), transposed = description.word("transposed");
  settings["releases_early"] = "false";
  if (description.family == "quantize_groups") description.constants["gathered"] = "false";
  settings["operands"] = names({{"tiles", description.family == "quantize_groups"},
                                {"input"},
                                {"straight_maxima", straight == "given"},
                                {"transposed_maxima", transposed == "given"},
                                {"sizes", remove(settings, "skips_idle")}});
  settings["results"] = names({{"straight", straight != "no_copy"},
                               {"straight_scales", straight != "no_copy"},
                               {"transposed", transposed != "no_copy"},
                               {"transposed_scales", transposed != "no_copy"}});
}

// A layer's values were its two products, its bias and its residual, and its last step was its
// result. After that it could keep the products.
void upgrade_layer(Description& description, bool keeps_products) {
  auto input = [&](const char* key, const std::string& kind) {
    const std::string& type = description.word(key);
    return type == "none" ? "absent" : kind + "." + type;
  };
  const std::string& type = description.word("result");
  auto store = [&](size_t value) { return "store." + std::to_string(value) + "." + type; };
  std::string outputs = store(3 + split(description.word("steps"), ',').size());
  if (keeps_products) outputs.append(",").append(store(0));
  if (keeps_products && description.number("gated")) outputs.append(",").append(store(1));
  description.constants["inputs"] = input("bias", "column") + "," + input("residual", "tile");
  description.constants["outputs"] = outputs;
  description.constants["rough"] = type == "f32" ? "false" : "true";
}

void upgrade_product(Description& description) {
  Description::Fields &constants = description.constants, &settings = description.settings;
  const std::string& family = description.family;
  for (const char* key : {"fused", "gated", "batched"}) constants.emplace(key, "false");
  for (const char* key : {"bias", "residual"}) constants.emplace(key, "none");
  if (family != "few_rows" && family != "portable") {
    for (const char* key : {"bulk_scales", "boxed_scales", "staged_inputs"})
      constants.emplace(key, "false");
    settings.emplace("rounds", "1");
    require(remove(constants, "cluster_n", "1"), "no release planned a cluster_n other than 1");
  }
  if (family == "ragged") {
    for (const char* key : {"a_gathered", "b_gathered", "zipped", "two_terms"})
      constants[key] = "false";
    settings["windowed"] = "false";
  }

  bool scaled = family != "portable" && description.word("scaling") != "unscaled";
  bool quantizes = family == "few_rows" && description.word("a") != description.word("a_storage");
  bool gated = description.number("gated"), fused = description.number("fused");
  bool keeps = remove(constants, "keeps_products");
  if (fused) upgrade_layer(description, keeps);
  settings["operands"] = names({{"a"},
                                {"b"},
                                {"a_scales", scaled && !quantizes},
                                {"b_scales", scaled},
                                {"b_index", remove(settings, "indexed")},
                                {"up", gated},
                                {"up_scales", gated && scaled},
                                {"up_index", remove(settings, "up_indexed")},
                                {"input0", !remove(constants, "bias", "none")},
                                {"input1", !remove(constants, "residual", "none")},
                                {"sizes", family == "ragged"},
                                {"skipped", remove(settings, "skips")}});
  settings["results"] = names({{fused ? "output0" : "result"},
                               {"output1", keeps},
                               {"output2", keeps && gated},
                               {"workspace", family == "split_k"}});
}

}  // namespace

void upgrade_from_v1(Description& description) {
  description.constants.erase("shared_bytes");
  if (description.family.starts_with("quantize")) {
    upgrade_quantizer(description);
  } else {
    upgrade_product(description);
  }
}

}  // namespace mircuda
