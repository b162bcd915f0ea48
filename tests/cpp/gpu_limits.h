// The limits of several GPUs, and seeded random sizes, for the tests of the launch plans.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <random>

#include "common/context.h"
#include "common/dtype.h"

namespace triops {

constexpr DeviceLimits make_limits(int multiprocessors, int shared_kib, int reserved_bytes) {
  return {.multiprocessors = multiprocessors,
          .shared_per_multiprocessor = shared_kib * 1024,
          .shared_reserved_per_block = reserved_bytes};
}

constexpr DeviceLimits kH100 = make_limits(132, 228, 1024);
constexpr std::array kGpus{
    kH100,
    make_limits(108, 164, 1024),  // A100
    make_limits(128, 100, 1024),  // RTX 4090
    make_limits(40, 64, 0),       // T4
    make_limits(8, 164, 1024),    // Jetson Orin
};

class EveryGpu : public testing::TestWithParam<DeviceLimits> {
 protected:
  static constexpr int kSampleCount = 50'000;

  // Log-uniform from 1 to 2^max_bits.
  int draw_size(int max_bits) {
    const double bits = std::uniform_real_distribution<>(0, max_bits)(generator_);
    return static_cast<int>(std::lround(std::exp2(bits)));
  }

  int draw_index(int count) { return static_cast<int>(generator_() % count); }
  Dtype draw_dtype() { return static_cast<Dtype>(draw_index(4)); }

 private:
  std::mt19937 generator_{0};
};

}  // namespace triops
