// SimdVector and SimdPair against scalar arithmetic, under each instruction set that the processor
// has.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <limits>
#include <numeric>

#include "common/cpu/simd_pair.h"

namespace triops {
namespace {

constexpr float kSentinel = -7;
using Floats = std::array<float, kLanes>;

Floats make_sequence(float first) {
  Floats values;
  std::iota(values.begin(), values.end(), first);
  return values;
}

class SimdTest : public testing::TestWithParam<SimdLevel> {
 protected:
  void SetUp() override {
    set_override(TuningParam::simd_level, static_cast<int>(GetParam()));
    if (get_simd_level() != GetParam()) GTEST_SKIP() << "the processor lacks this instruction set";
  }

  void TearDown() override { set_override(TuningParam::simd_level, -1); }

  // Runs body<Vector>() with a vector of floats, and returns its lane count.
  static int run_with_vector(const auto& body) {
    int lane_count = 0;
    dispatch_isa([&]<SimdLevel kLevel>() TRIOPS_LAMBDA_INLINE {
      lane_count = SimdVector<float, kLevel>::kSize;
      body.template operator()<SimdVector<float, kLevel>>();
    });
    return lane_count;
  }

  template <typename T>
  static void check_partial_copy() {
    std::array<T, kLanes> source;
    for (int i = 0; i < kLanes; ++i) source[i] = from_acc_type<T>(static_cast<float>(i + 1));
    const int lane_count = run_with_vector([]<typename Vector>() {});
    for (int count = 1; count <= lane_count; ++count) {
      Floats loaded{};
      std::array<T, kLanes> stored;
      stored.fill(from_acc_type<T>(kSentinel));
      run_with_vector([&]<typename Vector>() TRIOPS_LAMBDA_INLINE {
        Vector::load(source.data(), count).store(loaded.data());
        Vector::load(source.data()).store(stored.data(), count);
      });
      for (int i = 0; i < kLanes; ++i) {
        ASSERT_EQ(loaded[i], i < count ? i + 1 : 0) << "lane " << i << " of " << count;
        ASSERT_EQ(to_acc_type(stored[i]), i < count ? i + 1 : kSentinel)
            << "lane " << i << " of " << count;
      }
    }
  }
};

INSTANTIATE_TEST_SUITE_P(Levels, SimdTest,
                         testing::Values(SimdLevel::kBaseline, SimdLevel::kAvx2,
                                         SimdLevel::kAvx512));

TEST_P(SimdTest, PartialLoadsAndStoresTouchOnlyTheFirstLanes) {
  check_partial_copy<float>();
  check_partial_copy<Half>();
  check_partial_copy<BFloat16>();
}

TEST_P(SimdTest, ArithmeticAndReductionMatchScalars) {
  const Floats values = make_sequence(1);
  Floats results{};
  float sum = 0;
  float prefix_sum = 0;
  const int lane_count = run_with_vector([&]<typename Vector>() TRIOPS_LAMBDA_INLINE {
    const Vector x = Vector::load(values.data());
    ((x * x - 3.0F) / 2.0F + x).store(results.data());
    sum = reduce_lanes(x);
    prefix_sum = reduce_lanes(x.first(3));
  });
  for (int i = 0; i < lane_count; ++i) {
    EXPECT_EQ(results[i], (values[i] * values[i] - 3) / 2 + values[i]);
  }
  EXPECT_EQ(sum, lane_count * (lane_count + 1) / 2);
  EXPECT_EQ(prefix_sum, 6);
}

TEST_P(SimdTest, ComparisonsFollowIeee754) {
  Floats values = make_sequence(-2);
  values[1] = std::numeric_limits<float>::quiet_NaN();
  values[2] = -0.0F;
  Floats is_less{};
  Floats is_less_or_equal{};
  Floats has_sign{};
  const int lane_count = run_with_vector([&]<typename Vector>() TRIOPS_LAMBDA_INLINE {
    const Vector x = Vector::load(values.data());
    const Vector zero = 0;
    const Vector one = 1;
    select(x < zero, one, zero).store(is_less.data());
    select(x <= zero, one, zero).store(is_less_or_equal.data());
    select(sign_bit(x), one, zero).store(has_sign.data());
  });
  for (int i = 0; i < lane_count; ++i) {
    EXPECT_EQ(is_less[i], values[i] < 0) << values[i];
    EXPECT_EQ(is_less_or_equal[i], values[i] <= 0) << values[i];
    EXPECT_EQ(has_sign[i], std::signbit(values[i])) << values[i];
  }
}

TEST_P(SimdTest, PairTouchesOnlyItsFirstLanes) {
  std::array<float, 2 * kLanes> source;
  std::iota(source.begin(), source.end(), 1.0F);
  const int lane_count = 2 * run_with_vector([]<typename Vector>() {});
  for (int count = 1; count <= lane_count; ++count) {
    std::array<float, 2 * kLanes> loaded{};
    std::array<float, 2 * kLanes> first{};
    std::array<float, 2 * kLanes> stored;
    stored.fill(kSentinel);
    dispatch_isa([&]<SimdLevel kLevel>() TRIOPS_LAMBDA_INLINE {
      using Pair = SimdPair<float, kLevel>;
      Pair::load(source.data(), count).store(loaded.data());
      Pair::load(source.data()).first(count).store(first.data());
      Pair::load(source.data()).store(stored.data(), count);
    });
    for (int i = 0; i < 2 * kLanes; ++i) {
      ASSERT_EQ(loaded[i], i < count ? i + 1 : 0) << "lane " << i << " of " << count;
      ASSERT_EQ(first[i], loaded[i]) << "lane " << i << " of " << count;
      ASSERT_EQ(stored[i], i < count ? i + 1 : kSentinel) << "lane " << i << " of " << count;
    }
  }
}

}  // namespace
}  // namespace triops
