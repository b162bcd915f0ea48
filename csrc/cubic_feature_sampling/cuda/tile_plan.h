// The launch plans of the sort and of the tile kernels: pure functions of sizes and device limits.
//
// A cloud's rows are divided into segments, and each segment is sorted by the bin of its vertices.
// A warp then takes a tile of 32 vertices and a chunk of channels, and finds its rows in the tile's
// bin.
#pragma once

#include "common/fast_divmod.h"
#include "common/tuning.h"
#include "cubic_feature_sampling/params.h"

namespace triops::cubic {

constexpr int kSegmentBits = 11;
constexpr int kSegment = 1 << kSegmentBits;
constexpr int kTileBits = 5;
constexpr int kMaxSplit = 16;
constexpr int kMaxBins = 1024;
constexpr int kMatchedBits = 11;  // Of the values that a warp's lanes compare with each other.
constexpr int kMinLanesPerRow = 8;
constexpr int kMinWarps = 4;                 // Small blocks leave the multiprocessor sooner.
constexpr int kSampledSegments = kWarpSize;  // The first ones decide which bins are heavy.

struct SortLayout {
  int segments;
  int tiles;
  int bin_bits;  // A bin has 2^bin_bits vertices: one tile, except in a large grid.
  int bins;      // One more bin, after these, has the rows that have no vertex.

  // If so, a tile reads the words of the others in its bin too.
  bool shares_bins() const { return bin_bits > kTileBits; }

  // A segment has its sorted rows, and then where each bin starts, in 16 bits.
  TRIOPS_INLINE int segment_words() const {
    return kSegment + round_up(bins + 2, 2 * kWarpSize) / 2;
  }
  TRIOPS_INLINE int64_t cloud_words() const { return int64_t{segments} * segment_words(); }

  TRIOPS_INLINE const int32_t* get_segment_keys(const int32_t* sorted_keys, int cloud,
                                                int segment) const {
    return sorted_keys + (int64_t{cloud} * segments + segment) * segment_words();
  }
  TRIOPS_INLINE const uint16_t* get_bin_starts(const int32_t* sorted_keys, int cloud,
                                               int segment) const {
    return reinterpret_cast<const uint16_t*>(get_segment_keys(sorted_keys, cloud, segment) +
                                             kSegment);
  }
};

// For a cloud's items, each of which has one of `keys` keys.
inline SortLayout plan_sort_layout(int items, int keys) {
  const int max_bins = min(get_override_or(TuningParam::cubic_bins, kMaxBins), kMaxBins);
  const auto groups = [&](int bits) {
    return static_cast<int>(ceil_div<int64_t>(keys, 1 << bits));
  };
  int bin_bits = kTileBits;
  while (groups(bin_bits) > max_bins) ++bin_bits;
  return {.segments = static_cast<int>(ceil_div<int64_t>(items, kSegment)),
          .tiles = groups(kTileBits),
          .bin_bits = bin_bits,
          .bins = groups(bin_bits)};
}

inline SortLayout plan_sort_layout(const Shape& shape) {
  return plan_sort_layout(shape.rows(), shape.vertices());
}

// Whether the rows can be moved in accesses of this many bytes.
inline bool has_aligned_rows(const Params& params, const void* rows, int bytes) {
  const RowStrides& strides = params.strides;
  const int64_t lengths = params.shape.channels | strides.cloud | strides.point | strides.neighbor;
  return strides.channel == 1 && reinterpret_cast<uintptr_t>(rows) % bytes == 0 &&
         lengths * get_element_size(params.dtype) % bytes == 0;
}

// Channels that a lane takes in backward. Two halve the instructions, and double the runs that DRAM
// sees.
inline int plan_pack(const Params& params, const void* rows) {
  const int element = get_element_size(params.dtype);
  const bool is_supported = element <= 4 && has_aligned_rows(params, rows, 2 * element);
  // With half as many lanes, a warp takes two rows at once, which is faster where tiles have very
  // many.
  const Shape& shape = params.shape;
  constexpr int kMinRowsPerVertex = 32;
  const bool long_tiles = element == 4 && shape.rows() / kMinRowsPerVertex >= shape.vertices();
  const bool is_profitable = shape.channels > (long_tiles ? kWarpSize / 2 : kWarpSize);
  return is_supported ? get_override_or(TuningParam::cubic_pack, is_profitable ? 2 : 1) : 1;
}

// Lanes that take one row in backward. Several lane groups cost each tile one more sum, and save a
// channels-last one most of its stores.
inline int plan_lanes_per_row(const Params& params, int pack) {
  const Shape& shape = params.shape;
  int group_size = kWarpSize;
  if (shape.rows() < shape.vertices() / 4 && !params.channels_last) return group_size;
  while (group_size > kMinLanesPerRow && group_size / 2 * int64_t{pack} >= shape.channels)
    group_size /= 2;
  return group_size;
}

// Warps that divide the rows of one tile.
inline int plan_split(const Shape& shape, int chunk_channels, int max_split,
                      const DeviceLimits& limits) {
  constexpr int64_t kMinRowsPerWarp = 4;
  constexpr int64_t kRowsPerWarp = 64;
  constexpr int64_t kRowsPerWideWarp = 48;
  constexpr int64_t kResidentWarpsPerSm = 24;
  constexpr int64_t kMaxWarpsPerSm = 64;
  const int64_t tiles = max(plan_sort_layout(shape).tiles, 1);
  const int64_t tasks = shape.batch_size * tiles * ceil_div(shape.channels, chunk_channels);
  // Surfaces fill few tiles, so those have several times the mean number of rows.
  const int64_t default_rows = shape.channels > kWarpSize ? kRowsPerWideWarp : kRowsPerWarp;
  const int64_t multiprocessors = limits.multiprocessors;
  int split_count = 1;
  for (; 2 * split_count <= max_split && tasks * split_count <= kMaxWarpsPerSm * multiprocessors;
       split_count *= 2) {
    const bool has_idle_warps =
        (split_count < 4 ? tasks : 3 * tasks * split_count) < kResidentWarpsPerSm * multiprocessors;
    if (split_count * (has_idle_warps ? kMinRowsPerWarp : default_rows) * tiles >= shape.rows())
      break;
  }
  split_count = get_override_or(TuningParam::cubic_split, split_count);
  while (split_count > max_split) split_count /= 2;
  return split_count;
}

// A task is a tile and a chunk of channels. In forward, each segment's rows without a vertex count
// as a tile after the grid's.
struct TilePlan {
  SortLayout sort_layout;
  int chunk_channels;
  FastDivmod chunks;
  int split_count;
  FastDivmod heavy_bin_threshold;  // A bin with more rows is left to the heavy blocks.
  FastDivmod bin_tasks;            // A bin's tiles times the chunks.

  // Of one cloud.
  int tasks;
  int outside_tasks;
  FastDivmod heavy_blocks_per_cloud;
  FastDivmod blocks;

  int heavy_block_count;
  int64_t all_blocks;
  int warps;
  int shared_bytes;
};

inline TilePlan plan_tiles(const Shape& shape, bool forward, int chunk_channels, int warp_bytes,
                           const DeviceLimits& limits) {
  const SortLayout sort_layout = plan_sort_layout(shape);
  const int64_t chunks = ceil_div(shape.channels, chunk_channels);
  const int max_split = min(limits.shared_per_block(1) / warp_bytes, kMaxSplit);
  const int split_count = plan_split(shape, chunk_channels, max_split, limits);
  TilePlan plan{.sort_layout = sort_layout,
                .chunk_channels = chunk_channels,
                .chunks = FastDivmod(chunks),
                .split_count = split_count};
  plan.warps = max(split_count, kMinWarps);
  plan.shared_bytes = plan.warps * warp_bytes;
  plan.tasks = checked_int32_cast(sort_layout.tiles * chunks * split_count) / split_count;
  plan.outside_tasks =
      checked_int32_cast(plan.tasks + (forward ? sort_layout.segments : 0) * chunks) - plan.tasks;
  plan.blocks =
      FastDivmod(max<int64_t>(ceil_div(int64_t{plan.tasks} * split_count, plan.warps), 1));

  const int sampled = min(shape.rows(), kSampledSegments * kSegment);
  const int long_run = 8 * kWarpSize * split_count + 4 * (sampled / max(sort_layout.bins, 1));
  const int heavy_bin_threshold = split_count < plan.warps ? long_run : INT32_MAX;
  const int64_t searches =
      heavy_bin_threshold < sampled ? ceil_div(sampled, heavy_bin_threshold * kMinWarps) : 0;
  plan.heavy_bin_threshold = FastDivmod(heavy_bin_threshold);
  plan.bin_tasks = FastDivmod(checked_int32_cast(chunks << (sort_layout.bin_bits - kTileBits)));
  const int heavy_blocks_per_cloud =
      checked_int32_cast(plan.outside_tasks + searches * plan.bin_tasks.value());
  plan.heavy_blocks_per_cloud = FastDivmod(max(heavy_blocks_per_cloud, 1));
  plan.heavy_block_count = checked_int32_cast(shape.batch_size * heavy_blocks_per_cloud);
  plan.all_blocks = plan.heavy_block_count + shape.batch_size * plan.blocks.value();
  return plan;
}

}  // namespace triops::cubic
