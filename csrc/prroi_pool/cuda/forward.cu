// The forward pass of precise RoI pooling on the GPU.
#include "common/cuda/launch.cuh"
#include "common/kernel_trace.h"
#include "prroi_pool/cuda/forward_direct_kernel.cuh"
#include "prroi_pool/cuda/forward_large_bin_kernel.cuh"
#include "prroi_pool/cuda/forward_separable_kernel.cuh"
#include "prroi_pool/cuda/heuristics.h"

namespace triops::prroi {

void run_forward(const Params& params, const void* features, void* output, Context& context) {
  const DeviceLimits limits = get_device_limits(context);
  const ForwardKernel kernel = kernel_trace.record(select_forward_kernel(params, limits));
  dispatch_dtype(params.dtype, [&]<typename T>() {
    const auto* source = static_cast<const T*>(features);
    auto* result = static_cast<T*>(output);
    switch (kernel) {
      case ForwardKernel::kLargeBin:
        return launch_forward_large_bin_kernel(params, source, result, context);
      case ForwardKernel::kDirectWarp:
        return launch_forward_direct_kernel<T, kWarpSize>(params, source, result, context);
      case ForwardKernel::kDirectSubwarp:
        return launch_forward_direct_kernel<T, kMinLanesPerBin>(params, source, result, context);
      case ForwardKernel::kSeparable:
        return launch_forward_separable_kernel<T, false>(params, source, result, context);
      case ForwardKernel::kSeparableGlobal:
        return launch_forward_separable_kernel<T, true>(params, source, result, context);
    }
  });
}

}  // namespace triops::prroi
