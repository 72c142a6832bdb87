#pragma once

#include "driver/pointers.hpp"
#include "execute/run.hpp"
#include "layout/overlap.hpp"
#include "plan/rows.hpp"

#include <streamcopy/layers.hpp>

namespace streamcopy::detail {

/// Looks an index up. One in host memory is read, and checked for range.
[[nodiscard]] row_selection select_rows(const std::optional<row_index>& index, std::size_t rows,
                                        side which, stream_call& call);

/// Throws unless both select equally many rows.
void check_pairing(const row_selection& dst, const row_selection& src);

[[nodiscard]] view view_of(const row_index& index);

/// Both sides of a call on rows, looked up and checked, without their indices. It refers to the
/// layers that it is given.
class row_operands : immovable {
 public:
  row_operands(const rows& dst, const rows& src, std::size_t row_bytes,
               std::span<const row_part> parts, read_mode read, stream_call& call);
  row_operands(const layered_rows& dst, const layered_rows& src, std::size_t axis,
               std::span<const row_part> parts, read_mode read, stream_call& call);

  /// `copy_rows` and `explain_rows` for some indices.
  transfer copy(const std::optional<row_index>& dst_index,
                const std::optional<row_index>& src_index, stream_call& call,
                batch_options& options) const;
  [[nodiscard]] explanation explain(const std::optional<row_index>& dst_index,
                                    const std::optional<row_index>& src_index, stream_call& call,
                                    const batch_options& options) const;

  row_geometry geometry;
  buffer_uses uses;
  std::size_t dst_rows{};
  std::size_t src_rows{};
  memory_facts dst_memory;  ///< Of plain rows.
  memory_facts src_memory;

 private:
  struct selections {
    row_selection dst;
    row_selection src;
  };

  /// Those of a stack whose own axis is indexed. Each row is then a view like any other.
  struct whole_layers {
    layered_rows dst;
    layered_rows src;
    std::span<const row_part> parts;
  };

  [[nodiscard]] selections select(const std::optional<row_index>& dst_index,
                                  const std::optional<row_index>& src_index,
                                  stream_call& call) const;
  [[nodiscard]] bool needs_host_indices(const selections& rows, stream_call& call,
                                        const call_facts& facts) const;
  void add_steps(plan& out, const selections& rows, stream_call& call,
                 const call_facts& facts) const;
  void add_whole_layers(plan& out, const selections& rows, stream_call& call,
                        const call_facts& facts) const;

  std::optional<whole_layers> whole_layers_;
  memory_cache dst_cache_{true};
  memory_cache src_cache_{false};
};

}  // namespace streamcopy::detail
