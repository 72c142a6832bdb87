#include "ops/row_call.hpp"

#include "kernels/launch.hpp"

#include <bit>

namespace streamcopy::detail {

indexed_rows row_call::job() const {
  return {dst.for_kernel(), src.for_kernel(), dst.selected(), options.parts, groups};
}

transfer row_call::run(const request& asked) {
  uses.insert(uses.end(), {dst.index_use(), src.index_use()});
  return run_batch(asked, facts, stream, options, std::move(uses), "streamcopy.copy_rows");
}

transfer row_call::run_as_pieces() {
  const std::size_t runs = shape_of(groups, dst.selected(), facts.device).count;
  if (runs > most_runs_as_pieces) {
    refuse("the rows have ", runs,
           " separate runs, too many without the kernel; pin the host side, ",
           "or copy fewer at once");
  }
  request asked{terms_of(options), facts, std::max(runs, row_bytes > 0 ? dst.selected() : 0)};
  if (row_bytes == 0) return run(asked);
  long_loop loop;
  auto bad_index = for_each_position([&](std::size_t i) {
    for (const auto& [offset, nbytes] : options.parts) {
      asked.add(
          {{dst.address(i) + offset, src.address(i) + offset, nbytes}, &dst.memory, &src.memory},
          {"dst"}, {"src"});
    }
    for (const layer_group& group : groups) {
      group.for_each_run(
          dst.row(i), src.row(i),
          [&](std::byte* to, const std::byte* from, const layer_pair& layer) {
            loop.step();
            asked.add({{to, from, group.row.run_bytes}, layer.dst_memory, layer.src_memory},
                      {"dst"}, {"src"});
          });
    }
  });
  transfer done = run(asked);
  transfer_access::watch_for(done, std::move(bad_index));
  return done;
}

transfer row_call::run_as_rows(indexed_rows rows) {
  buffer claims;
  if (dst.device_index && rows.count > 1 && options.explain_only == nullptr) {
    claims = buffer_state::allocate(stream, std::bit_ceil(2 * rows.count) * sizeof(std::uint64_t),
                                    nullptr);
    rows.claims = {claims.data(), claims.size()};
    uses.push_back({claims.id().state, access::write});
  }
  request asked{terms_of(options), facts};
  asked.indexed = rows;
  asked.total_bytes = rows.count * row_bytes;
  return run(asked);
}

transfer row_call::run_with_host_indices() {
  indexed_rows rows = job();
  const auto choose = [&] { return path_as_rows(rows, row_bytes, terms_of(options), facts); };
  auto chosen = choose();
  const load_when urgency =
      options.kernel == kernel_use::always ? load_when::needed : load_when::idle;
  if (chosen && options.explain_only == nullptr && !facts.kernels.loaded &&
      facts.kernels.why_not(urgency) == nullptr) {
    facts.kernels = load_kernels(stream, kernel_set::copy);
    chosen = choose();
  }
  if (!chosen) return run_as_pieces();
  rows.chosen = *chosen;
  return run_as_rows(rows);
}

void row_call::read_indices_on_host(const char* why) {
  stream.refuse_capture(why);
  for (row_operand* each : {&dst, &src}) {
    if (!each->device_index || !each->given.index) continue;
    if (options.explain_only != nullptr) {  // The rows are not known, so take them as scattered.
      each->numbers.resize(each->selected());
      continue;
    }
    const view source = each->index_view();
    std::vector<std::byte> bytes(source.nbytes());
    copy({bytes.data(), bytes.size()}, source, stream.ref(),
         {.held = options.held, .after = options.after, .wait_producer = options.wait_producer});
    row_index index = *each->given.index;
    index.data = bytes.data();
    index.stride_bytes = index.item_bytes;
    each->numbers = read_rows(index);
  }
}

transfer row_call::run_with_device_index() {
  const bool explains = options.explain_only != nullptr;
  const auto by_kernel = [&] { return kernel_takes(job(), terms_of(options), facts); };
  // Here, since the request itself depends on whether loading works.
  if (!explains && !facts.kernels.loaded && by_kernel()) {
    facts.kernels = load_kernels(stream, kernel_set::copy);
  }
  if (by_kernel()) return run_as_rows(job());
  if (options.kernel == kernel_use::always) require_kernels(facts.kernels);
  read_indices_on_host("without the kernel, reading a device index waits for the stream, which");
  if (!explains) facts = gather_facts(stream, options.kernel);  // The stream has drained.
  transfer done = run_as_pieces();
  if (explains) {
    options.explain_only->reason = "without the kernel, the host waits for the device index";
  }
  return done;
}

transfer row_call::run() {
  if (row_bytes == 0) return run_as_pieces();
  return dst.device_index || src.device_index ? run_with_device_index() : run_with_host_indices();
}

}  // namespace streamcopy::detail
