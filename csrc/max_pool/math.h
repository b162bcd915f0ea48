// Max pooling of one row of a channels-last result, for the CPU and the GPU. Ties, NaNs and the
// order of backward's sums are those of stock PyTorch.
#pragma once

#include "common/vector.h"
#include "max_pool/params.h"

namespace triops::max_pool {

template <typename T>
using PositionVector = AlignedArray<uint8_t, Vec128<T>::kSize>;

template <typename T>
TRIOPS_INLINE Vec128<T> load_source(const Params& params, int64_t index) {
  return load_vector<T>(static_cast<const Vec128<T>*>(params.source) + index);
}

template <typename T>
TRIOPS_INLINE void store_result(const Params& params, int64_t index, const Acc<T>* values) {
  store_vector(static_cast<Vec128<T>*>(params.result) + index, from_acc_vector<T>(values));
}

// One vector of channels at one pixel of the result.
struct ResultVector {
  int image;
  int row;
  int column;
  int vector;
  int64_t index;
};

template <typename T>
TRIOPS_INLINE void compute_maximum(const Params& params, const ResultVector& result) {
  constexpr int kSize = Vec128<T>::kSize;
  const IndexRange rows = params.rows.get_inputs(result.row);
  const IndexRange columns = params.columns.get_inputs(result.column);
  const auto get_position = [&](int row, int column) {
    return (row - params.rows.get_origin(result.row)) * params.columns.window + column -
           params.columns.get_origin(result.column);
  };
  Acc<T> maxima[kSize];
  int positions[kSize];
  for (int i = 0; i < kSize; ++i) {
    maxima[i] = -bit_cast<float>(0x7f800000U);
    positions[i] = get_position(rows.begin, columns.begin);
  }
  for (int row = rows.begin; row < rows.end; ++row) {
    const int64_t first_pixel =
        (int64_t{result.image} * params.rows.input_size + row) * params.columns.input_size;
    for (int column = columns.begin; column < columns.end; ++column) {
      const Vec128<T> input = load_source<T>(
          params, (first_pixel + column) * params.vectors_per_pixel.value() + result.vector);
      const int position = get_position(row, column);
      for (int i = 0; i < kSize; ++i) {
        const Acc<T> value = to_acc_type(input.values[i]);
        // NOLINTNEXTLINE(misc-redundant-expression): it tests for NaN.
        const bool is_maximum = (value > maxima[i]) | (value != value);
        maxima[i] = is_maximum ? value : maxima[i];
        positions[i] = is_maximum ? position : positions[i];
      }
    }
  }
  store_result<T>(params, result.index, maxima);
  if (params.positions == nullptr) return;
  PositionVector<T> bytes;
  for (int i = 0; i < kSize; ++i) bytes.values[i] = static_cast<uint8_t>(positions[i]);
  reinterpret_cast<PositionVector<T>*>(params.positions)[result.index] = bytes;
}

// Sums the gradients of the windows whose maximum is at this input.
template <typename T>
TRIOPS_INLINE void gather_gradient(const Params& params, const ResultVector& result) {
  constexpr int kSize = Vec128<T>::kSize;
  const IndexRange rows = params.rows.get_outputs(result.row);
  const IndexRange columns = params.columns.get_outputs(result.column);
  Acc<T> sums[kSize] = {};
  for (int row = rows.begin; row < rows.end; ++row) {
    const int64_t first_pixel =
        (int64_t{result.image} * params.rows.output_size + row) * params.columns.output_size;
#ifdef __CUDA_ARCH__
#pragma unroll 1  // Adjacent lanes have different counts, and would run a remainder loop in turn.
#endif
    for (int column = columns.begin; column < columns.end; ++column) {
      const int64_t index =
          (first_pixel + column) * params.vectors_per_pixel.value() + result.vector;
      const Vec128<T> grads = load_source<T>(params, index);
      const auto positions = reinterpret_cast<const PositionVector<T>*>(params.positions)[index];
      const int position = (result.row - params.rows.get_origin(row)) * params.columns.window +
                           result.column - params.columns.get_origin(column);
      for (int i = 0; i < kSize; ++i)
        sums[i] += positions.values[i] == position ? to_acc_type(grads.values[i]) : 0;
    }
  }
  store_result<T>(params, result.index, sums);
}

// Computes vectors first, first + step, ... of a row of the result, counted over all images.
template <typename T>
TRIOPS_INLINE void compute_row(const Params& params, int row_index, int first, int step) {
  for (int index = first; index < params.vectors_per_row; index += step) {
    const ResultVector result{.image = params.result_rows.quotient(row_index),
                              .row = params.result_rows.remainder(row_index),
                              .column = params.vectors_per_pixel.quotient(index),
                              .vector = params.vectors_per_pixel.remainder(index),
                              .index = int64_t{row_index} * params.vectors_per_row + index};
    params.is_backward ? gather_gradient<T>(params, result) : compute_maximum<T>(params, result);
  }
}

}  // namespace triops::max_pool
