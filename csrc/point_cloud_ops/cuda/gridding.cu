// Gridding and its reverse on the GPU.
#include "point_cloud_ops/cuda/device.cuh"
#include "point_cloud_ops/gridding_math.h"

namespace triops::point_cloud {

void run_gridding_forward(const GriddingParams& params, Context& context) {
  compute_grid(params, CudaDevice{context});
}

void run_gridding_backward(const GriddingParams& params, Context& context) {
  compute_point_gradient(params, CudaDevice{context});
}

void run_reverse_forward(const ReverseParams& params, Context& context) {
  compute_cell_points(params, CudaDevice{context});
}

void run_reverse_backward(const ReverseParams& params, Context& context) {
  compute_grid_gradient(params, CudaDevice{context});
}

}  // namespace triops::point_cloud
