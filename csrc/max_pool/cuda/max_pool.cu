// Max pooling on the GPU, forward and backward.
#include "common/cuda/launch.cuh"
#include "max_pool/math.h"

namespace triops::max_pool {
namespace {

constexpr int kBlockThreads = 128;
// Rows are split among blocks until the grid has this many, about two for each that is resident.
constexpr int kMinBlocks = 4096;

// Grid: `blocks_per_row` blocks for each row of the result. No shared memory or synchronization.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    max_pool_kernel(const TRIOPS_GRID_CONSTANT Params params, FastDivmod blocks_per_row) {
  const int block = static_cast<int>(blockIdx.x);
  compute_row<T>(params, blocks_per_row.quotient(block),
                 blocks_per_row.remainder(block) * kBlockThreads + thread_index(),
                 blocks_per_row.value() * kBlockThreads);
}

}  // namespace

void run_pass(const Params& params, Context& context) {
  const int64_t row_count = params.total_result_rows;
  const int64_t blocks_per_row = min<int64_t>(ceil_div(int64_t{kMinBlocks}, row_count),
                                              ceil_div(params.vectors_per_row, kBlockThreads));
  dispatch_dtype(params.dtype, [&]<typename T>() {
    launch<max_pool_kernel<T>>(context, {row_count * blocks_per_row, kBlockThreads}, params,
                               FastDivmod(blocks_per_row));
  });
}

}  // namespace triops::max_pool
