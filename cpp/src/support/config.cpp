#include "support/config.hpp"

#include "support/basics.hpp"
#include "support/cpus.hpp"
#include "support/message.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <limits>
#include <mutex>
#include <string>

namespace streamcopy {
namespace detail {
namespace {

constexpr std::size_t unbounded = std::numeric_limits<std::int64_t>::max();

struct definition {
  std::string_view name;
  streamcopy::unit unit;
  std::size_t built_in;
  std::size_t least;
  std::size_t most;
};

// In the order of `setting`.
constexpr auto definitions = std::to_array<definition>({
    {"overlap_threshold", unit::bytes, 128 * kib, 0, unbounded},
    {"use_batch", unit::flag, 1, 0, 1},
    {"staging_budget", unit::bytes, 256 * mib, 4 * mib, unbounded},
    {"staging_threads", unit::count, 16, 1, 256},
    {"chunk_size", unit::bytes, 4 * mib, 64 * kib, 4 * mib},
    {"inline_size", unit::bytes, 96 * kib, 0, 4 * mib},
    {"upload_kernel_min_pieces", unit::count, 4, 1, unbounded},
    {"upload_kernel_max_size", unit::bytes, 256 * kib, 0, unbounded},
    {"download_kernel_min_pieces", unit::count, 4, 1, unbounded},
    {"download_kernel_max_size", unit::bytes, 256 * kib, 0, unbounded},
    {"device_kernel_min_pieces", unit::count, 1, 1, unbounded},
    {"device_kernel_max_size", unit::bytes, 256 * mib, 0, unbounded},
    {"pinned_cache", unit::bytes, 512 * mib, 0, unbounded},
    {"device_cache", unit::bytes, 256 * mib, 0, unbounded},
    {"add_route", unit::count, 0, 0, 4},
    {"use_bulk_reduce", unit::flag, 0, 0, 1},
    {"upload_kernel_blocks", unit::count, 4, 1, 1024},
    {"download_kernel_blocks", unit::count, 2, 1, 1024},
    {"host_cache", unit::bytes, 512 * mib, 0, unbounded},
    {"register_chunk", unit::bytes, 65536 * mib, 4 * kib, unbounded},
    {"view_kernel_max_pitch", unit::bytes, 112, 0, unbounded},
});
static_assert(definitions.size() == static_cast<std::size_t>(setting::view_kernel_max_pitch) + 1);

const definition& define(setting which) { return definitions.at(static_cast<std::size_t>(which)); }

std::string trimmed_lowercase(std::string_view text) {
  const auto first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return {};
  std::string result{text.substr(first, text.find_last_not_of(" \t\r\n") - first + 1)};
  for (char& each : result)
    each = static_cast<char>(std::tolower(static_cast<unsigned char>(each)));
  return result;
}

std::size_t within_range(setting which, std::size_t value, std::string_view label) {
  const auto& rule = define(which);
  if (value < rule.least) refuse(label, " is ", value, " but must be at least ", rule.least);
  if (value > rule.most) refuse(label, " is ", value, " but must be at most ", rule.most);
  return value;
}

class store {
 public:
  store() {
    for (std::size_t i = 0; i < definitions.size(); ++i) {
      const auto which = static_cast<setting>(i);
      set(which, definitions[i].built_in, origin::built_in);
      std::string variable = "STREAMCOPY_";
      for (const char each : definitions[i].name) variable += static_cast<char>(std::toupper(each));
      const char* text = std::getenv(variable.c_str());
      if (text != nullptr && *text != '\0') {
        set(which, parse_setting(which, text, variable), origin::environment);
      }
    }
    set(setting::staging_threads,
        std::min(usable_cpus(), define(setting::staging_threads).built_in), origin::built_in);
  }

  void set(setting which, std::optional<std::size_t> value, origin layer) {
    const std::scoped_lock lock{mutex_};
    auto& entry = entries_.at(static_cast<std::size_t>(which));
    entry.layers.at(static_cast<std::size_t>(layer)) = value;
    std::size_t in_force = 0;
    for (std::size_t i = 0; i < entry.layers.size(); ++i) {
      if (const auto candidate = entry.layers[i]) {
        in_force = *candidate;
        entry.winner = static_cast<origin>(i);
      }
    }
    entry.value.store(in_force, std::memory_order_relaxed);
  }

  [[nodiscard]] std::size_t get(setting which) const noexcept {
    return entries_[static_cast<std::size_t>(which)].value.load(std::memory_order_relaxed);
  }

  [[nodiscard]] std::vector<setting_info> describe() {
    const std::scoped_lock lock{mutex_};
    std::vector<setting_info> all;
    for (std::size_t i = 0; i < definitions.size(); ++i) {
      const auto which = static_cast<setting>(i);
      all.push_back({which, define(which).name, define(which).unit, get(which), entries_[i].winner,
                     entries_[i].layers.front().value_or(0)});
    }
    return all;
  }

 private:
  struct layered {
    std::array<std::optional<std::size_t>, 4> layers;
    std::atomic<std::size_t> value;
    origin winner{};
  };

  std::mutex mutex_;
  std::array<layered, definitions.size()> entries_;
};

std::atomic<void (*)()> listener{nullptr};

}  // namespace

void on_settings_change(void (*changed)()) noexcept { listener = changed; }

std::size_t configured(setting which) { return immortal<store>().get(which); }

}  // namespace detail

using namespace detail;

std::size_t detail::parse_size(std::string_view text, std::string_view label) {
  const std::string plain = trimmed_lowercase(text);
  const char* const end = plain.data() + plain.size();
  std::size_t whole = 0;
  auto [rest, failure] = std::from_chars(plain.data(), end, whole);
  std::size_t thousandths = 0;
  if (failure == std::errc{} && rest != end && *rest == '.') {
    // Two decimals at most, so that "1.024" is never taken for a number with a separator.
    ++rest;
    for (std::size_t place = 100; place > 1 && rest != end && std::isdigit(*rest) != 0;
         place /= 10) {
      thousandths += place * static_cast<std::size_t>(*rest++ - '0');
    }
  }
  const std::string suffix = trimmed_lowercase({rest, end});
  std::size_t scale = suffix.empty() || suffix == "b" || suffix == "bytes" ? 1 : 0;
  for (std::size_t power = 1; const std::string prefix : {"k", "m", "g", "t"}) {
    power *= kib;
    if (suffix == prefix || suffix == prefix + "i" || suffix == prefix + "ib") scale = power;
  }
  if (failure != std::errc{} || scale == 0 || whole >= unbounded / scale ||
      (scale < mib && thousandths * scale % 1000 != 0)) {
    refuse(label, " is '", text, "', which is not a size; write whole bytes such as 131072, or ",
           "a binary unit such as 128KiB, 4MiB or 1GiB");
  }
  return (whole * scale) + (thousandths * scale / 1000);
}

std::size_t detail::parse_setting(setting which, std::string_view text, std::string_view label) {
  if (define(which).unit == unit::bytes) return within_range(which, parse_size(text, label), label);
  const std::string plain = trimmed_lowercase(text);
  if (define(which).unit == unit::flag) {
    if (plain == "1" || plain == "true" || plain == "on" || plain == "yes") return 1;
    if (plain == "0" || plain == "false" || plain == "off" || plain == "no") return 0;
    refuse(label, " is '", text, "'; write true or false");
  }
  std::size_t count = 0;
  const char* const end = plain.data() + plain.size();
  const auto [rest, failure] = std::from_chars(plain.data(), end, count);
  const std::string_view tail{rest, end};
  if (failure != std::errc{} || (!tail.empty() && tail != ".0")) {
    refuse(label, " is '", text, "'; write a whole number");
  }
  return within_range(which, count, label);
}

void configure(setting which, std::optional<std::size_t> value, origin layer) {
  if (layer == origin::built_in) refuse("the built-in value of a setting cannot be changed");
  if (value) within_range(which, *value, define(which).name);
  immortal<store>().set(which, value, layer);
  if (auto* changed = listener.load()) changed();
}

std::vector<setting_info> describe_settings() { return immortal<store>().describe(); }

}  // namespace streamcopy
