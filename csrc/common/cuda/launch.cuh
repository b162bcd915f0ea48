// The host's side of the CUDA kernels: errors, device limits and launching.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <array>
#include <atomic>
#include <mutex>
#include <source_location>
#include <stdexcept>
#include <string>

#include "common/context.h"
#include "common/cuda/thread_index.cuh"
#include "common/int_math.h"
#include "common/tuning.h"

namespace triops {

constexpr int kMaxDevices = 128;

// For launch(), the function's name includes the kernel's.
inline void check_cuda_status(
    cudaError_t status, const std::source_location& location = std::source_location::current()) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, which the next launch would report again.
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status) + ", at " +
                           location.file_name() + ":" + std::to_string(location.line()) + " in " +
                           location.function_name());
}

inline void fill_zero_async(void* data, size_t bytes, const Context& context) {
  check_cuda_status(cudaMemsetAsync(data, 0, bytes, static_cast<cudaStream_t>(context.stream)));
}

inline int get_device_attribute(cudaDeviceAttr attribute, int device) {
  int value = 0;
  check_cuda_status(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

// The multiprocessors of the stream's context, of which a green context has only some.
inline int get_stream_multiprocessors([[maybe_unused]] const Context& context, int device_count) {
#if CUDART_VERSION >= 12050
  // Through the runtime, so that the module loads on a machine with no driver.
  const auto find_driver_function = [](const char* name) {
    constexpr int kFirstVersionWithGreenContexts = 12040;
    void* function = nullptr;
    if (cudaGetDriverEntryPointByVersion(name, &function, kFirstVersionWithGreenContexts,
                                         cudaEnableLegacyStream, nullptr) != cudaSuccess) {
      cudaGetLastError();
    }
    return function;
  };
  static const auto get_context =
      reinterpret_cast<CUresult (*)(CUstream, CUcontext*)>(find_driver_function("cuStreamGetCtx"));
  static const auto get_resource =
      reinterpret_cast<decltype(&cuCtxGetDevResource)>(find_driver_function("cuCtxGetDevResource"));
  CUcontext stream_context = nullptr;
  CUdevResource resource{};
  if (get_context != nullptr && get_resource != nullptr &&
      get_context(static_cast<CUstream>(context.stream), &stream_context) == CUDA_SUCCESS &&
      get_resource(stream_context, &resource, CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS) {
    return clamp(static_cast<int>(resource.sm.smCount), 1, device_count);
  }
#endif
  return device_count;
}

inline DeviceLimits get_device_limits(const Context& context) {
  if (context.limits) return *context.limits;
  static std::array<std::once_flag, kMaxDevices> once_flags;
  static std::array<DeviceLimits, kMaxDevices> cached_limits;
  const int device = context.device;
  std::call_once(once_flags.at(device), [&] {
    cached_limits[device] = {
        get_device_attribute(cudaDevAttrMultiProcessorCount, device),
        get_device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device),
        get_device_attribute(cudaDevAttrReservedSharedMemoryPerBlock, device)};
  });
  DeviceLimits limits = cached_limits[device];
  limits.multiprocessors = get_stream_multiprocessors(context, limits.multiprocessors);
  return context.limits.emplace(apply_overrides(reserve_multiprocessors(limits)));
}

// For __launch_bounds__. sm_75 holds 1024 threads per multiprocessor, and ptxas ignores a minimum
// block count above that, with a warning. Every other architecture holds at least 1536.
constexpr int clamp_resident_blocks([[maybe_unused]] int block_threads, int block_count) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 750
  return min(block_count, 1024 / block_threads);
#else
  return block_count;
#endif
}

struct LaunchShape {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  bool cooperative = false;  // All blocks run at once, and so may wait for each other.
};

template <auto kKernel, typename... Arguments>
void launch(const Context& context, const LaunchShape& shape, const Arguments&... arguments) {
  if (shape.blocks == 0) return;

  static std::array<std::atomic<bool>, kMaxDevices> has_opted_in{};
  if (shape.shared_bytes > 0 && !has_opted_in.at(context.device)) {
    cudaFuncAttributes attributes;
    check_cuda_status(cudaFuncGetAttributes(&attributes, kKernel));
    const int max_dynamic_bytes =
        get_device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, context.device) -
        static_cast<int>(attributes.sharedSizeBytes);
    check_cuda_status(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                           max_dynamic_bytes));
    has_opted_in[context.device] = true;
  }

  cudaLaunchAttribute cooperative{};
  cooperative.id = cudaLaunchAttributeCooperative;
  cooperative.val.cooperative = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(checked_int32_cast(shape.blocks));
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  config.attrs = &cooperative;
  config.numAttrs = shape.cooperative ? 1 : 0;
  check_cuda_status(cudaLaunchKernelEx(&config, kKernel, arguments...));
}

}  // namespace triops
