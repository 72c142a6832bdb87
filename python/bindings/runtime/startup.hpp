#pragma once

#include "runtime/python.hpp"

namespace bindings {

/// Does the work of first use: the driver, the profile and the release thread.
void ensure_started();

/// Whether there is one device only, so that a default stream's handle identifies it.
[[nodiscard]] bool single_device() noexcept;

}  // namespace bindings
