#pragma once

#include "driver/pins.hpp"

#include <streamcopy/mem_ops.hpp>

#include <span>
#include <vector>

namespace streamcopy::detail {

/// Memory operations in the driver's form. A bad or unsupported one throws when it is made.
class encoded_mem_ops : immovable {
 public:
  encoded_mem_ops(std::span<const mem_op> ops, int device, registration_uses& registered);
  ~encoded_mem_ops();

  void submit(stream_handle stream);

 private:
  struct operation;

  std::vector<operation> operations_;
};

}  // namespace streamcopy::detail
