// Readers for an epilogue's inputs. Each is made before the mainloop, which hides its loads, and
// `at` then gives the four values that match a thread's accumulators in one group of columns.
// Elements are read singly, so inputs need no alignment. Reads past an edge are clamped to it.
#pragma once

#include "lean/sm90/slab_buffer.cuh"

namespace lean {

// A reader that cannot hold its whole input is told to `fetch` each slab, and to `advance` to it before its use.
template <class Tile, int Slot>
struct Unbuffered {
  LEAN_INLINE void fetch(int) {}
  LEAN_INLINE void advance(int, SlabBuffer<Tile, 2>) {}
};

// One value for each row; with a stride of zero, a scalar.
template <class Tile, class Element, int Slot>
struct PerRow : Unbuffered<Tile, Slot> {
  Element held[Tile::kBlocks][2];

  LEAN_INLINE PerRow(const LeanParams& params, Coord warp) {
    const LeanMatrix& input = params.inputs[Slot];
    LEAN_UNROLL for (int block = 0; block < Tile::kBlocks; block++)
      LEAN_UNROLL for (int half = 0; half < 2; half++) {
        const int row = min(warp.row + 64 * block + 8 * half + lane_index() / 4, params.rows - 1);
        held[block][half] = start_of<Element>(input, warp.batch)[row * input.row_stride];
      }
  }

  LEAN_INLINE float4 at(int block, int) const {
    const float upper = float(held[block][0]), lower = float(held[block][1]);
    return {upper, upper, lower, lower};
  }
};

// One value for each column. The warp holds the vector once, two of every 64 columns in each lane,
// and shuffles it to where it is needed: a few registers, and no shared memory or barrier.
template <class Tile, class Element, int Slot>
struct PerColumn : Unbuffered<Tile, Slot> {
  static constexpr int kSpans = (Tile::kOutCols + 63) / 64;
  Element held[kSpans][2];

  LEAN_INLINE PerColumn(const LeanParams& params, Coord warp) {
    const LeanMatrix& input = params.inputs[Slot];
    LEAN_UNROLL for (int span = 0; span < kSpans; span++)
      LEAN_UNROLL for (int i = 0; i < 2; i++) {
        const int col = min(warp.col + 64 * span + 2 * lane_index() + i, params.cols - 1);
        held[span][i] = start_of<Element>(input, warp.batch)[col * input.col_stride];
      }
  }

  LEAN_INLINE float4 at(int, int group) const {
    const Element* pair = held[group / 8];
    const int holder = group % 8 * 4 + lane_index() % 4;
    float left, right;
    if constexpr (sizeof(Element) == 2) {
      const uint32_t bits = __shfl_sync(~0u, pair[0].raw() | uint32_t(pair[1].raw()) << 16, holder);
      left = float(Element::bitcast(uint16_t(bits))), right = float(Element::bitcast(uint16_t(bits >> 16)));
    } else {
      left = __shfl_sync(~0u, float(pair[0]), holder), right = __shfl_sync(~0u, float(pair[1]), holder);
    }
    return {left, right, left, right};
  }
};

}  // namespace lean
