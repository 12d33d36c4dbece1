// Writes rounded results to global memory. Each warp works alone, so there are no CTA barriers.
#pragma once

#include "lean/sm90/shapes.cuh"

namespace lean {

// A thread's share of a slab of output `Index`, as pairs of columns in accumulator order.
template <class Tile, class Element, int Index>
struct Slab {
  static constexpr int kIndex = Index, kBytes = sizeof(Element);
  uint32_t words[Tile::kSlabCols / 8 * kBytes];

  LEAN_INLINE void put(int pair, float left, float right) {
    if constexpr (kBytes == 2) words[pair] = round_pair<Element>(left, right);
    else words[2 * pair] = __float_as_uint(left), words[2 * pair + 1] = __float_as_uint(right);
  }
};

// A buffer in shared memory, laid out as the output is: so transposed when the operands are swapped.
// It holds a whole slab of 16-bit elements, or half of a wider one, in one or more of TMA's boxes.
template <class Tile, int Bytes>
struct StoreBuffer {
  static constexpr int kRows = Tile::kSlabRows, kCols = Tile::kSlabCols * 2 / Bytes;
  // Boxes must end with the tile, or they would overwrite its neighbour.
  static constexpr int kBoxCols = (Tile::kOutCols % 64 == 0 ? 128 : Tile::kOutCols % 32 == 0 ? 64 : 32) / Bytes;
  static constexpr int kBoxBytes = kRows * kBoxCols * Bytes, kLineBytes = (Tile::kSwapped ? kRows : kBoxCols) * Bytes;

  char* data;

  template <class T>
  LEAN_INLINE T& at(unsigned row, unsigned col) const {
    const unsigned within = col % kBoxCols;
    const unsigned plain = col / kBoxCols * kBoxBytes + (Tile::kSwapped ? within * kLineBytes + row * Bytes : row * kLineBytes + within * Bytes);
    return *reinterpret_cast<T*>(data + swizzled<kLineBytes>(plain));
  }

  LEAN_INLINE void fill(const uint32_t* words, int cols) const {
    constexpr int kRun = 32 / Bytes;
    LEAN_UNROLL for (int col = 0; col < kCols; col += kRun) {
      if (col >= cols) break;
      if constexpr (Bytes == 2) fill_two_groups(words + col / 4, col);
      else fill_wide_group(words + col / 2, col);
    }
  }

  LEAN_INLINE void copy_boxes(const LeanTensorMap* map, int cols, Coord origin) const {
    LEAN_UNROLL for (int box = 0; box < kCols / kBoxCols; box++) {
      if (box * kBoxCols >= cols) break;
      const int col = origin.col + box * kBoxCols;
      store_box(data + box * kBoxBytes, map, Tile::kSwapped ? origin.row : col, Tile::kSwapped ? col : origin.row, origin.batch);
    }
    cute::tma_store_arrive();
  }

  // For outputs that TMA cannot address, such as logits over an odd vocabulary.
  LEAN_INLINE void copy_elements(const LeanParams& params, const LeanMatrix& out, unsigned cols, Coord origin) const {
    using Bits = cute::conditional_t<Bytes == 2, uint16_t, uint32_t>;
    _Pragma("unroll 1") for (unsigned i = lane_index(); i < kRows * cols; i += 32) {
      const int down = Tile::kSwapped ? i % kRows : i / cols, across = Tile::kSwapped ? i / kRows : i % cols;
      const int row = origin.row + down, col = origin.col + across;
      if (row < params.rows && col < params.cols) element_of<Bits>(out, row, col, origin.batch) = at<Bits>(down, across);
    }
    if (kOutputs > 1) cute::tma_store_arrive();  // buffers are counted by their groups of copies, and another output may have some
  }

 private:
  // stmatrix stores 8x8 matrices. A lane addresses line (lane % 8) of matrix (lane / 8).
  LEAN_INLINE void fill_two_groups(const uint32_t* p, int col) const {
    using Line = cute::uint128_t;
    const unsigned lane = lane_index(), line = lane % 8, top = lane / 8 % 2 * 8, left = lane / 16 * 8;
    if constexpr (kRows == 8) cute::SM90_U16x4_STSM_T::copy(p[0], p[2], at<Line>(0, col + lane % 16));
    else if constexpr (Tile::kSwapped) cute::SM90_U16x8_STSM_T::copy(p[0], p[1], p[2], p[3], at<Line>(top, col + left + line));
    else cute::SM90_U32x4_STSM_N::copy(p[0], p[1], p[2], p[3], at<Line>(top + line, col + left));
  }

  LEAN_INLINE void fill_wide_group(const uint32_t* words, int first_col) const {
    LEAN_UNROLL for (int half = 0; half < kRows / 8; half++) {
      const unsigned row = lane_index() / 4 + 8 * half, col = first_col + lane_index() % 4 * 2;
      const uint32_t left = words[2 * half], right = words[2 * half + 1];
      if constexpr (Tile::kSwapped) at<uint32_t>(row, col) = left, at<uint32_t>(row, col + 1) = right;
      else at<uint2>(row, col) = {left, right};
    }
  }
};

template <class Tile>
class SlabWriter {
  static constexpr int kBuffers = Tile::kStoreBuffers;

 public:
  struct Staging {
    alignas(1024) char buffers[Tile::kConsumerWarps][kBuffers][16 * Tile::kSlabCols * 2];
  };

  LEAN_INLINE SlabWriter(const LeanParams& params, Staging& staging, int warp) : params_(params), buffers_(staging.buffers[warp][0]) {}

  // The first `cols` columns of the slab at `origin`.
  template <class Slab>
  LEAN_INLINE void write(const Slab& slab, int cols, Coord origin) {
    using Buffer = StoreBuffer<Tile, Slab::kBytes>;
    LEAN_UNROLL for (int first = 0; first < Tile::kSlabCols; first += Buffer::kCols) {
      if (first >= cols) break;
      const int count = min(Buffer::kCols, cols - first);
      const Coord to = {origin.row, origin.col + first, origin.batch};
      const Buffer buffer = {next_buffer()};
      buffer.fill(slab.words + first / 8 * Slab::kBytes, count);
      cute::tma_store_fence();
      __syncwarp();
      if (!params_.out_is_mapped[Slab::kIndex])
        buffer.copy_elements(params_, params_.outs[Slab::kIndex], count, to);
      else if (lane_index() == 0)
        buffer.copy_boxes(&params_.out_maps[Slab::kIndex], count, to);
    }
  }

  // Shared memory must outlive the copies that read it.
  LEAN_INLINE void drain() {
    if (lane_index() == 0) cute::tma_store_wait<0>();
  }

 private:
  LEAN_INLINE char* next_buffer() {
    char* buffer = buffers_ + turn_ * sizeof(Staging::buffers[0][0]);
    turn_ = (turn_ + 1) % kBuffers;
    if (lane_index() == 0) cute::tma_store_wait<kBuffers - 1>();
    __syncwarp();
    return buffer;
  }

  const LeanParams& params_;
  char* buffers_;
  unsigned turn_ = 0;
};

}  // namespace lean
