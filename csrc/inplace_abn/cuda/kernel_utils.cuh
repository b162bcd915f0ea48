// What the GPU kernels of activated batch norm share.
#pragma once

#include "common/cuda/vector_io.cuh"
#include "common/fast_divmod.h"
#include "inplace_abn/math.h"

namespace triops::abn {

inline FastDivmod make_clamped_divmod(int64_t value) {
  return FastDivmod(clamp<int64_t>(value, 1, 1 << 30));
}

TRIOPS_DEVICE const void* get_input_pointer(const Params& params, int tensor) {
  return tensor == 0 ? params.source : params.grad_output;
}

// For one thread of the grid to call.
TRIOPS_DEVICE void count_batch(const Params& params) {
  if (params.counts_batch())
    atomicAdd(reinterpret_cast<unsigned long long*>(params.num_batches_tracked), 1ULL);
}

// Converts one vector of each input, `pitch` apart.
template <Pass kPass, typename T>
TRIOPS_DEVICE Elements<Acc<T>, Vec128<T>::kSize> unpack_vectors(const Vec128<T>* inputs,
                                                                int pitch) {
  constexpr int kSize = Vec128<T>::kSize;
  Elements<Acc<T>, kSize> elements{};
  load_aligned<kSize>(inputs[0].values, elements.values);
  if constexpr (kInputs<kPass> == 2) load_aligned<kSize>(inputs[pitch].values, elements.grads);
  return elements;
}

// Whether a pass has a Residual to read or write.
template <Pass kPass>
TRIOPS_DEVICE bool has_residual(const Residual& residual) {
  if constexpr (kPass == Pass::kBackwardFromOutput) return false;
  return (kPass == Pass::kForward ? residual.values : residual.grad) != nullptr;
}

}  // namespace triops::abn
