// The blocks of abn_fused_kernel wait for each other, so a plan that exceeds a limit deadlocks.
#include "inplace_abn/cuda/fused_plan.h"

#include <format>

#include "gpu_limits.h"

namespace triops::abn {
namespace {

using FusedPlanTest = EveryGpu;
INSTANTIATE_TEST_SUITE_P(Gpus, FusedPlanTest, testing::ValuesIn(kGpus));

TEST_P(FusedPlanTest, CooperatingBlocksAreResidentTogether) {
  const DeviceLimits& limits = GetParam();
  for (int sample = 0; sample < kSampleCount; ++sample) {
    const int plane_bits = std::array{0, 8, 20}[draw_index(3)];
    const Shape shape{draw_size(18), draw_size(13), draw_size(plane_bits)};
    if (shape.elements() > INT32_MAX) continue;
    SCOPED_TRACE(std::format("shape {} x {} x {}", shape.outer, shape.channels, shape.inner));
    const FusedPlan plan =
        FusedPlanner(shape, draw_dtype(), 1 + draw_index(2), true, limits).plan();
    const int64_t block_count = plan.block_group_count * plan.blocks_per_tile;
    const int64_t blocks_per_sm =
        plan.cooperative ? ceil_div<int64_t>(block_count, limits.multiprocessors) : 1;
    ASSERT_LE(blocks_per_sm * (plan.shared_bytes + limits.shared_reserved_per_block),
              limits.shared_per_multiprocessor);
    ASSERT_LE(blocks_per_sm * plan.threads, plan.is_nhwc ? 512 : 1024);
    ASSERT_EQ(plan.threads % 32, 0);
    ASSERT_LE(plan.channels_per_tile, plan.threads);
    ASSERT_LE(plan.threads, 512);
    ASSERT_GT(plan.stage, 0);
    ASSERT_LE(plan.ring, kStages * plan.stage);
  }
}

TEST(FusedPlan, ChannelThatFitsInSharedMemoryIsReadOnce) {
  for (const Shape& shape : {Shape{128, 64, 3136}, Shape{64, 2048, 49}, Shape{2, 256, 37249}}) {
    for (const Dtype dtype : {Dtype::kFloat16, Dtype::kFloat32}) {
      const FusedPlan plan = FusedPlanner(shape, dtype, 2, true, kH100).plan();
      EXPECT_GE(plan.ring * plan.blocks_per_tile, plan.steps) << shape.channels << " channels";
    }
  }
}

}  // namespace
}  // namespace triops::abn
