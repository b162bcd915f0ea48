// Asks the driver whether this build can run on a GPU, without launching anything.
#include <cuda_runtime.h>

#include <string>

namespace triops {
namespace {

__global__ void probe() {}

}  // namespace

// Empty if the kernels run on the current device, which is `device`. cudaSetDevice must not be
// called here: it would replace the caller's green context with the primary one.
std::string cuda_problem(int device) {
  cudaFuncAttributes attributes;
  int cooperative = 0;
  cudaError_t status = cudaFuncGetAttributes(&attributes, probe);
  if (status == cudaSuccess) {
    status = cudaDeviceGetAttribute(&cooperative, cudaDevAttrCooperativeLaunch, device);
  }
  cudaGetLastError();
  if (status != cudaSuccess) return cudaGetErrorString(status);
  return cooperative != 0 ? "" : "the device does not support cooperative launches";
}

}  // namespace triops
