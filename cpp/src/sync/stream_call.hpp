#pragma once

#include "driver/pins.hpp"
#include "driver/wait_gate.hpp"
#include "sync/buffer_state.hpp"

namespace streamcopy::detail {

/// What a call holds, and what it waits for.
struct call_terms {
  owner held{};
  std::span<const dependency> after{};
  wait_depth depth{wait_depth::everything};
};

/// One call's use of a stream, whose context is current meanwhile. It makes the stream wait for
/// earlier work, and guards the work that it queues.
///
/// An event cannot cross the edge of a capture without invalidating or extending it. So a graph
/// waits only for streams of its own capture, and work outside waits for no captured work.
class stream_call : immovable {
 public:
  /// `device` says whose default stream is meant.
  explicit stream_call(stream_ref stream, std::optional<int> device = {});

  [[nodiscard]] stream_ref ref() const noexcept { return stream_; }
  [[nodiscard]] stream_handle handle() const noexcept { return stream_.get(); }
  [[nodiscard]] int device() const noexcept { return device_; }
  [[nodiscard]] bool capturing() const noexcept { return !timeline_; }
  [[nodiscard]] stream_facts facts() const noexcept { return {stream_.is_legacy(), capturing()}; }
  [[nodiscard]] context_state& context() const;

  /// Null while the stream captures.
  [[nodiscard]] const timeline_ptr& timeline() const noexcept { return timeline_; }

  /// Throws if the stream captures, naming what was tried.
  void refuse_capture(const char* what) const;

  /// Whether waiting for a fence would take an event.
  [[nodiscard]] bool is_apart_from(const fence& earlier) const noexcept {
    return timeline_ && earlier.on != timeline_ && earlier.pending();
  }

  /// Each makes the stream wait, and not the host.
  void wait_for(const fence& earlier) {
    if (is_apart_from(earlier)) wait_for_other_stream(earlier);
  }
  void wait_for(const captured_event& earlier);
  void wait_for(const dependency& earlier);
  void wait_for(stream_ref producer, std::optional<int> device);

  /// Waits as `terms` says, and runs `queue()`, which returns whether it has drained the stream.
  /// What it queued is then guarded, and part of the buffers' histories, even if it throws.
  template <class Queue>
  transfer guard(call_terms& terms, const buffer_uses& uses, Queue queue) {
    begin(terms, uses);
    bool drained = false;
    try {
      drained = queue();
    } catch (...) {
      end_after_error(uses);
      throw;
    }
    return end(uses, drained);
  }

  /// Keeps what the work queued so far needs: until the next `record` has passed, or in the graph.
  void attach(block memory) { (graph_ ? *graph_ : attached_).blocks.push_back(std::move(memory)); }

  /// Keeps something for all of the guarded work.
  void hold(owner held) {
    if (held.use_count() > 0) held_.push_back(std::move(held));
  }

  /// The same for device memory that nothing else uses. The stream may then take it again at once.
  void hold_scratch(std::shared_ptr<allocation> memory) { scratch_.push_back(std::move(memory)); }

  /// A fence after all that is queued. While the stream captures, it is one that has passed.
  fence record();

  /// The host waits, interruptibly, for all that is queued.
  void drain() { transfer_access::at(record()).wait(); }

  /// The registered memory that the call has looked at, which `guard` holds too.
  registration_uses registered;

 private:
  void identify(std::optional<int> device);
  void wait_for_other_stream(const fence& earlier);
  void begin(call_terms& terms, const buffer_uses& uses);
  transfer end(const buffer_uses& uses, bool drained);
  void end_after_error(const buffer_uses& uses) noexcept;

  stream_ref stream_;
  context_handle context_{};
  int device_{};
  std::optional<context_scope> entered_;
  std::optional<relaxed_mode> relaxed_;
  std::optional<known_capture> capture_;
  timeline_ptr timeline_;
  holdings attached_;
  owner_list held_;
  inline_vector<std::shared_ptr<allocation>, 1> scratch_;
  std::shared_ptr<holdings> graph_;
  inline_vector<fence, 2> fences_awaited_;
  inline_vector<std::pair<stream_handle, context_handle>, 2> streams_awaited_;
};

/// An event in a capture, which other streams of that capture can wait for.
class captured_event : immovable {
 public:
  explicit captured_event(stream_handle on);

  const std::uint64_t capture;
  CUstream_st* const stream;
  const event recorded;
};

}  // namespace streamcopy::detail
