#pragma once

#include <streamcopy/export.hpp>

#include <new>
#include <stdexcept>
#include <string>
#include <utility>

// Misuse throws std::invalid_argument, or std::out_of_range for an index.
namespace streamcopy {

/// The driver refused a call, is missing, or lacks a feature.
class STREAMCOPY_API cuda_error : public std::runtime_error {
 public:
  cuda_error(int code, std::string name, std::string call, const std::string& message)
      : std::runtime_error{message}, code_{code}, name_{std::move(name)}, call_{std::move(call)} {}

  [[nodiscard]] int code() const noexcept { return code_; }
  [[nodiscard]] const std::string& name() const noexcept { return name_; }
  [[nodiscard]] const std::string& call() const noexcept { return call_; }

 private:
  int code_;
  std::string name_;
  std::string call_;
};

/// Device or pinned memory ran out.
class STREAMCOPY_API out_of_memory : public std::bad_alloc {
 public:
  explicit out_of_memory(std::string message) : message_{std::move(message)} {}
  [[nodiscard]] const char* what() const noexcept override { return message_.c_str(); }

 private:
  std::string message_;
};

}  // namespace streamcopy
