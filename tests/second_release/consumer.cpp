// A program that uses what release 0.2 offers in C++, with no CUDA header or compiler.
#include <streamcopy/streamcopy.hpp>
#include <streamcopy/testing.hpp>

#include <array>
#include <iostream>
#include <source_location>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

namespace sc = streamcopy;
using four = std::array<float, 4>;

constexpr four counted{1, 2, 3, 4};
constexpr std::array<std::int64_t, 4> backwards{3, 2, 1, 0};
constexpr std::ptrdiff_t item_bytes = sizeof(float);

void check(bool right, std::source_location at = std::source_location::current()) {
  if (!right) throw std::runtime_error("a wrong result in line " + std::to_string(at.line()));
}

sc::buffer upload(const four& values, sc::stream_ref stream) {
  auto [result, done] = sc::to_device({values.data(), sizeof values}, stream);
  done.wait();
  return result;
}

four download(const sc::buffer& from, sc::stream_ref stream) {
  four values{};
  sc::copy(sc::destination{values.data(), sizeof values}, from, stream);
  return values;
}

sc::rows rows_of(sc::buffer& memory) {
  return {.data = memory.data(), .count = 4, .pitch_bytes = item_bytes, .within = memory.id()};
}

struct open_stream : sc::stream_keeper {
  [[nodiscard]] state ask() const noexcept override { return state::open; }
};

void copies(sc::stream_ref stream) {
  sc::buffer device{sizeof counted, stream};
  auto source = sc::allocate_pinned(sizeof counted);
  sc::copy(source.get(), counted.data(), sizeof counted, stream).wait();
  const sc::plan chosen = sc::explain(device, {source.get(), sizeof counted}, stream);
  check(!chosen.staged && chosen.api != sc::api::none);
  {
    const sc::testing::stall busy{stream};
    const sc::transfer pending = sc::copy(device, {source.get(), sizeof counted}, stream,
                                          {.read = sc::read_mode::stream, .held = source});
    source.reset();
    check(!pending.done() && !pending.captured());
  }
  check(download(device, stream) == counted);
  static_assert(sc::choose_route(1, {.capturing = true}, {}) == sc::route::plain);
}

void another_stream(sc::stream_ref stream) {
  const sc::stream other{{}, -1};
  const sc::buffer device = upload(counted, stream);
  device.hand_over({.stream = other, .keeper = std::make_shared<open_stream>()});
  device.expose(sc::stream_keeper::lasting(), sc::exposure::unlikely);
  const std::array<sc::dependency, 1> earlier{{{.stream = stream}}};
  sc::order_after(other, earlier);
  check(download(device, other) == counted);
  device.take_back();
  sc::settle_dropped_buffers();
}

void batches(sc::stream_ref stream) {
  const std::vector<sc::view> srcs(2, sc::view{counted.data(), sizeof counted});
  auto [results, done] = sc::to_device_batch(srcs, stream);
  const std::array<sc::piece, 1> pieces{{{results[0].data(), results[1].data() + 12, 4}}};
  sc::plan answer;
  sc::copy_pointers(pieces, stream, {.kernel = sc::kernel_use::never, .explain_only = &answer});
  check(answer.api != sc::api::none && download(results[0], stream) == counted);
  sc::copy_pointers(pieces, stream).wait();
  check(download(results[0], stream) == four{4, 2, 3, 4});
}

void rows(sc::stream_ref stream) {
  sc::buffer dst = upload({}, stream), src = upload(counted, stream);
  sc::rows reversed = rows_of(src);
  reversed.index = {.data = backwards.data(), .count = 4};
  sc::copy_rows(rows_of(dst), reversed, item_bytes, stream);
  check(download(dst, stream) == four{4, 3, 2, 1});

  const sc::row_format format{sc::element_type::float32, 1};
  const sc::add_plan chosen = sc::explain_add(rows_of(dst), rows_of(src), format, stream);
  check(chosen.route != sc::add_route::none && !to_string(chosen).empty());
  sc::add_rows(rows_of(dst), rows_of(src), format, stream, {.deterministic = true});
  check(download(dst, stream) == four{5, 5, 5, 5});

  std::array<sc::view, 2> layers{dst, src};
  for (sc::view& each : layers) {
    each.run_bytes = item_bytes;
    each.dimensions = {{2, 2 * item_bytes}, {2, item_bytes}};
  }
  const sc::row_index swapped{.data = &backwards[2], .count = 2};
  sc::copy_rows(sc::layered_rows{.layers = {layers.data(), 1}},
                sc::layered_rows{.layers = {&layers[1], 1}, .index = swapped}, 1, stream);
  check(download(dst, stream) == four{2, 1, 4, 3});
}

void registered_memory_in_a_graph(sc::stream_ref stream) {
  std::vector<float> host(4);
  sc::registration pinned{host.data(), sizeof counted};
  sc::buffer device = upload({}, stream);
  sc::testing::graph graph{stream};
  check(sc::copy(device, {host.data(), sizeof counted}, stream).captured());
  graph.finish();
  host.assign(counted.begin(), counted.end());
  graph.launch(stream);
  sc::synchronize(stream);
  check(download(device, stream) == counted);
}

}  // namespace

int main() try {
  const sc::stream stream;
  sc::warm_up();
  for (auto* part : {copies, another_stream, batches, rows, registered_memory_in_a_graph}) {
    part(stream);
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
