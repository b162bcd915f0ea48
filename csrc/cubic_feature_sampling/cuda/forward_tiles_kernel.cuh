// The forward pass for a contiguous grid, tile by tile.
//
// Grid: `heavy_block_count` blocks for the heavy bins and the rows without a vertex, and then
//   `split_count` warps for each cloud, tile of 32 vertices and chunk of channels.
// Block: a warp transposes its tile into shared memory, if any row needs it, and copies out those
//   rows.
// Shared memory: one StagedTile for each warp.
// Synchronization: warp barriers only.
// Preconditions: the rows are sorted by sort_rows(), and a point's rows are dense.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/thread_index.cuh"
#include "common/cuda/vector_io.cuh"
#include "common/tuning.h"
#include "cubic_feature_sampling/cuda/tile_scheduler.cuh"

namespace triops::cubic {

// A warp's tile in shared memory, with its channels last: kUnits vectors of them.
template <typename Word, int kUnits>
struct StagedTile {
  static constexpr int kSize = Vec128<Word>::kSize;

  RowBatch batch;
  Vec128<Word> units[kTile][kUnits + 1];  // Padded against bank conflicts.

  TRIOPS_DEVICE void fill_outside(Word nan) {
    for (int channel = lane_index(); channel < kUnits * kSize; channel += kWarpSize) {
      units[0][channel / kSize].values[channel % kSize] = 0;
      units[1][channel / kSize].values[channel % kSize] = nan;
    }
  }

  TRIOPS_DEVICE void load(const Params& params, const TileTask& task, const Word* grid) {
    constexpr int kLoadsInFlight = min(kWarpSize / kSize, 8);
    const int channels = lane_index() < task.vertices() ? task.channels : 0;
    const int64_t stride = params.shape.vertices();
    grid += params.grid_offset(task.cloud, task.first_channel, task.tile * kTile) + lane_index();
#pragma unroll 1
    for (int first = 0; first * kSize < channels; first += kLoadsInFlight) {
      Vec128<Word> vectors[kLoadsInFlight] = {};
#pragma unroll
      for (int i = 0; i < kLoadsInFlight * kSize; ++i, grid += stride) {
        if (first * kSize + i < channels) vectors[i / kSize].values[i % kSize] = *grid;
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i)
        store_vector(&units[lane_index()][first + i], vectors[i]);
    }
  }

  // kLanes of the warp take one row, in accesses of this type.
  template <typename Access, int kLanes>
  TRIOPS_DEVICE void copy_out(int count, int channels, Word* rows) const {
    constexpr int kRows = kWarpSize / kLanes;
#pragma unroll 1
    for (int smem_index = lane_index() % kLanes;
         smem_index * sizeof(Access) < channels * sizeof(Word); smem_index += kLanes) {
      char* result = reinterpret_cast<char*>(rows) + smem_index * sizeof(Access);
#pragma unroll 4
      for (int row = lane_index() / kLanes; row < count; row += kRows) {
        __stcs(reinterpret_cast<Access*>(result + batch.bytes[row]),
               reinterpret_cast<const Access*>(units[batch.vertices[row]])[smem_index]);
      }
    }
  }
};

template <typename Word, int kUnits>
__global__ void __launch_bounds__(kMaxSplit* kWarpSize, kUnits > 8 ? 1 : 2)
    cubic_forward_tiles_kernel(const TRIOPS_GRID_CONSTANT TileArgs tile_args, const bool aligned,
                               const Word nan, const Word* __restrict__ grid,
                               Word* __restrict__ rows) {
  for_each_task<false>(tile_args, [=](const TileArgs& args, const TileTask& task) {
    if (!task.exists || task.empty) return;
    auto& tile = get_dynamic_smem<StagedTile<Word, kUnits>>()[warp_index()];
    bool loaded = false;
    task.for_each_batch<Word>(tile.batch, [&](int count) {
      if (!loaded) {
        task.tile < args.sort_layout.tiles ? tile.load(args.locator.params(), task, grid)
                                           : tile.fill_outside(nan);
        __syncwarp();
        loaded = true;
      }
      Word* base_pointer = rows + task.first_channel;
      aligned ? tile.template copy_out<uint4, kUnits>(count, task.channels, base_pointer)
              : tile.template copy_out<Word, kWarpSize>(count, task.channels, base_pointer);
    });
  });
}

template <typename Word, int kUnits>
void launch_forward_tiles_kernel_for(const Params& params, Word nan, const void* grid, void* rows,
                                     const int32_t* sorted_keys, Context& context) {
  const TilePlan plan = plan_tiles(params.shape, true, kUnits * Vec128<Word>::kSize,
                                   sizeof(StagedTile<Word, kUnits>), get_device_limits(context));
  const TileArgs args(Locator(params), sorted_keys, plan);
  launch<cubic_forward_tiles_kernel<Word, kUnits>>(
      context, args.grid(), args, has_aligned_rows(params, rows, kVectorBytes), nan,
      static_cast<const Word*>(grid), static_cast<Word*>(rows));
}

inline void launch_forward_tiles_kernel(const Params& params, const void* grid, void* rows,
                                        const int32_t* sorted_keys, Context& context) {
  dispatch_nan(params.dtype, [&]<typename Word>(Word nan) {
    const bool wide = params.shape.channels > 8 * Vec128<Word>::kSize;
    if (get_override_or(TuningParam::cubic_pack, wide ? 2 : 1) == 2)
      return launch_forward_tiles_kernel_for<Word, 16>(params, nan, grid, rows, sorted_keys,
                                                       context);
    launch_forward_tiles_kernel_for<Word, 8>(params, nan, grid, rows, sorted_keys, context);
  });
}

}  // namespace triops::cubic
