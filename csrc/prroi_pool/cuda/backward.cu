// The backward passes of precise RoI pooling on the GPU.
#include "common/cuda/launch.cuh"
#include "common/kernel_trace.h"
#include "prroi_pool/cuda/backward_features_kernel.cuh"
#include "prroi_pool/cuda/backward_rois_kernel.cuh"
#include "prroi_pool/cuda/backward_rois_large_bin_kernel.cuh"
#include "prroi_pool/cuda/backward_single_bin_kernel.cuh"
#include "prroi_pool/cuda/heuristics.h"

namespace triops::prroi {

void run_backward_features(const Params& params, const void* grad_output, void* grad_features,
                           Context& context) {
  const BackwardKernel kernel = kernel_trace.record(
      select_backward_kernel(params, Gradient::kFeatures, get_device_limits(context)));
  dispatch_dtype(params.dtype, [&]<typename T>() {
    const auto* grads = static_cast<const T*>(grad_output);
    auto* result = static_cast<T*>(grad_features);
    if (kernel == BackwardKernel::kSingleBin) {
      launch_backward_single_bin_kernel(params, grads, result, context);
    } else if (kernel == BackwardKernel::kColumnTile) {
      launch_backward_features_kernel<ColumnTile<T>>(params, grads, result, context);
    } else {
      launch_backward_features_kernel<ChannelTile<T>>(params, grads, result, context);
    }
  });
}

void run_backward_rois(const Params& params, const void* features, const void* grad_output,
                       const TypeErasedArray& grad_rois, Context& context) {
  const BackwardKernel kernel = kernel_trace.record(
      select_backward_kernel(params, Gradient::kRois, get_device_limits(context)));
  dispatch_dtype(params.dtype, [&]<typename T>() {
    const auto* source = static_cast<const T*>(features);
    const auto* grads = static_cast<const T*>(grad_output);
    if (kernel == BackwardKernel::kRoisLargeBin) {
      launch_backward_rois_large_bin_kernel(params, source, grads, grad_rois, context);
    } else if (kernel == BackwardKernel::kRoisSeparableGlobal) {
      launch_backward_rois_kernel<T, true>(params, source, grads, grad_rois, context);
    } else {
      launch_backward_rois_kernel<T, false>(params, source, grads, grad_rois, context);
    }
  });
}

}  // namespace triops::prroi
