#pragma once

#include "kernels/numbers.hpp"
#include "kernels/sort.hpp"

// Summing sorted entries. A thread takes one column of a span of them, so the work is even however
// hot a row is. A run that lies within the span goes to its destination, rounded once. One that
// crosses an end leaves a partial sum, and those form a shorter sorted list for the next launch.
namespace streamcopy::kernels {

struct sum_arguments {
  gate verdict;
  u64 entries;
  u64 count;
  u64 span;
  row_side dst;
  row_side src;
  u64 width;
  u64 next_entries;  // Two for each span. Zero if there is only one span.
  u64 partials;      // A row of sums for each of them.
  number type;
  bool dst_aligned;  // To its elements.
};

struct sum_scalars_arguments : sum_arguments {};
struct sum_vectors_arguments : sum_arguments {};
struct sum_partials_arguments : sum_arguments {};

/// One column of `Lanes` elements, over one span.
template <class Element, class Source, unsigned Lanes, class Gpu>
class span_sum {
 public:
  STREAMCOPY_DEVICE span_sum(Gpu& gpu, const sum_arguments& arguments, u64 span, u64 column)
      : gpu_{gpu},
        arguments_{arguments},
        first_element_{column * Lanes},
        first_slot_{static_cast<unsigned>(2 * span)},
        begin_{static_cast<unsigned>(span * arguments.span)},
        end_{static_cast<unsigned>(least((span + 1) * arguments.span, arguments.count))} {}

  STREAMCOPY_DEVICE void run() {
    const unsigned first_row = entry_at(begin_).row;
    const unsigned last_row = entry_at(end_ - 1).row;
    if (begin_ > 0 && entry_at(begin_ - 1).row == first_row) open_before_ = first_row;
    if (end_ < arguments_.count && entry_at(end_).row == last_row) open_after_ = last_row;
    if (first_element_ == 0 && arguments_.next_entries != 0) {
      pass_on(first_slot_, {first_row, entry::none});
      pass_on(first_slot_ + 1, {last_row, entry::none});
    }
    clear();
    for (unsigned at = begin_; at < end_; at += in_flight) add_batch(at);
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
      if (first_element_ == 0) pass_on(slot, {row, slot});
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
  unsigned begin_;
  unsigned end_;
  unsigned open_before_{entry::none};
  unsigned open_after_{entry::none};
  bool has_sum_{};
  pack<sum, Lanes> sums_{};
};

template <class Element, class Source, unsigned Lanes, class Gpu>
STREAMCOPY_DEVICE void sum_spans(Gpu& gpu, const sum_arguments& arguments, thread_place me) {
  if (arguments.verdict.shuts_out(gpu, true)) return;
  const u64 columns = arguments.width / Lanes;
  const u64 spans = (arguments.count + arguments.span - 1) / arguments.span;
  for (u64 i = me.index; i < spans * columns; i += me.total) {
    span_sum<Element, Source, Lanes, Gpu>{gpu, arguments, i / columns, i % columns}.run();
  }
}

template <class Gpu>
STREAMCOPY_DEVICE void run(Gpu& gpu, const sum_scalars_arguments& arguments, thread_place me) {
  with_type(arguments.type, [&](auto sample) {
    sum_spans<decltype(sample), decltype(sample), 1>(gpu, arguments, me);
  });
}

template <class Gpu>
STREAMCOPY_DEVICE void run(Gpu& gpu, const sum_vectors_arguments& arguments, thread_place me) {
  with_vector_type(arguments.type, [&](auto sample) {
    sum_spans<decltype(sample), decltype(sample), 16 / sizeof(sample)>(gpu, arguments, me);
  });
}

template <class Gpu>
STREAMCOPY_DEVICE void run(Gpu& gpu, const sum_partials_arguments& arguments, thread_place me) {
  with_type(arguments.type, [&](auto sample) {
    sum_spans<decltype(sample), decltype(widen(sample)), 1>(gpu, arguments, me);
  });
}

}  // namespace streamcopy::kernels
