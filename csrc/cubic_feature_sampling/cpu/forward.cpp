// The forward pass of cubic feature sampling on the CPU: tile by tile, or point by point where the
// grid is channels-last or is read sparsely.
#include <algorithm>

#include "common/cpu/convert.h"
#include "common/cpu/isa_dispatch.h"
#include "common/cpu/memory.h"
#include "common/cpu/parallel.h"
#include "common/cpu/transpose.h"
#include "common/kernel_trace.h"
#include "cubic_feature_sampling/cpu/heuristics.h"
#include "cubic_feature_sampling/cpu/tiles.h"

namespace triops::cubic {
namespace {

// The vertices of a point's neighborhood that differ only along z, and so lie together in memory.
struct Line {
  int first_vertex;
  int before;  // Those outside the grid come before and after the others.
  int inside;
};

// Calls body(line) for each of a neighborhood's lines, in the order of the rows.
template <typename Body>
TRIOPS_INLINE void for_each_line(const Locator& locator, const Corner& corner, const Body& body) {
  const Shape& shape = locator.params().shape;
  const int side = 2 * shape.neighborhood_size;
  const int64_t z = static_cast<int32_t>(corner.along[2]);
  const auto before = static_cast<int>(clamp<int64_t>(-z, 0, side));
  const auto inside =
      static_cast<int>(clamp<int64_t>(shape.grid_size[2] - z, before, side) - before);
  for (int i = 0; i < side; ++i) {
    for (int j = 0; j < side; ++j) {
      const int vertex = locator.vertex(corner, i, j, before);
      body(vertex >= 0 ? Line{vertex, before, inside} : Line{0, side, 0});
    }
  }
}

// `grid` and `rows` start at the first of `count` channels.
template <typename Word>
TRIOPS_INLINE void prefetch_point(const Locator& locator, const Corner& corner, int64_t count,
                                  const Word* grid) {
  const Params& params = locator.params();
  for_each_line(locator, corner, [&](const Line& line) TRIOPS_LAMBDA_INLINE {
    const int64_t first = params.grid_offset(0, 0, line.first_vertex);
    if (params.channels_last) return prefetch_run(grid, first, line.inside * count);
    for (int64_t i = 0; i < count; ++i) prefetch_line(grid, first + i * params.shape.vertices());
  });
}

template <typename Word>
TRIOPS_INLINE void copy_point(const Locator& locator, const Corner& corner, Word nan, int64_t count,
                              const Word* grid, Word* rows) {
  const Params& params = locator.params();
  const int64_t channels = params.shape.channels;
  const int64_t vertices = params.shape.vertices();
  const int side = 2 * params.shape.neighborhood_size;
  for_each_line(locator, corner, [&](const Line& line) TRIOPS_LAMBDA_INLINE {
    for (int k = 0; k < side && line.inside < side; ++k)
      std::fill_n(rows + k * channels, count, corner.defined ? Word{0} : nan);
    Word* result = rows + line.before * channels;
    rows += side * channels;
    if (params.channels_last) {
      std::copy_n(grid + line.first_vertex * channels, line.inside * channels, result);
      return;
    }
    for (int k = 0; k < line.inside; ++k, result += channels) {
      const Word* source = grid + line.first_vertex + k;
      for (int64_t i = 0; i < count; ++i) result[i] = source[i * vertices];
    }
  });
}

template <typename Word>
void gather_by_point(const Locator& locator, Word nan, const Word* grid, Word* rows) {
  const Params& params = locator.params();
  const Shape& shape = params.shape;
  const bool stays_in_cache = shape.channels * shape.vertices() * sizeof(Word) <= 1 << 16;
  // A few planes at a time stay in the cache for all of a cloud's points.
  const int64_t chunks =
      params.channels_last || stays_in_cache ? 1 : max<int64_t>(shape.channels / 16, 1);
  const auto copy = [&]<SimdLevel>(int64_t begin, int64_t end) TRIOPS_LAMBDA_INLINE {
    for (int64_t task = begin / shape.points; task * shape.points < end; ++task) {
      const int64_t cloud = task / chunks;
      const int64_t first = shape.channels * (task % chunks) / chunks;
      const int64_t count = shape.channels * (task % chunks + 1) / chunks - first;
      const Word* own = grid + params.grid_offset(cloud, first, 0);
      const auto point_at = [&](int64_t index) TRIOPS_LAMBDA_INLINE {
        return static_cast<int>(clamp<int64_t>(index - task * shape.points, 0, shape.points));
      };
      for (int point = point_at(begin), past = point_at(end); point < past; ++point) {
        if (!stays_in_cache && point + 2 < past)
          prefetch_point(locator, locator.corner(cloud, point + 2), count, own);
        copy_point(locator, locator.corner(cloud, point), nan, count, own,
                   rows + cloud * params.strides.cloud + point * params.strides.point + first);
      }
    }
  };
  parallel_tasks(shape.batch_size * chunks * shape.points,
                 shape.neighbors() * (shape.channels / chunks + 4), copy);
}

template <typename Word>
void gather_by_tile(const Locator& locator, const int32_t* vertices, Word nan, const Word* grid,
                    Word* rows, Context& context) {
  const Params& params = locator.params();
  const Shape& shape = params.shape;
  const int64_t channels = shape.channels;
  parallel_tasks(shape.batch_size * shape.rows(), 1,
                 [&]<SimdLevel>(int64_t begin, int64_t end) TRIOPS_LAMBDA_INLINE {
                   for (int64_t index = begin; index < end; ++index) {
                     if (vertices[index] >= 0) continue;
                     const auto row = static_cast<int>(index % shape.rows());
                     std::fill_n(rows + locator.row_offset(index / shape.rows(), row), channels,
                                 vertices[index] == kOutside ? Word{0} : nan);
                   }
                 });
  for_each_tile<Word>(
      shape, vertices, context, [&](const Tile& tile, Word* values) TRIOPS_LAMBDA_INLINE {
        if (tile.rows.empty()) return;
        transpose(grid + params.grid_offset(tile.cloud, 0, tile.first_vertex), shape.vertices(),
                  values, channels, channels, tile.vertices);
        for (const int32_t row : tile.rows) {
          const int vertex = vertices[tile.cloud * shape.rows() + row] - tile.first_vertex;
          convert_run(values + vertex * channels, rows + locator.row_offset(tile.cloud, row),
                      channels);
        }
      });
}

}  // namespace

int64_t get_sort_buffer_size(const Params& /*params*/, bool /*for_backward*/) { return 0; }

void run_forward(const Params& params, const void* grid, void* rows, int32_t* indexes,
                 int32_t* /*sort_layout*/, Context& context) {
  const Locator locator(params);
  const Shape& shape = params.shape;
  const bool by_tile =
      kernel_trace.record(select_forward_cpu_kernel(params)) == CpuKernel::kForwardTiles;
  const int64_t count = shape.batch_size * shape.rows();
  int32_t* vertices = indexes == nullptr && by_tile ? context.allocate<int32_t>(count) : indexes;
  if (vertices != nullptr) locate_rows(locator, vertices);
  dispatch_nan(params.dtype, [&]<typename Word>(Word nan) {
    const auto* source = static_cast<const Word*>(grid);
    if (!by_tile) return gather_by_point(locator, nan, source, static_cast<Word*>(rows));
    gather_by_tile(locator, vertices, nan, source, static_cast<Word*>(rows), context);
  });
  if (indexes != nullptr) std::replace(indexes, indexes + count, kNanPoint, kOutside);
}

}  // namespace triops::cubic
