// The general backward kernel. Each grid value is written once, as a sum in a fixed order, with no
// atomics and no memset.
//
// Grid: `heavy_block_count` blocks for the heavy bins, and then `split_count` warps for each cloud,
//   tile of 32 vertices and chunk of channels (see for_each_task).
// Block: a warp adds its tile's rows in batches of 32, with its lanes along the channels.
// Shared memory: one TileScratch for each warp.
// Synchronization: a block barrier where several warps split a tile; otherwise warp barriers.
// Preconditions: the rows are sorted by sort_rows(). With kPack > 1 they are aligned to kPack
//   elements.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/thread_index.cuh"
#include "common/cuda/vector_io.cuh"
#include "cubic_feature_sampling/cuda/gradient_store.cuh"
#include "cubic_feature_sampling/cuda/tile_scheduler.cuh"

namespace triops::cubic {

// A warp's shared memory. The tile has one more vertex, where the rows that pad a batch go.
template <typename Sum>
struct TileScratch {
  RowBatch batch;
  Sum values[(kTile + 1) * (kWarpSize + 1)];

  TRIOPS_DEVICE Sum& at(int vertex, int pack) { return values[vertex * (kWarpSize + 1) + pack]; }

  // Adds all lane groups' sums into the first group's.
  TRIOPS_DEVICE void reduce_lane_groups(int group_size, int packs) {
    __syncwarp();
#pragma unroll 2
    for (int pack = 0; pack < packs; ++pack) {
      Sum sum = at(lane_index(), pack);
#pragma unroll
      for (int other = 1; other < kWarpSize / kMinLanesPerRow; ++other) {
        if (other * group_size < kWarpSize) sum += at(lane_index(), pack + other * group_size);
      }
      at(lane_index(), pack) = sum;
    }
  }
};

// Adds up the tiles of the warps that share a task, and writes this warp's share of the result.
template <bool kFewChannels, typename T, int kPack, typename Split>
TRIOPS_DEVICE void write_tile(const Params& params, const TileTask& task,
                              const TileScratch<AlignedArray<Acc<T>, kPack>>* tiles,
                              Split split_count, T* grad_grid) {
  // Lanes go along the gradient's fastest dimension, and cover several lines where those are short.
  const bool channels_last = params.channels_last;
  const int packs = task.channels / kPack;
  const int length = channels_last ? packs : task.vertices();
  const FloatDivmod<> by_length(length);
  const int per_step = kFewChannels ? by_length.quotient(kWarpSize) : 1;
  if (lane_index() >= per_step * length) return;
  const int own_line = kFewChannels ? by_length.quotient(lane_index()) : 0;
  const int along = lane_index() - own_line * length;
  const int first = task.split_index * per_step + own_line;
  const int step = split_count * per_step;
  const int lines = channels_last ? task.vertices() : packs;
  const int64_t channel_stride = channels_last ? 1 : params.shape.vertices();
  const int64_t line_stride = channels_last ? params.shape.channels : kPack * channel_stride;
  const int line_pitch = channels_last ? kWarpSize + 1 : 1;
  int smem_index = along * (channels_last ? 1 : kWarpSize + 1) + first * line_pitch;
  T* result = grad_grid + params.grid_offset(task.cloud, task.first_channel, task.tile * kTile) +
              along * (channels_last ? kPack : 1) + first * line_stride;
#pragma unroll 4
  for (int line = first; line < lines;
       line += step, smem_index += step * line_pitch, result += step * line_stride) {
    auto sum = tiles[0].values[smem_index];
#pragma unroll 1
    for (int split_index = 1; split_index < split_count; ++split_index)
      sum += tiles[split_index].values[smem_index];
    store_sums(sum, channels_last, channel_stride, result);
  }
}

// A tile's lines are too short for a warp each, as clear_vertices would have it.
template <typename T>
TRIOPS_DEVICE void clear_tile(const Params& params, const TileTask& task, T* grad_grid) {
  constexpr int kSize = Vec128<T>::kSize;
  const int length = params.channels_last ? task.channels : task.vertices();
  const int lines = params.channels_last ? task.vertices() : task.channels;
  const int64_t pitch = params.channels_last ? params.shape.channels : params.shape.vertices();
  T* base_pointer =
      grad_grid + params.grid_offset(task.cloud, task.first_channel, task.tile * kTile);
  const auto clear = [&](auto zero, int units) {
    const FloatDivmod<> by_units(units);
#pragma unroll 2
    for (int i = task.split_index * kWarpSize + lane_index(); i < lines * units;
         i += task.split_count * kWarpSize) {
      const int line = by_units.quotient(i);
      reinterpret_cast<decltype(zero)*>(base_pointer + line * pitch)[i - line * units] = zero;
    }
  };
  pitch % kSize == 0 ? clear(uint4{}, length / kSize) : clear(T{}, length);
}

// Adds `count` rows of the batch, from `skipped` on, to this lane's sums.
template <typename T, int kPack, int kMaxRows, typename Sum>
TRIOPS_DEVICE void add_rows(const T* own_channel, int skipped, int count,
                            TileScratch<Sum>& scratch) {
  constexpr int kGroup = kMinLanesPerRow;
  using Word = Bits<AlignedArray<T, kPack>>;
  const auto* own_bytes = reinterpret_cast<const char*>(own_channel);
  skipped &= -kGroup;  // A no-op that lets the compiler vectorize the reads of the batch.
  Word grads[kMaxRows];
#pragma unroll
  for (int first = 0; first < kMaxRows; first += kGroup) {
    if (first >= count) break;
#pragma unroll
    for (int i = first; i < first + kGroup; ++i) {
      grads[i] = load_streaming(
          reinterpret_cast<const Word*>(own_bytes + scratch.batch.bytes[skipped + i]));
    }
  }
#pragma unroll
  for (int first = 0; first < kMaxRows; first += kGroup) {
    if (first >= count) break;
    int vertices[kGroup];
#pragma unroll
    for (int i = 0; i < kGroup; ++i) vertices[i] = scratch.batch.vertices[skipped + first + i];
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const auto grad = bit_cast<AlignedArray<T, kPack>>(grads[first + i]);
      Sum sum = scratch.at(vertices[i], lane_index());
#pragma unroll
      for (int k = 0; k < kPack; ++k) sum.values[k] += to_acc_type(grad.values[k]);
      scratch.at(vertices[i], lane_index()) = sum;
    }
  }
}

// The most warps whose registers still hold a batch of rows.
constexpr int get_max_warps(int lane_bytes) { return lane_bytes > 128 ? kMaxSplit : 28; }

// A lane group covers the channels. Where a warp has several groups, each takes a part of every
// batch, and has its own sums until the end.
template <typename T, int kPack, int kMaxLanesPerRow>
__global__ void __launch_bounds__(get_max_warps(kMaxLanesPerRow * kPack * sizeof(T)) * kWarpSize, 1)
    cubic_backward_tiles_kernel(const TRIOPS_GRID_CONSTANT TileArgs tile_args,
                                const int lanes_per_row, const T* __restrict__ grad_rows,
                                T* __restrict__ grad_grid) {
  using Sum = AlignedArray<Acc<T>, kPack>;
  constexpr bool kHasLaneGroups = kMaxLanesPerRow < kWarpSize;
  for_each_task<true>(tile_args, [=](const TileArgs& args, const TileTask& task) {
    const Params& params = args.locator.params();
    auto* tiles = get_dynamic_smem<TileScratch<Sum>>() + (warp_index() - task.split_index);
    auto& scratch = tiles[task.split_index];

    const bool sums = task.exists && !task.empty;
    if (task.exists && task.empty) clear_tile(params, task, grad_grid);
    if (sums) {
#pragma unroll
      for (int vertex = 0; vertex <= kTile; ++vertex) scratch.at(vertex, lane_index()) = {};
      const int group_size = kHasLaneGroups ? lanes_per_row : kWarpSize;
      const int lane_rank = lane_index() & (group_size - 1);
      const int channel = task.first_channel + min(lane_rank * kPack, task.channels - kPack);
      const T* own_channel = grad_rows + channel * params.strides.channel;
      task.for_each_batch<T>(scratch.batch, [&](int count) {
        add_rows<T, kPack, kMaxLanesPerRow>(own_channel, lane_index() & -group_size,
                                            min(count, group_size), scratch);
      });
      if (group_size < kWarpSize) scratch.reduce_lane_groups(group_size, task.channels / kPack);
    }
    if (task.split_count > 1) {
      __syncthreads();
      if (sums) write_tile<kHasLaneGroups>(params, task, tiles, task.split_count, grad_grid);
    } else if (sums) {
      __syncwarp();
      write_tile<kHasLaneGroups>(params, task, tiles, std::integral_constant<int, 1>{}, grad_grid);
    }
  });
}

template <typename T, int kPack>
void launch_backward_tiles_kernel(const Locator& locator, const int32_t* sorted_keys,
                                  const void* grad_rows, void* grad_grid, Context& context) {
  const Shape& shape = locator.params().shape;
  constexpr int kWarpBytes = sizeof(TileScratch<AlignedArray<Acc<T>, kPack>>);
  const TileArgs args(
      locator, sorted_keys,
      plan_tiles(shape, false, kPack * kWarpSize, kWarpBytes, get_device_limits(context)));
  const int group_size = plan_lanes_per_row(locator.params(), kPack);
  const auto* rows = static_cast<const T*>(grad_rows);
  auto* result = static_cast<T*>(grad_grid);
  if (group_size < kWarpSize) {
    launch<cubic_backward_tiles_kernel<T, kPack, kWarpSize / 2>>(context, args.grid(), args,
                                                                 group_size, rows, result);
  } else {
    launch<cubic_backward_tiles_kernel<T, kPack, kWarpSize>>(context, args.grid(), args, group_size,
                                                             rows, result);
  }
}

}  // namespace triops::cubic
