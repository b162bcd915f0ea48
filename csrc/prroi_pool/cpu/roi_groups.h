// How the CPU kernels gather the RoIs that share an image.
#pragma once

#include <vector>

#include "common/cpu/isa_dispatch.h"
#include "common/cpu/parallel.h"
#include "prroi_pool/cpu/weight_table.h"

namespace triops::prroi {

// Channels in one task.
constexpr int64_t kChunk = int64_t{2} * kLanes;

inline int64_t chunk_count(const Shape& shape) { return ceil_div(shape.channels, kChunk); }

// RoIs of one image that share a buffer.
struct Group {
  int64_t image;
  Region region;
  std::vector<int64_t> rois;
};

template <typename Table>
std::vector<Group> group_by_image(const Shape& shape, const Table& table) {
  std::vector<Group> groups(shape.batch_size);
  for (int64_t image = 0; image < shape.batch_size; ++image) groups[image].image = image;
  const auto join = [](Range a, Range b) {
    return Range{min(a.begin, b.begin), max(a.end, b.end)};
  };
  for (int64_t roi = 0; roi < shape.rois; ++roi) {
    const Region& region = table[roi].region;
    if (region.area() == 0) continue;
    Group& group = groups[table[roi].box.image()];
    group.region = group.rois.empty()
                       ? region
                       : Region{join(group.region.y, region.y), join(group.region.x, region.x)};
    group.rois.push_back(roi);
  }
  return groups;
}

// For reading the map. RoIs that are far apart each get a group, and a large group is split among
// the threads.
template <typename Table>
std::vector<Group> group_for_reading(const Shape& shape, const Table& table) {
  const int64_t tasks = max<int64_t>(shape.batch_size * chunk_count(shape), 1);
  const int64_t pieces = ceil_div(get_thread_count(), tasks);
  std::vector<Group> groups;
  for (const Group& group : group_by_image(shape, table)) {
    int64_t covered = 0;
    for (const int64_t roi : group.rois) covered += table[roi].region.area();
    const auto count = static_cast<int64_t>(group.rois.size());
    const int64_t piece = 2 * covered < group.region.area() ? 1 : ceil_div(count, pieces);
    for (int64_t first = 0; first < count; first += piece) {
      const auto begin = group.rois.begin() + first;
      groups.push_back({group.image,
                        piece == 1 ? table[*begin].region : group.region,
                        {begin, begin + min(piece, count - first)}});
    }
  }
  return groups;
}

}  // namespace triops::prroi
