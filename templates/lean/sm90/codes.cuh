// A tile of a quantised weight's codes in shared memory: how TMA fills it and how a warp reads it.
#pragma once

#include "lean/sm90/atoms.cuh"
#include "lean/weight_format.cuh"

namespace lean {

// Like OperandTile, a row of panels made of swizzled lines, but a line may be shorter than 128 bytes.
template <int Rows, int Depth, int Bits, Major Order>
struct CodeTile {
  static constexpr bool kIsKMajor = Order == Major::K;
  static constexpr int kLines = kIsKMajor ? Rows : Depth, kWidth = (kIsKMajor ? Depth : Rows) * Bits / 8;
  static constexpr int kLineBytes = kWidth < 128 ? kWidth : 128, kPanels = kWidth / kLineBytes;
  static constexpr int kPanelBytes = kLines * kLineBytes;
  static_assert(kIsKMajor || Bits == 8, "int4 is packed along K");
  static_assert(kIsKMajor || kWeights == 1);
  // From a thread's upper row to its lower one. In a gated tile, that is the same row of the second weight.
  static constexpr int kRowsApart = kWeights > 1 ? Rows / 2 : 8;

  alignas(1024) char panels[kPanels][kPanelBytes];

  static LEAN_INLINE int x(int row, int step, int panel) { return (kIsKMajor ? step * kWidth : row) + panel * kLineBytes; }
  static LEAN_INLINE int y(int row, int step) { return kIsKMajor ? row : step * Depth; }

  LEAN_INLINE void load(const LeanTensorMap* map, int weight, int row, int step, CacheHint hint, uint64_t* landed) {
    LEAN_UNROLL for (int p = 0; p < kPanels; p++)
      cute::SM90_TMA_LOAD_2D::copy(map, landed, uint64_t(hint), panels[p] + weight * kPanelBytes / 2, x(row, step, p), y(row, step));
  }

  static LEAN_INLINE void prefetch_to_l2(const LeanTensorMap* map, int row, int step, CacheHint hint) {
    LEAN_UNROLL for (int p = 0; p < kPanels; p++) prefetch_box(map, x(row, step, p), y(row, step), hint);
  }

  // Which of its warp's rows a thread feeds to the MMA's upper or lower half. A transposing
  // ldmatrix moves two bytes at a time, so a tile that is not K-major gives it two adjacent rows.
  static LEAN_INLINE int row_of_thread(int half) {
    return kIsKMajor ? lane_index() / 4 + (kWeights > 1 ? 0 : 8 * half) : lane_index() / 4 * 2 + half;
  }

  // A thread's share of 16 rows by 32 of K.
  struct Chunk {
    uint32_t words[Bits == 4 ? 2 : kIsKMajor ? 8 : 4];

    // For k = 8 * index + 2 * (lane % 4) and the next.
    template <class Dequantizer>
    LEAN_INLINE uint32_t pair(const Dequantizer& dequantize, int half, int index) const {
      if constexpr (Bits == 4) return dequantize.nibbles(words[half], index);
      else if constexpr (kIsKMajor) return dequantize.bytes(words[2 * index + half], 0, 1);
      else return dequantize.bytes(words[index], half, half + 2);
    }
  };

  // Where a thread's first chunk is, for the warp whose rows start at `row`.
  static LEAN_INLINE unsigned start_of_thread(int row) {
    const int lane = lane_index();
    if constexpr (Bits == 4) return offset(row + (kWeights > 1 ? lane % 8 + lane / 8 % 2 * kRowsApart : lane % 16), 0);
    else if constexpr (kIsKMajor) return offset(row + lane / 4, lane % 4 * 2);
    else return offset(lane, row);
  }

  // The chunk that is `k` further on. That is a constant, and ends up in the instructions.
  LEAN_INLINE Chunk read(unsigned start, int k) const {
    Chunk chunk;
    uint32_t* w = chunk.words;
    if constexpr (Bits == 4) {
      cute::SM75_U32x2_LDSM_N::copy(at<cute::uint128_t>(start, 0, k / 2), w[0], w[1]);
    } else if constexpr (kIsKMajor) {
      // ldmatrix would give a thread four adjacent codes, and WGMMA fixes the order of K.
      LEAN_UNROLL for (int i = 0; i < 8; i++) w[i] = at<uint16_t>(start, i % 2 * kRowsApart, k + i / 2 * 8);
    } else {
      cute::SM75_U16x8_LDSM_T::copy(at<cute::uint128_t>(start, k, 0), w[0], w[1], w[2], w[3]);
    }
    return chunk;
  }

  // Trades a thread's sums for rows `row_of_thread(half)` for those of the rows that the epilogue expects.
  static LEAN_INLINE void restore_rows(float& upper, float& lower) {
    if constexpr (!kIsKMajor) {
      const int quad = lane_index() / 4, holder = quad / 2 * 4 + lane_index() % 4;
      const bool is_odd = quad % 2, is_late = quad >= 4;
      const float first = __shfl_sync(~0u, is_late ? lower : upper, holder + 16 * is_odd);
      const float second = __shfl_sync(~0u, is_late ? upper : lower, holder + 16 * !is_odd);
      upper = is_odd ? second : first, lower = is_odd ? first : second;
    }
  }

 private:
  static LEAN_INLINE unsigned offset(unsigned line, unsigned byte) {
    return swizzled<kLineBytes>(byte / kLineBytes * kPanelBytes + line * kLineBytes + byte % kLineBytes);
  }

  // The swizzle repeats every eight lines, and touches only the bits that count 16 bytes within a line.
  template <class T>
  LEAN_INLINE const T& at(unsigned start, int lines, int bytes) const {
    const int fixed = bytes / kLineBytes * kPanelBytes + lines * kLineBytes + bytes % 16;
    return *reinterpret_cast<const T*>(panels[0] + (start ^ bytes % kLineBytes / 16 * 16) + fixed);
  }
};

}  // namespace lean
