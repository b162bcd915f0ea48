// The operators are written once, on four primitives that each device implements. All of them
// work on `group_count` groups, one for each cloud, of `count` entries.
#pragma once

#include <concepts>

#include "point_cloud_ops/params.h"

namespace triops::point_cloud {

// (group_count, count), each group in the order of its keys, and stable.
struct SortedEntries {
  const uint64_t* keys;  // The group, above the key's bits.
  const int32_t* entries;
};

template <typename Device>
concept DevicePrimitives = requires(const Device device, int64_t group_count, int count,
                                    void (*body)(int64_t group, int entry), float* output,
                                    uint32_t (*get_key)(int64_t group, int entry)) {
  device.for_each(group_count, count, body);
  device.fill_zero(output, group_count);
  { device.sort(group_count, count, /*key_bits=*/31, get_key) } -> std::same_as<SortedEntries>;
  // And scatter_add(group_count, count, slot_count, source, output), which adds each entry's
  // Source::kWidth values to its slot of (group_count, slot_count, kWidth) in a fixed order.
};

// The key that sorts an entry by its slot. An entry with none comes last.
template <typename Source>
struct SlotKey {
  Source source;
  int slot_count;

  TRIOPS_INLINE uint32_t operator()(int64_t group, int entry) const {
    return min(static_cast<uint32_t>(source.get_slot(group, entry)),
               static_cast<uint32_t>(slot_count));
  }
};

template <typename A>
TRIOPS_INLINE bool are_finite(const A* coordinates) {
  return coordinates[0] * 0 + coordinates[1] * 0 + coordinates[2] * 0 == 0;
}

// GRNet pads its clouds with zeros, and recognizes them by this.
template <typename A>
TRIOPS_INLINE bool has_zero_sum(const A* coordinates) {
  return coordinates[0] + coordinates[1] + coordinates[2] == 0;
}

}  // namespace triops::point_cloud
