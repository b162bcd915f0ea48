// Selects the CUDA kernel of a pass: pure functions of sizes and device limits. The thresholds here
// and in the launch plans were measured on an H100 or an H200.
#pragma once

#include <array>

#include "common/tuning.h"
#include "inplace_abn/cuda/fused_plan.h"
#include "inplace_abn/cuda/register_plan.h"

namespace triops::abn {

enum class Kernel { kElementwise, kRegister, kFusedNchw, kFusedNhwc };

constexpr const char* get_name(Kernel kernel) {
  constexpr std::array kNames{"elementwise", "register", "fused_nchw", "fused_nhwc"};
  return kNames[static_cast<int>(kernel)];
}

// Where a plane is shorter than a sector, a block of the register kernel takes a few bytes from
// each of many cache lines. That is the fastest only up to these sizes.
constexpr int64_t kMaxRegisterKernelLines = 1280;
constexpr int64_t kMaxRegisterKernelElements = 3 << 18;

inline bool use_register_kernel(const Params& params, const DeviceLimits& limits) {
  const Shape& shape = params.shape;
  if (!is_piecewise_linear(params.activation) || params.residual.is_present()) return false;
  if (!plan_register_kernel(shape, params.dtype, params.is_aligned(), limits)) return false;
  const int element = get_element_size(params.dtype);
  const int64_t lines =
      shape.outer * min<int64_t>(shape.row() * element, kCacheLineBytes) / kCacheLineBytes;
  const bool is_profitable =
      shape.inner * element >= kSectorBytes ||
      (lines <= kMaxRegisterKernelLines && shape.elements() <= kMaxRegisterKernelElements);
  return get_override_or(TuningParam::abn_register, is_profitable);
}

// In training, 64 x 256 x 56 x 56 takes kFusedNchw, or kFusedNhwc if it is channels-last.
inline Kernel select_forward_kernel(const Params& params, const DeviceLimits& limits) {
  if (!params.reduces()) return Kernel::kElementwise;
  if (use_register_kernel(params, limits)) return Kernel::kRegister;
  const bool is_nhwc = use_nhwc_iterator(params.shape, params.dtype, params.is_aligned());
  return is_nhwc ? Kernel::kFusedNhwc : Kernel::kFusedNchw;
}

// Backward has the same kernels and conditions. It also reduces in eval mode, if a parameter needs
// a gradient.
inline Kernel select_backward_kernel(const Params& params, const DeviceLimits& limits) {
  return select_forward_kernel(params, limits);
}

}  // namespace triops::abn
