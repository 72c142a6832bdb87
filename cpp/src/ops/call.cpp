#include "ops/call.hpp"

#include <algorithm>

namespace streamcopy {
namespace detail {

call::call(const stream_scope& stream, call_terms terms)
    : guard_{stream, std::move(terms.held), terms.after}, uses_{terms.uses}, fills_{terms.fills} {
  for_each_use([&](buffer_state& each, access how) { each.past.order(guard_, how, terms.depth); });
  if (const auto& own = guard_.own_lane()) {
    began_ = own->next();
  } else {
    give_to_graph(stream, all_memory());
  }
}

call::~call() {
  if (ended_) return;
  try {
    commit();
  } catch (...) {  // The first error is the one to report.
    return;
  }
}

owner call::all_memory() const {
  std::vector<owner> all;
  for_each_use([&](const buffer_state& each, access) { all.push_back(each.hold()); });
  if (fills_ != nullptr) all.push_back(fills_->hold());
  return all.empty() ? nullptr : std::make_shared<std::vector<owner>>(std::move(all));
}

transfer call::commit() {
  ended_ = true;
  transfer done;
  try {
    done = guard_.commit();
  } catch (const std::exception&) {
    if (guard_.lost_track()) leak(all_memory());
    throw;
  }
  if (done.captured()) {
    std::shared_ptr<const captured_point> end;
    const auto add = [&](buffer_state& each, access how) {
      if (!end) end = std::make_shared<captured_point>(stream());
      each.past.add(end, how);
    };
    for_each_use(add);
    if (fills_ != nullptr) add(*fills_, access::write);
    return done;
  }
  point end = transfer_access::point_of(done);
  for_each_use([&](buffer_state& each, access how) { each.past.add(end, began_, how); });
  if (fills_ != nullptr) fills_->past.set_filled(std::move(end));
  return done;
}

transfer call::finish() {
  ended_ = true;
  return guard_.finish();
}

}  // namespace detail

transfer keep_alive(stream_ref stream, owner held, std::span<const buffer_id> buffers) {
  using namespace detail;
  std::vector<buffer_use> uses;
  for (const buffer_id each : buffers) uses.push_back({each.state, access::hold});
  const stream_scope scope{stream};
  return call{scope, {std::move(held), {}, uses, follow::nothing}}.commit();
}

}  // namespace streamcopy
