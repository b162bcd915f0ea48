// The RoIs' axis weights, computed once for all channels by the CPU kernels.
#pragma once

#include <format>
#include <memory>
#include <span>
#include <stdexcept>

#include "common/cpu/isa_dispatch.h"
#include "common/cpu/parallel.h"
#include "prroi_pool/math.h"

namespace triops::prroi {

struct Region {
  Range y;
  Range x;

  TRIOPS_INLINE int64_t area() const { return int64_t{y.size()} * x.size(); }
};

template <typename A>
struct AxisWeights {
  const Range* pixels;  // For each bin.
  const A* weights;
  int origin;
  int stride;  // From a weight to its derivatives.

  TRIOPS_INLINE const A* at(int bin, int pixel) const {
    return weights + weight_index(bin, pixel - origin);
  }
};

template <typename A, int kWeightComponents>
class WeightTable {
 public:
  struct Entry {
    Box box;
    Region region;  // Has no area unless the box is valid and reaches the map.
    int64_t offset;
  };

  explicit WeightTable(const Params& params)
      : shape_(params.shape),
        entries_(std::make_unique_for_overwrite<Entry[]>(shape_.rois)),
        ranges_(std::make_unique_for_overwrite<Range[]>(shape_.rois * get_range_count())) {
    for_each_roi(32, [&](Entry& entry, int64_t roi) TRIOPS_LAMBDA_INLINE {
      entry.box = Box::read(params, roi);
      entry.region = {};
      if (entry.box.kind(shape_) != Box::Kind::kValid) return;
      entry.region = {entry.box.axis(params, true).pixels(0, shape_.pooled_height, shape_.height),
                      entry.box.axis(params, false).pixels(0, shape_.pooled_width, shape_.width)};
    });
    int64_t total = 0;
    for (int64_t roi = 0; roi < shape_.rois; ++roi) {
      Entry& entry = entries_[roi];
      if (!entry.box.in_batch(shape_)) throw_invalid_batch_index(entry.box, roi);
      entry.offset = total;
      if (entry.region.area() > 0)
        total += kWeightComponents * (int64_t{y_stride(entry)} + x_stride(entry));
    }
    weights_ = std::make_unique_for_overwrite<A[]>(total);
    for_each_roi(256, [&](const Entry& entry, int64_t roi) TRIOPS_LAMBDA_INLINE {
      if (entry.region.area() == 0) return;
      const std::span ranges(&ranges_[roi * get_range_count()], get_range_count());
      A* weights = &weights_[entry.offset];
      fill(entry.box.axis(params, true), params.inverse_pooled_size[0], entry.region.y,
           ranges.first(shape_.pooled_height), weights, y_stride(entry));
      fill(entry.box.axis(params, false), params.inverse_pooled_size[1], entry.region.x,
           ranges.last(shape_.pooled_width), weights + kWeightComponents * int64_t{y_stride(entry)},
           x_stride(entry));
    });
  }

  TRIOPS_INLINE const Entry& operator[](int64_t roi) const { return entries_[roi]; }

  TRIOPS_INLINE AxisWeights<A> y(int64_t roi) const {
    const Entry& entry = entries_[roi];
    return {&ranges_[roi * get_range_count()], &weights_[entry.offset], entry.region.y.begin,
            y_stride(entry)};
  }

  TRIOPS_INLINE AxisWeights<A> x(int64_t roi) const {
    const AxisWeights<A> before = y(roi);
    return {before.pixels + shape_.pooled_height,
            before.weights + kWeightComponents * int64_t{before.stride},
            entries_[roi].region.x.begin, x_stride(entries_[roi])};
  }

 private:
  // A bin's weights are written this many at a time. The next bin overwrites the excess.
  static constexpr int kWeightsPerStep = 8;

  TRIOPS_INLINE int64_t get_range_count() const {
    return shape_.pooled_height + shape_.pooled_width;
  }

  TRIOPS_INLINE int y_stride(const Entry& entry) const {
    return weight_index(shape_.pooled_height, entry.region.y.size()) + kWeightsPerStep;
  }

  TRIOPS_INLINE int x_stride(const Entry& entry) const {
    return weight_index(shape_.pooled_width, entry.region.x.size()) + kWeightsPerStep;
  }

  template <typename Body>
  void for_each_roi(int64_t cost, const Body& body) {
    parallel_tasks(shape_.rois, cost,
                   [&]<SimdLevel>(int64_t begin, int64_t end) TRIOPS_LAMBDA_INLINE {
                     for (int64_t roi = begin; roi < end; ++roi) body(entries_[roi], roi);
                   });
  }

  static TRIOPS_INLINE void fill(const Axis axis, double inverse_pooled_size, Range span,
                                 std::span<Range> bin_pixels, A* weights, int stride) {
    for (int bin = 0; bin < std::ssize(bin_pixels); ++bin) {
      // The span may have been rounded otherwise, without a fused multiply-add.
      Range pixels = axis.pixels(bin, bin + 1, span.end);
      pixels.begin = max(pixels.begin, span.begin);
      bin_pixels[bin] = pixels;
      for (int first = pixels.begin; first < pixels.end; first += kWeightsPerStep) {
        A* step = weights + weight_index(bin, first - span.begin);
        TRIOPS_SIMD
        for (int i = 0; i < kWeightsPerStep; ++i)
          axis.write_weight<kWeightComponents>(bin, inverse_pooled_size, first + i, step + i,
                                               stride);
      }
    }
  }

  [[noreturn]] void throw_invalid_batch_index(const Box& box, int64_t roi) const {
    throw std::runtime_error(
        std::format("rois: expected a batch index in [0, {}), got {:g} in row {}",
                    shape_.batch_size, box.index, roi));
  }

  Shape shape_;
  std::unique_ptr<Entry[]> entries_;
  std::unique_ptr<Range[]> ranges_;
  std::unique_ptr<A[]> weights_;
};

}  // namespace triops::prroi
