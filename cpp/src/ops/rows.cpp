#include "driver/pointers.hpp"
#include "kernels/launch.hpp"
#include "layout/overlap.hpp"
#include "ops/batch.hpp"
#include "ops/execute.hpp"
#include "ops/row_operand.hpp"
#include "support/waiting.hpp"

namespace streamcopy {

using namespace detail;

namespace {

constexpr const char* trace_name = "streamcopy.copy_rows";

/// Brings a device index to the host, which waits for the stream.
void read_on_host(row_operand& side, stream_ref stream, const batch_options& options) {
  if (!side.device_index || !side.given.index) return;
  const view source = side.index_view();
  std::vector<std::byte> bytes(source.nbytes());
  copy({bytes.data(), bytes.size()}, source, stream,
       {.held = options.held, .after = options.after, .wait_producer = options.wait_producer});
  row_index index = *side.given.index;
  index.data = bytes.data();
  index.stride_bytes = index.item_bytes;
  side.numbers = read_rows(index);
}

void refuse_dependence(const row_operand& dst, const row_operand& src, std::size_t row_bytes) {
  if (!dst.bounds.meets(src.bounds)) return;
  long_loop loop;
  std::vector<tagged_range> written;
  reserve_table(written, dst.selected());
  for (std::size_t i = 0; i < dst.selected(); ++i, loop.step()) {
    written.push_back({{address_of(dst.address(i)), row_bytes}, i});
  }
  const destination_set destinations{std::move(written)};
  for (std::size_t i = 0; i < src.selected(); ++i, loop.step()) {
    if (const auto writer = destinations.meeting({address_of(src.address(i)), row_bytes})) {
      refuse("row ", src.row(i), " of src overlaps row ", dst.row(*writer), " of dst, which this ",
             "call writes; rows are copied in no fixed order, so use separate calls");
    }
  }
}

struct rows_call {
  row_operand dst;
  row_operand src;
  std::size_t row_bytes;
  const stream_scope& stream;
  batch_options& options;
  call_facts facts;

  [[nodiscard]] transfer run(const request& asked) const {
    return run_batch(asked, facts, stream, options,
                     {{dst.given.within.state, access::write},
                      {src.given.within.state, access::read},
                      dst.index_use(),
                      src.index_use()},
                     trace_name);
  }

  [[nodiscard]] transfer run_as_pieces() const {
    const std::size_t count = row_bytes > 0 ? dst.selected() : 0;
    request asked{terms_of(options), facts, count};
    std::uint64_t bad_position = 0;
    long_loop loop;
    for (std::size_t i = 0; i < count; ++i, loop.step()) {
      if (dst.row(i) >= dst.given.count || src.row(i) >= src.given.count) {
        bad_position = i + 1;  // From a device index, so it is treated as the kernel would.
      } else {
        for (const auto& [offset, nbytes] : options.parts) {
          asked.add({{dst.address(i) + offset, src.address(i) + offset, nbytes},
                     &dst.memory,
                     &src.memory},
                    {"dst"}, {"src"});
        }
      }
    }
    transfer done = run(asked);
    if (bad_position != 0) {
      transfer_access::watch_for(done,
                                 report_bad_index(std::make_shared<std::uint64_t>(bad_position)));
    }
    return done;
  }

  [[nodiscard]] transfer run_as_rows(const indexed_rows& job) const {
    request asked{terms_of(options), facts};
    asked.indexed = job;
    asked.total_bytes = job.count * row_bytes;
    return run(asked);
  }

  [[nodiscard]] transfer run_with_host_indices() {
    indexed_rows job{dst.for_kernel(), src.for_kernel(), dst.selected(), options.parts};
    const auto choose = [&] { return path_as_rows(job, row_bytes, terms_of(options), facts); };
    auto chosen = choose();
    const load_when urgency =
        options.kernel == kernel_use::always ? load_when::needed : load_when::idle;
    if (chosen && options.explain_only == nullptr && !facts.kernels.loaded &&
        facts.kernels.why_not(urgency) == nullptr) {
      facts.kernels = load_kernels(stream, kernel_set::copy);
      chosen = choose();
    }
    if (!chosen) return run_as_pieces();
    job.chosen = *chosen;
    return run_as_rows(job);
  }

  [[nodiscard]] transfer run_with_device_index() {
    const bool explains = options.explain_only != nullptr;
    const indexed_rows job{dst.for_kernel(), src.for_kernel(), dst.selected(), options.parts};
    const auto by_kernel = [&] { return kernel_takes(job, terms_of(options), facts); };
    // Here, since the request itself depends on whether loading works.
    if (!explains && !facts.kernels.loaded && by_kernel())
      facts.kernels = load_kernels(stream, kernel_set::copy);
    if (by_kernel()) return run_as_rows(job);
    if (options.kernel == kernel_use::always) require_kernels(facts.kernels);
    stream.refuse_capture("without the kernel, reading a device index waits for the stream, which");
    for (row_operand* each : {&dst, &src}) {
      if (!explains) {
        read_on_host(*each, stream.ref(), options);
      } else if (each->device_index) {  // The rows are not known, so take them as scattered.
        each->numbers.resize(each->selected());
      }
    }
    if (!explains) facts = gather_facts(stream, options.kernel);  // The stream has drained.
    transfer done = run_as_pieces();
    if (explains) {
      options.explain_only->reason = "without the kernel, the host waits for the device index";
    }
    return done;
  }
};

}  // namespace

transfer copy_rows(const rows& dst_rows, const rows& src_rows, std::size_t row_bytes,
                   stream_ref stream, batch_options options) {
  for (const auto& [offset, nbytes] : options.parts) {
    if (nbytes > 0 && offset < row_bytes && nbytes <= row_bytes - offset) continue;
    refuse("parts has ", nbytes, " bytes at offset ", offset, " of a row of ", row_bytes,
           "; each must be non-empty and within the row");
  }
  const row_part whole{0, row_bytes};
  if (options.parts.empty()) options.parts = {&whole, 1};
  const stream_scope scope{stream, implied_device(stream, dst_rows.data, src_rows.data)};
  rows_call current{{dst_rows, row_bytes, "dst", "dst_index"},
                    {src_rows, row_bytes, "src", "src_index"},
                    row_bytes,
                    scope,
                    options,
                    gather_facts(scope, options.kernel)};
  const row_operand& dst = current.dst;
  const row_operand& src = current.src;
  check_pairing(dst, src, row_bytes);
  check_distinct(dst.numbers, dst_rows.count);
  report_read(src_rows.was_read, dst.memory, src.memory, options.read, scope.capturing());
  if (row_bytes == 0) return current.run_as_pieces();
  if (dst.device_index || src.device_index) return current.run_with_device_index();
  refuse_dependence(dst, src, row_bytes);
  return current.run_with_host_indices();
}

}  // namespace streamcopy
