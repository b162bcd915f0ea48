// What the activated batch norm bindings hand to the CPU and CUDA kernels.
#pragma once

#include "common/context.h"
#include "common/dtype.h"
#include "common/int_math.h"
#include "common/macros.h"

namespace triops::abn {

// The values of these two are part of the operators' schemas.
enum class Activation : int {
  kIdentity,
  kLeakyRelu,
  kElu,
  kRelu,
  kRelu6,
  kSilu,
  kGelu,
  kHardswish
};
enum class Scale : int { kWeight, kAbsolute, kSigned };

enum class Pass : int { kForward, kBackwardFromOutput, kBackwardFromInput };

// Every dense tensor, whatever the order of its dimensions, is a contiguous one of this shape.
struct Shape {
  int64_t outer;
  int64_t channels;
  int64_t inner;

  TRIOPS_INLINE int64_t count() const { return outer * inner; }
  TRIOPS_INLINE int64_t row() const { return channels * inner; }
  TRIOPS_INLINE int64_t elements() const { return outer * row(); }
};

// Rows of the statistics that forward saves, each with one value a channel. Before the activation,
// the layer computes slope * x + intercept.
enum Statistic : int { kMean, kInvstd, kUnbiasedVariance, kSlope, kIntercept, kStatistics };

// What one rank contributes to a synchronized layer, for one channel. Forward sends the mean
// and the squared deviations from it; backward sends its three sums.
struct LocalStats {
  double count;
  double values[3];
};

// The tensors of act(bn(x) + residual), in the layout of x. Any of them may be null, and all are
// in kBackwardFromOutput.
struct Residual {
  const void* values;      // Backward needs them unless it has the mask or there is no activation.
  const void* statistics;  // Of a layer that forward applies to `values` as it loads them.
  uint8_t* relu_mask;      // Forward sets an element's bit where ReLU's derivative is 1.
  const void* second_grad_output;  // Is added to grad_output.
  void* grad;                      // Backward's gradient before the activation.

  bool is_present() const { return values != nullptr || grad != nullptr; }
};

struct Params {
  Pass pass;
  Dtype dtype;
  Shape shape;
  const void* source;       // The input, or for kBackwardFromOutput the output.
  const void* grad_output;  // Backward only.
  void* result;             // May alias either input. Null to compute only the sums.
  Residual residual;

  TypeErasedArray weight, bias, running_mean, running_var, grad_weight, grad_bias;
  int64_t* num_batches_tracked;  // Incremented by the kernel, unless `cumulative`.
  void* statistics;              // (kStatistics, channels) in the accumulation type.

  LocalStats* local_stats;           // If set, the pass stops after writing this (channels) array.
  const LocalStats* gathered_stats;  // If set, (world_size, channels), used instead of a reduction.
  int world_size;
  int rank;

  bool training;
  bool cumulative;
  double momentum;
  double eps;
  Scale scale;
  Activation activation;
  double activation_param;

  TRIOPS_INLINE bool reduces() const {
    return gathered_stats == nullptr && (training || grad_weight || grad_bias);
  }

  // Whether all of the large tensors start on a 16-byte boundary.
  bool is_aligned() const {
    return is_vector_aligned(source) && is_vector_aligned(grad_output) &&
           is_vector_aligned(result) && is_vector_aligned(residual.values) &&
           is_vector_aligned(residual.second_grad_output) && is_vector_aligned(residual.grad);
  }

  // For the step that writes `result`. A reduction has stored the residual's gradient by then, and
  // what remains is the backward pass of batch norm alone.
  Params get_result_params() const {
    Params params = *this;
    if (residual.grad == nullptr || !reduces()) return params;
    params.grad_output = residual.grad;
    params.activation = Activation::kIdentity;
    params.residual = {};
    return params;
  }

  TRIOPS_INLINE bool counts_batch() const { return num_batches_tracked != nullptr && !cumulative; }
};

// The size of Residual::relu_mask. Its layout depends on the device and on `shape`.
int64_t get_relu_mask_bytes(const Shape& shape, Dtype dtype);

void run_forward(const Params& params, Context& context);
void run_backward(const Params& params, Context& context);

// Calls body<T, kPass>() for the element type and the pass of a backward call.
template <typename Body>
void dispatch_backward(const Params& params, const Body& body) {
  dispatch_dtype(params.dtype, [&]<typename T>() {
    if (params.pass == Pass::kBackwardFromOutput) {
      return body.template operator()<T, Pass::kBackwardFromOutput>();
    }
    body.template operator()<T, Pass::kBackwardFromInput>();
  });
}

}  // namespace triops::abn
