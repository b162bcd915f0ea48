// Selects the CUDA kernels: pure functions of sizes. The thresholds here and in the launch plans
// were measured on an H100, and those of the slab kernel on an H200.
#pragma once

#include <array>

#include "common/tuning.h"
#include "cubic_feature_sampling/cuda/slab_plan.h"
#include "cubic_feature_sampling/cuda/tile_plan.h"

namespace triops::cubic {

// kTransposedRows is the row kernel on a channels-last copy of the grid.
enum class ForwardKernel { kRows, kTransposedRows, kTiles };
enum class BackwardKernel { kTiles, kSlabs };

constexpr const char* get_name(ForwardKernel kernel) {
  constexpr std::array kNames{"forward_rows", "forward_transposed_rows", "forward_tiles"};
  return kNames[static_cast<int>(kernel)];
}

constexpr const char* get_name(BackwardKernel kernel) {
  constexpr std::array kNames{"backward_tiles", "backward_slabs"};
  return kNames[static_cast<int>(kernel)];
}

// Where each vertex is read several times, a channels-last copy of the grid costs less than it
// saves, because the rows can then be written in order: GRNet's 128 x 8^3 grid.
inline bool use_transposed_copy(const Params& params) {
  constexpr int64_t kMinChannels = 4;
  constexpr int64_t kMaxChannelsSlowByTile = 16;
  constexpr int64_t kMaxElementsInL2 = 1 << 22;
  constexpr int64_t kMinOutputElements = 1 << 21;
  // Rows for each vertex: against the row kernel, and against the tile kernel at its best.
  const int64_t min_reads_against_rows = params.dtype == Dtype::kFloat64 ? 3 : 1;
  constexpr int64_t kMinReadsAgainstTiles = 8;
  const Shape& shape = params.shape;
  const int64_t planes = shape.batch_size * shape.channels;
  const bool is_slow_by_tile =
      shape.channels % 8 != 0 || plan_sort_layout(shape).shares_bins() ||
      (params.dtype != Dtype::kFloat64 && shape.channels <= kMaxChannelsSlowByTile &&
       shape.neighborhood_size == 1);
  const bool stays_in_l2 = planes * shape.vertices() <= kMaxElementsInL2;
  const int64_t min_reads =
      is_slow_by_tile || stays_in_l2 ? min_reads_against_rows : kMinReadsAgainstTiles;
  const bool is_profitable = shape.channels >= kMinChannels &&
                             shape.rows() >= min_reads * shape.vertices() &&
                             planes * shape.rows() >= kMinOutputElements;
  return shape.vertices() > 0 && get_override_or(TuningParam::cubic_transposed, is_profitable);
}

// Reading a contiguous grid row by row uses a few bytes of each sector. Tiles are faster where
// there are enough rows to amortize the sort and to use what the tiles load: GRNet's 64 x 16^3
// grid.
inline bool use_forward_tiles(const Params& params) {
  constexpr int64_t kMinOutputElements = 1 << 22;
  const Shape& shape = params.shape;
  const int element = get_element_size(params.dtype);
  const int min_channels = element == 2 ? 24 : 16;
  const int max_vertices_per_row = element == 8 ? 2 : 8;
  // A wider neighborhood uses more of each sector by itself.
  const int rows_per_sector = shape.neighborhood_size > 1 ? 3 : 1;
  const bool is_profitable =
      shape.channels >= min_channels &&
      shape.rows() / rows_per_sector >= shape.vertices() / max_vertices_per_row &&
      !use_transposed_copy(params) &&
      shape.batch_size * shape.rows() * shape.channels >= kMinOutputElements;
  return get_override_or(TuningParam::cubic_tiled, is_profitable);
}

// For large grids of few channels. Slabs cost less for each vertex than tiles, but more
// for each unit of a row, and an extra launch.
inline bool use_slab_kernel(const Params& params) {
  constexpr int64_t kMaxCells = 1 << 29;  // A sorted word must distinguish adjacent bins' cells.
  constexpr int64_t kMaxChannels = 16;
  constexpr int64_t kMinVertices = 1 << 17;  // Over the batch.
  constexpr int64_t kManyVertices = 1 << 20;
  constexpr int64_t kVerticesPerUnitOfLoad = 1 << 13;
  constexpr int64_t kMaxUnitsPerVertex = 128;
  const Shape& shape = params.shape;
  const bool is_supported = params.indexes == nullptr && shape.channels <= kWarpSize &&
                            max_slab_lines(shape) > 0 && line_bytes(params) <= kMaxLineBytes &&
                            get_cell_count(shape) <= kMaxCells;
  if (!is_supported) return false;
  const int64_t units = shape.channels / widest_slab_pack(params);
  const int64_t vertices = shape.batch_size * shape.vertices();
  const int64_t max_per_vertex =
      min(vertices / kVerticesPerUnitOfLoad, kMaxUnitsPerVertex) / shape.neighborhood_size;
  // Tiles are at their best where they are few, most have rows, and each has its own bin.
  const bool suits_tiles = vertices < kManyVertices && shape.rows() >= shape.vertices() / 2 &&
                           !plan_sort_layout(shape).shares_bins();
  const int64_t max_units = suits_tiles ? 4 : 9;
  const bool is_profitable = shape.channels <= kMaxChannels && units <= max_units &&
                             vertices >= kMinVertices &&
                             shape.rows() * units <= max_per_vertex * shape.vertices();
  return get_override_or(TuningParam::cubic_slabs, is_profitable);
}

inline ForwardKernel select_forward_kernel(const Params& params) {
  if (params.channels_last || params.shape.channels == 0) return ForwardKernel::kRows;
  if (use_forward_tiles(params)) return ForwardKernel::kTiles;
  return use_transposed_copy(params) ? ForwardKernel::kTransposedRows : ForwardKernel::kRows;
}

inline BackwardKernel select_backward_kernel(const Params& params) {
  return use_slab_kernel(params) ? BackwardKernel::kSlabs : BackwardKernel::kTiles;
}

}  // namespace triops::cubic
