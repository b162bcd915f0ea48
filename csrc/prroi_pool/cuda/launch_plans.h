// The launch plans of the CUDA kernels: pure functions of sizes and device limits.
#pragma once

#include "common/tuning.h"
#include "prroi_pool/math.h"

namespace triops::prroi {

// The length of a channel vector.
constexpr int kChannelsPerThread = 8;
constexpr int kMaxThreads = 256;
constexpr int kMinLanesPerBin = 8;  // In the direct kernel.

constexpr int kMaxListed = 512;  // RoIs in a block's list.
constexpr int kStaticBytes = 4 * kMaxListed + 512;

TRIOPS_INLINE int y_weight_count(const Shape& shape) {
  return weight_index(shape.pooled_height, shape.height);
}
TRIOPS_INLINE int x_weight_count(const Shape& shape) {
  return weight_index(shape.pooled_width, shape.width);
}

// Of one RoI's ranges and weights.
inline int64_t table_bytes(const Shape& shape, Dtype dtype, int planes) {
  const int64_t ranges = int64_t{shape.pooled_height} + shape.pooled_width;
  const int64_t weights = planes * (int64_t{y_weight_count(shape)} + x_weight_count(shape));
  return round_up(
      ranges * int64_t{sizeof(Range)} + weights * get_element_size(get_acc_dtype(dtype)),
      kVectorBytes);
}

// The forward pass and the box gradient of a few large bins. A task is one bin of a chunk of
// channels.
struct LargeBinPlan {
  int channel_lanes;  // The channels in a chunk.
  int64_t chunks;
  int64_t tasks;
  int64_t tiles;           // Of a bin, if its box is the whole map.
  int64_t warps_per_task;  // Warps that share a task.
  int threads;
  int64_t parts;  // Blocks that share a task, or for the box gradient a RoI.
  int64_t blocks;
};

// The occupancy that the registers allow.
constexpr int get_large_bin_blocks_per_sm(int element, bool is_roi_gradient) {
  return (element == 8 ? 2 : 3) - (is_roi_gradient ? 1 : 0);
}

// The fields of a LargeBinPlan up to `tiles`.
inline LargeBinPlan divide_large_bins(const Params& params) {
  const Shape& shape = params.shape;
  LargeBinPlan plan{};
  plan.channel_lanes = 1;
  while (params.channels_last && plan.channel_lanes < min<int64_t>(shape.channels, kWarpSize))
    plan.channel_lanes *= 2;
  plan.chunks = ceil_div(shape.channels, plan.channel_lanes);
  plan.tasks = shape.rois * plan.chunks * shape.bins();
  plan.tiles = ceil_div<int64_t>(shape.height / shape.pooled_height, kWarpSize) *
               ceil_div(int64_t{shape.width / shape.pooled_width} * plan.channel_lanes, kWarpSize);
  return plan;
}

inline LargeBinPlan plan_large_bins(const Params& params, bool is_roi_gradient,
                                    const DeviceLimits& limits) {
  constexpr int64_t kWarps = kMaxThreads / kWarpSize;
  constexpr int64_t kMaxTilesPerWarp = 8;
  constexpr int64_t kMaxTilesForOneBlock = 4 * kWarps;
  const Shape& shape = params.shape;
  LargeBinPlan plan = divide_large_bins(params);
  const int64_t tasks = plan.tasks;
  const int64_t tiles = plan.tiles;
  const int64_t resident =
      get_large_bin_blocks_per_sm(get_element_size(params.dtype), is_roi_gradient) *
      int64_t{limits.multiprocessors};

  // Warps fill the GPU, and long tasks get several anyway, so that all end together.
  int64_t warps_per_task =
      clamp(resident * kWarps / tasks, min(tiles / kMaxTilesPerWarp, kWarps), tiles);
  // Forward avoids the grid barrier where it can, which takes as long as three tiles.
  if (!is_roi_gradient && (tiles <= kMaxTilesForOneBlock || tasks >= limits.multiprocessors))
    warps_per_task = min(warps_per_task, kWarps);
  warps_per_task =
      max<int64_t>(get_override_or(TuningParam::prroi_warps_per_task, warps_per_task), 1);
  const int64_t owners = is_roi_gradient ? shape.rois : tasks;
  const int64_t warps = tasks / owners * warps_per_task;
  plan.threads = static_cast<int>(min(warps, kWarps)) * kWarpSize;
  plan.parts = max<int64_t>(min(ceil_div(warps, kWarps), resident / owners), 1);
  plan.warps_per_task = is_roi_gradient ? warps_per_task : plan.parts * plan.threads / kWarpSize;
  plan.blocks = owners * plan.parts;
  return plan;
}

// The forward pass, and the box gradient. A block takes a part of one RoI: a
// chunk of its channels, and a band of its bin rows.
struct SeparablePlan {
  int threads;
  int vectors_per_chunk;
  int band_rows;
  int bands;
  int64_t parts;
  int64_t blocks;
  int cells;  // The buffer between the two passes. A cell is one column of a bin row of a channel
              // vector.
  int64_t buffer_offset;
  int64_t scratch_bytes;
  // For sizes that are too large for shared memory or for 32-bit offsets. The scratch space is
  // then in global memory.
  bool use_global_workspace;
};

inline SeparablePlan plan_separable_kernel(const Shape& shape, Dtype dtype, bool is_roi_gradient,
                                           const DeviceLimits& limits) {
  constexpr int kMediumBlock = 128;
  constexpr int kSmallBlock = 64;
  constexpr int64_t kMaxVectors = 8;
  constexpr int kMinBinsForShortChunks = 16;
  constexpr int64_t kMinPixelsPerBand = 2048;
  constexpr int64_t kMaxBufferLines = 512;
  const int planes = is_roi_gradient ? kWeightAndDerivatives : 1;
  const int64_t multiprocessors = limits.multiprocessors;
  SeparablePlan plan{};
  // Each warp repeats the setup, so with many blocks, few channels get few warps.
  int threads = is_roi_gradient ? kMaxThreads : kMediumBlock;
  if (shape.channels <= kMediumBlock && shape.rois >= 3 * multiprocessors) threads = kMediumBlock;
  if (shape.channels <= kWarpSize && shape.rois >= 8 * multiprocessors) threads = kSmallBlock;
  plan.threads = get_override_or(TuningParam::prroi_threads, threads);
  plan.buffer_offset = table_bytes(shape, dtype, planes);
  const int acc = get_element_size(get_acc_dtype(dtype));
  const int default_cells = max((is_roi_gradient ? 2 : 4) * plan.threads * 4 / acc, shape.width);
  const auto scratch_bytes = [&](int64_t cells) {
    return plan.buffer_offset + cells * planes * acc * kChannelsPerThread;
  };

  // The RoIs' gradient is a cooperative launch, so all blocks must be resident at once.
  const int blocks_per_sm =
      scratch_bytes(default_cells) + kStaticBytes <= limits.shared_per_block(2) ? 2 : 1;
  const int64_t target_parts = is_roi_gradient
                                   ? max<int64_t>(blocks_per_sm * multiprocessors / shape.rois, 1)
                                   : ceil_div(4 * multiprocessors, shape.rois);
  const int64_t vector_count = max<int64_t>(ceil_div(shape.channels, kChannelsPerThread), 1);
  int64_t vectors_per_chunk = ceil_div(vector_count, target_parts);
  if (!is_roi_gradient) {
    vectors_per_chunk =
        get_override_or(
            TuningParam::prroi_channels,
            min<int64_t>(vectors_per_chunk,
                         shape.bins() < kMinBinsForShortChunks ? 2 * kMaxVectors : kMaxVectors) *
                kChannelsPerThread) /
        kChannelsPerThread;
  }
  plan.vectors_per_chunk = static_cast<int>(vectors_per_chunk);
  const int64_t chunks = ceil_div(vector_count, vectors_per_chunk);
  // Each band computes all of the RoI's weights, which only a large map amortizes.
  const int64_t max_bands =
      get_override_or(TuningParam::prroi_bands, shape.pixels() / kMinPixelsPerBand);
  const auto bands = clamp<int64_t>(min(target_parts / chunks, max_bands), 1, shape.pooled_height);
  plan.band_rows = ceil_div(shape.pooled_height, bands);
  plan.bands = ceil_div(shape.pooled_height, plan.band_rows);
  plan.parts = chunks * plan.bands;
  plan.blocks = shape.rois * plan.parts;
  const int64_t useful_cells =
      min<int64_t>(vectors_per_chunk * plan.band_rows, kMaxBufferLines) * shape.width;
  plan.cells = static_cast<int>(min<int64_t>(useful_cells, default_cells));
  plan.scratch_bytes = scratch_bytes(plan.cells);
  plan.use_global_workspace = shape.batch_size * shape.channels * shape.pixels() > INT32_MAX ||
                              plan.scratch_bytes > limits.shared_per_block(1) - kStaticBytes ||
                              get_override_or(TuningParam::prroi_global_workspace, false);
  if (plan.use_global_workspace) plan.blocks = min(plan.blocks, 4 * multiprocessors);
  return plan;
}

// The feature gradient. A warp keeps a tile of kTileSide rows in registers. A block is a strip of
// `tiles` tiles, with `split_count` warps dividing the RoIs of each.
constexpr int kTileSide = 8;

struct TileShape {
  int channels;
  int width;
  int pitch;  // Of a channel in shared memory. It and `values` are padded against bank conflicts.
  int values;
};

constexpr TileShape kChannelTile{kWarpSize, kTileSide, 65, kWarpSize * 65 + kTileSide};
constexpr TileShape kColumnTile{4, kWarpSize, 264, 4 * 264};

struct ScatterPlan {
  int tiles;
  int split_count;
  int strips_across;
  int strips_down;
  int chunks;
  int64_t blocks;
  int shared_bytes;
};

inline ScatterPlan plan_scatter(const Shape& shape, Dtype dtype, TileShape tile,
                                const DeviceLimits& limits) {
  constexpr int64_t kMinWarpsPerSm = 9;
  constexpr int64_t kMinRoisPerImageToSplit = 4;
  constexpr int kNarrowStripTiles = 4;
  const int tile_bytes = tile.values * get_element_size(get_acc_dtype(dtype));
  const int max_warps =
      min(kMaxThreads / kWarpSize, (limits.shared_per_block(1) - kStaticBytes) / tile_bytes);
  const int tiles_across = ceil_div(shape.width, tile.width);

  ScatterPlan plan{};
  plan.strips_down = ceil_div(shape.height, kTileSide);
  plan.chunks = static_cast<int>(ceil_div(shape.channels, tile.channels));
  const int64_t strips = shape.batch_size * plan.chunks * plan.strips_down;
  int split_count = 1;
  while (2 * split_count <= max_warps &&
         strips * tiles_across * split_count < kMinWarpsPerSm * limits.multiprocessors &&
         kMinRoisPerImageToSplit * split_count * shape.batch_size <= shape.rois) {
    split_count *= 2;
  }
  plan.split_count = min(get_override_or(TuningParam::prroi_split, split_count), max_warps);
  // The warps of a strip wait for its slowest, so wide maps get narrow strips.
  const int default_tiles = tiles_across > max_warps ? kNarrowStripTiles : max_warps;
  const int tiles_per_strip =
      get_override_or(TuningParam::prroi_tiles, plan.split_count > 1 ? 1 : default_tiles);
  plan.strips_across = ceil_div(tiles_across, min(tiles_per_strip, max_warps / plan.split_count));
  plan.tiles = ceil_div(tiles_across, plan.strips_across);
  plan.blocks = strips * plan.strips_across;
  plan.shared_bytes = plan.tiles * plan.split_count * tile_bytes;
  return plan;
}

}  // namespace triops::prroi
