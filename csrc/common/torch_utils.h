// Tensor handling for the bindings, on LibTorch's stable ABI. Each binding.cpp is compiled once for
// the CPU module and once, with USE_CUDA, for the CUDA module.
//
// The Python side checks what users pass. The checks here only keep a direct call of
// torch.ops.triops from reading or writing out of bounds.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <array>
#include <format>
#include <forward_list>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "common/allocation_error.h"
#include "common/context.h"
#include "common/dtype.h"
#include "common/int_math.h"

#ifdef USE_CUDA
#define TRIOPS_IMPLEMENT(library) STABLE_TORCH_LIBRARY_IMPL(triops, CUDA, library)
#else
#define TRIOPS_IMPLEMENT(library) STABLE_TORCH_LIBRARY_IMPL(triops, CPU, library)
#endif

namespace triops {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

inline int32_t get_dtype_code(const Tensor& tensor) {
  int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  return code;
}

inline int32_t get_dtype_code(Dtype dtype) {
  static const std::array<int32_t, 4> codes{aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16(),
                                            aoti_torch_dtype_float32(), aoti_torch_dtype_float64()};
  return codes[std::to_underlying(dtype)];
}

inline std::string format_dtype(int32_t code) {
  constexpr std::array kNames{"float16", "bfloat16", "float32", "float64"};
  for (size_t index = 0; index < kNames.size(); ++index) {
    if (code == get_dtype_code(static_cast<Dtype>(index))) return kNames[index];
  }
  if (code == aoti_torch_dtype_int32()) return "int32";
  return code == aoti_torch_dtype_int64() ? "int64" : std::format("ScalarType {}", code);
}

inline std::string format_sizes(Sizes sizes) {
  std::string text;
  for (const int64_t size : sizes) text += std::format("{}{}", text.empty() ? "" : ", ", size);
  return std::format("[{}]", text);
}

inline Dtype get_dtype(const Tensor& tensor) {
  const int32_t code = get_dtype_code(tensor);
  using enum Dtype;
  for (const Dtype dtype : {kFloat32, kFloat16, kBFloat16, kFloat64}) {
    if (code == get_dtype_code(dtype)) return dtype;
  }
  throw std::runtime_error(
      std::format("expected a floating-point tensor, got {}", format_dtype(code)));
}

inline void copy_into(const Tensor& destination, const Tensor& source) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(destination.get(), source.get(), 0));
}

// Whether the tensors step through memory alike. The stride of a dimension of size 1 is arbitrary.
inline bool has_strides(const Tensor& tensor, Sizes strides) {
  const Sizes sizes = tensor.sizes();
  const Sizes own = tensor.strides();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] > 1 && own[dim] != strides[dim]) return false;
  }
  return true;
}

inline std::vector<int64_t> get_dense_strides(Sizes sizes, bool channels_last = false) {
  std::vector<int64_t> strides(sizes.size());
  int64_t step = channels_last ? max<int64_t>(sizes[1], 1) : 1;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    if (channels_last && dim == 1) {
      strides[dim] = 1;
    } else {
      strides[dim] = step;
      step *= max<int64_t>(sizes[dim], 1);
    }
  }
  return strides;
}

inline bool is_channels_last(const Tensor& tensor) {
  return tensor.dim() > 2 && !tensor.is_contiguous() &&
         has_strides(tensor, get_dense_strides(tensor.sizes(), true));
}

// Touching a large, new tensor in pages of 4 KiB takes longer than any of the kernels.
inline void advise_huge_pages([[maybe_unused]] const Tensor& tensor) {
#ifdef __linux__
  constexpr size_t kHugePage = 2 << 20;
  size_t bytes = tensor.numel() * aoti_torch_dtype_element_size(get_dtype_code(tensor));
  void* start = tensor.mutable_data_ptr();
  if (bytes >= 2 * kHugePage && std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
}

// One call of an operator. It makes the tensors' device current, so no launch can miss the guard.
class OpContext final : public Context {
 public:
  OpContext(const char* operator_name, const Tensor& first)
      : OpContext(operator_name, first.get_device_index()) {
    check_device(first, "the first tensor");
  }

  OpContext(const char* operator_name, int index) : operator_name_(operator_name) {
    device = index;
#ifdef USE_CUDA
    guard_.emplace(device);
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
#endif
  }

  template <typename... Values>
  [[noreturn]] void throw_error(std::format_string<Values...> message, Values&&... values) const {
    throw std::runtime_error(std::format("{}: {}", operator_name_,
                                         std::format(message, std::forward<Values>(values)...)));
  }

  void check_tensor(const Tensor& tensor, const char* name, Sizes sizes) const {
    check_device(tensor, name);
    if (tensor.sizes().equals(sizes)) return;
    throw_error("expected {} of shape {}, got {}", name, format_sizes(sizes),
                format_sizes(tensor.sizes()));
  }

  void check_tensor(const Tensor& tensor, const char* name, Sizes sizes, int32_t dtype) const {
    check_tensor(tensor, name, sizes);
    if (get_dtype_code(tensor) == dtype) return;
    throw_error("expected {} of dtype {}, got {}", name, format_dtype(dtype),
                format_dtype(get_dtype_code(tensor)));
  }

  Tensor empty(Sizes sizes, Sizes strides, int32_t dtype) const {
    AtenTensorHandle handle = nullptr;
    const int32_t type = kIsCuda ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
    const auto allocate = [&] {
      return aoti_torch_empty_strided(static_cast<int64_t>(sizes.size()), sizes.data(),
                                      strides.data(), dtype, type, device, &handle);
    };
    if (allocate() != TORCH_SUCCESS) {
      rethrow_allocation_error({sizes.begin(), sizes.end()}, aoti_torch_dtype_element_size(dtype),
                               device);
      TORCH_ERROR_CODE_CHECK(allocate());  // Memory has been freed since the first attempt.
    }
    Tensor tensor(handle);
    if constexpr (!kIsCuda) advise_huge_pages(tensor);
    return tensor;
  }

  Tensor empty(Sizes sizes, int32_t dtype) const {
    return empty(sizes, get_dense_strides(sizes), dtype);
  }

  // The copy lasts as long as the call.
  const Tensor& make_temporary_copy(const Tensor& tensor, Sizes strides) {
    temporaries_.push_front(empty(tensor.sizes(), strides, get_dtype_code(tensor)));
    copy_into(temporaries_.front(), tensor);
    return temporaries_.front();
  }

  // The tensor itself where it is contiguous, or else a temporary copy.
  const Tensor& contiguous(const Tensor& tensor) {
    if (tensor.is_contiguous()) return tensor;
    return make_temporary_copy(tensor, get_dense_strides(tensor.sizes()));
  }

  // The same, except that a channels-last tensor is read in place too.
  const Tensor& contiguous_or_channels_last(const Tensor& tensor) {
    return is_channels_last(tensor) ? tensor : contiguous(tensor);
  }

  // Both may return their argument, which therefore must not be a temporary.
  const Tensor& contiguous(Tensor&& tensor) = delete;
  const Tensor& contiguous_or_channels_last(Tensor&& tensor) = delete;

  // The checked tensor's elements, contiguous. A kernel must not write through the pointer.
  template <typename T = void>
  T* read_tensor(const Tensor& tensor, const char* name, Sizes sizes, int32_t dtype) {
    check_tensor(tensor, name, sizes, dtype);
    return static_cast<T*>(get_data(contiguous(tensor)));
  }

  TypeErasedArray get_array(const Tensor& tensor, const char* name, Sizes sizes) {
    check_tensor(tensor, name, sizes);
    return {get_data(contiguous(tensor)), get_dtype(tensor)};
  }

  // Makes a kernel's writes to get_array(tensor) reach the tensor, where they went to a copy.
  void write_back(const Tensor& tensor, const TypeErasedArray& array) const {
    if (tensor.is_contiguous()) return;
    for (const Tensor& copy : temporaries_) {
      if (copy.const_data_ptr() == array.data) copy_into(tensor, copy);
    }
  }

  void* allocate_bytes(int64_t bytes) override {
    temporaries_.push_front(empty({bytes}, {1}, aoti_torch_dtype_uint8()));
    return temporaries_.front().mutable_data_ptr();
  }

 private:
#ifdef USE_CUDA
  static constexpr bool kIsCuda = true;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
#else
  static constexpr bool kIsCuda = false;
#endif

  void check_device(const Tensor& tensor, const char* name) const {
    const int index = tensor.get_device_index();
    if ((kIsCuda ? tensor.is_cuda() : tensor.is_cpu()) && index == device) return;
    const char* actual = tensor.is_cpu() ? "cpu" : "another device type";
    throw_error("expected {} on {}, got {}", name, kIsCuda ? std::format("cuda:{}", device) : "cpu",
                tensor.is_cuda() ? std::format("cuda:{}", index) : actual);
  }

  static void* get_data(const Tensor& tensor) { return const_cast<void*>(tensor.const_data_ptr()); }

  const char* operator_name_;
  std::forward_list<Tensor> temporaries_;
};

}  // namespace triops
