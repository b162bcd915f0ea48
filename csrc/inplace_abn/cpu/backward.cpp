// The backward pass of activated batch norm on the CPU.
#include "inplace_abn/cpu/normalizer.h"

namespace triops::abn {

void run_backward(const Params& original, Context& /*context*/) {
  Params params = original;
  // These derivatives cost more than a write, so the reduction leaves g in the result.
  const bool is_expensive =
      params.activation == Activation::kSilu || params.activation == Activation::kGelu;
  if (is_expensive && params.reduces() && params.residual.grad == nullptr)
    params.residual.grad = params.result;
  dispatch_backward(params, [&]<typename T, Pass kPass>() { Normalizer<T, kPass>(params).run(); });
}

}  // namespace triops::abn
