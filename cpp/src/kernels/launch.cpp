#include "kernels/launch.hpp"

#include "completion/background.hpp"
#include "driver/devices.hpp"
#include "driver/modules.hpp"
#include "driver/wait_gate.hpp"

#include <array>
#include <map>
#include <mutex>

namespace streamcopy::detail {
namespace {

const char* const ptx =
#include "kernels.ptx.inc"
    ;

#define STREAMCOPY_NAME(name, Arguments) #name,
constexpr std::array names{STREAMCOPY_KERNELS(STREAMCOPY_NAME)};
#undef STREAMCOPY_NAME

consteval std::size_t position_of(std::string_view name) {
  return static_cast<std::size_t>(std::find(names.begin(), names.end(), name) - names.begin());
}

class module_table {
 public:
  const loaded_module* find(const stream_scope& stream) {
    const std::uint64_t context_id = stream.context_id();
    const std::scoped_lock lock{mutex_};
    const auto found = by_context_.find(context_id);
    return found != by_context_.end() ? &found->second : nullptr;
  }

  const loaded_module& add(const stream_scope& stream, loaded_module loaded) {
    const std::uint64_t context_id = stream.context_id();
    const std::scoped_lock lock{mutex_};
    return by_context_.try_emplace(context_id, std::move(loaded)).first->second;
  }

 private:
  std::mutex mutex_;
  std::map<std::uint64_t, loaded_module> by_context_;
};

module_table& modules() { return immortal<module_table>(); }

kernel_state state_of(const loaded_module& known) {
  return {.refusal = known.refusal, .loaded = known.refusal == nullptr};
}

}  // namespace

kernel_state look_at_kernels(const stream_scope& stream) {
  if (const loaded_module* known = modules().find(stream)) return state_of(*known);
  if (wait_is_pending()) collect_all();
  return {.refusal = foreseen_refusal(stream.device()),
          .stream_busy = stream.capturing() || !stream.idle(),
          .wait_pending = wait_is_pending()};
}

kernel_state load_kernels(const stream_scope& stream) {
  if (const loaded_module* known = modules().find(stream)) return state_of(*known);
  collect_all();
  const blocking_permit permit;
  if (!permit) return {.refusal = nullptr, .wait_pending = true};
  return state_of(modules().add(stream, load_module(ptx, names)));
}

void require_kernels(const kernel_state& state) {
  if (const char* refusal = state.why_not(load_when::needed)) {
    fail_unsupported("cuModuleLoadData", refusal);
  }
}

std::size_t blocks_for(std::size_t threads, traffic kind, const stream_scope& stream) {
  constexpr std::size_t blocks_that_fill_the_link = 16;
  const std::size_t most =
      kind == traffic::link
          ? blocks_that_fill_the_link
          : 4 * static_cast<std::size_t>(traits_of(stream.device()).multiprocessors);
  return std::min(divide_up(threads, kernels::block_size), most);
}

#define STREAMCOPY_DEFINE(name, Arguments)                                         \
  void launch(const kernels::Arguments& arguments, std::size_t blocks,             \
              const stream_scope& stream) {                                        \
    launch_function(modules().find(stream)->functions[position_of(#name)], blocks, \
                    kernels::block_size, &arguments, stream);                      \
  }
STREAMCOPY_KERNELS(STREAMCOPY_DEFINE)
#undef STREAMCOPY_DEFINE

}  // namespace streamcopy::detail
