// The launch plan of abn_register_kernel: a pure function of sizes and device limits.
#pragma once

#include <optional>

#include "inplace_abn/params.h"

namespace triops::abn {

constexpr int kMaxRegisterKernelThreads = 512;

// A unit is a vector along a plane, or else an element. A thread holds at most this many.
constexpr int get_max_units_per_thread(bool is_vectorized) { return is_vectorized ? 4 : 16; }

// Threads that fit on a multiprocessor, given the registers that the launch bounds allow.
constexpr int get_register_kernel_threads_per_sm(int element) {
  return (element == 8 ? 1 : 2) * kMaxRegisterKernelThreads;
}

struct RegisterPlan {
  bool is_vectorized;
  int units;       // Of one channel.
  int width_bits;  // A block takes 2^width_bits channels, which go along the lanes.
  int blocks;
  int threads;
};

// Empty if a channel exceeds the registers. `aligned` says that all tensors start on a vector
// boundary.
inline std::optional<RegisterPlan> plan_register_kernel(const Shape& shape, Dtype dtype,
                                                        bool aligned, const DeviceLimits& limits) {
  constexpr int kMinBytesPerAccess = 8;
  const int element = get_element_size(dtype);
  const int64_t plane_bytes = shape.inner * element;
  const bool is_vectorized = aligned && plane_bytes % kVectorBytes == 0;
  const int64_t units = is_vectorized ? shape.count() * element / kVectorBytes : shape.count();

  // Adjacent channels fill the sectors that short planes leave, while there are enough blocks.
  int bits = 0;
  for (; plane_bytes << bits < kSectorBytes; ++bits) {
    const bool too_narrow = plane_bytes << bits < kMinBytesPerAccess &&
                            shape.channels >= kWarpSize &&
                            units << (bits + 1) <= int64_t{kMaxRegisterKernelThreads} *
                                                       get_max_units_per_thread(is_vectorized);
    if (!too_narrow && shape.channels >> bits <= limits.multiprocessors) break;
  }
  const int64_t blocks = ceil_div(shape.channels, 1 << bits);
  const int64_t slots = units << bits;

  // All blocks must fit in one wave, because nothing else hides their latency.
  const int64_t threads_per_block =
      get_register_kernel_threads_per_sm(element) / ceil_div(blocks, limits.multiprocessors);
  const int64_t max_threads =
      min<int64_t>(threads_per_block / kWarpSize * kWarpSize, kMaxRegisterKernelThreads);
  if (slots == 0 || slots > max_threads * get_max_units_per_thread(is_vectorized))
    return std::nullopt;

  const int64_t units_per_thread = ceil_div(slots, max_threads);
  return RegisterPlan{
      .is_vectorized = is_vectorized,
      .units = static_cast<int>(units),
      .width_bits = bits,
      .blocks = static_cast<int>(blocks),
      .threads = static_cast<int>(round_up(ceil_div(slots, units_per_thread), kWarpSize))};
}

}  // namespace triops::abn
