// A lane's column of a tile, for the kernels that read bins straight from the map.
#pragma once

#include "common/cuda/thread_index.cuh"
#include "common/cuda/vector_io.cuh"

namespace triops::prroi {

// The tile has as many rows as a lane group has lanes, so that lane i can hold the weight of row i.
template <typename T, int kRows, int kChannels>
class TileColumn {
 public:
  // Rows from `rows` on and channels from `channels` on are zero.
  TRIOPS_DEVICE TileColumn(const T* source, int rows, int64_t row_stride, int channels = 1,
                           int64_t channel_stride = 0) {
#pragma unroll
    for (int k = 0; k < kChannels; ++k, source += channel_stride) {
      const T* tap = source;
#pragma unroll
      for (int i = 0; i < kRows; ++i, tap += row_stride) {
        if (i < rows && (k == 0 || k < channels))
          values_[k][i] = kRows == kWarpSize ? load_streaming(tap) : *tap;
      }
    }
  }

  // Adds each channel's weighted rows to its sum.
  TRIOPS_DEVICE void reduce_rows(Acc<T> own_weight, Acc<T>* sums) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Acc<T> weight = __shfl_sync(kFullWarp, own_weight, i, kRows);
#pragma unroll
      for (int k = 0; k < kChannels; ++k) sums[k] += weight * to_acc_type(values_[k][i]);
    }
  }

 private:
  T values_[kChannels][kRows] = {};
};

}  // namespace triops::prroi
