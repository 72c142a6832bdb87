#pragma once

#include <streamcopy/settings.hpp>

namespace streamcopy::detail {

/// The value in force. Throws if a `STREAMCOPY_` variable is bad.
[[nodiscard]] std::size_t configured(setting which);

/// Installs the one function that `configure` calls afterwards.
void on_settings_change(void (*changed)()) noexcept;

}  // namespace streamcopy::detail
