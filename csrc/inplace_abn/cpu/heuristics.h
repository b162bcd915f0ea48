// Selects the CPU kernel of a pass, and plans its threads and prefetching. The thresholds were
// measured on an AMD EPYC (Zen 5).
#pragma once

#include <array>
#include <numeric>

#include "common/cpu/isa_dispatch.h"
#include "inplace_abn/cpu/simd_ops.h"

namespace triops::abn {

// kStream writes planes in memory order, for a pass with no reduction.
enum class CpuKernel { kStream, kNchw, kNhwc };

constexpr const char* get_name(CpuKernel kernel) {
  constexpr std::array kNames{"stream", "nchw", "nhwc"};
  return kNames[static_cast<int>(kernel)];
}

constexpr int64_t kMinNchwPlaneElements = 40;

inline CpuKernel select_cpu_kernel(const Params& params) {
  if (!params.reduces() && params.shape.inner >= kLanes) return CpuKernel::kStream;
  return params.shape.inner < kMinNchwPlaneElements ? CpuKernel::kNhwc : CpuKernel::kNchw;
}

// How the threads divide a tensor: into tiles of channels, and each tile into parts.
struct CpuPlan {
  static constexpr int64_t kMinRowsPerThread = 32;
  static constexpr int64_t kMinTileElements = 256;  // Of a row.
  static constexpr int64_t kMaxTileElements = 4096;
  static constexpr int64_t kMinElementsPerPart = 32768;
  static constexpr int64_t kMaxCachedChannelBytes = 1 << 17;
  static constexpr int64_t kMinPrefetchBytes = 512;
  static constexpr int64_t kPageBytes = 4096;

  CpuKernel kernel;
  int64_t channels_per_tile = 1;
  int64_t tile_count;
  int64_t parts = 1;
  PrefetchDistance reduce_prefetch{};
  PrefetchDistance apply_prefetch{};

  CpuPlan(const Params& params, int64_t threads) : kernel(select_cpu_kernel(params)) {
    const bool is_nhwc = kernel == CpuKernel::kNhwc;
    const Shape& shape = params.shape;
    const int64_t bytes = get_element_size(params.dtype);
    // Rows are taken whole if there are enough: a narrow tile of them is slow to read.
    if (is_nhwc) {
      const int64_t min_tile_count = shape.outer < kMinRowsPerThread * threads ? threads : 1;
      const int64_t widest = max<int64_t>(shape.row() / min_tile_count, kMinTileElements);
      const int64_t count =
          ceil_div(shape.channels, min<int64_t>(widest, kMaxTileElements) / shape.inner);
      channels_per_tile = min(round_up(ceil_div(shape.channels, count), kLanes), shape.channels);
    }
    tile_count = ceil_div(shape.channels, channels_per_tile);
    const int64_t max_useful_parts =
        max<int64_t>(shape.count() * channels_per_tile / kMinElementsPerPart, 1);
    if (tile_count < 4 * threads)
      parts = min(threads / std::gcd(tile_count, threads), max_useful_parts);

    const int64_t page_elements = kPageBytes / bytes;
    if (!is_nhwc && params.reduces() && shape.count() * bytes <= kMaxCachedChannelBytes) {
      // Each loop prefetches a part of a later channel, to keep loads in flight.
      const int64_t distance = round_up(kMinPrefetchBytes / bytes, shape.inner);
      reduce_prefetch = {0, distance, 0};
      apply_prefetch = {distance, 0, distance};
      return;
    }
    int64_t distance = shape.inner < 4 * page_elements
                           ? shape.row() * ceil_div(page_elements / 4, shape.inner)
                           : page_elements;
    if (is_nhwc) distance = max(2 * page_elements, 4 * shape.row());
    if (kernel == CpuKernel::kStream) distance = page_elements;
    reduce_prefetch = apply_prefetch = {distance, distance, distance};
  }
};

}  // namespace triops::abn
