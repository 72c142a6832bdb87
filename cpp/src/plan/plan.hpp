#pragma once

#include "kernels/ids.hpp"
#include "layout/host_work.hpp"
#include "plan/facts.hpp"
#include "support/memory_facts.hpp"
#include "support/owners.hpp"

#include <cstring>

// Nothing in this folder calls the driver, reads a setting or queues work: operands and facts go
// in, and a plan comes out.
namespace streamcopy::detail {

/// What the addresses on each side of a step are offsets in.
struct slots {
  slot dst{};
  slot src{};
};

/// One range, by the rule.
struct copy_step {
  piece what;
  slots in;
};

/// By the batch call where the rule allows it, or else by a loop.
struct batch_step {
  std::span<const piece> pieces;
  slots in;
};

/// A non-empty pair of views, and the memory that they lie in.
struct located_view {
  layout what;
  memory_facts dst;
  memory_facts src;
};

/// 2D or 3D copies, or a copy from one GPU to another.
struct boxes_step {
  const located_view* view;
};

/// Its arguments are in `plan::words`.
struct launch_step {
  kernel_id kernel;
  std::size_t blocks;
  std::size_t first_word;
  std::size_t word_count;
};

/// The host copies a kernel's table, or a small source, into pinned memory that becomes a slot.
struct load_step {
  slot into;
  std::span<const std::byte> bytes;
  std::uintptr_t resident{};  ///< If not zero, they are on the device already, at this address.
};

/// Sets some of the scratch memory to zero.
struct clear_step {
  byte_range range;
};

/// Stages in, or for `side::dst` out. The chunks' own steps follow it.
struct stage_step {
  side staged;
  std::size_t nbytes;
  const std::vector<staged_chunk>* chunks;
};

/// The host waits for the stream.
struct wait_step {};

/// The host copies between two ranges of its own.
struct host_step {
  const host_work* work;
  std::size_t nbytes;
};

using step = std::variant<copy_step, batch_step, boxes_step, launch_step, load_step, clear_step,
                          stage_step, wait_step, host_step>;

/// All that a call queues, decided before any of it is. A small one allocates nothing. It owns its
/// tables, but refers to the call's host indices.
class plan {
 public:
  static constexpr std::size_t most_argument_words = 128;

  inline_vector<step, 6> steps;
  inline_vector<kernels::u64, 64> words;
  inline_vector<slot, 64> word_slots;  ///< For each word, what it is an offset in.
  buffer_uses uses;
  std::size_t nbytes{};
  std::size_t scratch_bytes{};
  bool needs_copy_kernels{};
  bool reports_bad_index{};
  bool ends_drained{};  ///< The stream has nothing left to do when it has run.
  explanation summary{.reason = nothing_to_copy};

  /// The first description of a driver call is the one that `explain` gives.
  void describe(const explanation& next) noexcept {
    const bool staged = summary.staged || next.staged;
    if (summary.api == api::none) summary = next;
    summary.staged = staged;
  }

  /// For a step to point to.
  template <class T>
  T& keep(T value) {
    auto kept = std::make_shared<T>(std::move(value));
    kept_.push_back(kept);
    return *kept;
  }

  /// Returns `mark(field, slot)`, which says that a field of `arguments` is an offset in a slot.
  template <class Arguments>
  auto launch(const Arguments& arguments, std::size_t blocks) {
    constexpr std::size_t count = divide_up(sizeof arguments, sizeof(kernels::u64));
    static_assert(count <= most_argument_words);
    const std::size_t first = words.size();
    words.resize(first + count);
    word_slots.resize(first + count);
    std::memcpy(&words[first], &arguments, sizeof arguments);
    steps.push_back(launch_step{kernel_for(arguments), blocks, first, count});
    needs_copy_kernels = needs_copy_kernels || kernel_for(arguments).set == kernel_set::copy;
    return [this, first, origin = address_of(&arguments)](const kernels::u64& field, slot in) {
      word_slots[first + ((address_of(&field) - origin) / sizeof field)] = in;
    };
  }

  /// Scratch memory that is kept to the end. Returns its offset.
  std::size_t reserve(std::size_t count) noexcept {
    const std::size_t offset = std::exchange(reserved_, reserved_ + round_up(count, 256));
    scratch_bytes = std::max(scratch_bytes, reserved_);
    return offset;
  }

  /// Where `through_scratch` puts its image of host memory. Each window has that place in turn.
  [[nodiscard]] std::size_t window_offset() const noexcept { return reserved_; }

  /// Has the copy engines cross the link, in place of the kernel. `launch_on_image()` adds steps
  /// whose host side is an image in scratch memory. Each of `ranges` has an offset in the window as
  /// its `dst`, and as its `src` the host's address, in `host_slot`.
  template <class Launch>
  void through_scratch(side host, slot host_slot, std::vector<piece> ranges,
                       Launch launch_on_image) {
    if (host == side::dst) launch_on_image();
    cross_link(host, host_slot, std::move(ranges));
    if (host == side::src) launch_on_image();
  }

  /// The same for one range. `launch_on(image)` gets facts under which the host's addresses reach
  /// the image.
  template <class Launch>
  void through_scratch(side host, slot host_slot, byte_range range, int device, Launch launch_on) {
    const std::size_t skew = range.begin % 16;  // The image is aligned as the range is.
    memory_facts image = scratch_memory(device);
    image.device_offset = window_offset() + skew - range.begin;
    through_scratch(host, host_slot, {{at_offset(skew), at_offset(range.begin), range.nbytes}},
                    [&] { launch_on(image); });
  }

  /// Begins a `stage_step`. Then call `add_chunk` for each chunk.
  [[nodiscard]] std::vector<staged_chunk>& stage(side staged, std::size_t count) {
    auto& chunks = keep(std::vector<staged_chunk>{});
    steps.push_back(stage_step{staged, count, &chunks});
    summary.staged = true;
    ends_drained = staged == side::dst;
    return chunks;
  }

  /// `plan_device_side()` adds the steps between `staging_memory` and the device.
  template <class Planner>
  void add_chunk(std::vector<staged_chunk>& chunks, host_work host_side, std::size_t block_bytes,
                 Planner plan_device_side) {
    const std::size_t first_step = steps.size();
    const std::size_t first_word = words.size();
    plan_device_side();
    const bool by_kernel = std::find(word_slots.begin() + first_word, word_slots.end(),
                                     slot::staging) != word_slots.end();
    chunks.push_back({std::move(host_side), block_bytes, first_step, steps.size(), by_kernel});
  }

  /// The host waits for the stream, and then copies.
  void copy_on_host(host_work work, std::size_t count) {
    steps.push_back(wait_step{});
    steps.push_back(host_step{&keep(std::move(work)), count});
    describe({.reason = "the host copies it, once the stream has drained"});
    ends_drained = true;
  }

 private:
  void cross_link(side host, slot host_slot, std::vector<piece> ranges) {
    const bool up = host == side::src;
    for (piece& each : ranges) {
      const std::size_t offset = window_offset() + address_of(each.dst);
      scratch_bytes = std::max(scratch_bytes, offset + each.nbytes);
      each = up ? piece{at_offset(offset), each.src, each.nbytes}
                : piece{const_cast<void*>(each.src), at_offset(offset), each.nbytes};
    }
    const slots in = up ? slots{slot::scratch, host_slot} : slots{host_slot, slot::scratch};
    if (ranges.size() == 1) {
      steps.push_back(copy_step{ranges.front(), in});
    } else {
      steps.push_back(batch_step{keep(std::move(ranges)), in});
    }
  }

  std::size_t reserved_{};
  std::vector<std::shared_ptr<const void>> kept_;
};

}  // namespace streamcopy::detail
