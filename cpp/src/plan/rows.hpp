#pragma once

#include "layout/layers.hpp"
#include "plan/pieces.hpp"

namespace streamcopy::detail {

using row_numbers = inline_vector<std::uint64_t, 256>;

/// Which of one side's rows a call takes, and in what order.
struct row_selection {
  std::size_t rows{};  ///< How many the side has.
  std::size_t count{};
  bool has_index{};
  std::optional<row_index> on_device{};
  memory_facts index_memory{};
  row_numbers numbers{};  ///< A host index, checked.

  [[nodiscard]] std::uint64_t row(std::size_t position) const noexcept {
    return numbers.empty() ? position : numbers[position];
  }
};

/// Reads an index in host memory. A negative entry comes out above any row count.
[[nodiscard]] row_numbers read_rows(const row_index& index);

/// Throws `std::out_of_range` for an entry that is not below `count`. `side` is `dst` or `src`.
void check_range(const row_numbers& numbers, bool is_signed, std::size_t count, const char* side);

/// Throws if a destination row, all of which are below `count`, appears twice.
void check_distinct(const row_numbers& numbers, std::size_t count);

/// Where all the rows of both sides are, whichever of them a call selects.
struct row_geometry {
  /// What the kernel needs of a group.
  struct kernel_group {
    std::vector<kernels::layer_start> starts;
    std::uintptr_t skew{};  ///< The bits in which the sides' addresses differ.
    traffic kind{};
  };

  std::vector<layer_group> groups{};
  std::size_t row_bytes{};
  bool plain{};     ///< Each side is one array of contiguous rows, with a group for each part.
  bool in_place{};  ///< Both sides are the same arrays.
  bool may_overlap{};
  // `summarise` works these out from the groups.
  batch_shape one_row{.reachable = false};
  std::vector<kernel_group> for_kernel{};

  void summarise(int device);
};

/// One side's rows and index as a kernel takes them, and the slots that those are in.
struct kernel_rows {
  kernels::row_side side{};
  slot data{};
  slot index{};
};

/// With a device index, if it has one, and no address yet.
[[nodiscard]] kernel_rows kernel_rows_of(const row_selection& selected) noexcept;

/// Whether the kernel can look up a device index. If not, the host has to fetch it.
[[nodiscard]] bool kernel_takes(const row_geometry& rows, const row_selection& dst,
                                const row_selection& src, const call_facts& facts) noexcept;

/// Throws if a selected row of the source lies in one that is written. For host indices.
void refuse_dependence(const row_geometry& rows, const row_selection& dst,
                       const row_selection& src);

/// Puts the pairs in the order of the host's rows, if those are one range. It is then copied as
/// one.
void sort_by_host_rows(const row_geometry& rows, row_selection& dst, row_selection& src);

void plan_rows(plan& out, const row_geometry& rows, const row_selection& dst,
               const row_selection& src, const call_facts& facts);

/// The arguments of the row kernel, and the slots of its addresses.
struct row_launch {
  kernel_rows dst;
  kernel_rows src;
  std::size_t first{};
  std::size_t count{};
  std::optional<byte_range> claims{};  ///< In scratch memory.

  /// Adds the step that loads a group's table of layers, if it needs one.
  static void load(plan& out, const row_geometry::kernel_group& layers);
  void add_to(plan& out, const layer_group& group, const row_geometry::kernel_group& layers,
              const call_facts& facts) const;
};

/// If the host side of layered rows has long stretches, the kernel moves a window of rows between
/// the device and an image of those in scratch memory. Returns whether it has planned that.
bool plan_layers_through_scratch(plan& out, const row_geometry& rows, const row_selection& dst,
                                 const row_selection& src, row_launch indices,
                                 const call_facts& facts);

}  // namespace streamcopy::detail
