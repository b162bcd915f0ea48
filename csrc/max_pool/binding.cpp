// Bindings of the channels-last max pooling that follows a fused batch norm.
#include "common/torch_utils.h"
#include "max_pool/params.h"

namespace triops::max_pool {
namespace {

// Keeps sums of a few sizes, and a row's count of vectors, in 32 bits.
constexpr int64_t kMaxSize = 1 << 29;

// The height and the width of the window, of the stride, and then of the padding.
using Geometry = std::vector<int64_t>;

class Pooling {
 public:
  // `source` has the batch size, the channels and the dtype of both the input and the output.
  Pooling(const Tensor& source, int64_t height, int64_t width, const Geometry& geometry,
          bool ceil_mode)
      : context_("max_pool", source) {
    params_.dtype = get_dtype(source);
    const int64_t pixel_bytes = source.size(1) * get_element_size(params_.dtype);
    if (source.dim() != 4 || source.numel() == 0 || pixel_bytes % kVectorBytes != 0 ||
        pixel_bytes / kVectorBytes > kMaxSize / max<int64_t>(width, 1) || geometry.size() != 6) {
      context_.throw_error(
          "expected a non-empty [N, C, H, W] with pixels of a multiple of {} bytes, rows of at "
          "most 8 GiB and a geometry of 6 values, got {} and {}",
          kVectorBytes, format_sizes(source.sizes()), format_sizes(geometry));
    }
    params_.rows = make_axis(height, geometry[0], geometry[2], geometry[4], ceil_mode);
    params_.columns = make_axis(width, geometry[1], geometry[3], geometry[5], ceil_mode);
    if (geometry[0] * geometry[1] > kMaxWindowArea) {
      context_.throw_error("expected a window of at most {} pixels, got {} x {}", kMaxWindowArea,
                           geometry[0], geometry[1]);
    }
    params_.vectors_per_pixel = FastDivmod(pixel_bytes / kVectorBytes);
    input_sizes_ = {source.size(0), source.size(1), height, width};
    output_sizes_ = {source.size(0), source.size(1), params_.rows.output_size,
                     params_.columns.output_size};
  }

  std::tuple<Tensor, Tensor> forward(const Tensor& x, bool saves_positions) {
    const Tensor positions = saves_positions ? allocate(output_sizes_, aoti_torch_dtype_uint8())
                                             : context_.empty({0}, aoti_torch_dtype_uint8());
    if (saves_positions) params_.positions = static_cast<uint8_t*>(positions.mutable_data_ptr());
    return {run_kernel(x, output_sizes_), positions};
  }

  Tensor backward(const Tensor& grad, const Tensor& positions) {
    context_.check_tensor(grad, "grad", output_sizes_);
    context_.check_tensor(positions, "positions", output_sizes_, aoti_torch_dtype_uint8());
    params_.is_backward = true;
    params_.positions = static_cast<uint8_t*>(const_cast<void*>(get_dense_data(positions)));
    return run_kernel(grad, input_sizes_);
  }

 private:
  Axis make_axis(int64_t size, int64_t window, int64_t stride, int64_t padding,
                 bool ceil_mode) const {
    const auto is_valid = [](int64_t value) { return value > 0 && value <= kMaxSize; };
    int64_t count = 0;
    if (is_valid(size) && is_valid(window) && is_valid(stride) && padding >= 0 &&
        padding <= window / 2) {
      count = (size + 2 * padding - window + stride + (ceil_mode ? stride - 1 : 0)) / stride;
      if ((count - 1) * stride >= size + padding) --count;  // That window would be empty.
    }
    if (count < 1) {
      context_.throw_error(
          "expected a window that fits the input and a padding of at most half of it, got size "
          "{}, window {}, stride {} and padding {}",
          size, window, stride, padding);
    }
    return {.input_size = static_cast<int>(size),
            .output_size = static_cast<int>(count),
            .window = static_cast<int>(window),
            .padding = static_cast<int>(padding),
            .stride = FastDivmod(stride)};
  }

  Tensor allocate(Sizes sizes, int32_t dtype) const {
    return context_.empty(sizes, get_dense_strides(sizes, true), dtype);
  }

  // The elements of `tensor`, channels-last and aligned: its own, or those of a copy.
  const void* get_dense_data(const Tensor& tensor) {
    const std::vector<int64_t> strides = get_dense_strides(tensor.sizes(), true);
    const void* data = tensor.const_data_ptr();
    if (has_strides(tensor, strides) && is_vector_aligned(data)) return data;
    return context_.make_temporary_copy(tensor, strides).const_data_ptr();
  }

  Tensor run_kernel(const Tensor& source, Sizes result_sizes) {
    Tensor result = allocate(result_sizes, get_dtype_code(params_.dtype));
    params_.source = get_dense_data(source);
    params_.result = result.mutable_data_ptr();
    params_.vectors_per_row = static_cast<int>(result_sizes[3]) * params_.vectors_per_pixel.value();
    params_.result_rows = FastDivmod(result_sizes[2]);
    params_.total_result_rows = checked_int32_cast(result_sizes[0] * result_sizes[2]);
    run_pass(params_, context_);
    return result;
  }

  OpContext context_;
  std::vector<int64_t> input_sizes_;
  std::vector<int64_t> output_sizes_;
  Params params_{};
};

// Returns the output, and each maximum's position in its window or else an empty tensor.
std::tuple<Tensor, Tensor> forward(const Tensor& x, const Geometry& geometry, bool ceil_mode,
                                   bool saves_positions) {
  return Pooling(x, x.size(2), x.size(3), geometry, ceil_mode).forward(x, saves_positions);
}

Tensor backward(const Tensor& grad, const Tensor& positions, int64_t height, int64_t width,
                const Geometry& geometry, bool ceil_mode) {
  return Pooling(grad, height, width, geometry, ceil_mode).backward(grad, positions);
}

}  // namespace

TRIOPS_IMPLEMENT(library) {
  library.impl("max_pool", TORCH_BOX(&forward));
  library.impl("max_pool_backward", TORCH_BOX(&backward));
}

}  // namespace triops::max_pool
