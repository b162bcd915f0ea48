// Precise RoI pooling on the CPU. For small bins, a task copies a chunk of channels of the part of
// an image that its RoIs cover into a channel-minor buffer, where each sum is a vector operation.
#pragma once

#include <algorithm>

#include "common/cpu/convert.h"
#include "common/cpu/isa_dispatch.h"
#include "common/cpu/memory.h"
#include "common/cpu/parallel.h"
#include "common/cpu/simd_vector.h"
#include "common/cpu/transpose.h"
#include "prroi_pool/cpu/roi_groups.h"

namespace triops::prroi {

// One chunk of channels of one group, with a thread's buffers for it.
template <typename T>
class TransposedTask {
 public:
  using A = Acc<T>;

  explicit TransposedTask(const Params& params)
      : params_(params), shape_(params.shape), bins_(kChunk * shape_.bins()) {}

  TRIOPS_INLINE void start(const Group& group, int64_t chunk) {
    image_ = group.image;
    region_ = group.region;
    // Nearly whole rows are taken whole, which makes the region one contiguous run.
    if (2 * region_.x.size() >= shape_.width) region_.x = {0, shape_.width};
    channel_ = chunk * kChunk;
    channels_ = min(kChunk, shape_.channels - channel_);
    map_.resize(max<size_t>(map_.size(), region_.area() * kChunk));
    lines_.resize(max<size_t>(lines_.size(), kWeightAndDerivatives * row_pitch()));
    // The idle lanes of a short chunk must not keep another task's NaN.
    if (channels_ < kChunk) {
      clear_map();
      std::fill(bins_.begin(), bins_.end(), A(0));
    }
  }

  TRIOPS_INLINE void clear_map() { std::fill_n(map_.data(), region_.area() * kChunk, A(0)); }

  TRIOPS_INLINE void read_map(const T* features) {
    for_each_run([&](int64_t offset, A* pixels, int64_t count) TRIOPS_LAMBDA_INLINE {
      if (!params_.channels_last) {
        return transpose(features + offset, shape_.pixels(), pixels, kChunk, channels_, count);
      }
      for (int64_t i = 0; i < count; ++i) {
        convert_run(features + offset + i * shape_.channels, pixels + i * kChunk, channels_);
      }
    });
  }

  TRIOPS_INLINE void write_map(T* features) {
    if (region_.area() < shape_.pixels()) {
      T* first = features + params_.map_offset(image_, channel_, 0, 0);
      if (params_.channels_last) {
        for (int64_t i = 0; i < shape_.pixels(); ++i)
          std::fill_n(first + i * shape_.channels, channels_, T{});
      } else {
        std::fill_n(first, channels_ * shape_.pixels(), T{});
      }
    }
    for_each_run([&](int64_t offset, A* pixels, int64_t count) TRIOPS_LAMBDA_INLINE {
      if (!params_.channels_last) {
        return transpose(pixels, kChunk, features + offset, shape_.pixels(), count, channels_);
      }
      for (int64_t i = 0; i < count; ++i) {
        convert_run(pixels + i * kChunk, features + offset + i * shape_.channels, channels_);
      }
    });
  }

  template <typename Table>
  TRIOPS_INLINE void pool(const Table& table, int64_t roi, T* output) {
    const AxisWeights<A> x = table.x(roi);
    for (int row = 0; row < shape_.pooled_height; ++row) {
      sum_columns(table, roi, row, 0);
      for (int column = 0; column < shape_.pooled_width; ++column) {
        const Range pixels = x.pixels[column];
        weighted_sum(x.at(column, pixels.begin), pixels.size(), line(0, pixels.begin), kChunk,
                     bin(row, column));
      }
    }
    transpose(bins_.data(), kChunk, output + params_.pooled_offset(roi, channel_), shape_.bins(),
              shape_.bins(), channels_);
  }

  template <typename Table>
  TRIOPS_INLINE void scatter(const Table& table, int64_t roi, const T* grad_output) {
    read_bins(roi, grad_output);
    const AxisWeights<A> y = table.y(roi);
    const AxisWeights<A> x = table.x(roi);
    const Range span = table[roi].region.x;
    for (int row = 0; row < shape_.pooled_height; ++row) {
      std::fill_n(line(0, span.begin), span.size() * kChunk, A(0));
      for (int column = 0; column < shape_.pooled_width; ++column) {
        const Range pixels = x.pixels[column];
        accumulate_scaled_rows(x.at(column, pixels.begin), pixels.size(), bin(row, column), kChunk,
                               line(0, pixels.begin), kChunk);
      }
      const Range pixels = y.pixels[row];
      accumulate_scaled_rows(y.at(row, pixels.begin), pixels.size(), line(0, span.begin),
                             span.size() * kChunk, pixel(pixels.begin, span.begin), row_pitch());
    }
  }

  template <typename Table>
  TRIOPS_INLINE void accumulate_roi_gradient(const Table& table, int64_t roi, const T* grad_output,
                                             double* gradient) {
    read_bins(roi, grad_output);
    const AxisWeights<A> x = table.x(roi);
    for (int row = 0; row < shape_.pooled_height; ++row) {
      for (int plane = 0; plane < kWeightAndDerivatives; ++plane)
        sum_columns(table, roi, row, plane);
      A sums[4][kChunk] = {};
      for (int column = 0; column < shape_.pooled_width; ++column) {
        const A* grads = bin(row, column);
        for (int at = x.pixels[column].begin; at < x.pixels[column].end; ++at) {
          const A* weights = x.at(column, at);
          const A* planes[] = {line(0, at), line(1, at), line(2, at)};
          TRIOPS_SIMD
          for (int64_t i = 0; i < kChunk; ++i) {
            accumulate_corner_gradients(grads[i] * planes[0][i], grads[i] * planes[1][i],
                                        grads[i] * planes[2][i], weights, x.stride, sums[0][i],
                                        sums[1][i], sums[2][i], sums[3][i]);
          }
        }
      }
      for (int k = 0; k < 4; ++k) gradient[k] += pairwise_sum<kChunk>(sums[k]);
    }
  }

 private:
  TRIOPS_INLINE int64_t row_pitch() const { return region_.x.size() * kChunk; }

  TRIOPS_INLINE A* pixel(int y, int x) {
    return map_.data() + (y - region_.y.begin) * row_pitch() + (x - region_.x.begin) * kChunk;
  }

  TRIOPS_INLINE A* line(int plane, int x) {
    return lines_.data() + plane * row_pitch() + (x - region_.x.begin) * kChunk;
  }

  TRIOPS_INLINE A* bin(int row, int column) {
    return bins_.data() + (int64_t{row} * shape_.pooled_width + column) * kChunk;
  }

  // Calls body(offset in the map, buffer, count) for the region's runs of consecutive pixels.
  template <typename Body>
  TRIOPS_INLINE void for_each_run(const Body& body) {
    const int rows = region_.x.size() == shape_.width ? max(region_.y.size(), 1) : 1;
    for (int y = region_.y.begin; y < region_.y.end; y += rows) {
      body(params_.map_offset(image_, channel_, y, region_.x.begin), pixel(y, region_.x.begin),
           int64_t{rows} * region_.x.size());
    }
  }

  TRIOPS_INLINE void read_bins(int64_t roi, const T* grad_output) {
    transpose(grad_output + params_.pooled_offset(roi, channel_), shape_.bins(), bins_.data(),
              kChunk, channels_, shape_.bins());
  }

  static TRIOPS_INLINE void weighted_sum(const A* weights, int taps, const A* source, int64_t pitch,
                                         A* result) {
    if (taps <= 0) {
      std::fill_n(result, kChunk, A(0));
      return;
    }
    // Neither cleared nor copied whole: under AVX2, either would keep the sums out of registers.
    A sums[kChunk];
    TRIOPS_SIMD
    for (int64_t i = 0; i < kChunk; ++i) sums[i] = weights[0] * source[i];
    for (int tap = 1; tap < taps; ++tap) {
      TRIOPS_SIMD
      for (int64_t i = 0; i < kChunk; ++i) sums[i] += weights[tap] * source[tap * pitch + i];
    }
    TRIOPS_SIMD
    for (int64_t i = 0; i < kChunk; ++i) result[i] = sums[i];
  }

  // Adds `count` values, times each weight, to the runs that are `pitch` apart.
  static TRIOPS_INLINE void accumulate_scaled_rows(const A* weights, int taps, const A* source,
                                                   int64_t count, A* result, int64_t pitch) {
    for (int tap = 0; tap < taps; ++tap, result += pitch) {
      const A weight = weights[tap];
      for (int64_t first = 0; first < count; first += kChunk) {
        TRIOPS_SIMD
        for (int64_t i = 0; i < kChunk; ++i) result[first + i] += weight * source[first + i];
      }
    }
  }

  // Sums down each pixel column of a bin row, with the y weights or one of their derivatives.
  template <typename Table>
  TRIOPS_INLINE void sum_columns(const Table& table, int64_t roi, int row, int plane) {
    const AxisWeights<A> y = table.y(roi);
    const Range pixels = y.pixels[row];
    const Range span = table[roi].region.x;
    for (int x = span.begin; x < span.end; ++x) {
      weighted_sum(y.at(row, pixels.begin) + plane * y.stride, pixels.size(),
                   pixel(pixels.begin, x), row_pitch(), line(plane, x));
    }
  }

  const Params& params_;
  Shape shape_;
  int64_t image_ = 0;
  Region region_{};
  int64_t channel_ = 0;
  int64_t channels_ = 0;
  AlignedVector<A> map_;    // (region rows, region columns, kChunk)
  AlignedVector<A> lines_;  // (planes, region columns, kChunk)
  AlignedVector<A> bins_;   // (bins, kChunk)
};

// Calls body(task, group, chunk) for every chunk of every group. The group varies fastest, which
// balances large groups among the threads.
template <typename T, typename Body>
void run_tasks(const Params& params, const std::vector<Group>& groups, const Body& body) {
  const Shape& shape = params.shape;
  const auto count = static_cast<int64_t>(groups.size());
  const int64_t cost =
      kChunk * (shape.pixels() + shape.rois * shape.bins()) / max<int64_t>(count, 1);
  parallel_tasks(count * chunk_count(shape), cost,
                 [&]<SimdLevel>(int64_t begin, int64_t end) TRIOPS_LAMBDA_INLINE {
                   TransposedTask<T> task(params);
                   for (int64_t index = begin; index < end; ++index) {
                     task.start(groups[index % count], index / count);
                     body(task, groups[index % count], index / count);
                   }
                 });
}

}  // namespace triops::prroi
