// The launch plan of cubic_backward_slabs_kernel: pure functions of sizes and device limits.
#pragma once

#include <numeric>

#include "common/tuning.h"
#include "cubic_feature_sampling/cuda/tile_plan.h"

namespace triops::cubic {

constexpr int kSlabWarps = 2;
constexpr int kSlabPackBytes = 8;
constexpr int kResidentSlabs = 32;  // Of a multiprocessor, by its registers.
constexpr int kQueuedFaces = 2 * kWarpSize;
constexpr int kFacesBytes = 16 * kQueuedFaces;
constexpr int kMaxLineBytes = 10 * 1024;

// A cell is an origin from which a neighborhood overlaps the grid.
TRIOPS_INLINE int64_t get_cells_along(const Shape& shape, int axis) {
  return int64_t{shape.grid_size[axis]} + 2 * int64_t{shape.neighborhood_size} - 1;
}

TRIOPS_INLINE int64_t get_cell_count(const Shape& shape) {
  return get_cells_along(shape, 0) * get_cells_along(shape, 1) * get_cells_along(shape, 2);
}

// A warp's slab is a band of the lines of one plane.
struct SlabPlan {
  SortLayout sort_layout;  // Of the points, by cell.
  int runs;                // That a slab reads: one for each segment and step along x.
  int units;               // Packs of channels.
  int lines;
  int bands;
  int slabs;
  int cell_bits;  // That tell apart the cells whose faces meet a slab.
  int vertex_pitch;
  int unit_pitch;
  int warp_bytes;
  int heavy_bin_threshold;  // A slab with more points than this in its first 32 runs is heavy.
  int heavy_slab_warps;
  int heavy_slab_blocks;
};

inline int64_t line_bytes(const Params& params) {
  return params.shape.grid_size[2] * params.shape.channels *
         get_element_size(get_acc_dtype(params.dtype));
}

// Whose cells a warp can still tell apart.
inline int64_t max_slab_lines(const Shape& shape) {
  return (1 << kMatchedBits) / get_cells_along(shape, 2) - (2 * shape.neighborhood_size - 1);
}

// Channels that a lane takes, if the rows are aligned.
inline int widest_slab_pack(const Params& params) {
  return static_cast<int>(
      std::gcd(params.shape.channels, kSlabPackBytes / get_element_size(params.dtype)));
}

inline int plan_slab_lines(const Params& params, const DeviceLimits& limits) {
  const Shape& shape = params.shape;
  // Thin slabs share more faces with each other, but spread many points more evenly.
  const bool thin = shape.neighborhood_size == 1 && shape.rows() >= shape.vertices() / 2;
  const int64_t fitting = int64_t{thin ? 3 : 6} * 1024 / line_bytes(params);
  const int64_t even_lines = ceil_div(shape.batch_size * shape.grid_size[0] * shape.grid_size[1],
                                      kResidentSlabs * limits.multiprocessors);
  return static_cast<int>(clamp<int64_t>(min(even_lines, fitting), 1, max_slab_lines(shape)));
}

// A heavy slab has more than twice a warp's share of all faces, and enough to occupy a block.
inline int64_t plan_heavy_slab_threshold(const Shape& shape, int units,
                                         const DeviceLimits& limits) {
  const int64_t faces = shape.batch_size * shape.points * 2 * shape.neighborhood_size;
  const int64_t split_index = faces / kResidentSlabs / limits.multiprocessors;
  const int lower_bound =
      max(1024 / ceil_div(units * shape.neighborhood_size * shape.neighborhood_size, 2), 256);
  return get_override_or(TuningParam::cubic_heavy_threshold,
                         max<int64_t>(2 * split_index, lower_bound));
}

inline SlabPlan plan_slabs(const Params& params, int pack, const DeviceLimits& limits) {
  const Shape& shape = params.shape;
  const int* grid_size = shape.grid_size;
  const int side = 2 * shape.neighborhood_size;
  SlabPlan plan{plan_sort_layout(shape.points, static_cast<int>(get_cell_count(shape)))};
  plan.runs = plan.sort_layout.segments * side;
  plan.units = static_cast<int>(shape.channels) / pack;
  plan.bands = ceil_div(grid_size[1], plan_slab_lines(params, limits));
  plan.lines = ceil_div(grid_size[1], plan.bands);
  plan.slabs = checked_int32_cast(shape.batch_size * grid_size[0] * plan.bands);
  const int64_t cells = (plan.lines + side - 1) * get_cells_along(shape, 2);
  while (1 << plan.cell_bits < cells) ++plan.cell_bits;

  // The sums have the gradient's layout. Units that lie apart start in different banks.
  const int vertices = plan.lines * grid_size[2];
  plan.vertex_pitch = params.channels_last ? plan.units : 1;
  plan.unit_pitch = params.channels_last ? 1 : vertices | 1;
  const int sum_bytes = pack * get_element_size(get_acc_dtype(params.dtype));
  plan.warp_bytes = kFacesBytes + round_up(plan.units * (vertices | 1) * sum_bytes, kVectorBytes);

  // The runs also have points that miss the slab: about a bin of them.
  const int64_t heavy_bin_threshold = plan_heavy_slab_threshold(shape, plan.units, limits) *
                                      (cells + (1 << plan.sort_layout.bin_bits)) / cells;
  plan.heavy_bin_threshold = INT32_MAX;
  if (heavy_bin_threshold >= int64_t{shape.points} * side) return plan;
  plan.heavy_bin_threshold =
      static_cast<int>(heavy_bin_threshold * kWarpSize / max(plan.runs, kWarpSize));
  plan.heavy_slab_warps = min(limits.shared_per_block(2) / plan.warp_bytes, kMaxSplit);
  plan.heavy_slab_blocks =
      min(plan.slabs, kResidentSlabs / plan.heavy_slab_warps * limits.multiprocessors);
  return plan;
}

}  // namespace triops::cubic
