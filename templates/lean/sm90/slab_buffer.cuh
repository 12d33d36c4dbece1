// A warp's slab in shared memory, on its way between registers and global memory.
#pragma once

#include "lean/sm90/shapes.cuh"

namespace lean {

// It is laid out as the output is: so transposed when the operands are swapped.
// It holds a whole slab of 16-bit elements, or half of a wider one, in one or more of TMA's boxes.
template <class Tile, int Bytes>
struct SlabBuffer {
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

  // The reverse, for 16-bit elements in slabs of 16 rows.
  LEAN_INLINE void read(uint32_t* words, int cols) const {
    LEAN_UNROLL for (int col = 0; col < kCols; col += 16) {
      if (col >= cols) break;
      uint32_t* p = words + col / 4;
      if constexpr (Tile::kSwapped) cute::SM75_U16x8_LDSM_T::copy(line_of_lane(col), p[0], p[1], p[2], p[3]);
      else cute::SM75_U32x4_LDSM_N::copy(line_of_lane(col), p[0], p[1], p[2], p[3]);
    }
  }

  LEAN_INLINE void load_boxes(const LeanTensorMap* map, int cols, Coord origin, uint64_t* landed) const {
    each_box(cols, origin, [&](char* box, int x, int y) { load_box<false>(box, map, x, y, origin.batch, 0, CacheHint::EVICT_NORMAL, landed); });
  }

  LEAN_INLINE void store_boxes(const LeanTensorMap* map, int cols, Coord origin) const {
    each_box(cols, origin, [&](char* box, int x, int y) { store_box(box, map, x, y, origin.batch); });
    cute::tma_store_arrive();
  }

  // For inputs that TMA cannot address. Reads past an edge are clamped to it.
  LEAN_INLINE void load_elements(const LeanParams& params, const LeanMatrix& input, unsigned cols, Coord origin) const {
    _Pragma("unroll 1") for (unsigned first = lane_index(); first < kRows * cols; first += 32 * kLoadsInFlight) {
      Bits loaded[kLoadsInFlight];
      LEAN_UNROLL for (int i = 0; i < kLoadsInFlight; i++) {
        const Coord in = place_of(first + 32 * i, cols);
        loaded[i] = element_of<Bits>(input, min(origin.row + in.row, params.rows - 1), min(origin.col + in.col, params.cols - 1), origin.batch);
      }
      LEAN_UNROLL for (int i = 0; i < kLoadsInFlight; i++) {
        const Coord in = place_of(first + 32 * i, cols);
        at<Bits>(in.row, in.col) = loaded[i];
      }
    }
    __syncwarp();
  }

  // For outputs that TMA cannot address, such as logits over an odd vocabulary.
  LEAN_INLINE void store_elements(const LeanParams& params, const LeanMatrix& out, unsigned cols, Coord origin) const {
    _Pragma("unroll 1") for (unsigned i = lane_index(); i < kRows * cols; i += 32) {
      const Coord in = place_of(i, cols);
      const int row = origin.row + in.row, col = origin.col + in.col;
      if (row < params.rows && col < params.cols) element_of<Bits>(out, row, col, origin.batch) = at<Bits>(in.row, in.col);
    }
    if (kOutputs > 1) cute::tma_store_arrive();  // buffers are counted by their groups of copies, and another output may have some
  }

 private:
  using Bits = cute::conditional_t<Bytes == 2, uint16_t, uint32_t>;
  using Line = cute::uint128_t;
  static constexpr int kLoadsInFlight = 8;  // for each lane, so that a warp covers 16 columns

  // Of the i-th element in the output's order.
  static LEAN_INLINE Coord place_of(unsigned i, unsigned cols) {
    return {int(Tile::kSwapped ? i % kRows : i / cols), int(Tile::kSwapped ? i / kRows : i % cols)};
  }

  template <class Visit>
  LEAN_INLINE void each_box(int cols, Coord origin, Visit visit) const {
    LEAN_UNROLL for (int box = 0; box < kCols / kBoxCols; box++) {
      if (box * kBoxCols >= cols) break;
      const int col = origin.col + box * kBoxCols;
      visit(data + box * kBoxBytes, Tile::kSwapped ? origin.row : col, Tile::kSwapped ? col : origin.row);
    }
  }

  // ldmatrix and stmatrix move 8x8 matrices. A lane addresses line (lane % 8) of matrix (lane / 8).
  LEAN_INLINE Line& line_of_lane(int col) const {
    const unsigned lane = lane_index(), line = lane % 8, top = lane / 8 % 2 * 8, left = lane / 16 * 8;
    if constexpr (kRows == 8) return at<Line>(0, col + lane % 16);
    else return Tile::kSwapped ? at<Line>(top, col + left + line) : at<Line>(top + line, col + left);
  }

  LEAN_INLINE void fill_two_groups(const uint32_t* p, int col) const {
    if constexpr (kRows == 8) cute::SM90_U16x4_STSM_T::copy(p[0], p[2], line_of_lane(col));
    else if constexpr (Tile::kSwapped) cute::SM90_U16x8_STSM_T::copy(p[0], p[1], p[2], p[3], line_of_lane(col));
    else cute::SM90_U32x4_STSM_N::copy(p[0], p[1], p[2], p[3], line_of_lane(col));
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

}  // namespace lean
