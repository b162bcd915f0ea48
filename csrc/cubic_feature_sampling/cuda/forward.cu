// The forward pass of cubic feature sampling on the GPU.
#include "common/cuda/launch.cuh"
#include "common/fast_divmod.h"
#include "common/kernel_trace.h"
#include "cubic_feature_sampling/cuda/forward_rows_kernel.cuh"
#include "cubic_feature_sampling/cuda/forward_tiles_kernel.cuh"
#include "cubic_feature_sampling/cuda/heuristics.h"
#include "cubic_feature_sampling/cuda/transpose_kernel.cuh"

namespace triops::cubic {
namespace {

template <typename Word>
struct RowKernelLauncher {
  Locator locator;
  Word nan;
  const Word* grid;
  Word* rows;
  int32_t* indexes;
  int32_t* sorted_keys;
  Context& context;

  template <int kUnit>
  void launch_row_kernel() const {
    const Shape& shape = locator.params().shape;
    const int64_t units = max<int64_t>(shape.channels / kUnit, 1);
    // Several units a thread, or fewer while that leaves the GPU short of blocks.
    const int64_t resident =
        int64_t{get_device_limits(context).multiprocessors} * 3 * kRowKernelThreads;
    // A contiguous grid is read through L2, which holds only a few clouds at a time.
    const int max_units_per_thread =
        locator.params().channels_last ? (kUnit > 1 ? 8 : 32) : (kUnit > 1 ? 4 : 8);
    const int64_t units_per_thread = clamp<int64_t>(
        ceil_div(shape.batch_size * shape.rows() * units, resident), 1, max_units_per_thread);
    auto rows_per_block =
        static_cast<int>(clamp<int64_t>(units_per_thread * kRowKernelThreads / units, 1, kMaxRows));
    if (rows_per_block > kRowKernelThreads) rows_per_block &= -(kMaxRows / kRowKernelThreads);
    const int64_t blocks_per_cloud = ceil_div<int64_t>(shape.rows(), rows_per_block);
    const SortArgs sort(shape, sorted_keys, nullptr);
    launch<cubic_forward_rows_kernel<Word, kUnit>>(
        context, {sort.blocks + shape.batch_size * blocks_per_cloud, kRowKernelThreads}, locator,
        sort, rows_per_block, FastDivmod(blocks_per_cloud), FastDivmod(units), nan, grid, rows,
        indexes);
  }

  void launch_with_transpose() const {
    Params params = locator.params();
    const Shape& shape = params.shape;
    Word* copy = context.allocate<Word>(shape.batch_size * shape.channels * shape.vertices());
    const SortArgs sort(shape, sorted_keys, nullptr);
    const int64_t chunks = ceil_div(shape.channels, kTransposedChannels);
    const int64_t tiles = ceil_div<int64_t>(shape.vertices(), kCopied / kTransposedChannels);
    launch<cubic_transpose_kernel<Word>>(context,
                                         {sort.blocks + shape.batch_size * tiles * chunks,
                                          kRowKernelThreads, (kCopied + kWarpSize) * sizeof(Word)},
                                         locator, sort, FastDivmod(chunks), FastDivmod(tiles), grid,
                                         copy);
    params.channels_last = true;
    RowKernelLauncher{.locator = Locator(params),
                      .nan = nan,
                      .grid = copy,
                      .rows = rows,
                      .indexes = indexes,
                      .sorted_keys = nullptr,
                      .context = context}
        .run();
  }

  void run() const {
    const Params& params = locator.params();
    if (has_aligned_rows(params, rows, kVectorBytes) &&
        (!params.channels_last || is_vector_aligned(grid)))
      return launch_row_kernel<Vec128<Word>::kSize>();
    launch_row_kernel<1>();
  }
};

}  // namespace

int64_t get_sort_buffer_size(const Params& params, bool for_backward) {
  const Shape& shape = params.shape;
  const bool backward_sorts =
      for_backward && select_backward_kernel(params) == BackwardKernel::kTiles;
  if (!backward_sorts && select_forward_kernel(params) != ForwardKernel::kTiles) return 0;
  return shape.batch_size * plan_sort_layout(shape).cloud_words();
}

void run_forward(const Params& params, const void* grid, void* rows, int32_t* indexes,
                 int32_t* sorted_keys, Context& context) {
  const ForwardKernel kernel = kernel_trace.record(select_forward_kernel(params));
  if (kernel == ForwardKernel::kTiles) {
    sort_rows(Locator(params), SortArgs(params.shape, sorted_keys, indexes), context);
    return launch_forward_tiles_kernel(params, grid, rows, sorted_keys, context);
  }
  dispatch_nan(params.dtype, [&]<typename Word>(Word nan) {
    const RowKernelLauncher<Word> gather{.locator = Locator(params),
                                         .nan = nan,
                                         .grid = static_cast<const Word*>(grid),
                                         .rows = static_cast<Word*>(rows),
                                         .indexes = indexes,
                                         .sorted_keys = sorted_keys,
                                         .context = context};
    if (kernel == ForwardKernel::kRows) return gather.run();
    gather.launch_with_transpose();
  });
}

}  // namespace triops::cubic
