// The GPU's max pooling on the CPU, so that tests and sanitizers cover it where there is no GPU.
// Models don't use it, because stock PyTorch's CPU kernel is faster.
#include "common/cpu/parallel.h"
#include "max_pool/math.h"

namespace triops::max_pool {

void run_pass(const Params& params, Context& /*context*/) {
  dispatch_dtype(params.dtype, [&]<typename T>() {
    parallel_ranges(params.total_result_rows, params.vectors_per_row,
                    [&](int64_t begin, int64_t end) {
                      for (int64_t row = begin; row < end; ++row)
                        compute_row<T>(params, static_cast<int>(row), 0, 1);
                    });
  });
}

}  // namespace triops::max_pool
