// The backward pass of cubic feature sampling on the CPU.
#include <algorithm>
#include <format>
#include <optional>
#include <span>
#include <stdexcept>
#include <vector>

#include "common/cpu/convert.h"
#include "common/cpu/isa_dispatch.h"
#include "common/cpu/memory.h"
#include "common/cpu/transpose.h"
#include "common/kernel_trace.h"
#include "cubic_feature_sampling/cpu/heuristics.h"
#include "cubic_feature_sampling/cpu/tiles.h"

namespace triops::cubic {

namespace {

constexpr int kPrefetchDistance = 8;  // In rows.

void check_indexes(const Params& params) {
  const std::span indexes(params.indexes, params.shape.batch_size * params.shape.rows());
  const auto largest = std::ranges::max_element(indexes);
  if (largest != indexes.end() && *largest >= params.shape.vertices()) {
    throw std::runtime_error(std::format("indexes: expected values below {}, got {}",
                                         params.shape.vertices(), *largest));
  }
}

// The gradient of the vertices that have rows. It is written one plane at a time, so that a plane's
// values are stored while its zeros are in the cache.
template <typename T>
class SparseGradient {
 public:
  SparseGradient(const Shape& shape, Context& context)
      : shape_(shape),
        vertices_(shape.batch_size * shape.rows(), kOutside),
        values_(context.allocate<T>(shape.batch_size * shape.channels * shape.rows())) {}

  // `vertices` are those of the cloud's rows, and `sums` is (tile's vertices, channels).
  TRIOPS_INLINE void store_tile(const Tile& tile, const int32_t* vertices, const Acc<T>* sums) {
    const int64_t count = std::ssize(tile.rows);
    int32_t* sorted = vertices_.data() + tile.cloud * shape_.rows() + tile.first_position;
    for (int64_t i = 0; i < count; ++i) sorted[i] = vertices[tile.rows[i]];
    for (int64_t channel = 0; channel < shape_.channels && count > 0; ++channel) {
      T* values =
          values_ + (tile.cloud * shape_.channels + channel) * shape_.rows() + tile.first_position;
      for (int64_t i = 0; i < count; ++i)
        values[i] =
            from_acc_type<T>(sums[(sorted[i] - tile.first_vertex) * shape_.channels + channel]);
    }
  }

  void write(T* grad_grid) const {
    const int64_t rows = shape_.rows();
    const auto write_planes = [&](int64_t begin, int64_t end) {
      for (int64_t plane = begin; plane < end; ++plane) {
        T* result = grad_grid + plane * shape_.vertices();
        memset(static_cast<void*>(result), 0, shape_.vertices() * sizeof(T));
        const int32_t* sorted = vertices_.data() + plane / shape_.channels * rows;
        for (int64_t i = 0; i < rows && sorted[i] != kOutside; ++i)
          result[sorted[i]] = values_[plane * rows + i];
      }
    };
    parallel_ranges(shape_.batch_size * shape_.channels, shape_.vertices(), write_planes);
  }

 private:
  Shape shape_;
  std::vector<int32_t> vertices_;  // (batch_size, sorted rows)
  T* values_;                      // (batch_size, channels, sorted rows)
};

template <typename T>
void scatter_rows(const Locator& locator, const int32_t* vertices, const T* grad_rows, T* grad_grid,
                  Context& context) {
  using A = Acc<T>;
  const Params& params = locator.params();
  const Shape& shape = params.shape;
  const int64_t channels = shape.channels;
  const int64_t stride = params.strides.channel;
  std::optional<SparseGradient<T>> sparse;
  if (kernel_trace.record(select_backward_cpu_kernel(params)) == CpuKernel::kBackwardSparse)
    sparse.emplace(shape, context);
  for_each_tile<A>(shape, vertices, context, [&](const Tile& tile, A* values) TRIOPS_LAMBDA_INLINE {
    const auto vertex_of = [&](int32_t row) TRIOPS_LAMBDA_INLINE {
      return vertices[tile.cloud * shape.rows() + row] - tile.first_vertex;
    };
    if (sparse) {
      for (const int32_t row : tile.rows)
        std::fill_n(values + vertex_of(row) * channels, channels, A(0));
    } else {
      std::fill_n(values, tile.vertices * channels, A(0));
    }
    for (auto row = tile.rows.begin(); row != tile.rows.end(); ++row) {
      if (tile.rows.end() - row > kPrefetchDistance) {
        prefetch_run(grad_rows, locator.row_offset(tile.cloud, row[kPrefetchDistance]),
                     stride == 1 ? channels : 1);
      }
      A* sums = values + vertex_of(*row) * channels;
      const T* grads = grad_rows + locator.row_offset(tile.cloud, *row);
      if (stride == 1) {
        TRIOPS_SIMD
        for (int64_t i = 0; i < channels; ++i) sums[i] += to_acc_type(grads[i]);
      } else {
        for (int64_t i = 0; i < channels; ++i) sums[i] += to_acc_type(grads[i * stride]);
      }
    }
    if (sparse) return sparse->store_tile(tile, vertices + tile.cloud * shape.rows(), values);
    T* result = grad_grid + params.grid_offset(tile.cloud, 0, tile.first_vertex);
    if (params.channels_last) return convert_run(values, result, tile.vertices * channels);
    transpose(values, channels, result, shape.vertices(), tile.vertices, channels);
  });
  if (sparse) sparse->write(grad_grid);
}

}  // namespace

void run_backward(const Params& params, const void* grad_rows, void* grad_grid,
                  const int32_t* /*sort_layout*/, Context& context) {
  const Locator locator(params);
  const int32_t* vertices = params.indexes;
  if (vertices != nullptr) {
    check_indexes(params);
  } else {
    auto* located = context.allocate<int32_t>(params.shape.batch_size * params.shape.rows());
    locate_rows(locator, located);
    vertices = located;
  }
  dispatch_dtype(params.dtype, [&]<typename T>() {
    scatter_rows(locator, vertices, static_cast<const T*>(grad_rows), static_cast<T*>(grad_grid),
                 context);
  });
}

}  // namespace triops::cubic
