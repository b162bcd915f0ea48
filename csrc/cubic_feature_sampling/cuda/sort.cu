// The sorts as separate launches: of rows by vertex, and of points by cell.
//
// Grid: one block for each cloud and segment of kSegment items.
// Block: as in sort_items, with kSortedByThread items per thread.
// Shared memory: static; the warps' counts for each bin, and the sorted segment.
// Synchronization: block barriers between counting, scanning and writing.
// Preconditions: sorted_keys has cloud_words() words for each cloud.
#include "common/cuda/launch.cuh"
#include "common/cuda/thread_index.cuh"
#include "cubic_feature_sampling/cuda/slab_plan.h"
#include "cubic_feature_sampling/cuda/sort.cuh"

namespace triops::cubic {
namespace {

__global__ void __launch_bounds__(kSortThreads)
    cubic_sort_rows_kernel(const TRIOPS_GRID_CONSTANT Locator locator,
                           const TRIOPS_GRID_CONSTANT SortArgs sort) {
  sort_segment(locator, sort, static_cast<int>(blockIdx.x));
}

__global__ void __launch_bounds__(kSortThreads, 4)
    cubic_sort_points_kernel(const TRIOPS_GRID_CONSTANT Locator locator,
                             const TRIOPS_GRID_CONSTANT SortArgs sort, int* counter) {
  if (blockIdx.x == 0 && thread_index() == 0) *counter = 0;
  const Shape& shape = locator.params().shape;
  const auto find_cells = [&](int cloud, int first, int* cells) {
    Corner corners[kSortedByThread];
    locator.corners<kSortedByThread>(cloud, first, kSortThreads, corners);
#pragma unroll
    for (int i = 0; i < kSortedByThread; ++i) {
      bool meets_grid = corners[i].defined && first + i * kSortThreads < shape.points;
      uint32_t cell = 0;
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        const uint32_t along = corners[i].along[axis] + 2 * shape.neighborhood_size - 1;
        const auto count = static_cast<uint32_t>(get_cells_along(shape, axis));
        meets_grid &= along < count;
        cell = cell * count + along;
      }
      cells[i] = meets_grid ? static_cast<int>(cell) : kOutside;
    }
  };
  sort_items<kSortThreads>(sort, static_cast<int>(blockIdx.x), shape.points, find_cells);
}

}  // namespace

void sort_rows(const Locator& locator, const SortArgs& sort, Context& context) {
  launch<cubic_sort_rows_kernel>(context, {sort.blocks, kSortThreads}, locator, sort);
}

void sort_points(const Locator& locator, const SortArgs& sort, int* counter, Context& context) {
  launch<cubic_sort_points_kernel>(context, {sort.blocks, kSortThreads}, locator, sort, counter);
}

}  // namespace triops::cubic
