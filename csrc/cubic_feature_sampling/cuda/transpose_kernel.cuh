// Makes a channels-last copy of the grids, for cubic_forward_rows_kernel to read.
//
// Grid: the first `sort.blocks` blocks sort the rows for backward. Each of the others takes
//   kTransposedChannels channels of kCopied / kTransposedChannels vertices.
// Block: threads load along the vertices and store along the channels.
// Shared memory: the tile, padded against bank conflicts.
// Synchronization: one block barrier.
// Preconditions: the grid is contiguous.
#pragma once

#include "common/cuda/thread_index.cuh"
#include "common/cuda/vector_io.cuh"
#include "common/fast_divmod.h"
#include "cubic_feature_sampling/cuda/sort.cuh"

namespace triops::cubic {

// The values that a block transposes.
constexpr int kCopied = 16 * kSortThreads;
constexpr int kTransposedChannels = kWarpSize;

template <typename Word>
__global__ void __launch_bounds__(kSortThreads, 4)
    cubic_transpose_kernel(const TRIOPS_GRID_CONSTANT Locator locator,
                           const TRIOPS_GRID_CONSTANT SortArgs sort, const FastDivmod chunks,
                           const FastDivmod tiles, const Word* __restrict__ grid,
                           Word* __restrict__ copy) {
  const int block = static_cast<int>(blockIdx.x) - sort.blocks;
  if (block < 0) return sort_segment(locator, sort, static_cast<int>(blockIdx.x));
  constexpr int kChannels = kTransposedChannels;
  constexpr int kVertices = kCopied / kChannels;
  auto* tile = get_dynamic_smem<Word[kVertices + 1]>();
  const Params& params = locator.params();
  const Shape& shape = params.shape;
  // In reverse order of the clouds, so that the row kernel starts with what L2 saw last.
  const int64_t cloud = shape.batch_size - 1 - tiles.quotient(chunks.quotient(block));
  const int first_vertex = tiles.remainder(chunks.quotient(block)) * kVertices;
  const int first_channel = chunks.remainder(block) * kChannels;
  const int channels = static_cast<int>(shape.channels) - first_channel;
  const int vertices = shape.vertices() - first_vertex;

  constexpr int kAcross = min(kVertices, kSortThreads);
  constexpr int kDown = kSortThreads / kAcross;
  int vertex = thread_index() % kAcross;
  int channel = thread_index() / kAcross;
  const Word* source =
      grid + params.grid_offset(cloud, first_channel + channel, first_vertex + vertex);
  Word words[kChannels / kDown][kVertices / kAcross] = {};
#pragma unroll
  for (int i = 0; i < kChannels; i += kDown, source += kDown * int64_t{shape.vertices()}) {
#pragma unroll
    for (int j = 0; j < kVertices; j += kAcross) {
      if (vertex + j < vertices && channel + i < channels)
        words[i / kDown][j / kAcross] = load_streaming(source + j);
    }
  }
#pragma unroll
  for (int i = 0; i < kChannels; i += kDown) {
#pragma unroll
    for (int j = 0; j < kVertices; j += kAcross)
      tile[channel + i][vertex + j] = words[i / kDown][j / kAcross];
  }
  __syncthreads();

  constexpr int kStep = kSortThreads / kChannels;
  vertex = thread_index() / kChannels;
  channel = thread_index() % kChannels;
  Word* result = copy + (cloud * shape.vertices() + first_vertex + vertex) * shape.channels +
                 first_channel + channel;
#pragma unroll
  for (int j = 0; j < kVertices; j += kStep, result += kStep * shape.channels) {
    if (channel < channels && vertex + j < vertices) *result = tile[channel][vertex + j];
  }
}

}  // namespace triops::cubic
