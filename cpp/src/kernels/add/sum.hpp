#pragma once

#include "kernels/add/sort.hpp"
#include "kernels/numbers.hpp"

// Summing sorted entries. A thread takes one column of a span of them, so the work is even however
// hot a row is. A run that lies within the span goes to its destination, rounded once. One that
// crosses an end leaves a partial sum, and those form a shorter sorted list for the next level.
namespace streamcopy::kernels {

struct sum_arguments {
  u64 entries;
  u64 count;
  u64 span;
  row_side dst;
  row_side src;
  u64 width;
  u64 next_entries;  // Two for each span. Zero if there is only one span.
  u64 partials;      // A row of sums for each of them.
  u64 deepest;       // Receives `level` + 1 if there are any.
  unsigned level;
  bool dst_aligned;  // To its elements.
};

/// One column of `Lanes` elements, over one span.
template <class Element, class Source, unsigned Lanes, class Gpu>
class span_sum {
 public:
  STREAMCOPY_DEVICE span_sum(Gpu& gpu, const sum_arguments& arguments, u64 span, u64 column)
      : gpu_{gpu},
        arguments_{arguments},
        first_element_{column * Lanes},
        first_slot_{static_cast<unsigned>(2 * span)} {}

  STREAMCOPY_DEVICE void run() {
    const u64 planned = first_slot_ / 2 * arguments_.span;
    const unsigned begin = settle(planned, open_before_);
    end_ = settle(planned + arguments_.span, open_after_);
    if (first_element_ == 0 && arguments_.next_entries != 0) {
      pass_on(first_slot_, {entry_at(least(begin, end_ - 1)).row, entry::none});
      pass_on(first_slot_ + 1, {entry_at(end_ - 1).row, entry::none});
    }
    clear();
    for (unsigned at = begin; at < end_; at += in_flight) add_batch(at);
  }

 private:
  using sum = decltype(widen(Element{}));
  static constexpr unsigned in_flight = 4;

  /// As it is loaded. The compiler keeps a `quad` in four registers, but not eight halves.
  template <class T, unsigned Count>
  struct raw_of {
    using type = quad;
  };
  template <class T>
  struct raw_of<T, 1> {
    using type = T;
  };
  using raw_source = typename raw_of<Source, Lanes>::type;
  using raw_element = typename raw_of<Element, Lanes>::type;

  STREAMCOPY_DEVICE entry entry_at(unsigned position) {
    return gpu_.template load<entry>(arguments_.entries + (u64{position} * sizeof(entry)));
  }

  /// Moves an end of the span to that of a run, if one is near. Else `open` gets the run's row.
  STREAMCOPY_DEVICE unsigned settle(u64 planned, unsigned& open) {
    const auto count = static_cast<unsigned>(arguments_.count);
    auto at = static_cast<unsigned>(least(planned, arguments_.count));
    if (at == 0 || at == count) return at;
    const unsigned row = entry_at(at - 1).row;
    const unsigned limit = at + static_cast<unsigned>(arguments_.span / 2);
    if (limit < count && entry_at(limit).row == row) {
      open = row;
      return at;
    }
    while (at < count && entry_at(at).row == row) ++at;
    return at;
  }

  STREAMCOPY_DEVICE void pass_on(unsigned slot, entry next) {
    gpu_.store(arguments_.next_entries + (u64{slot} * sizeof(entry)), next);
  }

  /// Negative zero is the one value that changes no other.
  STREAMCOPY_DEVICE void clear() {
    STREAMCOPY_UNROLL
    for (sum& each : sums_.items) each = static_cast<sum>(-0.0F);
  }

  [[nodiscard]] STREAMCOPY_DEVICE bool aligned() const {
    return Lanes > 1 || arguments_.dst_aligned;
  }
  [[nodiscard]] STREAMCOPY_DEVICE bool is_open(unsigned row) const {
    return row == open_before_ || row == open_after_;
  }
  [[nodiscard]] STREAMCOPY_DEVICE u64 dst_of(unsigned row) const {
    return arguments_.dst.address(row) + (first_element_ * sizeof(Element));
  }

  STREAMCOPY_DEVICE raw_source load_source(unsigned row) {
    const u64 address = arguments_.src.address(row) + (first_element_ * sizeof(Source));
    if constexpr (Lanes > 1) {
      return gpu_.load_once(address);
    } else {
      return gpu_.template load<Source>(address);
    }
  }

  /// All loads, those of the destinations too, are under way before the first is used.
  STREAMCOPY_DEVICE void add_batch(unsigned at) {
    entry next[in_flight + 1];
    STREAMCOPY_UNROLL
    for (unsigned k = 0; k <= in_flight; ++k) {
      next[k] = at + k < end_ ? entry_at(at + k) : entry{entry::none, entry::none};
    }
    if constexpr (Lanes == 1) {  // Most of a later level's entries only hold a place.
      unsigned sources = entry::none;
      STREAMCOPY_UNROLL
      for (unsigned k = 0; k < in_flight; ++k) sources &= next[k].source;
      if (sources == entry::none && !has_sum_) return;
    }
    raw_source added[in_flight] = {};
    raw_element before[in_flight] = {};
    bool due[in_flight];
    STREAMCOPY_UNROLL
    for (unsigned k = 0; k < in_flight; ++k) {
      if (next[k].source != entry::none) {
        added[k] = load_source(next[k].source);
        has_sum_ = true;
      }
      due[k] = has_sum_ && next[k].row != next[k + 1].row;
      has_sum_ = has_sum_ && !due[k];
      if (due[k] && !is_open(next[k].row)) {
        before[k] = load_element<raw_element>(gpu_, dst_of(next[k].row), aligned());
      }
    }
    STREAMCOPY_UNROLL
    for (unsigned k = 0; k < in_flight; ++k) {
      if (next[k].source != entry::none) add(same_bits<pack<Source, Lanes>>(added[k]));
      if (due[k]) end_run(next[k].row, before[k]);
    }
  }

  template <class T>
  STREAMCOPY_DEVICE void add(const pack<T, Lanes>& values) {
    STREAMCOPY_UNROLL
    for (unsigned i = 0; i < Lanes; ++i) sums_.items[i] += widen(values.items[i]);
  }

  STREAMCOPY_DEVICE void end_run(unsigned row, const raw_element& before) {
    if (is_open(row)) {
      const unsigned slot = first_slot_ + (row == open_before_ ? 0 : 1);
      gpu_.store(arguments_.partials + (((slot * arguments_.width) + first_element_) * sizeof(sum)),
                 sums_);
      if (first_element_ == 0) {
        pass_on(slot, {row, slot});
        gpu_.store(arguments_.deepest, arguments_.level + 1);
      }
    } else {
      auto values = same_bits<pack<Element, Lanes>>(before);
      add(values);
      STREAMCOPY_UNROLL
      for (unsigned i = 0; i < Lanes; ++i) round_into(values.items[i], sums_.items[i]);
      store_element(gpu_, dst_of(row), same_bits<raw_element>(values), aligned());
    }
    clear();
  }

  Gpu& gpu_;
  const sum_arguments& arguments_;
  u64 first_element_;
  unsigned first_slot_;
  unsigned end_{};
  unsigned open_before_{entry::none};
  unsigned open_after_{entry::none};
  bool has_sum_{};
  pack<sum, Lanes> sums_{};
};

template <class Element, class Source, unsigned Lanes, class Gpu>
STREAMCOPY_DEVICE void sum_spans(Gpu& gpu, const sum_arguments& arguments, thread_place me) {
  const u64 columns = arguments.width / Lanes;
  const u64 spans = (arguments.count + arguments.span - 1) / arguments.span;
  for (u64 i = me.index; i < spans * columns; i += me.total) {
    span_sum<Element, Source, Lanes, Gpu>{gpu, arguments, i / columns, i % columns}.run();
  }
}

}  // namespace streamcopy::kernels
