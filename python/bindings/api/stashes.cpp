#include "api/leaves.hpp"
#include "api/module.hpp"
#include "api/new_arrays.hpp"

// The arrays of a `Stash`.
namespace bindings {
namespace {

struct stashed_arrays {
  std::vector<source_array>
      arrays;  ///< Each has `dense_strides` only if it was read in that order.
  std::vector<std::size_t> first_of_ties;
  sc::stash values;
  int device{};

  stashed_arrays() = default;
  stashed_arrays(stashed_arrays&&) noexcept = default;
  ~stashed_arrays() {
    without_gil([&] { values = {}; });
  }
};

using stashed_type = native_type<stashed_arrays>;

maker_set makers_like_sources() {
  static const py::handle source = interned("source");
  return {source, false};
}

void refuse_several_devices(std::span<const operand> all, int device) {
  for (const operand& each : all) {
    const int its_own = each.device.value_or(device);
    if (its_own == device) continue;
    raise(PyExc_ValueError, each.name, " is on device ", its_own, " but the stash is for device ",
          device, "; make a stash for each device, on a stream of that device");
  }
}

py::object stash_leaves(py::handle srcs, py::handle stream, py::handle compress, py::handle on) {
  const auto place = static_cast<sc::stash_place>(to_choice(on, {"host", "device"}, {"on"}));
  const bool compresses = to_bool(compress, {"compress"});
  python_call current{stream, producers::waited_for};
  leaves from{srcs, "srcs"};
  from.offer_to(current);
  maker_set makers = makers_like_sources();
  from.add_to(current, use::read);
  const auto on_device = follow_sources(current, from, "a stash takes pinned memory");
  stashed_arrays made;
  made.device = current.look(sc::device_of);
  refuse_several_devices(from.read.all, made.device);
  made.arrays = std::move(from.arrays);
  std::vector<const source_array*> all;
  all.reserve(made.arrays.size());
  for (const source_array& each : made.arrays) all.push_back(&each);
  made.first_of_ties = first_of_ties(all, &makers, made.device);
  std::vector<sc::view> views(all.size());
  for (std::size_t i = 0; i < all.size(); ++i) {
    source_array& each = made.arrays[i];
    maker& its = makers.of(each.kind, made.device);
    its.dtype_for(each);
    if (!its.keeps_layout()) each.dense_strides.clear();
    from.read.all[i].was_read = made.first_of_ties[i] != i;  // The first is held, if need be.
    if (made.first_of_ties[i] != i) continue;
    views[i] = each.bytes(true);
    if (compresses) views[i].cast_as = cast_type_of(each.type.dtype);
  }
  const py::object taken = current.start([&](core_arguments& terms) {
    made.values = {
        views, terms.stream, {compresses, std::move(terms.held), terms.after, true, place}};
    return made.values.taken();
  });
  current.make_producers_wait();
  return py::make_tuple(stashed_type::make(std::move(made)), taken);
}

py::object restore(py::handle object, py::handle stream, py::handle allocated, py::handle count) {
  const std::size_t wanted = to_unsigned(count, {"count"});
  const stashed_arrays& self = stashed_type::self(object);
  maker_set makers = makers_like_sources();
  python_call current{stream, producers::waited_for};
  new_arrays made{current, makers, self.device};
  for (const source_array& each : self.arrays) made.expect(each.kind);
  for (std::size_t i = 0; i < self.arrays.size(); ++i) {
    made.add(i < wanted && self.first_of_ties[i] == i ? &self.arrays[i] : nullptr);
  }
  made.leave_unordered(allocated);
  const auto filled = made.fill_by([&](std::span<sc::destination> dsts, core_arguments& terms) {
    return self.values.restore(dsts, terms.stream, terms.for_copy({}));
  });
  py::list results;
  for (std::size_t i = 0; i < wanted; ++i) results.append(filled[self.first_of_ties.at(i)]);
  results.append(current.to_python(made.done));
  return results;
}

void require_match(const operand& dst, const source_array& source) {
  if (!same_dtype(dst.type.dtype, source.type.dtype)) {
    raise(PyExc_TypeError, dst.name, " has dtype ", py::str{dst.type.dtype}.cast<std::string>(),
          " but the stash has ", py::str{source.type.dtype}.cast<std::string>(),
          "; restore it without out, and convert it");
  }
  if (dst.type.shape != source.type.shape) {
    raise(PyExc_ValueError, dst.name, " has shape ", shown(to_tuple(dst.type.shape)),
          " but the stash has ", shown(to_tuple(source.type.shape)), "; reshape it to match");
  }
  if (!written_parts(dst).empty()) {
    raise(PyExc_TypeError, dst.name,
          " has gaps between its fields, which a stash would overwrite; ",
          "restore it without out, and use copy");
  }
}

/// With its axes in the order in which the source's were read.
sc::view in_order_of(const source_array& source, operand& dst) {
  sc::view made = dst.view();
  made.was_read = nullptr;
  if (source.dense_strides.empty()) return made;
  const extents& shape = dst.type.shape;
  std::vector<std::pair<std::int64_t, sc::dimension>> axes(shape.size());
  made.run_bytes = dst.type.dtype.itemsize();
  for (std::int64_t row_major = dst.type.dtype.itemsize(), i = std::ssize(shape); i-- > 0;
       row_major *= shape[i]) {
    axes[i] = {
        source.dense_strides[i],
        {static_cast<std::size_t>(shape[i]), dst.strides.empty() ? row_major : dst.strides[i]}};
  }
  std::ranges::sort(axes, std::greater{}, [](const auto& each) { return each.first; });
  made.dimensions.clear();
  for (const auto& each : axes) made.dimensions.push_back(each.second);
  return made;
}

/// `sources` has the number of each destination's array.
py::object restore_into(py::handle object, py::handle stream, py::handle dsts, py::handle sources) {
  const stashed_arrays& self = stashed_type::self(object);
  python_call current{stream, producers::waited_for};
  leaves out{dsts, "dsts"};
  out.add_to(current, use::write);
  std::vector<operand>& to = out.read.all;
  refuse_several_devices(to, self.device);
  std::vector<std::size_t> firsts;
  for (const py::handle each : sources) {
    const std::size_t i = firsts.size();
    firsts.push_back(self.first_of_ties.at(each.cast<std::size_t>()));
    if (firsts[out.firsts.at(i)] == firsts[i]) continue;
    raise(PyExc_ValueError, to[out.firsts[i]].name, " and ", to[i].name,
          " are tied, but the stash has other arrays for them; give each its own memory");
  }
  // Arrays that were tied, and whose destinations are not, take a further round for each.
  std::vector rounds(1, std::vector<sc::destination>(self.arrays.size()));
  std::vector<std::size_t> uses(self.arrays.size());
  for (std::size_t i = 0; i < to.size(); ++i) {
    const source_array& source = self.arrays[firsts.at(i)];
    require_match(to[i], source);
    if (out.is_repeat(i)) continue;
    const std::size_t round = uses[firsts[i]]++;
    if (round == rounds.size()) rounds.emplace_back(self.arrays.size());
    rounds[round][firsts[i]] = in_order_of(source, to[i]);
  }
  const std::vector<python_stream> currents = current_streams(self.device);
  // They may be using a destination that has no stream of its own.
  for (const python_stream& each : currents) current.wait_for(each.handle, self.device);
  const bool host_must_wait = !std::ranges::all_of(to, [&](const operand& dst) {
    return dst.ours != nullptr || std::ranges::any_of(currents, [&](const python_stream& each) {
             return dst.producer && each.handle == sc::stream_ref::from_integer(*dst.producer);
           });
  });
  const py::object done = current.start([&](core_arguments& terms) {
    const sc::copy_options options = terms.for_copy({});
    sc::transfer last;
    // The core's errors name a destination by its array's number.
    const sc::detail::list_names names{
        "dsts", [&](std::size_t number) {
          const gil_acquire held;
          const py::int_ position{std::ranges::find(firsts, number) - firsts.begin()};
          return invoke(out.name_of, position).cast<std::string>();
        }};
    for (const auto& each : rounds) last = self.values.restore(each, terms.stream, options);
    return last;
  });
  return py::make_tuple(done, host_must_wait);
}

/// `dsts` has plain bytes for each array, or None.
py::object restore_bytes(py::handle object, py::handle stream, py::handle dsts) {
  const stashed_arrays& self = stashed_type::self(object);
  python_call current{stream, producers::waited_for};
  current.leave_allocator_untold();
  const py::tuple given = items_of(dsts, "dsts");
  std::vector<operand> to;
  std::vector<sc::destination> views(given.size());
  to.reserve(given.size());
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (given[i].is_none()) continue;
    current.add(to.emplace_back(given[i], operand_name{"dsts", i}), use::write);
    views[i] = to.back().view();
  }
  return current.start([&](core_arguments& terms) {
    return self.values.restore(views, terms.stream, terms.for_copy({}));
  });
}

}  // namespace

void bind_stashes(py::module_& module) {
  stashed_type::create(module, "streamcopy._core.StashedArrays", "The arrays of a Stash.");
  define<stash_leaves>(module, "stash_leaves(srcs, stream, compress, on)",
                       "Returns StashedArrays, and the Transfer that reads the sources.");
  define_method<restore>(stashed_type::type(), "restore($self, /, stream, allocated, count)",
                         "The first `count` arrays, as from `upload_leaves`.");
  define_method<restore_into>(
      stashed_type::type(), "restore_into($self, /, stream, dsts, sources)",
      "Returns a Transfer, and whether a destination has no current stream.");
  define_method<restore_bytes>(stashed_type::type(), "restore_bytes($self, /, stream, dsts)",
                               "Returns a Transfer.");
  stashed_type::method("close", [](py::handle object) {
    const sc::stash& values = stashed_type::self(object).values;
    without_gil([&] { values.close(); });
  });
  using self = const stashed_arrays&;
  stashed_type::property("nbytes", [](self it) { return it.values.nbytes(); }, "");
  stashed_type::property("host_nbytes", [](self it) { return it.values.host_nbytes(); }, "");
  stashed_type::property("device_nbytes", [](self it) { return it.values.device_nbytes(); }, "");
  stashed_type::property("device", [](self it) { return it.device; }, "");
  stashed_type::property(
      "first_of_ties",
      [](self it) {
        py::list all;
        for (const std::size_t each : it.first_of_ties) all.append(each);
        return all;
      },
      "For each array, the number of the first that it is tied to.");
}

}  // namespace bindings
