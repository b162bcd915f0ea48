// Selects the CPU kernels: pure functions of the sizes and the RoIs. The thresholds were measured
// on AMD EPYC processors.
#pragma once

#include <array>

#include "common/cpu/isa_dispatch.h"
#include "common/tuning.h"
#include "prroi_pool/cpu/roi_groups.h"

namespace triops::prroi {

enum class CpuKernel { kSingleBin, kRows, kTransposed };
enum class CpuPass { kForward, kBackwardFeatures, kBackwardRois };

constexpr const char* get_name(CpuKernel kernel) {
  constexpr std::array kNames{"single_bin", "rows", "transposed"};
  return kNames[static_cast<int>(kernel)];
}

// Totals over the parts of the RoIs that lie on the map.
struct Coverage {
  double pixels = 0;
  int64_t rows = 0;
};

template <typename Table>
Coverage compute_coverage(const Shape& shape, const Table& table) {
  Coverage coverage;
  for (int64_t roi = 0; roi < shape.rois; ++roi) {
    coverage.pixels += static_cast<double>(table[roi].region.area());
    coverage.rows += table[roi].region.y.size();
  }
  return coverage;
}

// RoIs of one bin each on a small, contiguous map, as at UPerNet's 1 x 1 level.
inline bool use_single_bin_cpu_kernel(const Params& params, CpuPass pass) {
  constexpr int64_t kMaxPixels = 1 << 15;
  constexpr int64_t kMaxRoisPerImage = 4;
  // Forward ends each plane with a horizontal sum, which only a large plane amortizes.
  constexpr int64_t kMinPixels = 100;
  constexpr int64_t kMinPixelsForAllRois = 1024;
  constexpr int64_t kMaxChannelsForAnyRois = kChunk / 4;
  // In backward, the weights of several RoIs must stay in the cache, unless there are too few
  // channels to transpose.
  constexpr int64_t kMaxCachedPixels = 4096;
  const Shape& shape = params.shape;
  if (shape.bins() > 1 || params.channels_last || pass == CpuPass::kBackwardRois) return false;
  int64_t max_rois = kMaxRoisPerImage;
  if (pass == CpuPass::kForward && shape.channels <= kMaxChannelsForAnyRois) {
    max_rois = shape.rois;
  } else if (pass == CpuPass::kForward && shape.pixels() < kMinPixelsForAllRois) {
    max_rois = shape.pixels() >= kMinPixels ? kMaxRoisPerImage / 2 : 0;
  } else if (pass != CpuPass::kForward && shape.pixels() > kMaxCachedPixels &&
             shape.channels >= kLanes) {
    max_rois = 1;
  }
  return get_override_or(TuningParam::prroi_single_bin,
                         shape.rois <= max_rois * shape.batch_size && shape.pixels() <= kMaxPixels);
}

// Whether reading a RoI channel by channel takes less time than reading one mostly idle chunk.
inline bool has_few_channels(const Shape& shape, const Coverage& coverage, CpuPass pass) {
  // A RoI's pixels for each bin column, over the squared channel count.
  constexpr double kMinPixels = 5;
  constexpr double kMinPixelsForRoiGradient = 1.5;
  const double min_pixels = pass == CpuPass::kBackwardRois ? kMinPixelsForRoiGradient : kMinPixels;
  return shape.channels < kChunk / 2 &&
         coverage.pixels >= min_pixels * static_cast<double>(shape.rois * shape.pooled_width *
                                                             shape.channels * shape.channels);
}

// Transposing gains less the fewer RoIs share a pixel, and the more of a chunk's lanes are idle.
inline bool use_row_kernel(const Params& params, const Coverage& coverage, CpuPass pass) {
  // Transposed pixels for each bin, weighted by the idle lanes.
  constexpr double kMinPixelsChannelsLast = 8;
  constexpr double kMinPixelsToRead = 128;
  constexpr double kMinPixelsToWrite = 192;
  const Shape& shape = params.shape;
  if (shape.rois == 0 || shape.channels == 0) return false;
  const double pixels =
      min(coverage.pixels, static_cast<double>(shape.batch_size * shape.pixels()));
  const double padding =
      static_cast<double>(chunk_count(shape) * kChunk) / static_cast<double>(shape.channels);
  const double pixels_per_bin =
      pixels * padding * padding / static_cast<double>(shape.rois * shape.bins());
  const double min_contiguous =
      pass == CpuPass::kBackwardFeatures ? kMinPixelsToWrite : kMinPixelsToRead;
  const bool is_profitable =
      pixels_per_bin >= (params.channels_last ? kMinPixelsChannelsLast : min_contiguous) ||
      has_few_channels(shape, coverage, pass);
  return get_override_or(TuningParam::prroi_large_bin, is_profitable);
}

inline CpuKernel select_cpu_kernel(const Params& params, const Coverage& coverage, CpuPass pass) {
  if (use_single_bin_cpu_kernel(params, pass)) return CpuKernel::kSingleBin;
  return use_row_kernel(params, coverage, pass) ? CpuKernel::kRows : CpuKernel::kTransposed;
}

// The tasks of the row kernels.
struct LinePlan {
  int64_t planes;  // In an image. A plane's rows are contiguous.
  int64_t depth;   // Its values for each pixel,
  int64_t row;     // and for each row.
  int64_t bands;   // Tasks for each bin row when reading, and for each plane when writing.
  int64_t cost;    // Of a task.
};

inline LinePlan plan_lines(const Params& params, const Coverage& coverage, CpuPass pass) {
  constexpr int64_t kCachedValues = 65536;
  constexpr int64_t kMinRowsPerBand = 16;
  // Enough for many threads. With a fixed number, the results don't depend on the thread count.
  constexpr int64_t kTargetTasks = 128;
  constexpr int64_t kSetupCost = 64;
  const Shape& shape = params.shape;
  LinePlan plan{};
  plan.depth = params.pixel_stride();
  plan.planes = shape.channels / plan.depth;
  plan.row = shape.width * plan.depth;
  if (pass == CpuPass::kBackwardFeatures) {
    plan.bands = ceil_div<int64_t>(shape.height, max<int64_t>(kCachedValues / plan.row, 1));
    plan.cost = shape.height * plan.row;
  } else {
    const int64_t bin_rows = shape.rois * shape.pooled_height;
    plan.bands = max<int64_t>(
        min(coverage.rows / bin_rows / kMinRowsPerBand, kTargetTasks / plan.planes / bin_rows), 1);
    plan.cost = static_cast<int64_t>(coverage.pixels / static_cast<double>(bin_rows)) * plan.depth;
  }
  plan.bands = get_override_or(TuningParam::prroi_bands, plan.bands);
  plan.cost = plan.cost / plan.bands / 2 + kSetupCost;
  return plan;
}

// One of `bands` even parts of some rows.
TRIOPS_INLINE Range get_band_rows(Range rows, int64_t band, int64_t bands) {
  if (bands == 1) return rows;
  return {rows.begin + static_cast<int>(rows.size() * band / bands),
          rows.begin + static_cast<int>(rows.size() * (band + 1) / bands)};
}

}  // namespace triops::prroi
