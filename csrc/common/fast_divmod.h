// Integer division by a divisor that is known at launch time.
#pragma once

#include <bit>
#include <cstdint>

#include "common/macros.h"

namespace triops {

// Division by a launch constant as one multiplication. Both operands are below 2^31, and the
// divisor is positive.
class FastDivmod {
 public:
  FastDivmod() = default;

  explicit FastDivmod(int64_t value) : value_(static_cast<int>(value)) {
    shift_ = std::bit_width(static_cast<uint64_t>(value - 1));
    const auto excess = static_cast<uint64_t>((int64_t{1} << shift_) - value);
    multiplier_ = static_cast<uint32_t>((excess << 32U) / static_cast<uint64_t>(value) + 1);
  }

  TRIOPS_INLINE int value() const { return value_; }

  TRIOPS_INLINE int quotient(int dividend) const {
    const auto low = static_cast<uint32_t>(dividend);
    const auto high = static_cast<uint32_t>((uint64_t{low} * multiplier_) >> 32U);
    return static_cast<int>((high + low) >> shift_);
  }

  TRIOPS_INLINE int remainder(int dividend) const { return dividend - quotient(dividend) * value_; }

 private:
  int value_ = 1;
  uint32_t multiplier_ = 1;
  uint32_t shift_ = 0;
};

}  // namespace triops
