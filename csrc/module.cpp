// The Python module: the device probe, and the tests' access to the heuristics. Importing it also
// registers the operators. torch's copy of pybind11 rejects the stable-ABI macro.
#undef TORCH_TARGET_VERSION

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <string>
#include <vector>

#include "common/cpu/isa_dispatch.h"
#include "common/kernel_trace.h"
#include "common/tuning.h"
#include "cubic_feature_sampling/cuda/heuristics.h"
#include "inplace_abn/cuda/heuristics.h"
#include "prroi_pool/cuda/heuristics.h"

namespace py = pybind11;

namespace triops {

#ifdef USE_CUDA
std::string cuda_problem(int device);
#endif

namespace {

// A negative `value` removes the override.
void set_tuning_override(const std::string& name, int value) {
#define TRIOPS_SET_OVERRIDE(param) \
  if (name == #param) return set_override(TuningParam::param, value);
  TRIOPS_TUNING_PARAMS(TRIOPS_SET_OVERRIDE)
#undef TRIOPS_SET_OVERRIDE
  throw py::key_error(name);
}

// These three return the names of the CUDA kernels that an H100 would run, forward and backward,
// under the current overrides. They need no GPU.
using Names = std::vector<std::string>;

Names select_abn_kernels(const std::array<int64_t, 3>& shape, int dtype, bool is_aligned) {
  alignas(kVectorBytes) static constexpr char kSource[2] = {};
  const abn::Params params{.dtype = static_cast<Dtype>(dtype),
                           .shape = {shape[0], shape[1], shape[2]},
                           .source = &kSource[is_aligned ? 0 : 1],
                           .training = true};
  const DeviceLimits limits = apply_overrides({});
  return {get_name(abn::select_forward_kernel(params, limits)),
          get_name(abn::select_backward_kernel(params, limits))};
}

Names select_prroi_kernels(const std::array<int, 4>& map, int rois, const std::array<int, 2>& bins,
                           int dtype, bool channels_last) {
  const prroi::Params params{.dtype = static_cast<Dtype>(dtype),
                             .shape = {map[0], map[1], map[2], map[3], rois, bins[0], bins[1]},
                             .channels_last = channels_last};
  const DeviceLimits limits = apply_overrides({});
  return {get_name(prroi::select_forward_kernel(params, limits)),
          get_name(prroi::select_backward_kernel(params, prroi::Gradient::kFeatures, limits)),
          get_name(prroi::select_backward_kernel(params, prroi::Gradient::kRois, limits))};
}

Names select_cubic_kernels(const std::array<int, 5>& grid, int points, int neighborhood_size,
                           int dtype, bool channels_last) {
  const cubic::Params params{
      .dtype = static_cast<Dtype>(dtype),
      .shape = {grid[0], grid[1], points, neighborhood_size, {grid[2], grid[3], grid[4]}},
      .channels_last = channels_last};
  return {get_name(cubic::select_forward_kernel(params)),
          get_name(cubic::select_backward_kernel(params))};
}

}  // namespace
}  // namespace triops

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("set_tuning_override", &triops::set_tuning_override);
  module.def("start_kernel_trace", [] { triops::kernel_trace.start(); });
  module.def("stop_kernel_trace", [] { return triops::kernel_trace.stop(); });
  module.def("select_abn_kernels", &triops::select_abn_kernels);
  module.def("select_prroi_kernels", &triops::select_prroi_kernels);
  module.def("select_cubic_kernels", &triops::select_cubic_kernels);
#ifdef USE_CUDA
  module.def("set_shares_gpu", [](bool shares_gpu) { triops::shares_gpu = shares_gpu; });
  module.def("device_problem", &triops::cuda_problem);
#else
  module.def("simd_level", [] { return static_cast<int>(triops::get_simd_level()); });
#endif
}
