// An NVTX tool, attached the way that Nsight attaches. It prints the ranges that it is given.
#include <cstddef>
#include <cstdint>
#include <cstdio>

namespace {

// The parts of NVTX's ABI that are in use.
constexpr std::uint32_t callbacks_table = 1;
constexpr int domain_module = 5;
constexpr int push_slot = 4;
constexpr int pop_slot = 5;

struct range {
  std::uint64_t version_category_and_color[3];
  unsigned long long payload;
  std::int32_t message_type;
  const char* message;
};

using function = void (*)();

struct callbacks {
  std::size_t struct_size;
  int (*get_slots)(int module, function*** slots, unsigned* count);
};

int push(void*, const range* opened) {
  std::printf("push %s %llu\n", opened->message, opened->payload);
  return 0;
}

int pop(void*) {
  std::puts("pop");
  return 0;
}

}  // namespace

extern "C" int InitializeInjectionNvtx2(const void* (*get_table)(std::uint32_t)) {
  const auto* table = static_cast<const callbacks*>(get_table(callbacks_table));
  function** slots = nullptr;
  unsigned count = 0;
  if (table->get_slots(domain_module, &slots, &count) == 0) return 0;
  *slots[push_slot] = reinterpret_cast<function>(push);
  *slots[pop_slot] = reinterpret_cast<function>(pop);
  return 1;
}
