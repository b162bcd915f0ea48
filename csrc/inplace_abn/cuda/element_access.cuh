// How a thread reaches its elements in the tensors that bypass a kernel's own buffers: those of a
// Residual. Each *Access class is a ResidualAccess.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/vector_io.cuh"
#include "common/fast_divmod.h"
#include "inplace_abn/math.h"

namespace triops::abn {

// The mask has a byte for each 16-byte vector, so that threads share none. Where rows are whole
// cache lines, the bytes are ordered by line first and by row second: a channel tile's are
// adjacent.
class ReluMaskLayout {
 public:
  ReluMaskLayout(const Shape& shape, Dtype dtype) {
    const int64_t row_bytes = shape.row() * get_element_size(dtype);
    if (shape.inner > 1 || row_bytes % kCacheLineBytes != 0) return;
    lines_per_row_ = FastDivmod(checked_int32_cast(row_bytes / kCacheLineBytes));
    row_count_ = checked_int32_cast(shape.outer);
  }

  // Whole words, for atomic operations.
  static int64_t get_bytes(const Shape& shape, Dtype dtype) {
    return round_up(ceil_div(shape.elements() * get_element_size(dtype), kVectorBytes), 4);
  }

  TRIOPS_DEVICE int64_t get_byte_index(int64_t vector_index) const {
    constexpr unsigned kVectorsPerLine = kCacheLineBytes / kVectorBytes;
    const auto index = static_cast<uint64_t>(vector_index);
    const auto line = static_cast<int>(index / kVectorsPerLine);
    const int position =
        lines_per_row_.remainder(line) * row_count_ + lines_per_row_.quotient(line);
    return int64_t{position} * kVectorsPerLine + static_cast<int64_t>(index % kVectorsPerLine);
  }

 private:
  FastDivmod lines_per_row_{1};
  int row_count_ = 0;
};

// Before a forward kernel: zeroes the mask if `sets_single_bits`, or if its padding would stay
// uninitialized.
inline void prepare_relu_mask(const Params& params, bool sets_single_bits, const Context& context) {
  if (params.pass != Pass::kForward || params.residual.relu_mask == nullptr) return;
  const int64_t bytes = ReluMaskLayout::get_bytes(params.shape, params.dtype);
  const int64_t tensor_bytes = params.shape.elements() * get_element_size(params.dtype);
  if (!sets_single_bits && bytes * kVectorBytes == tensor_bytes) return;
  fill_zero_async(params.residual.relu_mask, bytes, context);
}

// For the tensor's last vector, and for tensors that are not aligned.
template <typename T>
__device__ __noinline__ uint4 load_elements(const T* source, int count) {
  Vec128<T> vector{};
#pragma unroll
  for (int i = 0; i < Vec128<T>::kSize; ++i) {
    if (i < count) vector.values[i] = source[i];
  }
  return bit_cast<uint4>(vector);
}

template <typename T>
__device__ __noinline__ void store_elements(T* result, uint4 bits, int count) {
  const auto vector = bit_cast<Vec128<T>>(bits);
#pragma unroll
  for (int i = 0; i < Vec128<T>::kSize; ++i) {
    if (i < count) result[i] = vector.values[i];
  }
}

template <int kCount, typename A>
TRIOPS_DEVICE void apply_mask_bits(uint32_t bits, A* values) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = (bits >> i & 1U) != 0 ? values[i] : 0;
}

// The elements of one 16-byte vector.
template <typename T>
struct VectorAccess {
  using A = Acc<T>;
  static constexpr int kSize = Vec128<T>::kSize;

  const ReluMaskLayout& mask_layout;
  int64_t index;
  int scalar_count = 0;  // If not 0, that many elements are accessed one by one.

  TRIOPS_DEVICE void load(const void* tensor, A* values) const {
    const uint4* source = static_cast<const uint4*>(tensor) + index;
    const auto vector = bit_cast<Vec128<T>>(
        scalar_count == 0 ? __ldcs(source)
                          : load_elements(reinterpret_cast<const T*>(source), scalar_count));
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = to_acc_type(vector.values[i]);
  }

  TRIOPS_DEVICE void store(void* tensor, const A* values) const {
    T* result = static_cast<T*>(tensor) + index * kSize;
    if (scalar_count == 0) return store_vector(result, from_acc_vector<T>(values));
    store_elements(result, bit_cast<uint4>(from_acc_vector<T>(values)), scalar_count);
  }

  TRIOPS_DEVICE void store_mask(uint8_t* mask, const A* values) const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) bits |= values[i] <= 0 ? 0U : 1U << i;
    mask[mask_layout.get_byte_index(index)] = static_cast<uint8_t>(bits);
  }

  TRIOPS_DEVICE uint32_t load_mask(const uint8_t* mask) const {
    return mask[mask_layout.get_byte_index(index)];
  }

  TRIOPS_DEVICE void apply_mask(uint32_t bits, A* values) const {
    apply_mask_bits<kSize>(bits, values);
  }

  // Starts moving into L2 what a pass will read of `residual`. That takes no registers.
  template <Pass kPass>
  TRIOPS_DEVICE void prefetch(const Residual& residual) const {
    for (const void* tensor : {residual.values, residual.second_grad_output}) {
      if (tensor != nullptr) prefetch_into_l2(static_cast<const uint4*>(tensor) + index);
    }
    if (kPass != Pass::kForward && residual.relu_mask != nullptr)
      prefetch_into_l2(residual.relu_mask + mask_layout.get_byte_index(index));
  }
};

constexpr int64_t kNoElement = -1;

// Elements at any offsets, some of which may be kNoElement.
template <typename T, int kCount>
struct ScatteredAccess {
  using A = Acc<T>;
  static constexpr int kVectorSize = Vec128<T>::kSize;

  const ReluMaskLayout& mask_layout;
  const int64_t* offsets;

  template <typename Body>
  TRIOPS_DEVICE void for_each_element(const Body& body) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (offsets[i] >= 0) body(i, static_cast<uint64_t>(offsets[i]));
    }
  }

  TRIOPS_DEVICE void load(const void* tensor, A* values) const {
    T loaded[kCount] = {};
    for_each_element(
        [&](int i, uint64_t offset) { loaded[i] = static_cast<const T*>(tensor)[offset]; });
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = to_acc_type(loaded[i]);
  }

  TRIOPS_DEVICE void store(void* tensor, const A* values) const {
    for_each_element([&](int i, uint64_t offset) {
      static_cast<T*>(tensor)[offset] = from_acc_type<T>(values[i]);
    });
  }

  // The mask must have been zeroed.
  TRIOPS_DEVICE void store_mask(uint8_t* mask, const A* values) const {
    for_each_element([&](int i, uint64_t offset) {
      if (values[i] <= 0) return;
      const int64_t byte = mask_layout.get_byte_index(offset / kVectorSize);
      atomicOr(reinterpret_cast<unsigned*>(mask) + (byte >> 2),
               1U << ((byte & 3) * 8 + offset % kVectorSize));
    });
  }

  TRIOPS_DEVICE uint32_t load_mask(const uint8_t* mask) const {
    uint32_t bits = 0;
    for_each_element([&](int i, uint64_t offset) {
      const uint32_t byte = mask[mask_layout.get_byte_index(offset / kVectorSize)];
      bits |= (byte >> offset % kVectorSize & 1U) << i;
    });
    return bits;
  }

  TRIOPS_DEVICE void apply_mask(uint32_t bits, A* values) const {
    apply_mask_bits<kCount>(bits, values);
  }
};

// For a kernel that takes no residual. Its functions are never called.
struct NoResidualAccess {
  TRIOPS_DEVICE void load(const void* /*tensor*/, void* /*values*/) const {}
  TRIOPS_DEVICE void store(void* /*tensor*/, const void* /*values*/) const {}
  TRIOPS_DEVICE void store_mask(uint8_t* /*mask*/, const void* /*values*/) const {}
  TRIOPS_DEVICE uint32_t load_mask(const uint8_t* /*mask*/) const { return 0; }
  TRIOPS_DEVICE void apply_mask(uint32_t /*bits*/, void* /*values*/) const {}
};

}  // namespace triops::abn
