// Selects the CPU kernels: pure functions of sizes. The thresholds were measured on an AMD EPYC.
#pragma once

#include <array>

#include "common/tuning.h"
#include "cubic_feature_sampling/params.h"

namespace triops::cubic {

enum class CpuKernel { kForwardPoints, kForwardTiles, kBackwardSparse, kBackwardTiles };

constexpr const char* get_name(CpuKernel kernel) {
  constexpr std::array kNames{"forward_points", "forward_tiles", "backward_sparse",
                              "backward_tiles"};
  return kNames[static_cast<int>(kernel)];
}

inline CpuKernel select_forward_cpu_kernel(const Params& params) {
  constexpr int64_t kMinChannels = 8;
  // Transposing a vertex takes longer in float64, and gathering one doesn't.
  const int max_vertices_per_row = params.dtype == Dtype::kFloat64 ? 3 : 8;
  const Shape& shape = params.shape;
  const bool is_profitable =
      shape.channels >= kMinChannels && shape.rows() >= shape.vertices() / max_vertices_per_row;
  const bool by_tile =
      !params.channels_last && get_override_or(TuningParam::cubic_tiled, is_profitable);
  return by_tile ? CpuKernel::kForwardTiles : CpuKernel::kForwardPoints;
}

// Where few vertices have a gradient, writing only those is faster than transposing every tile.
inline CpuKernel select_backward_cpu_kernel(const Params& params) {
  constexpr int kMaxVerticesPerRow = 6;
  const bool is_profitable = params.shape.rows() >= params.shape.vertices() / kMaxVerticesPerRow;
  const bool by_tile =
      params.channels_last || get_override_or(TuningParam::cubic_tiled, is_profitable);
  return by_tile ? CpuKernel::kBackwardTiles : CpuKernel::kBackwardSparse;
}

}  // namespace triops::cubic
