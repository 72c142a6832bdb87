#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace streamcopy::detail {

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
