// The forward pass of activated batch norm on the CPU.
#include <array>
#include <bit>

#include "inplace_abn/cpu/normalizer.h"

namespace triops::abn {
namespace {

// Bit i of the mask is that of element i in memory order. A word can be loaded at any element.
constexpr int64_t kMaskGroupElements = 64;
constexpr int64_t kMaskPaddingBytes = 8;

// ReLU's derivative is 1 where its output is not a zero of either sign.
template <typename Word>
TRIOPS_INLINE void pack_mask_group(const Word* outputs, uint8_t* mask) {
  constexpr uint64_t kGatherLowBits = 0x0102040810204080;  // Into the product's high byte.
  std::array<uint8_t, kMaskGroupElements> flags;
  for (int i = 0; i < kMaskGroupElements; ++i) flags[i] = static_cast<Word>(outputs[i] << 1U) != 0;
  for (const uint64_t word : std::bit_cast<std::array<uint64_t, kMaskGroupElements / 8>>(flags)) {
    *mask++ = static_cast<uint8_t>(word * kGatherLowBits >> 56U);
  }
}

template <typename Word>
void write_relu_mask(const Word* outputs, int64_t count, uint8_t* mask) {
  const int64_t whole_groups = count / kMaskGroupElements;
  parallel_tasks(whole_groups, kMaskGroupElements,
                 [&]<SimdLevel>(int64_t begin, int64_t end) TRIOPS_LAMBDA_INLINE {
                   for (int64_t i = begin * kMaskGroupElements; i < end * kMaskGroupElements;
                        i += kMaskGroupElements) {
                     pack_mask_group(outputs + i, mask + i / 8);
                   }
                 });
  const int64_t done = whole_groups * kMaskGroupElements;
  Word tail[kMaskGroupElements] = {};
  std::copy(outputs + done, outputs + count, tail);
  pack_mask_group(tail, mask + done / 8);
  std::fill_n(mask + (done + kMaskGroupElements) / 8, kMaskPaddingBytes, 0);
}

}  // namespace

int64_t get_relu_mask_bytes(const Shape& shape, Dtype /*dtype*/) {
  return (shape.elements() / kMaskGroupElements + 1) * kMaskGroupElements / 8 + kMaskPaddingBytes;
}

void run_forward(const Params& params, Context& /*context*/) {
  dispatch_dtype(params.dtype, [&]<typename T>() {
    Normalizer<T, Pass::kForward>(params).run();
    if (uint8_t* mask = params.residual.relu_mask) {
      write_relu_mask(static_cast<const Bits<T>*>(params.result), params.shape.elements(), mask);
    }
  });
}

}  // namespace triops::abn
