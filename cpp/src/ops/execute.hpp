#pragma once

#include "completion/guard.hpp"
#include "kernels/launch.hpp"
#include "plan/schedule.hpp"
#include "staging/pool.hpp"

// Each of these queues one part of a schedule, by the route that was planned for it.
namespace streamcopy::detail {

struct execution {
  guard& call;
  const call_facts& facts;
  kernel_use wish;
  std::span<std::byte> scratch{};  ///< On the device. Each part has all of it in turn.

  [[nodiscard]] const stream_scope& stream() const noexcept { return call.stream(); }
  [[nodiscard]] last_resort staging() const noexcept {
    return wish == kernel_use::always ? last_resort::pinned : last_resort::pageable;
  }
};

[[nodiscard]] policy current_policy();

void execute(const execution& with, const view_step& step);
void execute(const execution& with, const direct_batch& batch, api chosen,
             std::optional<byte_range> bounced = {});
void execute(const execution& with, const packing& chunks, path direction);
void execute_to_peers(const execution& with, std::span<const located_piece> pieces);
void execute_on_host(const execution& with, std::span<const piece> pieces, std::size_t call_bytes);

/// Returns what reports an index that is out of range.
[[nodiscard]] std::shared_ptr<const late_error> execute(
    const execution& with, const indexed_rows& job, const std::optional<layered_bounce>& bounce);

/// `indices` has all but the rows' places.
void execute_layers(const execution& with, const indexed_rows& job,
                    const std::optional<layered_bounce>& bounce,
                    const kernels::rows_arguments& indices);

/// `skew` has any further bits in which the sides' addresses differ.
void launch_rows(kernels::rows_arguments rows, traffic kind, const stream_scope& stream,
                 std::uintptr_t skew = 0);

/// Rows and their index, both of which a kernel can reach.
[[nodiscard]] kernels::row_side kernel_side(const rows& given, const memory_facts& memory) noexcept;

/// Where a kernel can leave the position of an index that is out of range.
[[nodiscard]] std::shared_ptr<std::uint64_t> new_index_flag();

/// `position` is one more than that of such an index, or zero if there was none.
[[nodiscard]] std::shared_ptr<const late_error> report_bad_index(
    std::shared_ptr<const std::uint64_t> position);

}  // namespace streamcopy::detail
