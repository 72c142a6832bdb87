#pragma once

#include "layout/layers.hpp"
#include "plan/pieces.hpp"
#include "plan/views.hpp"

#include <optional>

namespace streamcopy::detail {

/// Rows that are looked up as they are copied, by the kernel or while staging.
struct indexed_rows {
  struct operand {
    rows given;
    memory_facts memory;
    std::optional<memory_facts> device_index;
    std::span<const std::uint64_t> numbers;  ///< A host index, checked.
  };

  operand dst;
  operand src;
  std::size_t count;
  std::span<const row_part> parts;
  std::span<const layer_group> groups{};  ///< If there are any, they say where the rows are.
  path chosen{path::direct};
  std::span<std::byte> claims{};  ///< Device memory, for a `dst` index that may have repeats.
};

[[nodiscard]] inline bool is_one_range(const indexed_rows::operand& side, std::size_t row_bytes) {
  return side.numbers.empty() && side.given.pitch_bytes == static_cast<std::ptrdiff_t>(row_bytes);
}

/// All that one call is to copy, in no fixed order: views, pieces sorted by path, and rows.
class request : immovable {
 public:
  struct terms {
    read_mode read{};
    kernel_use wish{};
    bool padded_destinations{};
    std::size_t most_calls_a_view{SIZE_MAX};
  };

  request(terms how, const call_facts& facts, std::size_t expected_pieces = 0)
      : asked{how},
        direct{facts.device},
        device_{facts.device},
        capturing_{facts.stream.capturing},
        expected_pieces_{expected_pieces} {}

  /// Throws, naming the piece, if it cannot be copied the way that was asked for.
  [[gnu::always_inline]] void add(const located_piece& next, const operand_name& dst,
                                  const operand_name& src) {
    total_bytes += next.what.nbytes;
    if (direct.same_memory_as_last(next)) {  // All that `sort_in` decides would be the same.
      direct.add(next);
    } else {
      sort_in(next, dst, src);
    }
  }

  /// Whether `direct_batch::add_alike` took them.
  bool add_alike(std::span<const piece> stretch) {
    const std::size_t nbytes = direct.add_alike(stretch);
    total_bytes += nbytes;
    return nbytes > 0;
  }

  void add(located_view next) {
    total_bytes += next.what.nbytes();
    views.push_back(std::move(next));
  }

  terms asked;
  std::size_t total_bytes{};
  std::vector<located_view> views;
  direct_batch direct;
  std::vector<located_piece> to_peers;
  std::vector<located_piece> uploads;
  bool uploads_in_stream_order{};
  std::vector<located_piece> downloads;
  std::vector<piece> on_host;
  std::optional<indexed_rows> indexed;

 private:
  void sort_in(located_piece next, operand_name dst, operand_name src);

  int device_;
  bool capturing_;
  std::size_t expected_pieces_;
};

}  // namespace streamcopy::detail
