// The CUDA kernels that the shapes of real models select, and the limits that every plan keeps.
#include <format>
#include <string>

#include "cubic_feature_sampling/cuda/heuristics.h"
#include "gpu_limits.h"
#include "inplace_abn/cuda/elementwise_plan.h"
#include "inplace_abn/cuda/heuristics.h"
#include "point_cloud_ops/cuda/heuristics.h"
#include "prroi_pool/cuda/heuristics.h"

namespace triops {
namespace {

constexpr bool kChannelsLast = true;

std::string select_abn(const abn::Shape& shape, bool training = true) {
  const abn::Params params{.dtype = Dtype::kFloat32, .shape = shape, .training = training};
  return get_name(abn::select_forward_kernel(params, kH100));
}

std::string select_prroi(const prroi::Shape& shape) {
  using enum prroi::Gradient;
  const prroi::Params params{.dtype = Dtype::kFloat32, .shape = shape};
  return std::format("{} {} {}", get_name(prroi::select_forward_kernel(params, kH100)),
                     get_name(prroi::select_backward_kernel(params, kFeatures, kH100)),
                     get_name(prroi::select_backward_kernel(params, kRois, kH100)));
}

std::string select_cubic(int batch_size, int channels, int side, int points,
                         bool channels_last = false) {
  const cubic::Params params{.dtype = Dtype::kFloat32,
                             .shape = {batch_size, channels, points, 1, {side, side, side}},
                             .channels_last = channels_last};
  return std::format("{} {}", get_name(cubic::select_forward_kernel(params)),
                     get_name(cubic::select_backward_kernel(params)));
}

TEST(Selection, AbnOnResNetShapes) {
  EXPECT_EQ(select_abn({64, 256, 56L * 56}), "fused_nchw");
  EXPECT_EQ(select_abn({64L * 56 * 56, 256, 1}), "fused_nhwc");
  EXPECT_EQ(select_abn({64, 2048, 7L * 7}), "fused_nhwc");
  EXPECT_EQ(select_abn({256, 2048, 1}), "register");
  EXPECT_EQ(select_abn({64, 256, 56L * 56}, false), "elementwise");
}

TEST(Selection, PrRoiOnTrackerAndSegmentationShapes) {
  // ATOM's two levels, UPerNet's 1 x 1 level, a tracker's box refinement, and a photograph.
  EXPECT_EQ(select_prroi({64, 256, 36, 36, 1024, 5, 5}), "separable channel_tile rois_separable");
  EXPECT_EQ(select_prroi({64, 256, 18, 18, 1024, 3, 3}), "separable channel_tile rois_separable");
  EXPECT_EQ(select_prroi({2, 2048, 32, 32, 2, 1, 1}), "direct_warp single_bin rois_separable");
  EXPECT_EQ(select_prroi({1, 256, 18, 18, 10, 3, 3}), "direct_subwarp channel_tile rois_separable");
  EXPECT_EQ(select_prroi({1, 3, 1024, 1024, 1, 2, 2}), "large_bin column_tile rois_large_bin");
}

TEST(Selection, PrRoiUsesGlobalMemoryWhereTheTablesExceedSharedMemory) {
  EXPECT_EQ(select_prroi({1, 64, 2, 80000, 500, 1, 4}),
            "separable_global channel_tile rois_separable_global");
}

TEST(Selection, CubicOnGrNetShapes) {
  EXPECT_EQ(select_cubic(32, 32, 32, 2048), "forward_tiles backward_tiles");
  EXPECT_EQ(select_cubic(32, 64, 16, 2048), "forward_tiles backward_tiles");
  EXPECT_EQ(select_cubic(32, 128, 8, 2048), "forward_transposed_rows backward_tiles");
  EXPECT_EQ(select_cubic(1, 32, 32, 2048), "forward_rows backward_tiles");
  EXPECT_EQ(select_cubic(32, 32, 32, 2048, kChannelsLast), "forward_rows backward_tiles");
}

TEST(Selection, CubicOnFewPointsAndFewChannels) {
  EXPECT_EQ(select_cubic(32, 32, 32, 64), "forward_rows backward_tiles");
  EXPECT_EQ(select_cubic(32, 1, 64, 2048), "forward_rows backward_slabs");
}

TEST(Selection, ChamferOnGrNetShapesAndPatches) {
  const auto select = [](int64_t batch_size, int first_count, int second_count) {
    const point_cloud::ChamferParams params{.dtype = Dtype::kFloat32,
                                            .batch_size = batch_size,
                                            .sides = {{{first_count}, {second_count}}}};
    return std::string(get_name(point_cloud::select_forward_kernel(params)));
  };
  EXPECT_EQ(select(32, 2048, 16384), "box_tree");
  EXPECT_EQ(select(1, 1000000, 1000000), "box_tree");
  EXPECT_EQ(select(1, 8, 1000000), "brute_force");
  EXPECT_EQ(select(32, 2048, 2048), "brute_force");
  EXPECT_EQ(select(4096, 32, 32), "brute_force");
  EXPECT_EQ(select(1, 2048, 2048), "brute_force");
}

TEST(Plan, BruteForceDividesLongScansAmongThreadsAndBlocks) {
  const auto plan = [](int64_t group_count, int scan_length) {
    const auto result = point_cloud::plan_brute_force(group_count, scan_length, kH100);
    return std::pair{1 << result.log2_splits, result.slice_count};
  };
  EXPECT_EQ(plan(45000, 9), std::pair(1, 1));
  EXPECT_EQ(plan(16384, 2048), std::pair(8, 1));
  EXPECT_EQ(plan(2, 20000), std::pair(256, 9));
  EXPECT_EQ(plan(150, 30000), std::pair(32, 21));
  EXPECT_EQ(plan(1, 0), std::pair(1, 1));
}

TEST(Plan, ElementwiseBlocksRepeatOnlyOnLargeChannelsLastTensors) {
  const auto get_rounds = [](const abn::Shape& shape) {
    return abn::plan_elementwise_kernel(shape, Dtype::kFloat16, abn::Pass::kBackwardFromInput,
                                        kH100)
        .rounds;
  };
  EXPECT_EQ(get_rounds({int64_t{8} * 97 * 97, 256, 1}), 9);
  EXPECT_EQ(get_rounds({8, 256, int64_t{97} * 97}), 1);
  EXPECT_EQ(get_rounds({64, 256, 1}), 1);
}

TEST(Limits, CollectivesGetMultiprocessorsOnlyWhileTheGpuIsShared) {
  shares_gpu = true;
  EXPECT_EQ(reserve_multiprocessors({.multiprocessors = 132}).multiprocessors, 100);
  EXPECT_EQ(reserve_multiprocessors({.multiprocessors = 40}).multiprocessors, 27);
  EXPECT_EQ(reserve_multiprocessors({.multiprocessors = 1}).multiprocessors, 1);
  shares_gpu = false;
  EXPECT_EQ(reserve_multiprocessors({.multiprocessors = 132}).multiprocessors, 132);
}

using PlanTest = EveryGpu;
INSTANTIATE_TEST_SUITE_P(Gpus, PlanTest, testing::ValuesIn(kGpus));

TEST_P(PlanTest, PrRoiPlansFitInSharedMemory) {
  using namespace prroi;
  const DeviceLimits& limits = GetParam();
  const int capacity = limits.shared_per_block(1) - kStaticBytes;
  for (int sample = 0; sample < kSampleCount; ++sample) {
    SCOPED_TRACE(sample);
    const Shape shape{draw_size(8),  draw_size(11), draw_size(9), draw_size(12),
                      draw_size(13), draw_size(5),  draw_size(5)};
    const Params params{.dtype = draw_dtype(), .shape = shape, .channels_last = draw_index(2) == 1};
    for (const bool is_roi_gradient : {false, true}) {
      const SeparablePlan plan =
          plan_separable_kernel(shape, params.dtype, is_roi_gradient, limits);
      ASSERT_LE(plan.use_global_workspace ? 0 : plan.scratch_bytes, capacity);
    }
    for (const TileShape& tile : {kChannelTile, kColumnTile}) {
      const ScatterPlan plan = plan_scatter(shape, params.dtype, tile, limits);
      ASSERT_LE(plan.shared_bytes, capacity);
      ASSERT_GE(plan.tiles * plan.strips_across * tile.width, shape.width);
    }
  }
}

}  // namespace
}  // namespace triops
