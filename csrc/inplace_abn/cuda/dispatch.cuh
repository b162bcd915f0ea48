// Launches the kernel that the heuristics select. Forward and backward share their kernels.
#pragma once

#include "common/kernel_trace.h"
#include "inplace_abn/cuda/elementwise_kernel.cuh"
#include "inplace_abn/cuda/fused_kernel.cuh"
#include "inplace_abn/cuda/heuristics.h"
#include "inplace_abn/cuda/register_kernel.cuh"

namespace triops::abn {

template <typename T, Pass kPass>
void launch_selected_kernel(Kernel kernel, const Params& params, Context& context) {
  switch (kernel_trace.record(kernel)) {
    case Kernel::kElementwise:
      return launch_elementwise_kernel<T, kPass>(params, context);
    case Kernel::kRegister:
      return launch_register_kernel<T, kPass>(params, context);
    case Kernel::kFusedNchw:
      return launch_fused_kernel<T, kPass, false>(params, context);
    case Kernel::kFusedNhwc:
      return launch_fused_kernel<T, kPass, true>(params, context);
  }
}

}  // namespace triops::abn
