// Selects the CUDA kernels: pure functions of sizes and device limits. The thresholds here and in
// the launch plans were measured on an H100, except those of the large-bin kernels, on an H200.
#pragma once

#include <array>

#include "common/tuning.h"
#include "prroi_pool/cuda/launch_plans.h"

namespace triops::prroi {

enum class ForwardKernel { kLargeBin, kDirectWarp, kDirectSubwarp, kSeparable, kSeparableGlobal };

// The first three give the features' gradient, and the others the RoIs'.
enum class BackwardKernel {
  kSingleBin,
  kChannelTile,
  kColumnTile,
  kRoisLargeBin,
  kRoisSeparable,
  kRoisSeparableGlobal
};

enum class Gradient { kFeatures, kRois };

constexpr const char* get_name(ForwardKernel kernel) {
  constexpr std::array kNames{"large_bin", "direct_warp", "direct_subwarp", "separable",
                              "separable_global"};
  return kNames[static_cast<int>(kernel)];
}

constexpr const char* get_name(BackwardKernel kernel) {
  constexpr std::array kNames{"single_bin",     "channel_tile",   "column_tile",
                              "rois_large_bin", "rois_separable", "rois_separable_global"};
  return kNames[static_cast<int>(kernel)];
}

// A warp for each plane, where a few RoIs of one bin each lie on a small map: UPerNet's 1 x 1
// level.
inline bool use_single_bin_kernel(const Params& params, const DeviceLimits& limits) {
  constexpr int64_t kMaxSupportedPixels = 1 << 20;
  constexpr int64_t kMaxRoisPerImage = 2;
  constexpr int64_t kMaxPixels = int64_t{96} * 96;
  constexpr int64_t kMinPlanesPerSm = 4;
  const Shape& shape = params.shape;
  const bool is_supported = shape.bins() == 1 && !params.channels_last && shape.rois > 0 &&
                            shape.rois <= kWarpSize && shape.pixels() <= kMaxSupportedPixels;
  const bool is_profitable =
      shape.rois <= kMaxRoisPerImage * shape.batch_size && shape.width >= kWarpSize / 2 &&
      shape.pixels() <= kMaxPixels &&
      shape.batch_size * shape.channels >= kMinPlanesPerSm * limits.multiprocessors;
  return is_supported && get_override_or(TuningParam::prroi_single_bin, is_profitable);
}

// The lanes for each bin in the direct kernel, or 0 if a kernel with weight tables is faster.
inline int select_lanes_per_bin(const Params& params, const DeviceLimits& limits) {
  constexpr int64_t kResidentWarpsPerSm = 16;
  constexpr int64_t kMaxGroupsPerRoi = 7;  // With more, the groups share a table with profit.
  constexpr int64_t kMaxBinPixelsInOneWave = int64_t{32} * 32;
  constexpr int64_t kMaxBinPixels = int64_t{96} * 96;
  constexpr int64_t kMinBinPixelsForWarp = int64_t{16} * 16;
  const Shape& shape = params.shape;
  const int64_t outputs = shape.rois * shape.channels * shape.bins();
  if (outputs > INT32_MAX / 2) return 0;
  const int64_t resident_warps = kResidentWarpsPerSm * limits.multiprocessors;
  const int64_t groups_per_roi =
      ceil_div(shape.channels, kWarpSize / kMinLanesPerBin) * shape.bins();
  const bool fits_one_wave =
      shape.rois * groups_per_roi * kMinLanesPerBin <= resident_warps * kWarpSize;
  // A lane group iterates over its bin tile by tile, and a RoI may be as large as the map.
  const int64_t bin_pixels = shape.pixels() / shape.bins();
  int lanes_per_bin = 0;
  if (fits_one_wave ? bin_pixels <= kMaxBinPixelsInOneWave
                    : groups_per_roi <= kMaxGroupsPerRoi && bin_pixels <= kMaxBinPixels) {
    lanes_per_bin = kMinLanesPerBin;
  }
  if (use_single_bin_kernel(params, limits) ||
      (bin_pixels >= kMinBinPixelsForWarp && outputs <= resident_warps * 3 / 2)) {
    lanes_per_bin = kWarpSize;
  }
  return get_override_or(TuningParam::prroi_lanes_per_bin, lanes_per_bin);
}

constexpr int64_t kMaxLargeBinTasks = 1 << 20;

// Several warps for each bin: one RoI over a 1024 x 1024 image, for example.
inline bool use_large_bin_kernel(const Params& params, bool is_roi_gradient,
                                 const DeviceLimits& limits) {
  constexpr int64_t kMinForwardTiles = 4;
  // With more tasks, small RoIs would lose more than large ones gain.
  constexpr int64_t kMaxTasksPerBinPixel = 2;
  constexpr int64_t kMaxTasksPerSm = 32;
  const Shape& shape = params.shape;
  const LargeBinPlan plan = divide_large_bins(params);
  const bool is_supported = plan.tasks > 0 && plan.tasks <= kMaxLargeBinTasks;
  const bool is_profitable = (is_roi_gradient || plan.tiles >= kMinForwardTiles) &&
                             plan.tasks <= kMaxTasksPerBinPixel * (shape.pixels() / shape.bins()) &&
                             plan.tasks <= kMaxTasksPerSm * limits.multiprocessors;
  return is_supported && get_override_or(TuningParam::prroi_large_bin, is_profitable);
}

// The output must not be empty.
inline ForwardKernel select_forward_kernel(const Params& params, const DeviceLimits& limits) {
  using enum ForwardKernel;
  if (use_large_bin_kernel(params, false, limits)) return kLargeBin;
  if (const int lanes = select_lanes_per_bin(params, limits); lanes > 0) {
    return lanes == kWarpSize ? kDirectWarp : kDirectSubwarp;
  }
  const SeparablePlan plan = plan_separable_kernel(params.shape, params.dtype, false, limits);
  return plan.use_global_workspace ? kSeparableGlobal : kSeparable;
}

// The gradient must not be empty.
inline BackwardKernel select_backward_kernel(const Params& params, Gradient gradient,
                                             const DeviceLimits& limits) {
  // With fewer channels, lanes along the channels would mostly be idle.
  constexpr int64_t kMinChannelsForChannelTile = 8;
  if (gradient == Gradient::kFeatures) {
    if (use_single_bin_kernel(params, limits)) return BackwardKernel::kSingleBin;
    const bool has_few_channels = params.shape.channels < kMinChannelsForChannelTile;
    return get_override_or(TuningParam::prroi_column_tile, has_few_channels)
               ? BackwardKernel::kColumnTile
               : BackwardKernel::kChannelTile;
  }
  if (use_large_bin_kernel(params, true, limits)) return BackwardKernel::kRoisLargeBin;
  const SeparablePlan plan = plan_separable_kernel(params.shape, params.dtype, true, limits);
  return plan.use_global_workspace ? BackwardKernel::kRoisSeparableGlobal
                                   : BackwardKernel::kRoisSeparable;
}

}  // namespace triops::prroi
