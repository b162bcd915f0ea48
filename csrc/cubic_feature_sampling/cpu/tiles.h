// Sorts rows by the tile of their vertex, so that the CPU can transpose the grid a tile at a time
// and each gradient value has one writer.
#pragma once

#include <numeric>
#include <span>
#include <vector>

#include "common/cpu/isa_dispatch.h"
#include "common/cpu/memory.h"
#include "common/cpu/parallel.h"
#include "cubic_feature_sampling/math.h"

namespace triops::cubic {

constexpr int kMaxTileBits = 8;

// Writes each row's vertex: (batch_size, rows).
inline void locate_rows(const Locator& locator, int32_t* vertices) {
  const Shape& shape = locator.params().shape;
  const int side = 2 * shape.neighborhood_size;
  parallel_tasks(shape.batch_size * shape.points, 4 * int64_t{shape.neighbors()} + 32,
                 [&]<SimdLevel>(int64_t begin, int64_t end) TRIOPS_LAMBDA_INLINE {
                   int32_t* next = vertices + begin * shape.neighbors();
                   for (int64_t point = begin; point < end; ++point) {
                     const Corner corner = locator.corner(point / shape.points,
                                                          static_cast<int>(point % shape.points));
                     for (int i = 0; i < side; ++i) {
                       for (int j = 0; j < side; ++j) {
                         for (int k = 0; k < side; ++k) *next++ = locator.vertex(corner, i, j, k);
                       }
                     }
                   }
                 });
}

// The rows of one tile of one cloud's grid.
struct Tile {
  int64_t cloud;
  int first_vertex;
  int vertices;
  std::span<const int32_t> rows;
  int first_position;  // Of `rows` among the cloud's sorted rows.
};

// Sorts the rows that have a vertex, and calls body(tile, buffer) for every tile. The buffer has
// room for the tile's values, (vertices, channels).
template <typename Value, typename Body>
void for_each_tile(const Shape& shape, const int32_t* vertices, Context& context,
                   const Body& body) {
  int bits = 4;
  while (bits < kMaxTileBits && (shape.channels << bits) < 8192) ++bits;
  const int64_t tiles = ceil_div<int64_t>(shape.vertices(), 1 << bits);
  auto* sorted = context.allocate<int32_t>(shape.batch_size * shape.rows());
  std::vector<int32_t> all_starts(shape.batch_size * (tiles + 2));
  parallel_tasks(shape.batch_size, shape.rows(),
                 [&]<SimdLevel>(int64_t begin, int64_t end) TRIOPS_LAMBDA_INLINE {
                   for (int64_t cloud = begin; cloud < end; ++cloud) {
                     const int32_t* own = vertices + cloud * shape.rows();
                     int32_t* starts = &all_starts[cloud * (tiles + 2)];
                     for (int row = 0; row < shape.rows(); ++row) {
                       if (own[row] >= 0) ++starts[(own[row] >> bits) + 2];
                     }
                     std::partial_sum(starts, starts + tiles + 2, starts);
                     for (int row = 0; row < shape.rows(); ++row) {
                       if (own[row] >= 0)
                         sorted[cloud * shape.rows() + starts[(own[row] >> bits) + 1]++] = row;
                     }
                   }
                 });

  const int64_t cost = shape.channels * ((1 << bits) + shape.rows() / max<int64_t>(tiles, 1));
  parallel_tasks(shape.batch_size * tiles, cost,
                 [&]<SimdLevel>(int64_t begin, int64_t end) TRIOPS_LAMBDA_INLINE {
                   AlignedVector<Value> buffer(shape.channels << bits);
                   for (int64_t task = begin; task < end; ++task) {
                     const int64_t cloud = task / tiles;
                     const int32_t* starts = &all_starts[cloud * (tiles + 2) + task % tiles];
                     const int first = static_cast<int>(task % tiles) << bits;
                     const int32_t* rows = sorted + cloud * shape.rows();
                     body(Tile{cloud,
                               first,
                               min(shape.vertices() - first, 1 << bits),
                               {rows + starts[0], rows + starts[1]},
                               starts[0]},
                          buffer.data());
                   }
                 });
}

}  // namespace triops::cubic
