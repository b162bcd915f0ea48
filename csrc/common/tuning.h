// Overrides of the heuristics, for tests and tuning runs.
#pragma once

#include <array>
#include <atomic>

#include "common/context.h"
#include "common/int_math.h"

namespace triops {

// The heuristics' decisions that can be overridden. Each is described where it is read.
#define TRIOPS_TUNING_PARAMS(X) \
  X(simd_level)                 \
  X(multiprocessors)            \
  X(shared_per_multiprocessor)  \
  X(abn_nhwc)                   \
  X(abn_tile_bytes)             \
  X(abn_threads)                \
  X(abn_blocks_per_sm)          \
  X(abn_blocks_per_tile)        \
  X(abn_register)               \
  X(abn_stagger)                \
  X(abn_smem_percent)           \
  X(prroi_channels)             \
  X(prroi_threads)              \
  X(prroi_single_bin)           \
  X(prroi_global_workspace)     \
  X(prroi_roi_ranges)           \
  X(prroi_tiles)                \
  X(prroi_split)                \
  X(prroi_bands)                \
  X(prroi_lanes_per_bin)        \
  X(prroi_large_bin)            \
  X(prroi_warps_per_task)       \
  X(prroi_column_tile)          \
  X(cubic_slabs)                \
  X(cubic_heavy_threshold)      \
  X(cubic_tiled)                \
  X(cubic_bins)                 \
  X(cubic_pack)                 \
  X(cubic_split)                \
  X(cubic_transposed)           \
  X(chamfer_brute_force)

#define TRIOPS_ENUMERATOR(name) name,
enum class TuningParam : int { TRIOPS_TUNING_PARAMS(TRIOPS_ENUMERATOR) kCount };
#undef TRIOPS_ENUMERATOR

// The override plus one, so that zero means no override.
inline std::array<std::atomic<int>, static_cast<int>(TuningParam::kCount)> tuning_overrides{};

template <typename T>
T get_override_or(TuningParam param, T default_value) {
  const int stored_value =
      tuning_overrides[static_cast<int>(param)].load(std::memory_order_relaxed);
  return stored_value == 0 ? default_value : static_cast<T>(stored_value - 1);
}

// A negative `value` removes the override.
inline void set_override(TuningParam param, int value) {
  tuning_overrides[static_cast<int>(param)] = max(value + 1, 0);
}

// Overrides can lower a device's limits, to test the plans of a smaller GPU.
inline DeviceLimits apply_overrides(DeviceLimits limits) {
  const auto lower = [](TuningParam param, int& limit) {
    limit = min(limit, get_override_or(param, limit));
  };
  lower(TuningParam::multiprocessors, limits.multiprocessors);
  lower(TuningParam::shared_per_multiprocessor, limits.shared_per_multiprocessor);
  return limits;
}

}  // namespace triops
