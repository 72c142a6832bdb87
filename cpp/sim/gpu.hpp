#pragma once

#include "block.hpp"
#include "kernels/numbers.hpp"
#include "world.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <typeindex>

namespace sim {

namespace kernels = streamcopy::kernels;

/// The members of `kernels/gpu.cuh`. What the device could not do is a fault.
class gpu {
 public:
  using u64 = kernels::u64;
  using quad = kernels::quad;

  gpu(const context& owner, int architecture) : owner_{owner}, architecture_{architecture} {}

  /// Runs one block, whose threads interleave at their loads and meet at their barriers.
  void run_block(unsigned threads, const std::function<void(unsigned)>& body) {
    static auto* const fibers = new thread_block;
    block_ = fibers;
    shared_.clear();
    unread_.resize(threads);
    block_->run(threads, body);
    require(std::ranges::all_of(unread_, &std::vector<std::function<void()>>::empty),
            CUDA_ERROR_ILLEGAL_ADDRESS);
  }

  char* at(u64 address, u64 nbytes) {
    auto found = seen_.upper_bound(address);
    if (found == seen_.end() || address < found->second->address) {
      const std::scoped_lock lock{world().mutex};
      const auto range = find_allocation(address);
      require(range && range->live && range->device_address == range->address,
              CUDA_ERROR_ILLEGAL_ADDRESS);
      require(reaches(owner_, *range), CUDA_ERROR_ILLEGAL_ADDRESS);
      found = seen_.emplace(range->address + range->nbytes, range).first;
    }
    if (const u64 room = found->first - address; nbytes > room) {  // Into the next registration.
      require(found->second->kind == memory_kind::registered, CUDA_ERROR_ILLEGAL_ADDRESS);
      at(found->first, nbytes - room);
    }
    return found->second->backing + (address - found->second->address);
  }

  template <class T>
  T load(u64 address) {
    const T value = place<T>(address);
    if (block_ != nullptr) block_->interleave();
    return value;
  }

  quad load_once(u64 address) { return load<quad>(address); }

  template <class T>
  void store(u64 address, const T& value) {
    place<T>(address) = value;
  }

  template <class T>
  T& shared() {
    auto& lines = shared_[typeid(T)];
    lines.resize((sizeof(T) / alignof(line)) + 1);
    return *reinterpret_cast<T*>(lines.data());
  }

  void sync_block() { block_->barrier(kernels::block_size); }
  void sync_warp() { block_->barrier(kernels::warp_size); }
  static unsigned count_bits(unsigned mask) { return std::popcount(mask); }
  static unsigned increment(unsigned& counter) { return counter++; }

  unsigned fetch_add(u64 address, unsigned amount) {
    auto& counter = place<unsigned>(address);
    return std::exchange(counter, counter + amount);
  }

  u64 claim(u64 address, u64 value) {
    auto& word = place<u64>(address);
    return word != 0 ? word : word = value;
  }

  /// Blocks run one after another, so a wait for one that has not started would never end.
  void await_count(u64 address, unsigned count) {
    require(place<unsigned>(address) >= count, CUDA_ERROR_LAUNCH_TIMEOUT);
  }

  unsigned greatest_in_warp(unsigned value) { return std::ranges::max(exchange_in_warp(value)); }

  unsigned sum_of_earlier_lanes(unsigned value) {
    const auto all = exchange_in_warp(value);
    return std::accumulate(all.begin(), all.begin() + (block_->thread() % kernels::warp_size), 0U);
  }

  unsigned match(unsigned value, unsigned bits, bool present) {
    value &= (1U << bits) - 1;
    const auto all = exchange_in_warp(present ? value : ~0U);
    unsigned peers = 0;
    for (unsigned lane = 0; lane < kernels::warp_size; ++lane) {
      if (all[lane] == value) peers |= 1U << lane;
    }
    return peers;
  }

  template <class T>
  void atomic_add(u64 address, T value) {
    if constexpr (std::is_same_v<T, float>) {
      T& target = place<T>(address);
      target = flushed(flushed(target) + flushed(value));
    } else {
      add(address, value);
    }
  }

  template <class T>
  void atomic_add_pair(u64 address, unsigned pair, T) {
    place<unsigned>(address);
    for_each_in<T>(address, pair, [this](u64 at, T each) { add(at, each); });
  }

  template <class T>
  void atomic_add_vector(u64 address, quad value, T, bool aligned_to_16) {
    if constexpr (std::is_same_v<T, kernels::bfloat16>) require_sm_90();
    require(address % (aligned_to_16 ? 16 : 4) == 0, CUDA_ERROR_MISALIGNED_ADDRESS);
    for_each_in<T>(address, value, [this](u64 at, T each) { atomic_add(at, each); });
  }

  /// It reads its source as late as it may.
  template <class T>
  void add_in_bulk(u64 address, const quad* staged, unsigned nbytes, T) {
    require_sm_90();
    place<quad>(address);
    unread_[block_->thread()].emplace_back([=, this] {
      for (u64 i = 0; i < nbytes / 16; ++i) {
        for_each_in<T>(address + (16 * i), staged[i], [this](u64 at, T each) { add(at, each); });
      }
    });
  }

  void publish_to_bulk() const { require_sm_90(); }

  void await_bulk_reads() {
    for (const auto& each : std::exchange(unread_[block_->thread()], {})) each();
  }

  static void fail_on_index() { throw refusal{CUDA_ERROR_ASSERT}; }

 private:
  struct alignas(128) line {
    std::array<unsigned char, 128> garbage{};
    line() { garbage.fill(0xa5); }
  };

  /// Each lane's value.
  std::array<unsigned, kernels::warp_size> exchange_in_warp(unsigned value) {
    const unsigned me = block_->thread();
    offers_.at(me) = value;
    sync_warp();
    std::array<unsigned, kernels::warp_size> all{};
    std::copy_n(&offers_[me - (me % kernels::warp_size)], all.size(), all.begin());
    sync_warp();
    return all;
  }

  template <class T>
  T& place(u64 address) {
    require(address % alignof(T) == 0, CUDA_ERROR_MISALIGNED_ADDRESS);
    return *reinterpret_cast<T*>(at(address, sizeof(T)));
  }

  template <class T>
  void add(u64 address, T value) {
    T& target = place<T>(address);
    kernels::round_into(target, kernels::widen(target) + kernels::widen(value));
  }

  template <class T, class Packed, class Visit>
  static void for_each_in(u64 address, Packed packed, Visit visit) {
    const auto values = kernels::same_bits<kernels::pack<T, sizeof packed / sizeof(T)>>(packed);
    for (const T each : values.items) visit(std::exchange(address, address + sizeof(T)), each);
  }

  static float flushed(float value) {
    return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.0F, value) : value;
  }

  void require_sm_90() const { require(architecture_ >= 90, CUDA_ERROR_ILLEGAL_INSTRUCTION); }

  const context& owner_;
  int architecture_;
  std::map<CUdeviceptr, std::shared_ptr<allocation>> seen_;  // By end address.
  thread_block* block_{};
  std::map<std::type_index, std::vector<line>> shared_;
  std::array<unsigned, kernels::block_size> offers_{};
  std::vector<std::vector<std::function<void()>>> unread_;
};

}  // namespace sim
