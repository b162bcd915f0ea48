// The forward pass, row by row.
//
// Grid: the first `sort.blocks` blocks sort the rows for backward, overlapped with the others. Each
//   of those takes `rows_per_block` rows of one cloud.
// Block: it computes its rows' vertices, and then each thread copies units of kUnit elements.
// Shared memory: static; the rows' vertices, or sort_items' buffers.
// Synchronization: one block barrier.
// Preconditions: a point's rows are dense. With kUnit > 1 the rows, and a channels-last grid, are
//   aligned to kUnit elements.
#pragma once

#include "common/cuda/thread_index.cuh"
#include "common/cuda/vector_io.cuh"
#include "common/fast_divmod.h"
#include "cubic_feature_sampling/cuda/sort.cuh"

namespace triops::cubic {

constexpr int kRowKernelThreads = kSortThreads;
constexpr int kMaxRows =
    8 * kRowKernelThreads;  // Of a block. Eight divides any number of neighbors.

template <typename Word, int kUnit>
__global__ void __launch_bounds__(kRowKernelThreads, 4)
    cubic_forward_rows_kernel(const TRIOPS_GRID_CONSTANT Locator locator,
                              const TRIOPS_GRID_CONSTANT SortArgs sort, const int rows_per_block,
                              const FastDivmod blocks_per_cloud, const FastDivmod units_per_row,
                              const Word nan, const Word* __restrict__ grid,
                              Word* __restrict__ rows, int32_t* __restrict__ indexes) {
  const int block = static_cast<int>(blockIdx.x) - sort.blocks;
  if (block < 0) return sort_segment(locator, sort, static_cast<int>(blockIdx.x));
  using Unit = AlignedArray<Word, kUnit>;
  __shared__ int vertices[kMaxRows];
  const Params& params = locator.params();
  const int cloud = blocks_per_cloud.quotient(block);
  const int first = blocks_per_cloud.remainder(block) * rows_per_block;
  const int count = min(rows_per_block, params.shape.rows() - first);
  const auto locate = [&](auto each) {
    const int row = thread_index() * each;
    if (row >= count) return;
    int found[each];
    locator.vertices<each>(cloud, first + row, found);
#pragma unroll
    for (int i = 0; i < each; ++i) {
      vertices[row + i] = found[i];
      if (indexes != nullptr)
        indexes[int64_t{cloud} * params.shape.rows() + first + row + i] = max(found[i], kOutside);
    }
  };
  rows_per_block > kRowKernelThreads
      ? locate(std::integral_constant<int, kMaxRows / kRowKernelThreads>{})
      : locate(std::integral_constant<int, 1>{});
  __syncthreads();

  constexpr int kLoadsInFlight = kUnit > 1 ? 4 : 8;
  const int channels = static_cast<int>(params.shape.channels);
  const int items = channels == 0 ? 0 : count * units_per_row.value();
  const int channel_stride = params.channels_last ? 1 : params.shape.vertices();
  const int vertex_stride = params.channels_last ? channels : 1;
  grid += params.grid_offset(cloud, 0, 0);
  rows += cloud * params.strides.cloud + int64_t{first} * channels;
  const int64_t gap = params.strides.point - int64_t{params.shape.neighbors()} * channels;
  for (int base = thread_index(); base < items; base += kLoadsInFlight * kRowKernelThreads) {
    Unit units[kLoadsInFlight];
#pragma unroll
    for (int lookahead = 0; lookahead < kLoadsInFlight; ++lookahead) {
      const int item = base + lookahead * kRowKernelThreads;
      if (item >= items) break;
      const int vertex = vertices[units_per_row.quotient(item)];
      const Word* source = grid + int64_t{vertex} * vertex_stride +
                           int64_t{units_per_row.remainder(item) * kUnit} * channel_stride;
      if constexpr (sizeof(Unit) == kVectorBytes) {
        if (vertex >= 0 && params.channels_last) {
          units[lookahead] = bit_cast<Unit>(load_vector<Word>(source));
          continue;
        }
      }
#pragma unroll
      for (int i = 0; i < kUnit; ++i, source += channel_stride) {
        units[lookahead].values[i] = vertex >= 0 ? *source : (vertex == kOutside ? Word{0} : nan);
      }
    }
#pragma unroll
    for (int lookahead = 0; lookahead < kLoadsInFlight; ++lookahead) {
      const int item = base + lookahead * kRowKernelThreads;
      if (item >= items) break;
      Word* result = rows + item * kUnit;
      if (gap != 0) result += locator.get_point_index(first + units_per_row.quotient(item)) * gap;
      using Access = std::conditional_t<sizeof(Unit) == kVectorBytes, uint4, Bits<Unit>>;
      __stcs(reinterpret_cast<Access*>(result), bit_cast<Access>(units[lookahead]));
    }
  }
}

}  // namespace triops::cubic
