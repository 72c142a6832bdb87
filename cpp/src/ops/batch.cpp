#include "ops/batch.hpp"

#include "driver/pointers.hpp"
#include "layout/overlap.hpp"
#include "support/waiting.hpp"

#include <streamcopy/error.hpp>

namespace streamcopy {
namespace detail {

transfer run_batch(const request& asked, const call_facts& facts, const stream_scope& stream,
                   batch_options& options, std::vector<buffer_use> uses, const char* trace_name,
                   buffer_state* fills) {
  if (options.explain_only != nullptr) {
    *options.explain_only = plan_request(asked, facts).summary;
    return {};
  }
  for (const buffer_id each : options.kept) uses.push_back({each.state, access::hold});
  const follow depth = options.wait_producer ? follow::everything : follow::allocation;
  return run(asked, facts, stream, {std::move(options.held), options.after, uses, depth, fills},
             trace_name);
}

namespace {

/// Turns pairs of views into a request, and keeps what is needed to check them against each other.
class pair_reader {
 public:
  /// Without `fresh`, the destinations may be anywhere.
  pair_reader(request& asked, const call_facts& facts, const stream_scope& stream, bool fresh)
      : asked_{asked},
        facts_{facts},
        fresh_{fresh},
        dst_memory_{{stream, true}},
        src_memory_{{stream, false}} {}

  void add(const view& dst, const view& src, std::size_t i) {
    const operand_name dst_name{"dsts", i};
    const operand_name src_name{"srcs", i};
    const std::size_t nbytes = src.nbytes();
    if (dst.nbytes() != nbytes) {
      refuse(src_name, " has ", nbytes, " bytes but ", dst_name, " has ", dst.nbytes(),
             "; slice one to match");
    }
    if (nbytes == 0) return;
    refuse_read_only(dst, dst_name);
    if (dst.within.state != nullptr) uses.push_back({dst.within.state, access::write});
    if (src.within.state != nullptr) uses.push_back({src.within.state, access::read});
    layout pair = pair_up(dst, src);
    refuse_repeated_destination(pair, dst_name);
    pair.arrange(side::dst);
    const memory_facts* to = locate(dst_memory_, pair.bounds(side::dst), dst, dst_name);
    const memory_facts* from = locate(src_memory_, pair.bounds(side::src), src, src_name);
    report_read(src.was_read, *to, *from, asked_.asked.read, facts_.stream.capturing);
    if (!fresh_) pairs_.add(pair, i);
    if (!pair.contiguous()) {
      located_view whole{pair, *to, *from, dst_name, src_name};
      if (keeps_view_whole(whole, asked_.asked.wish, facts_)) {
        asked_.add(std::move(whole));
        return;
      }
      runs_ += nbytes / pair.run_bytes;
      if (runs_ > most_runs_as_pieces) {
        refuse(src_name, " and ", dst_name, " are views of ", nbytes / pair.run_bytes,
               " separate runs, too many for a batch; copy them on their own");
      }
    }
    for_each_point(pair, pair.axes, [&](std::byte* at, const std::byte* of) {
      loop_.step();
      asked_.add({{at, of, pair.run_bytes}, to, from}, dst_name, src_name);
    });
  }

  void refuse_dependence() { pairs_.refuse_dependence(); }

  std::vector<buffer_use> uses;

 private:
  static const memory_facts* locate(memory_cache& memory, byte_range range, const view& operand,
                                    operand_name name) {
    return &memory.inspect(operand.data != nullptr ? range.begin : 0, range.nbytes, name,
                           operand.on_device);
  }

  request& asked_;
  const call_facts& facts_;
  bool fresh_;
  memory_cache dst_memory_;
  memory_cache src_memory_;
  pair_set pairs_;
  std::size_t runs_{};
  long_loop loop_;
};

}  // namespace
}  // namespace detail

using namespace detail;

transfer copy_batch(std::span<const view> dsts, std::span<const view> srcs, stream_ref stream,
                    batch_options options) {
  if (dsts.size() != srcs.size()) {
    refuse("dsts has ", dsts.size(), " pieces but srcs has ", srcs.size(), "; pass one for each");
  }
  const stream_scope scope{
      stream, dsts.empty() ? std::nullopt : implied_device(stream, dsts[0].data, srcs[0].data)};
  const call_facts facts = gather_facts(scope, options.kernel);
  request asked{terms_of(options), facts, dsts.size()};
  pair_reader pairs{asked, facts, scope, false};
  for (std::size_t i = 0; i < dsts.size(); ++i) pairs.add(dsts[i], srcs[i], i);
  pairs.refuse_dependence();
  return run_batch(asked, facts, scope, options, std::move(pairs.uses), "streamcopy.copy_batch");
}

batch_upload to_device_batch(std::span<const view> srcs, stream_ref stream,
                             upload_options options) {
  constexpr std::size_t alignment = 256;
  std::size_t total = 0;
  for (const view& each : srcs) {
    if (__builtin_add_overflow(total, round_up(each.nbytes(), alignment), &total)) {
      throw out_of_memory{"srcs has more bytes than memory can hold; upload fewer at once"};
    }
  }
  const stream_scope scope{stream, options.memory.device};
  buffer whole = buffer_state::allocate(scope, total, options.memory.resource);
  const auto for_each_part = [&](auto visit) {
    for (std::size_t i = 0, offset = 0; i < srcs.size(); ++i) {
      const std::size_t nbytes = srcs[i].nbytes();
      visit(i, offset, nbytes);
      offset += round_up(nbytes, alignment);
    }
  };

  batch_options batch{.read = options.copy.read,
                      .held = std::move(options.copy.held),
                      .after = options.copy.after,
                      .padded_destinations = true,
                      .wait_producer = options.copy.wait_producer};
  const call_facts facts = gather_facts(scope, batch.kernel);
  request asked{terms_of(batch), facts, srcs.size()};
  pair_reader pairs{asked, facts, scope, true};
  for_each_part([&](std::size_t i, std::size_t offset, std::size_t nbytes) {
    pairs.add({whole.data() + offset, nbytes}, srcs[i], i);
  });
  batch_upload made{{},
                    run_batch(asked, facts, scope, batch, std::move(pairs.uses),
                              "streamcopy.copy_batch", whole.id().state)};
  made.results.reserve(srcs.size());
  for_each_part([&](std::size_t, std::size_t offset, std::size_t nbytes) {
    made.results.push_back(buffer_state::part_of(whole, offset, nbytes));
  });
  return made;
}

transfer copy_pointers(std::span<const piece> pieces, stream_ref stream, batch_options options) {
  const stream_scope scope{
      stream, pieces.empty() ? std::nullopt : implied_device(stream, pieces[0].dst, pieces[0].src)};
  memory_cache dst_memory{{scope, true}};
  memory_cache src_memory{{scope, false}};
  const call_facts facts = gather_facts(scope, options.kernel);
  request asked{terms_of(options), facts, pieces.size()};
  constexpr unsigned stretch = 64;
  long_loop loop;
  for (std::size_t i = 0; i < pieces.size(); loop.step(stretch)) {
    const std::size_t end = std::min(i + stretch, pieces.size());
    if (asked.add_alike(pieces.subspan(i, end - i))) i = end;
    for (; i < end; ++i) {
      const piece& each = pieces[i];
      if (each.nbytes == 0) continue;
      const operand_name dst{"dst_ptrs", i};
      const operand_name src{"src_ptrs", i};
      asked.add({each, &dst_memory.inspect(address_of(each.dst), each.nbytes, dst),
                 &src_memory.inspect(address_of(each.src), each.nbytes, src)},
                dst, src);
    }
  }
  return run_batch(asked, facts, scope, options, {}, "streamcopy.copy_pointers");
}

}  // namespace streamcopy
