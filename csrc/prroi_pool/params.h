// What the precise RoI pooling bindings hand to the CPU and CUDA kernels.
#pragma once

#include "common/context.h"
#include "common/dtype.h"
#include "common/int_math.h"
#include "common/macros.h"

namespace triops::prroi {

constexpr int kRoiColumns = 5;  // batch index, x1, y1, x2, y2

struct Shape {
  int64_t batch_size;
  int64_t channels;
  int height;
  int width;
  int64_t rois;
  int pooled_height;
  int pooled_width;

  TRIOPS_INLINE int64_t pixels() const { return int64_t{height} * width; }
  TRIOPS_INLINE int bins() const { return pooled_height * pooled_width; }
};

// The pooled tensor is contiguous. The map is contiguous or channels-last.
struct Params {
  Dtype dtype;
  Shape shape;
  bool channels_last;
  TypeErasedArray rois;
  double spatial_scale;
  double inverse_pooled_size[2];  // Of a box's height and of its width.

  TRIOPS_INLINE int64_t channel_stride() const { return channels_last ? 1 : shape.pixels(); }
  TRIOPS_INLINE int64_t pixel_stride() const { return channels_last ? shape.channels : 1; }

  TRIOPS_INLINE int64_t map_offset(int64_t image, int64_t channel, int y, int x) const {
    return image * shape.channels * shape.pixels() + channel * channel_stride() +
           (int64_t{y} * shape.width + x) * pixel_stride();
  }

  TRIOPS_INLINE int64_t pooled_offset(int64_t roi, int64_t channel) const {
    return (roi * shape.channels + channel) * shape.bins();
  }
};

void run_forward(const Params& params, const void* features, void* output, Context& context);

void run_backward_features(const Params& params, const void* grad_output, void* grad_features,
                           Context& context);

void run_backward_rois(const Params& params, const void* features, const void* grad_output,
                       const TypeErasedArray& grad_rois, Context& context);

}  // namespace triops::prroi
