#include "common/int_math.h"

#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "common/context.h"
#include "common/fast_divmod.h"

namespace triops {
namespace {

TEST(FastDivmod, MatchesTheDivisionOperator) {
  std::mt19937 generator(0);
  std::vector<int> divisors{INT32_MAX};
  for (int divisor = 1; divisor <= 2000; ++divisor) divisors.push_back(divisor);
  for (int bits = 11; bits <= 30; ++bits) {
    for (const int offset : {-1, 0, 1}) divisors.push_back((1 << bits) + offset);
    divisors.push_back(std::uniform_int_distribution(1 << bits, INT32_MAX)(generator));
  }
  for (const int divisor : divisors) {
    const FastDivmod divmod(divisor);
    // A multiplier that is too imprecise fails first beside the largest multiple.
    const int largest_multiple = INT32_MAX / divisor * divisor;
    std::vector dividends{0,        divisor - 1, divisor, largest_multiple - 1, largest_multiple,
                          INT32_MAX};
    for (int i = 0; i < 100; ++i) dividends.push_back(static_cast<int>(generator() >> 1U));
    for (const int dividend : dividends) {
      ASSERT_EQ(divmod.quotient(dividend), dividend / divisor) << dividend << " / " << divisor;
      ASSERT_EQ(divmod.remainder(dividend), dividend % divisor) << dividend << " % " << divisor;
    }
  }
}

TEST(IntMath, RoundsUpOnlyWithARemainder) {
  EXPECT_EQ(ceil_div(0, 4), 0);
  EXPECT_EQ(ceil_div(8, 4), 2);
  EXPECT_EQ(ceil_div(9, 4), 3);
  EXPECT_EQ(round_up(8, 4), 8);
  EXPECT_EQ(round_up(int64_t{1} << 40, 3), (int64_t{1} << 40) + 2);
}

TEST(IntMath, CheckedCastRejectsOverflow) {
  EXPECT_EQ(checked_int32_cast(INT32_MAX), INT32_MAX);
  EXPECT_THROW(checked_int32_cast(int64_t{INT32_MAX} + 1), std::runtime_error);
}

}  // namespace
}  // namespace triops
