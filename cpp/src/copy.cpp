#include <streamcopy/copy.hpp>

#include "layout/overlap.hpp"
#include "routing/path.hpp"
#include "routing/strided.hpp"
#include "routing/submit.hpp"
#include "staging/host_copy.hpp"
#include "staging/pipeline.hpp"
#include "support/config.hpp"
#include "support/message.hpp"
#include "support/trace.hpp"
#include "support/waiting.hpp"

#include <cstring>

namespace streamcopy {

using namespace detail;

namespace {

constexpr side other(side one) noexcept { return one == side::dst ? side::src : side::dst; }

/// Everything that is decided about a copy before any of it is queued.
struct prepared_copy {
  layout what;
  memory_facts dst;
  memory_facts src;
  path chosen{};
  bool wait_first{};  ///< The host reads the source, and must do so in stream order.
  plan summary;

  [[nodiscard]] side staged_side() const noexcept {
    return chosen == path::download ? side::dst : side::src;
  }
};

/// The route between staging and the device. A contiguous one is judged by its first chunk.
direct_route route_staged(prepared_copy& job, const stream_scope& stream) {
  const side staged = job.staged_side();
  job.what.arrange(other(staged));
  layout device_side = job.what.packed(staged, nullptr);
  if (device_side.contiguous()) {
    const std::size_t chunk_bytes = chunk_bytes_for(device_side.run_bytes);
    device_side.run_bytes = partition{job.what, chunk_bytes}.part(0).nbytes();
  }
  auto route = staged == side::src
                   ? choose_direct_route(device_side, job.dst, own_pinned_memory, stream)
                   : choose_direct_route(device_side, own_pinned_memory, job.src, stream);
  route.summary.staged = true;
  return route;
}

prepared_copy prepare(const view& dst, const view& src, read_mode read,
                      const stream_scope& stream) {
  const std::size_t nbytes = src.nbytes();
  if (dst.nbytes() != nbytes) {
    refuse("src has ", nbytes, " bytes but dst has ", dst.nbytes(), "; slice one to match");
  }
  prepared_copy job;
  if (nbytes == 0) {
    job.summary = plan_contiguous(0, stream.facts());
    return job;
  }
  job.what = pair_up(dst, src);
  const auto examine = [&](side which, const view& operand, const char* name) {
    if (operand.allocated_on) return own_device_memory(*operand.allocated_on);
    const auto range = job.what.bounds(which);
    return inspect(operand.data != nullptr ? range.begin : 0, range.nbytes, {name},
                   operand.on_device);
  };
  job.dst = examine(side::dst, dst, "dst");
  job.src = examine(side::src, src, "src");
  refuse_repeated_destination(job.what, {"dst"});
  refuse_overlap(job.what);
  job.chosen = choose_path(job.dst.kind, job.src.kind, read, stream.capturing());
  job.wait_first = job.chosen == path::upload && read == read_mode::stream;
  refuse_partly_pinned(job.chosen, stream.capturing(), job.dst, job.src, {"dst"}, {"src"});

  direct_route route{{.reason = "the host copies it, once the stream has drained"}};
  if (job.chosen == path::direct) {
    job.what.arrange(side::dst);
    route = choose_direct_route(job.what, job.dst, job.src, stream);
    if (!route.servable && !stream.capturing() &&
        (on_host(job.src.kind) || on_host(job.dst.kind))) {
      // The host can pack any view. Waiting for the stream first keeps the order.
      job.chosen = on_host(job.src.kind) ? path::upload : path::download;
      job.wait_first = true;
    }
  }
  if (job.chosen == path::upload || job.chosen == path::download) route = route_staged(job, stream);
  if (!route.servable) {
    refuse("the layout of dst and src would take ", route.calls, " driver calls, and the copy ",
           "kernel cannot serve it here; make the views contiguous",
           stream.capturing() ? ", or pin the host view" : ", or call warm_up() earlier");
  }
  job.summary = route.summary;
  return job;
}

class staged_copy final : public staged_work {
 public:
  explicit staged_copy(const prepared_copy& job)
      : job_{job}, chunks_{job.what, chunk_bytes_for(job.what.nbytes())} {}

  [[nodiscard]] std::size_t nbytes() const override { return job_.what.nbytes(); }
  [[nodiscard]] std::size_t chunks() const override { return chunks_.count(); }
  [[nodiscard]] std::size_t block_bytes(std::size_t chunk) const override {
    return chunks_.part(chunk).nbytes();
  }

  [[nodiscard]] task_group start_host_side(std::size_t chunk, std::byte* block,
                                           cache_use how) const override {
    return start_host_copy(chunks_.part(chunk).packed(other(job_.staged_side()), block), how);
  }

  void queue_device_side(guard& call, std::size_t chunk,
                         const staging_block& block) const override {
    const bool up = job_.staged_side() == side::src;
    queue_direct(chunks_.part(chunk).packed(job_.staged_side(), block.data.get()),
                 up ? job_.dst : block.facts(), up ? block.facts() : job_.src, job_.summary.api,
                 call.stream());
  }

 private:
  const prepared_copy& job_;
  partition chunks_;
};

void upload(guard& call, const prepared_copy& job) {
  const std::size_t nbytes = job.what.run_bytes;
  if (!job.what.contiguous() || nbytes > configured(setting::inline_size) ||
      nbytes > chunk_bytes_for(nbytes)) {
    run_upload(call, staged_copy{job});
    return;
  }
  staging_block block = acquire_staging(call, nbytes);
  std::byte* staged = block.data.get();
  std::memcpy(staged, job.what.src, nbytes);
  call.attach(std::move(block.data));
  submit({job.what.dst, staged, nbytes}, call.stream());
}

void copy_on_host(const layout& what) {
  interrupt_poll interrupt;
  const partition parts{what, 16 * mib};
  for (std::size_t i = 0; i < parts.count(); ++i, interrupt()) {
    start_host_copy(parts.part(i), for_host_copy(what.nbytes())).join();
  }
}

}  // namespace

transfer copy(const view& dst, const view& src, stream_ref stream, copy_options options) {
  const stream_scope scope{stream, implied_device(stream, dst.data, src.data)};
  const prepared_copy job = prepare(dst, src, options.read, scope);
  const trace_range range{"streamcopy.copy", job.what.nbytes()};
  guard call{scope, std::move(options.held), options.after};
  if (job.wait_first || job.chosen == path::host) call.drain();
  switch (job.chosen) {
    case path::direct: queue_direct(job.what, job.dst, job.src, job.summary.api, scope); break;
    case path::upload: upload(call, job); break;
    case path::download: run_download(call, staged_copy{job}); return call.finish();
    case path::host: copy_on_host(job.what); return call.finish();
  }
  return call.commit();
}

plan explain(const view& dst, const view& src, stream_ref stream, read_mode read) {
  const stream_scope scope{stream, implied_device(stream, dst.data, src.data)};
  return prepare(dst, src, read, scope).summary;
}

}  // namespace streamcopy
