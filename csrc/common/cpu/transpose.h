// Copies between channel-major and channel-minor arrays on the CPU, converting on the way.
#pragma once

#include "common/cpu/convert.h"
#include "common/cpu/isa_dispatch.h"
#include "common/cpu/memory.h"
#include "common/dtype.h"
#include "common/int_math.h"

namespace triops {

constexpr int64_t kRun = int64_t{8} * kLanes;  // Values that are converted in one go.

// Four perfect shuffles transpose a 16 x 16 block, and compilers know each as a vector interleave.
template <typename From, typename To>
TRIOPS_INLINE void transpose_block(const From* source, int64_t source_pitch, To* destination,
                                   int64_t destination_pitch) {
  using Word = Bits<From>;
  static constexpr int kHalf = kLanes * kLanes / 2;
  alignas(64) Word first[2 * kHalf];
  alignas(64) Word second[2 * kHalf];
  for (int row = 0; row < kLanes; ++row) {
    // There are more rows than the hardware can follow.
    prefetch_line(source, row * source_pitch + 256 / sizeof(From));
    memcpy(first + row * kLanes, source + row * source_pitch, kLanes * sizeof(Word));
  }
  const auto shuffle = [](const Word* in, Word* out) TRIOPS_LAMBDA_INLINE {
    TRIOPS_SIMD
    for (int64_t i = 0; i < kHalf; ++i) {
      out[2 * i] = in[i];
      out[2 * i + 1] = in[kHalf + i];
    }
  };
  shuffle(first, second);
  shuffle(second, first);
  shuffle(first, second);
  shuffle(second, first);
  for (int64_t row = 0; row < kLanes; ++row) {
    TRIOPS_SIMD
    for (int i = 0; i < kLanes; ++i) {
      destination[row * destination_pitch + i] =
          convert<To>(bit_cast<From>(first[row * kLanes + i]));
    }
  }
}

// Where there is no whole block, values move one by one, but are converted along the longer side.
template <typename From, typename To>
TRIOPS_INLINE void transpose_narrow(const From* source, int64_t source_pitch, To* destination,
                                    int64_t destination_pitch, int64_t rows, int64_t columns) {
  const auto move = [](const auto* from, int64_t from_step, auto* to, int64_t to_step,
                       int64_t count) TRIOPS_LAMBDA_INLINE {
    for (; count >= 4; count -= 4, from += 4 * from_step, to += 4 * to_step) {
      for (int i = 0; i < 4; ++i) to[i * to_step] = from[i * from_step];
    }
    for (int i = 0; i < count; ++i) to[i * to_step] = from[i * from_step];
  };
  const int64_t length = max(rows, columns);
  for (int64_t first = 0; first < length; first += kRun) {
    const int64_t count = min(kRun, length - first);
    for (int64_t line = 0; line < min(rows, columns); ++line) {
      const From* from =
          source + (rows > columns ? first * source_pitch + line : line * source_pitch + first);
      To* to = destination + (rows > columns ? line * destination_pitch + first
                                             : first * destination_pitch + line);
      if constexpr (std::is_same_v<From, To>) {
        move(from, rows > columns ? source_pitch : 1, to, rows > columns ? 1 : destination_pitch,
             count);
      } else if (rows > columns) {
        alignas(64) From run[kRun];
        move(from, source_pitch, run, 1, count);
        convert_run(run, to, count);
      } else {
        alignas(64) To run[kRun];
        convert_run(from, run, count);
        move(run, 1, to, destination_pitch, count);
      }
    }
  }
}

// destination[column][row] = source[row][column]
template <typename From, typename To>
TRIOPS_INLINE void transpose(const From* source, int64_t source_pitch, To* destination,
                             int64_t destination_pitch, int64_t rows, int64_t columns) {
  if (rows < kLanes || columns < kLanes) {
    return transpose_narrow(source, source_pitch, destination, destination_pitch, rows, columns);
  }
  // The last block of each direction overlaps the one before it.
  if (rows >= kRun) {
    // Long rows are written in runs. Line by line, they would contend for one set of the cache.
    alignas(64) From runs[kLanes * kRun];
    for (int64_t j = 0; j < columns; j += kLanes) {
      const int64_t column = min(j, columns - kLanes);
      for (int64_t i = 0; i < rows; i += kRun) {
        const int64_t first = min(i, rows - kLanes);
        const int64_t length = min(kRun, rows - first);
        for (int64_t k = 0; k < length; k += kLanes) {
          const int64_t row = min(k, length - kLanes);
          transpose_block(source + (first + row) * source_pitch + column, source_pitch, runs + row,
                          kRun);
        }
        for (int64_t k = 0; k < kLanes; ++k) {
          To* run = destination + (column + k) * destination_pitch + first;
          for (int64_t lookahead = kRun; lookahead < 2 * kRun; lookahead += 64 / sizeof(To))
            prefetch_line(run, lookahead);
          convert_run(runs + k * kRun, run, length);
        }
      }
    }
    return;
  }
  for (int64_t i = 0; i < rows; i += kLanes) {
    const int64_t row = min(i, rows - kLanes);
    for (int64_t j = 0; j < columns; j += kLanes) {
      const int64_t column = min(j, columns - kLanes);
      transpose_block(source + row * source_pitch + column, source_pitch,
                      destination + column * destination_pitch + row, destination_pitch);
    }
  }
}

}  // namespace triops
