// Sums over several blocks, in a fixed order.
#pragma once

#include "common/cuda/reduce.cuh"
#include "common/cuda/thread_index.cuh"
#include "prroi_pool/cuda/launch_plans.h"

namespace triops::prroi {

// The results' indexes for a block's sums: first, first + step, and so on.
struct SumIndexes {
  int64_t first;
  int64_t step;
  int count;
};

// With more than one part, the launch must be cooperative. store(index, sum) takes the results.
class PartialSums {
 public:
  PartialSums(int64_t count, int64_t parts, Context& context)
      : count_(count),
        parts_(parts),
        partials_(parts > 1 ? context.allocate<double>(count * parts) : nullptr) {}

  // Lane i passes its warp's term of the block's sum i. Two calls need a barrier between them.
  template <typename Store>
  TRIOPS_DEVICE void add_part(int part, const SumIndexes& indexes, double warp_value,
                              const Store& store) const {
    __shared__ double warp_values[kMaxThreads];
    warp_values[thread_index()] = warp_value;
    __syncthreads();
    if (thread_index() >= indexes.count) return;
    double sum = 0;
    for (int i = thread_index(); i < block_threads(); i += kWarpSize) sum += warp_values[i];
    const int64_t index = indexes.first + thread_index() * indexes.step;
    if (parts_ == 1) return store(index, sum);
    partials_[index * parts_ + part] = sum;
  }

  // All threads of the launch call this last.
  template <typename Store>
  TRIOPS_DEVICE void reduce_parts(const Store& store) const {
    if (parts_ == 1) return;
    cg::this_grid().sync();
    for (int64_t index = blockIdx.x * block_warps() + warp_index(); index < count_;
         index += gridDim.x * block_warps()) {
      double sum = 0;
      for (int64_t part = lane_index(); part < parts_; part += kWarpSize) {
        sum += partials_[index * parts_ + part];
      }
      sum = warp_all_reduce_sum(sum);
      if (lane_index() == 0) store(index, sum);
    }
  }

 private:
  int64_t count_;
  int64_t parts_;
  double* partials_;  // (count, parts)
};

// The boxes' gradient, from sums in pixels.
class RoiGradientSums {
 public:
  RoiGradientSums(const Params& params, const TypeErasedArray& grad_rois, int64_t parts,
                  Context& context)
      : sums_(params.shape.rois * kRoiColumns, parts, context),
        store_{grad_rois, params.spatial_scale} {}

  template <typename A>
  TRIOPS_DEVICE void add_part(int64_t roi, int part, const A (&own)[kRoiColumns]) const {
    A warp_value = 0;
#pragma unroll
    for (int i = 1; i < kRoiColumns; ++i) {
      const A sum = warp_all_reduce_sum(own[i]);
      if (lane_index() == i) warp_value = sum;
    }
    sums_.add_part(part, {roi * kRoiColumns, 1, kRoiColumns}, warp_value, store_);
  }

  TRIOPS_DEVICE void reduce_parts() const { sums_.reduce_parts(store_); }

 private:
  struct Store {
    TypeErasedArray grad_rois;
    double scale;

    TRIOPS_DEVICE void operator()(int64_t index, double sum) const {
      grad_rois.store(index, sum * scale);
    }
  };

  PartialSums sums_;
  Store store_;
};

}  // namespace triops::prroi
