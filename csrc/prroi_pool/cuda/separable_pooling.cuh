// What pooling and its box gradient share on the GPU: two one-dimensional passes.
//
// A block computes its RoI's weights once for all of its channels. The first pass sums down each
// pixel column of a bin row, with neighboring threads on neighboring addresses. The second sums
// those columns across each bin.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/reduce.cuh"
#include "common/cuda/thread_index.cuh"
#include "common/cuda/vector_io.cuh"
#include "common/fast_divmod.h"
#include "prroi_pool/cuda/channel_vector_loader.cuh"

namespace triops::prroi {

template <typename T>
struct SeparableArgs {
  Params params;
  SeparablePlan plan;
  FastDivmod pooled_width;
  FastDivmod parts;
  FastDivmod bands;
  ChannelVectorLoader<T> features;
  unsigned char* workspace;
};

// Some bin rows of some channel vectors, whose columns fit the buffer together.
struct Batch {
  int first_vector;
  int vector_count;
  int first_row;
  int rows;
};

// One bin of one channel vector, as the second pass sees it.
struct Bin {
  int channel;  // From the task's first.
  int index;
  int repeated;  // Leading channels that the channel vector before has too.
  int column;
  Range pixels;
  int cell;  // Plus a pixel's x.
};

// The last channel vector overlaps the one before it, so that only fewer than eight channels need a
// mask.
template <typename T, int kWeightComponents, bool kGlobalWorkspace>
class SeparablePooling {
 public:
  using A = Acc<T>;
  using Index = std::conditional_t<kGlobalWorkspace, int64_t, int>;

  TRIOPS_DEVICE SeparablePooling(const SeparableArgs<T>& args, unsigned char* scratch, Index task)
      : args_(args),
        shape_(args.params.shape),
        roi_(kGlobalWorkspace ? task / args.plan.parts
                              : args.parts.quotient(static_cast<int>(task))),
        part_(static_cast<int>(task - roi_ * args.parts.value())),
        first_channel_(Index{args.bands.quotient(part_)} * args.plan.vectors_per_chunk *
                       kChannelsPerThread),
        ranges_(reinterpret_cast<Range*>(scratch)),
        y_weights_(reinterpret_cast<A*>(ranges_ + shape_.pooled_height + shape_.pooled_width)),
        x_weights_(y_weights_ + kWeightComponents * y_weight_count(shape_)),
        buffer_(
            reinterpret_cast<Vec128<A>*>(scratch + static_cast<Index>(args.plan.buffer_offset))) {}

  // Calls consume(bin, lane_group) for every bin of the band, unless the box is empty, invalid or
  // outside the map.
  template <typename Consume>
  TRIOPS_DEVICE Box::Kind run(const Consume& consume) {
    const Box box = Box::read(args_.params, roi_);
    const Box::Kind kind = box.kind(shape_);
    if (kind != Box::Kind::kValid) return kind;
    if constexpr (kGlobalWorkspace) __syncthreads();  // A block takes several tasks.
    write_weights(box);
    __syncthreads();
    const Range* x_ranges = ranges_ + shape_.pooled_height;
    span_ = {x_ranges[0].begin, x_ranges[shape_.pooled_width - 1].end};
    if (span_.size() <= 0) return Box::Kind::kEmpty;

    const auto image =
        static_cast<Index>(box.image()) * static_cast<Index>(shape_.channels * shape_.pixels());
    const int lines = Quotient(span_.size()).quotient(args_.plan.cells);
    const int first_row = band() * args_.plan.band_rows;
    const int end_row = min(first_row + args_.plan.band_rows, shape_.pooled_height);
    const int max_rows = min(lines, args_.plan.band_rows);
    const int max_vectors = Quotient(max_rows).quotient(lines);
    const int vector_count = ceil_div(channels(), kChannelsPerThread);
#pragma unroll 1
    for (int vector_index = 0; vector_index < vector_count; vector_index += max_vectors) {
#pragma unroll 1
      for (int row = first_row; row < end_row; row += max_rows) {
        const Batch batch{vector_index, min(max_vectors, vector_count - vector_index), row,
                          min(max_rows, end_row - row)};
        if (vector_index + row > first_row) __syncthreads();
        sum_columns(image, batch);
        __syncthreads();
        for_each_bin(batch, consume);
      }
    }
    return kind;
  }

  TRIOPS_DEVICE void read_cell(int plane, int cell, A* values) const {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      load_aligned<kPartSize>(cell_part(plane, part, cell)->values, values + part * kPartSize);
    }
  }

  TRIOPS_DEVICE const A* x_weights(const Bin& bin) const {
    return x_weights_ + weight_index(bin.column, 0);
  }

  TRIOPS_DEVICE int64_t roi() const { return roi_; }
  TRIOPS_DEVICE int part() const { return part_; }
  TRIOPS_DEVICE int band() const { return args_.bands.remainder(part_); }
  TRIOPS_DEVICE int64_t pooled_offset() const {
    return args_.params.pooled_offset(roi_, first_channel_);
  }

  TRIOPS_DEVICE int channels() const {
    return static_cast<int>(min<Index>(args_.plan.vectors_per_chunk * kChannelsPerThread,
                                       all_channels() - first_channel_));
  }

  // Which of a channel vector's channels exist.
  TRIOPS_DEVICE int channels_per_vector() const {
    return static_cast<int>(min<Index>(all_channels(), kChannelsPerThread));
  }

 private:
  using Quotient = FloatDivmod<kGlobalWorkspace>;
  static constexpr int kPartSize = Vec128<A>::kSize;
  static constexpr int kParts = kChannelsPerThread / kPartSize;

  TRIOPS_DEVICE Index all_channels() const { return static_cast<Index>(shape_.channels); }

  TRIOPS_DEVICE Index get_first_channel(int vector_index) const {
    return min<Index>(first_channel_ + vector_index * kChannelsPerThread,
                      all_channels() - channels_per_vector());
  }

  TRIOPS_DEVICE Vec128<A>* cell_part(int plane, int part, int cell) const {
    return buffer_ + (plane * kParts + part) * args_.plan.cells + cell;
  }

  TRIOPS_DEVICE void write_weights(const Box& box) const {
    const int all_bins = shape_.pooled_height + shape_.pooled_width;
    const int shift = all_bins * kWarpSize <= block_threads() ? 5 : 3;
    const int lane_rank = thread_index() & ((1 << shift) - 1);
#pragma unroll 1
    for (int i = thread_index() >> shift; i < all_bins; i += block_threads() >> shift) {
      write_bin_weights<kWeightComponents>(args_.params, box, i, lane_rank, 1 << shift, ranges_,
                                           y_weights_);
    }
  }

  TRIOPS_DEVICE void sum_columns(Index image, const Batch& batch) const {
    const Params& params = args_.params;
    const int span = span_.size();
    const auto channel_stride = static_cast<Index>(params.channel_stride());
    const auto pixel_stride = static_cast<Index>(params.pixel_stride());
    // The fastest index follows memory: channel vectors where channels are last, and columns
    // otherwise.
    const int fastest = params.channels_last ? batch.vector_count : span;
    const Quotient by_fastest(fastest);
    const Quotient by_rows(batch.rows);
    const int items = batch.vector_count * batch.rows * span;
    for_each_sum(
        items, ranges_[batch.first_row].size(), [&](int item, const LaneGroup& lane_group) {
          const int line = by_fastest.quotient(item);
          const int slowest = by_rows.quotient(line);
          const int vector_index = params.channels_last ? item - line * fastest : slowest;
          const int x = params.channels_last ? slowest : item - line * fastest;
          const int row = line - slowest * batch.rows;

          const int bin = batch.first_row + row;
          const Range pixels{ranges_[bin].begin + lane_group.lane_rank, ranges_[bin].end};
          const Index column =
              image + (get_first_channel(batch.first_vector + vector_index) * channel_stride +
                       (span_.begin + x) * pixel_stride);
          A sums[kWeightComponents][kChannelsPerThread] = {};
          args_.features.with_loader([&](const auto& load) {
            sum_column(column, bin, pixels, lane_group.size, sums, load);
          });
          subwarp_all_reduce_sum<kWeightComponents * kChannelsPerThread>(sums[0], lane_group.size);
          if (!lane_group.writes()) return;
          const int cell = (vector_index * batch.rows + row) * span + x;
#pragma unroll
          for (int plane = 0; plane < kWeightComponents; ++plane) {
#pragma unroll
            for (int part = 0; part < kParts; ++part) {
              store_vector(cell_part(plane, part, cell),
                           from_acc_vector<A>(sums[plane] + part * kPartSize));
            }
          }
        });
  }

  // Loads several pixels before it uses the first, so that their latencies overlap.
  template <typename Load>
  TRIOPS_DEVICE void sum_column(Index column, int bin, Range pixels, int step,
                                A (*sums)[kChannelsPerThread], const Load& load) const {
    constexpr int kLoadsInFlight = 16 / sizeof(A);
    const Index row_stride = shape_.width * static_cast<Index>(args_.params.pixel_stride());
#pragma unroll 1
    for (int y = pixels.begin; y < pixels.end; y += kLoadsInFlight * step) {
      decltype(load(column)) vectors[kLoadsInFlight] = {};
#pragma unroll
      for (int tap = 0; tap < kLoadsInFlight; ++tap) {
        if (y + tap * step >= pixels.end) break;
        vectors[tap] = load(column + (y + tap * step) * row_stride);
      }
#pragma unroll
      for (int tap = 0; tap < kLoadsInFlight; ++tap) {
        if (y + tap * step >= pixels.end) break;
#pragma unroll
        for (int plane = 0; plane < kWeightComponents; ++plane) {
          const A weight =
              y_weights_[plane * y_weight_count(shape_) + weight_index(bin, y + tap * step)];
#pragma unroll
          for (int i = 0; i < kChannelsPerThread; ++i) sums[plane][i] += weight * vectors[tap][i];
        }
      }
    }
  }

  template <typename Consume>
  TRIOPS_DEVICE void for_each_bin(const Batch& batch, const Consume& consume) const {
    const Range* x_ranges = ranges_ + shape_.pooled_height;
    const Quotient by_rows(batch.rows);
    const int items = batch.vector_count * batch.rows * shape_.pooled_width;
    for_each_sum(items, x_ranges[0].size(), [&](int item, const LaneGroup& lane_group) {
      const int line = args_.pooled_width.quotient(item);
      const int column = item - line * shape_.pooled_width;
      const int vector_index = by_rows.quotient(line);
      const int row = batch.first_row + line - vector_index * batch.rows;
      const auto channel =
          static_cast<int>(get_first_channel(batch.first_vector + vector_index) - first_channel_);
      consume(Bin{channel,
                  row * shape_.pooled_width + column,
                  (batch.first_vector + vector_index) * kChannelsPerThread - channel,
                  column,
                  {x_ranges[column].begin + lane_group.lane_rank, x_ranges[column].end},
                  line * span_.size() - span_.begin},
              lane_group);
    });
  }

  const SeparableArgs<T>& args_;
  const Shape& shape_;
  Index roi_;
  int part_;
  Index first_channel_;
  Range* ranges_;  // Of pixels: one for each bin row, then one for each bin column.
  A* y_weights_;
  A* x_weights_;
  Vec128<A>* buffer_;
  Range span_{};
};

template <bool kGlobalWorkspace, typename T>
TRIOPS_DEVICE unsigned char* get_workspace(const SeparableArgs<T>& args) {
  if constexpr (kGlobalWorkspace) return args.workspace + blockIdx.x * args.plan.scratch_bytes;
  return get_dynamic_smem<unsigned char>();
}

// Only where the scratch space is in global memory are there fewer blocks than tasks.
template <bool kGlobalWorkspace, typename T, typename Body>
TRIOPS_DEVICE void for_each_task(const SeparableArgs<T>& args, const Body& body) {
  if constexpr (kGlobalWorkspace) {
    const int64_t tasks = args.params.shape.rois * args.plan.parts;
    for (int64_t task = blockIdx.x; task < tasks; task += gridDim.x) body(task);
  } else {
    body(static_cast<int>(blockIdx.x));
  }
}

template <typename T>
SeparableArgs<T> make_separable_args(const Params& params, const SeparablePlan& plan,
                                     const T* features, Context& context) {
  const int64_t workspace_bytes = plan.blocks * plan.scratch_bytes;
  return {.params = params,
          .plan = plan,
          .pooled_width = FastDivmod(params.shape.pooled_width),
          .parts = FastDivmod(plan.parts),
          .bands = FastDivmod(plan.bands),
          .features = ChannelVectorLoader<T>(params, features),
          .workspace = plan.use_global_workspace ? context.allocate<unsigned char>(workspace_bytes)
                                                 : nullptr};
}

inline LaunchShape get_launch_shape(const SeparablePlan& plan, bool cooperative) {
  return {.blocks = plan.blocks,
          .threads = plan.threads,
          .shared_bytes = plan.use_global_workspace ? 0 : static_cast<int>(plan.scratch_bytes),
          .cooperative = cooperative};
}

}  // namespace triops::prroi
