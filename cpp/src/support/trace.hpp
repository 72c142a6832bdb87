#pragma once

#include "support/basics.hpp"

namespace streamcopy::detail {

/// An NVTX range in the `streamcopy` domain, for calls that move 1 MiB or more.
class trace_range : immovable {
 public:
  trace_range(const char* name, std::size_t nbytes) noexcept : open_{nbytes >= mib} {
    if (open_) push(name, nbytes);
  }
  ~trace_range() {
    if (open_) pop();
  }

 private:
  static void push(const char* name, std::size_t nbytes) noexcept;
  static void pop() noexcept;

  bool open_;
};

}  // namespace streamcopy::detail
