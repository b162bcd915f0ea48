// The inputs of SeparablePooling: a RoI's weight tables, and channel vectors, which are
// kChannelsPerThread channels of one pixel.
#pragma once

#include "common/cuda/vector_io.cuh"
#include "prroi_pool/cuda/launch_plans.h"

namespace triops::prroi {

// Reads eight channels of a pixel. Where the map has fewer, the last one repeats.
template <typename T>
class ChannelVectorLoader {
 public:
  ChannelVectorLoader(const Params& params, const T* features)
      : vectors_(params.channels_last && params.shape.channels % kChannelsPerThread == 0 &&
                 is_vector_aligned(features)) {
    for (int i = 0; i < kChannelsPerThread; ++i) {
      channels_[i] =
          features + clamp<int64_t>(params.shape.channels - 1, 0, i) * params.channel_stride();
    }
  }

  // Calls `body` with a function from the first channel's offset to a channel vector.
  template <typename Body>
  TRIOPS_DEVICE void with_loader(const Body& body) const {
    if (vectors_) {
      return body([&](auto offset) {
        RegisterFragment<T, kChannelsPerThread, true> fragment;
#pragma unroll
        for (int i = 0; i < kChannelsPerThread; i += Vec128<T>::kSize)
          fragment.load(i, channels_[0] + offset + i);
        return fragment;
      });
    }
    body([&](auto offset) {
      RegisterFragment<T, kChannelsPerThread, false> fragment;
#pragma unroll
      for (int i = 0; i < kChannelsPerThread; ++i) fragment.load(i, channels_[i] + offset);
      return fragment;
    });
  }

 private:
  const T* channels_[kChannelsPerThread];  // With these, one 32-bit offset serves all eight loads.
  bool vectors_;
};

// A RoI's table is a range of pixels for each bin row and then each bin column, and
// kWeightComponents arrays of weights along y and then along x. `lane_count` lanes fill in entry
// `index`.
template <int kWeightComponents, typename A>
TRIOPS_DEVICE void write_bin_weights(const Params& params, const Box& box, int index, int lane_rank,
                                     int lane_count, Range* ranges, A* weights) {
  const Shape& shape = params.shape;
  const bool vertical = index < shape.pooled_height;
  const Axis axis = box.axis(params, vertical);
  const int bin = vertical ? index : index - shape.pooled_height;
  const Range pixels = axis.pixels(bin, bin + 1, vertical ? shape.height : shape.width);
  if (lane_rank == 0) ranges[index] = pixels;
  if (!vertical) weights += kWeightComponents * y_weight_count(shape);
#pragma unroll 1
  for (int pixel = pixels.begin + lane_rank; pixel < pixels.end; pixel += lane_count) {
    axis.write_weight<kWeightComponents>(bin, params.inverse_pooled_size[vertical ? 0 : 1], pixel,
                                         weights + weight_index(bin, pixel),
                                         vertical ? y_weight_count(shape) : x_weight_count(shape));
  }
}

}  // namespace triops::prroi
