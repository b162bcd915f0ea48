// How the backward kernels write sums or zeros to the grid's gradient.
#pragma once

#include "common/cuda/thread_index.cuh"
#include "common/cuda/vector_io.cuh"
#include "cubic_feature_sampling/params.h"

namespace triops::cubic {

template <typename T, int kPack>
TRIOPS_DEVICE void store_sums(const AlignedArray<Acc<T>, kPack>& sums, bool channels_last,
                              int64_t channel_stride, T* result) {
  AlignedArray<T, kPack> rounded;
#pragma unroll
  for (int i = 0; i < kPack; ++i) rounded.values[i] = from_acc_type<T>(sums.values[i]);
  if (kPack > 1 && channels_last) {
    *reinterpret_cast<AlignedArray<T, kPack>*>(result) = rounded;
    return;
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i) result[i * channel_stride] = rounded.values[i];
}

// Zeroes `count` elements with `group_size` threads, which must be at least a vector's elements.
template <typename T>
TRIOPS_DEVICE void clear_run(T* first, int count, int lane_rank, int group_size) {
  constexpr int kSize = Vec128<T>::kSize;
  const auto head =
      min(static_cast<int>(-reinterpret_cast<uintptr_t>(first) / sizeof(T) % kSize), count);
  const int vectors = (count - head) / kSize;
  if (lane_rank < head) first[lane_rank] = T{};
#pragma unroll 1
  for (int i = lane_rank; i < vectors; i += group_size)
    reinterpret_cast<uint4*>(first + head)[i] = uint4{};
  if (const int last = head + vectors * kSize + lane_rank; last < count) first[last] = T{};
}

// Zeroes a run of vertices with `split_count` warps. In a channels-last grid, `channels` must be
// all channels.
template <typename T>
TRIOPS_DEVICE void clear_vertices(const Params& params, T* first, int vertices, int channels,
                                  int split_index, int split_count) {
  if (params.channels_last)
    return clear_run(first, vertices * channels, split_index * kWarpSize + lane_index(),
                     split_count * kWarpSize);
#pragma unroll 1
  for (int channel = split_index; channel < channels; channel += split_count)
    clear_run(first + int64_t{channel} * params.shape.vertices(), vertices, lane_index(),
              kWarpSize);
}

}  // namespace triops::cubic
