// Gridding and its reverse on the CPU.
#include "point_cloud_ops/cpu/device.h"
#include "point_cloud_ops/gridding_math.h"

namespace triops::point_cloud {

void run_gridding_forward(const GriddingParams& params, Context& context) {
  compute_grid(params, CpuDevice{context});
}

void run_gridding_backward(const GriddingParams& params, Context& context) {
  compute_point_gradient(params, CpuDevice{context});
}

void run_reverse_forward(const ReverseParams& params, Context& context) {
  compute_cell_points(params, CpuDevice{context});
}

void run_reverse_backward(const ReverseParams& params, Context& context) {
  compute_grid_gradient(params, CpuDevice{context});
}

}  // namespace triops::point_cloud
