#pragma once

#include <cstdint>
#include <string_view>

namespace bindings {

enum class redirection : std::uint8_t { done, library_not_loaded, not_imported };

/// Makes one loaded library call `replacement` for a function that it imports from another.
///
/// `original` gets the function first. The library's pointer then changes by one store, so other
/// threads may be making the call. It may be repeated.
[[nodiscard]] redirection redirect_import(std::string_view file_name, std::string_view function,
                                          void* replacement, void*& original);

}  // namespace bindings
