// The arithmetic of precise RoI pooling, for the CPU and the GPU.
//
// The mean of the bilinear interpolant over a bin separates into one weight for each axis: the
// mean, over the bin's interval, of the hat function around a pixel.
#pragma once

#include <cmath>

#include "prroi_pool/params.h"

namespace triops::prroi {

// A half-open range of pixels or of bins.
struct Range {
  int begin;
  int end;

  TRIOPS_INLINE int size() const { return end - begin; }
  TRIOPS_INLINE bool contains(int index) const { return begin <= index && index < end; }
};

// clamp(floor(value), low, high) for any value but NaN. The GPU's conversion saturates by itself.
TRIOPS_INLINE int floor_clamped(double value, int low, int high) {
#ifdef __CUDA_ARCH__
  return clamp(__double2int_rd(value), low, high);
#else
  return static_cast<int>(std::floor(clamp<double>(value, low, high)));
#endif
}

TRIOPS_INLINE int ceil_clamped(double value, int low, int high) {
  return -floor_clamped(-value, -high, -low);
}

template <typename A>
TRIOPS_INLINE A saturate(A value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(A) == 4) return __saturatef(value);
#endif
  return clamp(value, A(0), A(1));
}

// Neighboring bins share at most two pixels, so an axis's weights fit one short array.
TRIOPS_INLINE int weight_index(int bin, int pixel) { return pixel + 2 * bin; }

// The box gradient needs each weight, and its derivatives by the box's start and by its end.
constexpr int kWeightAndDerivatives = 3;

// One side of a box, in pixels.
struct Axis {
  double start;
  double bin_length;
  double inverse_bin_length;

  static TRIOPS_INLINE Axis between(double start, double end, double inverse_pooled_size) {
    // The floor keeps the inverse finite in float32.
    const double bin_length = max((end - start) * inverse_pooled_size, 1e-30);
    return {start, bin_length, 1 / bin_length};
  }

  // The pixels that have weight in bins [first, last). An edge that only rounding has taken past a
  // pixel's center doesn't bring in the next pixel.
  TRIOPS_INLINE Range pixels(int first, int last, int size) const {
    const double slack = min(bin_length, 1.0) * 0x1p-36;
    return {floor_clamped(start + first * bin_length + slack, 0, size),
            ceil_clamped(start + last * bin_length - slack, -1, size - 1) + 1};
  }

  // The bins in which some of these pixels have weight.
  TRIOPS_INLINE Range get_overlapping_bins(Range pixels, int bins) const {
    return {floor_clamped((pixels.begin - 1 - start) * inverse_bin_length, 0, bins),
            ceil_clamped((pixels.end - start) * inverse_bin_length, 0, bins)};
  }

  // Each half of the hat adds its overlap with the bin times its value in the overlap's middle.
  // Written so, nothing cancels however thin the bin is.
  template <typename A>
  TRIOPS_INLINE A weight(int bin, int pixel) const {
    const double low = (start - pixel) + bin * bin_length;
    const auto a = static_cast<A>(low);
    const auto b = static_cast<A>(low + bin_length);
    const auto length = static_cast<A>(bin_length);
    const A rising = saturate(min(min(b + 1, -a), length));
    const A falling = saturate(min(min(b, 1 - a), length));
    const A on_rising = 2 - saturate(-a) - saturate(-b);
    const A on_falling = 2 - saturate(a) - saturate(b);
    return (rising * on_rising + falling * on_falling) * static_cast<A>(inverse_bin_length / 2);
  }

  // Writes a weight, and if kCount allows, its two derivatives `stride` further on each.
  template <int kCount, typename A>
  TRIOPS_INLINE void write_weight(int bin, double inverse_pooled_size, int pixel, A* weights,
                                  int stride) const {
    weights[0] = weight<A>(bin, pixel);
    if constexpr (kCount == kWeightAndDerivatives) {
      // The hat's slope is +1 between the first two of these fractions of the bin, and then -1.
      const double low = (start - pixel) + bin * bin_length;
      const double t_left = saturate((-1 - low) * inverse_bin_length);
      const double t_center = saturate(-low * inverse_bin_length);
      const double t_right = saturate((1 - low) * inverse_bin_length);
      const double d_shift = (t_center - t_left) - (t_right - t_center);
      const double d_bin_end = ((t_center - t_left) * (t_center + t_left) -
                                (t_right - t_center) * (t_right + t_center)) /
                               2;
      const double d_end = (d_shift * bin + d_bin_end) * inverse_pooled_size;
      weights[stride] = static_cast<A>(d_shift - d_end);
      weights[stride + stride] = static_cast<A>(d_end);
    }
  }
};

// A RoI, with its corners in pixels.
struct Box {
  enum class Kind { kValid, kEmpty, kInvalid };  // The last two give zeros and NaN.

  double index, x1, y1, x2, y2;

  template <typename T>
  static TRIOPS_INLINE Box from_row(const T* row, double scale) {
    return {rint(static_cast<double>(to_acc_type(row[0]))), to_acc_type(row[1]) * scale,
            to_acc_type(row[2]) * scale, to_acc_type(row[3]) * scale, to_acc_type(row[4]) * scale};
  }

  static TRIOPS_INLINE Box read(const Params& params, int64_t roi) {
    return params.rois.visit(
        [&](const auto* rois) { return from_row(rois + roi * kRoiColumns, params.spatial_scale); });
  }

  TRIOPS_INLINE bool in_batch(const Shape& shape) const {
    return index >= 0 && index < static_cast<double>(shape.batch_size);
  }

  TRIOPS_INLINE Kind kind(const Shape& shape) const {
    // A length is finite only if both of its ends are.
    constexpr double kLargest = std::numeric_limits<double>::max();
    if (!(in_batch(shape) && fabs(y2 - y1) <= kLargest && fabs(x2 - x1) <= kLargest))
      return Kind::kInvalid;
    return y2 > y1 && x2 > x1 ? Kind::kValid : Kind::kEmpty;
  }

  TRIOPS_INLINE int64_t image() const { return static_cast<int64_t>(index); }

  TRIOPS_INLINE bool overlaps_area(int image, Range y, Range x) const {
    return index == image && y2 > y.begin - 1 && y1 < y.end && x2 > x.begin - 1 && x1 < x.end;
  }

  TRIOPS_INLINE Axis axis(const Params& params, bool vertical) const {
    return Axis::between(vertical ? y1 : x1, vertical ? y2 : x2,
                         vertical ? params.inverse_pooled_size[0] : params.inverse_pooled_size[1]);
  }
};

// Adds one pixel column's part of the gradient of (x1, y1, x2, y2). The first three arguments are
// the column's sums with the y weights and with their derivatives, times the output's gradient.
template <typename A>
TRIOPS_INLINE void accumulate_corner_gradients(const A& column, const A& d_y1, const A& d_y2,
                                               const A* x_weights, int stride, A& x1, A& y1, A& x2,
                                               A& y2) {
  x1 += x_weights[stride] * column;
  y1 += x_weights[0] * d_y1;
  x2 += x_weights[stride + stride] * column;
  y2 += x_weights[0] * d_y2;
}

}  // namespace triops::prroi
