#include "runtime/imports.hpp"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <map>
#include <optional>
#include <span>
#include <system_error>

namespace bindings {
namespace {

struct loaded_library {
  std::uintptr_t base;
  std::span<const Elf64_Phdr> segments;

  /// Its addresses, which are empty if there is no such segment.
  [[nodiscard]] std::pair<std::uintptr_t, std::uintptr_t> segment(Elf64_Word type) const noexcept {
    for (const Elf64_Phdr& each : segments) {
      if (each.p_type == type) return {base + each.p_vaddr, base + each.p_vaddr + each.p_memsz};
    }
    return {};
  }
};

std::optional<loaded_library> find_library(std::string_view file_name) {
  std::pair<std::string_view, std::optional<loaded_library>> search{file_name, {}};
  dl_iterate_phdr(
      [](dl_phdr_info* each, std::size_t, void* state) {
        auto& [wanted, found] = *static_cast<decltype(search)*>(state);
        const std::string_view path = each->dlpi_name;
        if (path.substr(path.rfind('/') + 1) != wanted) return 0;
        found = loaded_library{each->dlpi_addr, {each->dlpi_phdr, each->dlpi_phnum}};
        return 1;
      },
      &search);
  return search.second;
}

/// Where the dynamic linker has put the function's address, or null.
void** find_import(const loaded_library& library, std::string_view function) {
  std::map<Elf64_Sxword, Elf64_Xword> tags;  // glibc has made the addresses among them absolute.
  for (const auto* each = reinterpret_cast<const Elf64_Dyn*>(library.segment(PT_DYNAMIC).first);
       each->d_tag != DT_NULL; ++each) {
    tags[each->d_tag] = each->d_un.d_val;
  }
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(tags[DT_SYMTAB]);
  const auto* names = reinterpret_cast<const char*>(tags[DT_STRTAB]);
  for (const auto& [start, nbytes] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}}) {
    for (const Elf64_Rela& each : std::span{reinterpret_cast<const Elf64_Rela*>(tags[start]),
                                            tags[nbytes] / sizeof(Elf64_Rela)}) {
      if (names + symbols[ELF64_R_SYM(each.r_info)].st_name == function) {
        return reinterpret_cast<void**>(library.base + each.r_offset);
      }
    }
  }
  return nullptr;
}

}  // namespace

redirection redirect_import(std::string_view file_name, std::string_view function,
                            void* replacement, void*& original) {
  const auto library = find_library(file_name);
  if (!library) return redirection::library_not_loaded;
  void** place = find_import(*library, function);
  if (place == nullptr) return redirection::not_imported;
  if (*place == replacement) return redirection::done;

  const auto page_bytes = static_cast<std::uintptr_t>(getpagesize());
  const std::uintptr_t page = reinterpret_cast<std::uintptr_t>(place) / page_bytes;
  const auto [begin, end] = library->segment(PT_GNU_RELRO);
  const auto protect = [&, is_read_only =
                               page >= begin / page_bytes && page < end / page_bytes](int rights) {
    if (is_read_only && mprotect(reinterpret_cast<void*>(page * page_bytes), 1, rights) != 0) {
      throw std::system_error{errno, std::generic_category(), "mprotect"};
    }
  };
  protect(PROT_READ | PROT_WRITE);
  std::atomic_ref{original} = *place;
  std::atomic_ref{* place} = replacement;
  protect(PROT_READ);
  return redirection::done;
}

}  // namespace bindings
