#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace streamcopy::detail {

/// Names an operand in an error: `dst`, or `srcs[3]`.
struct operand_name {
  static constexpr std::size_t no_index = SIZE_MAX;

  const char* base;
  std::size_t index{no_index};
};

inline std::ostream& operator<<(std::ostream& out, const operand_name& name) {
  out << name.base;
  return name.index != operand_name::no_index ? out << '[' << name.index << ']' : out;
}

template <class... Parts>
[[nodiscard]] std::string message(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::cold]] void refuse(const Parts&... parts) {
  throw std::invalid_argument{message(parts...)};
}

}  // namespace streamcopy::detail
