#include "runtime/source.h"

#include <elf.h>

#include <cstring>
#include <span>

#include "launch/families.h"
#include "runtime/tail.h"

namespace mircuda {
namespace {

constexpr std::string_view kSharedBytes = "mircuda_shared_bytes";

std::string config_source(const Description& description) {
  const Description::Fields& constants = description.constants;
  std::ostringstream out;
  out << "struct Config {\n";
  for (const auto& [key, value] : constants) {
    if (!is_of_tail(key)) out << "  static constexpr auto " << key << " = " << value << ";\n";
  }
  if (constants.contains("outputs")) out << tail_source(description);
  out << "};\n";
  return out.str();
}

}  // namespace

std::string kernel_source(const Description& description, Variant variant) {
  const Family& family = find_family(description.family);
  bool copies = variant == Variant::copying;
  std::ostringstream out;
  out << "#include \"families/" << family.name << ".cuh\"\n";
  if (description.constants.contains("steps")) out << "#include \"epilogue/steps.cuh\"\n";
  if (copies) out << "#include \"load/copying.cuh\"\n";
  out << "using namespace mircuda;\n"
      << config_source(description) << "using Kernel = " << family.kernel_template << "<Config>;\n"
      << "extern \"C\" { __device__ int " << kSharedBytes << " = sizeof(Kernel::Storage); }\n"
      << "extern \"C\" __global__ void __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocks)\n"
      << entry_point(description) << "(const __grid_constant__ Kernel::Arguments arguments"
      << (copies ? ", const __grid_constant__ Copies copies" : "") << ") {\n"
      << "  extern __shared__ __align__(1024) Byte shared[];\n"
      << (copies ? "  copy_operands(copies);\n" : "") << "  Kernel::run(arguments, shared);\n"
      << "}\n";
  return out.str();
}

std::string entry_point(const Description& description) { return "mircuda_" + description.family; }

// A cubin is an ELF file, which holds the variable's first value. So no device is asked.
int shared_bytes_of(const std::string& cubin) {
  const char* file = cubin.data();
  const auto* header = reinterpret_cast<const Elf64_Ehdr*>(file);
  std::span sections(reinterpret_cast<const Elf64_Shdr*>(file + header->e_shoff), header->e_shnum);
  for (const Elf64_Shdr& table : sections) {
    if (table.sh_type != SHT_SYMTAB) continue;
    std::span symbols(reinterpret_cast<const Elf64_Sym*>(file + table.sh_offset),
                      table.sh_size / sizeof(Elf64_Sym));
    for (const Elf64_Sym& symbol : symbols) {
      if (file + sections[table.sh_link].sh_offset + symbol.st_name != kSharedBytes) continue;
      int bytes;
      std::memcpy(&bytes, file + sections[symbol.st_shndx].sh_offset + symbol.st_value, 4);
      return bytes;
    }
  }
  fail("a compiled kernel does not say how much shared memory it needs");
}

}  // namespace mircuda
