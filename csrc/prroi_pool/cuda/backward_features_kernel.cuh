// The feature gradient of precise RoI pooling. Each pixel is written once, as a sum in a fixed
// order, with no atomics and no memset.
//
// Grid: one block for each image, chunk of channels and strip of `tiles` tiles.
// Block: a warp accumulates one tile in registers, over every split_count-th RoI that overlaps it.
// Shared memory: one region per warp, which holds Tile::Scratch and then the tile's sums; and
//   find_rois' list.
// Synchronization: block barriers in find_rois, and before the sums are reduced and written.
// Preconditions: grad_output is contiguous.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/thread_index.cuh"
#include "common/cuda/vector_io.cuh"
#include "common/fast_divmod.h"
#include "prroi_pool/cuda/gradient_tiles.cuh"

namespace triops::prroi {

template <typename T>
struct BackwardFeaturesArgs {
  Params params;
  ScatterPlan plan;
  FastDivmod strips_across;
  FastDivmod strips_down;
  FastDivmod tiles;
  FastDivmod chunks;
  const Range* roi_ranges;
  const T* grad_output;
  T* grad_features;
};

// Adds the tiles of the warps that split the RoIs into those of the first split.
template <typename A>
TRIOPS_DEVICE void reduce_splits(const ScatterPlan& plan, int tile_values) {
  constexpr int kSize = Vec128<A>::kSize;
  const int values = plan.tiles * tile_values;
#pragma unroll 2
  for (int i = thread_index() * kSize; i < values; i += block_threads() * kSize) {
    A total[kSize] = {};
#pragma unroll 1
    for (int split_index = 0; split_index < plan.split_count; ++split_index) {
      const Vec128<A> part = load_vector<A>(get_dynamic_smem<A>() + split_index * values + i);
#pragma unroll
      for (int k = 0; k < kSize; ++k) total[k] += part.values[k];
    }
    store_vector(get_dynamic_smem<A>() + i, from_acc_vector<A>(total));
  }
}

// The gradient of pixel (y, x), summed over only the bins whose support contains it.
template <typename T>
TRIOPS_DEVICE Acc<T> sum_over_supporting_bins(const BackwardFeaturesArgs<T>& args,
                                              const Candidates& candidates, int image,
                                              int64_t channel, int y, int x) {
  using A = Acc<T>;
  const Params& params = args.params;
  const Shape& shape = params.shape;
  A sum = 0;
#pragma unroll 1
  for (int position = 0; position < candidates.count && !isnan(sum); ++position) {
    const int roi = candidates[position];
    const Box box = Box::read(params, roi);
    if (!box.overlaps_area(image, {y, y + 1}, {x, x + 1}) || box.kind(shape) != Box::Kind::kValid) {
      continue;
    }
    const Axis y_axis = box.axis(params, true);
    const Axis x_axis = box.axis(params, false);
    const Range rows = y_axis.get_overlapping_bins({y, y + 1}, shape.pooled_height);
    const Range columns = x_axis.get_overlapping_bins({x, x + 1}, shape.pooled_width);
    const T* grads = args.grad_output + params.pooled_offset(roi, channel);
#pragma unroll 1
    for (int row = rows.begin; row < rows.end; ++row) {
      if (!y_axis.pixels(row, row + 1, shape.height).contains(y)) continue;
#pragma unroll 1
      for (int column = columns.begin; column < columns.end; ++column) {
        if (!x_axis.pixels(column, column + 1, shape.width).contains(x)) continue;
        sum += y_axis.weight<A>(row, y) * x_axis.weight<A>(column, x) *
               to_acc_type(grads[row * shape.pooled_width + column]);
      }
    }
  }
  return sum;
}

// A tile multiplies a bin's gradient by zero weights too, which turns a non-finite gradient into
// NaN outside the bin's support. This recomputes the strip's NaN sums in shared memory. It is not
// inlined, so that it takes no registers from the tile.
template <typename Tile, typename T>
__device__ __noinline__ void recompute_nan_sums(const BackwardFeaturesArgs<T>& args, Area strip,
                                                Candidates candidates) {
  constexpr TileShape kTile = Tile::kShape;
#pragma unroll 1
  for (int item = thread_index(); item < strip.channels * strip.y.size() * strip.x.size();
       item += block_threads()) {
    const int channel = item % strip.channels;
    const int y = item / strip.channels / strip.x.size();
    const int x = item / strip.channels % strip.x.size();
    Acc<T>& sum =
        get_dynamic_smem<Acc<T>>()[x / kTile.width * kTile.values + channel * kTile.pitch +
                                   y * kTile.width + x % kTile.width];
    if (isnan(sum)) {
      sum = sum_over_supporting_bins(args, candidates, strip.image, strip.first_channel + channel,
                                     strip.y.begin + y, strip.x.begin + x);
    }
  }
}

// The whole block writes the strip, along the gradient's fastest dimension. A tile's rows alone
// would fill parts of sectors, which costs twice the time.
template <typename Tile, typename T>
TRIOPS_DEVICE void write_strip(const BackwardFeaturesArgs<T>& args, const Area& strip) {
  constexpr TileShape kTile = Tile::kShape;
  constexpr int kRun = kTile.width * kTile.channels / kWarpSize;
  const Params& params = args.params;
  T* base_pointer = args.grad_features + params.map_offset(strip.image, strip.first_channel,
                                                           strip.y.begin, strip.x.begin);
  const auto write_run = [&](T*& result, int64_t stride, const Acc<T>* sums, int pitch, int count) {
    T values[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = from_acc_type<T>(sums[i * pitch]);
    if (count >= kRun) {
#pragma unroll
      for (int i = 0; i < kRun; ++i, result += stride) *result = values[i];
      return;
    }
#pragma unroll
    for (int i = 0; i < kRun - 1; ++i, result += stride) {
      if (i < count) *result = values[i];
    }
  };
  const Acc<T>* tiles = get_dynamic_smem<Acc<T>>();
  if (params.channels_last) {
    constexpr int kStep = kWarpSize / kTile.channels;  // Pixels that a warp writes at once.
    const int split_index = args.tiles.quotient(warp_index());
    const int tile = args.tiles.remainder(warp_index());
    const int channel = lane_index() % kTile.channels;
    const int x = lane_index() / kTile.channels;
    const int count =
        channel < strip.channels ? ceil_div(strip.x.size() - tile * kTile.width - x, kStep) : 0;
#pragma unroll 1
    for (int y = split_index; y < strip.y.size(); y += args.plan.split_count) {
      T* result = base_pointer + params.map_offset(0, channel, y, tile * kTile.width + x);
      write_run(result, kStep * params.shape.channels,
                tiles + tile * kTile.values + channel * kTile.pitch + y * kTile.width + x, kStep,
                count);
    }
    return;
  }
  // A thread takes a pixel of all of the channels, or of half of them.
  constexpr int kChannels = min(kTile.channels, kWarpSize / 2);
  const int pixels = round_up(strip.y.size() * strip.x.size(), kWarpSize);
  const FloatDivmod<> by_width(strip.x.size());
#pragma unroll 1
  for (int item = thread_index(); item < kTile.channels / kChannels * pixels;
       item += block_threads()) {
    const int channel = item < pixels ? 0 : kChannels;
    const int pixel = item < pixels ? item : item - pixels;
    const int y = by_width.quotient(pixel);
    const auto x = static_cast<unsigned>(pixel - y * strip.x.size());
    if (y >= strip.y.size()) continue;
    const Acc<T>* sums = tiles + x / kTile.width * kTile.values + channel * kTile.pitch +
                         y * kTile.width + x % kTile.width;
    T* result = base_pointer + channel * params.shape.pixels() + (y * params.shape.width + x);
#pragma unroll
    for (int i = 0; i < kChannels; i += kRun) {
      write_run(result, params.shape.pixels(), sums + i * kTile.pitch, kTile.pitch,
                strip.channels - channel - i);
    }
  }
}

template <typename Tile, typename T>
__global__ void __launch_bounds__(kMaxThreads, sizeof(T) == 8 ? 1 : 2)
    prroi_backward_features_kernel(const TRIOPS_GRID_CONSTANT BackwardFeaturesArgs<T> args) {
  using A = Acc<T>;
  constexpr TileShape kTile = Tile::kShape;
  const Shape& shape = args.params.shape;
  const int row = args.strips_across.quotient(static_cast<int>(blockIdx.x));
  const int map = args.strips_down.quotient(row);
  const int strip_width = args.plan.tiles * kTile.width;
  const int x = args.strips_across.remainder(static_cast<int>(blockIdx.x)) * strip_width;
  const int y = args.strips_down.remainder(row) * kTileSide;
  const int64_t channel = int64_t{args.chunks.remainder(map)} * kTile.channels;
  const Area strip{args.chunks.quotient(map),
                   channel,
                   static_cast<int>(min<int64_t>(shape.channels - channel, kTile.channels)),
                   {y, min(y + kTileSide, shape.height)},
                   {x, min(x + strip_width, shape.width)}};
  const Range rows = get_roi_range(args.params, args.roi_ranges, strip.image);
  // On a small map, each warp can afford to test all of the image's RoIs.
  Candidates candidates = shape.pixels() <= 64 * 64
                              ? find_rois(args.params, rows, kWarpSize,
                                          [&](const Box& box) { return box.index == strip.image; })
                              : find_rois(args.params, rows, kWarpSize, [&](const Box& box) {
                                  return box.overlaps_area(strip.image, strip.y, strip.x);
                                });

  const int warp = warp_broadcast(warp_index());
  Area area = strip;
  area.x.begin += args.tiles.remainder(warp) * kTile.width;
  area.x.end = min(area.x.begin + kTile.width, shape.width);
  candidates.count = warp_broadcast(candidates.count);
  // A warp's shared memory is its scratch space first, and then has its sums.
  A* sums = get_dynamic_smem<A>() + warp * kTile.values;
  auto& scratch = *reinterpret_cast<typename Tile::Scratch*>(sums);
  static_assert(sizeof(scratch) <= kTile.values * sizeof(A));
  Tile tile(shape, area, scratch);
  if (area.x.size() > 0) {
    for_each_overlapping_roi(args.params, area, candidates, args.tiles.quotient(warp),
                             args.plan.split_count, scratch.overlaps,
                             [&](const RoiOverlap& overlap) {
                               tile.add(overlap, args.grad_output + overlap.pooled_offset);
                             });
  }
  __syncwarp();
  tile.store(sums);
  const bool has_nan = __syncthreads_or(tile.has_nan()) != 0;
  if (args.plan.split_count > 1) {
    reduce_splits<A>(args.plan, kTile.values);
    __syncthreads();
  }
  if (has_nan) {
    recompute_nan_sums<Tile>(args, strip, candidates);
    __syncthreads();
  }
  write_strip<Tile>(args, strip);
}

template <typename Tile, typename T>
  requires GradientTile<Tile, T>
void launch_backward_features_kernel(const Params& params, const T* grad_output, T* grad_features,
                                     Context& context) {
  const ScatterPlan plan =
      plan_scatter(params.shape, params.dtype, Tile::kShape, get_device_limits(context));
  const LaunchShape grid{.blocks = plan.blocks,
                         .threads = plan.tiles * plan.split_count * kWarpSize,
                         .shared_bytes = plan.shared_bytes};
  const BackwardFeaturesArgs<T> args{.params = params,
                                     .plan = plan,
                                     .strips_across = FastDivmod(plan.strips_across),
                                     .strips_down = FastDivmod(plan.strips_down),
                                     .tiles = FastDivmod(plan.tiles),
                                     .chunks = FastDivmod(plan.chunks),
                                     .roi_ranges = find_roi_ranges(params, plan.blocks, context),
                                     .grad_output = grad_output,
                                     .grad_features = grad_features};
  launch<prroi_backward_features_kernel<Tile, T>>(context, grid, args);
}

}  // namespace triops::prroi
