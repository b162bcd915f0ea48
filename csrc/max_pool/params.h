// What the max pooling bindings hand to the CPU and CUDA kernels.
#pragma once

#include "common/context.h"
#include "common/dtype.h"
#include "common/fast_divmod.h"

namespace triops::max_pool {

// A maximum's position in its window is stored in one byte.
constexpr int kMaxWindowArea = 256;

struct IndexRange {
  int begin;
  int end;
};

struct Axis {
  int input_size;
  int output_size;
  int window;
  int padding;
  FastDivmod stride;

  // The input index of a window's position 0, which is negative in the padding.
  TRIOPS_INLINE int get_origin(int output) const { return output * stride.value() - padding; }

  // The inputs in the window of `output`. There is at least one.
  TRIOPS_INLINE IndexRange get_inputs(int output) const {
    return {max(get_origin(output), 0), min(get_origin(output) + window, input_size)};
  }

  // The outputs whose windows contain `input`.
  TRIOPS_INLINE IndexRange get_outputs(int input) const {
    return {stride.quotient(max(input + padding - window + stride.value(), 0)),
            min(stride.quotient(input + padding) + 1, output_size)};
  }
};

// The tensors are channels-last and aligned, and a pixel is a whole number of 16-byte vectors.
struct Params {
  Dtype dtype;
  bool is_backward;
  Axis rows;
  Axis columns;
  FastDivmod vectors_per_pixel;
  int vectors_per_row;     // Of the result.
  FastDivmod result_rows;  // Of one image.
  int total_result_rows;
  const void* source;  // The input, or the output's gradient.
  void* result;        // The output, or the input's gradient.
  uint8_t* positions;  // In the output's shape. Null if forward doesn't save them.
};

void run_pass(const Params& params, Context& context);

}  // namespace triops::max_pool
