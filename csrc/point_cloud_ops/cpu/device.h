// The primitives of point_cloud_ops/device.h on torch's threads.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "common/cpu/parallel.h"
#include "point_cloud_ops/device.h"

namespace triops::point_cloud {

// Sorts by the `key_bits` bits above the low 32, stably. Those must be in ascending order.
inline void sort_words(std::span<uint64_t> words, int key_bits, std::vector<uint64_t>& scratch) {
  constexpr size_t kMinRadixSortCount = 256;
  constexpr int kDigitBits = 9;
  constexpr uint64_t kDigitCount = 1U << kDigitBits;
  if (words.size() < kMinRadixSortCount) {
    std::ranges::sort(words);
    return;
  }
  scratch.resize(words.size());
  std::span<uint64_t> source = words;
  std::span<uint64_t> target = scratch;
  for (int shift = 32; shift < 32 + key_bits; shift += kDigitBits) {
    std::array<uint32_t, kDigitCount> starts{};
    for (const uint64_t word : source) ++starts[(word >> shift) % kDigitCount];
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), 0U);
    for (const uint64_t word : source) target[starts[(word >> shift) % kDigitCount]++] = word;
    std::swap(source, target);
  }
  if (source.data() != words.data()) std::ranges::copy(source, words.begin());
}

struct CpuDevice {
  static constexpr int64_t kCostPerEntry = 16;
  Context& context;

  template <typename Body>
  void for_each(int64_t group_count, int count, const Body& body) const {
    parallel_ranges(group_count * count, kCostPerEntry, [&](int64_t begin, int64_t end) {
      const Body local_body = body;  // Its fields can then stay in registers.
      for (int64_t group = begin / count; group * count < end; ++group) {
        const auto first = static_cast<int>(max<int64_t>(begin - group * count, 0));
        const auto last = static_cast<int>(min<int64_t>(end - group * count, count));
        for (int entry = first; entry < last; ++entry) local_body(group, entry);
      }
    });
  }

  template <typename A>
  void fill_zero(A* values, int64_t count) const {
    parallel_ranges(count, 1, [&](int64_t begin, int64_t end) {
      std::fill(values + begin, values + end, A(0));
    });
  }

  template <typename GetKey>
  SortedEntries sort(int64_t group_count, int count, int key_bits, const GetKey& get_key) const {
    auto* keys = context.allocate<uint64_t>(group_count * count);
    auto* entries = context.allocate<int32_t>(group_count * count);
    for_each(group_count, count, [keys, count, get_key](int64_t group, int entry) {
      keys[group * count + entry] = uint64_t{get_key(group, entry)} << 32U | entry;
    });
    parallel_ranges(group_count, kCostPerEntry * count, [&](int64_t begin, int64_t end) {
      std::vector<uint64_t> scratch;
      for (int64_t group = begin; group < end; ++group) {
        sort_words({keys + group * count, static_cast<size_t>(count)}, key_bits, scratch);
        for (int64_t i = group * count; i < (group + 1) * count; ++i) {
          entries[i] = static_cast<int32_t>(keys[i]);
          keys[i] = group << key_bits | keys[i] >> 32U;
        }
      }
    });
    return {keys, entries};
  }

  template <typename Source, typename A>
  void scatter_add(int64_t group_count, int count, int slot_count, const Source& source,
                   A* output) const {
    constexpr int kWidth = Source::kWidth;
    const int key_bits = std::bit_width(static_cast<unsigned>(slot_count));
    const SortedEntries sorted =
        sort(group_count, count, key_bits, SlotKey<Source>{source, slot_count});
    // The first entry of a slot sums all of them.
    for_each(group_count, count, [&](int64_t group, int position) {
      const int64_t first = group * count + position;
      const uint64_t key = sorted.keys[first];
      const int64_t slot = static_cast<int64_t>(key) - (group << key_bits);
      if (slot == slot_count || (position > 0 && sorted.keys[first - 1] == key)) return;
      std::array<double, kWidth> sums{};
      for (int64_t i = first; i < (group + 1) * count && sorted.keys[i] == key; ++i) {
        A values[kWidth];
        source.get_values(group, sorted.entries[i], values);
        for (int k = 0; k < kWidth; ++k) sums[k] += values[k];
      }
      for (int k = 0; k < kWidth; ++k)
        output[(group * slot_count + slot) * kWidth + k] += static_cast<A>(sums[k]);
    });
  }
};

}  // namespace triops::point_cloud
