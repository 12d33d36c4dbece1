// An epilogue subtile in registers and in shared memory, and its copies to and from global memory.
#pragma once

#include "lean/sm90/shapes.cuh"

namespace lean {

// A warp's subtile in shared memory, on its way between registers and global memory.
// It is laid out as the output is: so transposed when the operands are swapped.
// It holds a whole subtile of 16-bit elements, or half of a wider one, in one or more of TMA's boxes.
template <class Tile, int Bytes>
struct SubtileBuffer {
  static constexpr int kRows = Tile::kSubtileRows, kCols = Tile::kSubtileCols * 2 / Bytes;
  // Boxes must end with the tile, or they would overwrite its neighbour.
  static constexpr int kBoxCols = (Tile::kOutCols % 64 == 0 ? 128 : Tile::kOutCols % 32 == 0 ? 64 : Tile::kOutCols % 16 == 0 ? 32 : 16) / Bytes;
  static constexpr int kBoxBytes = kRows * kBoxCols * Bytes, kSmemRowBytes = (Tile::kSwapped ? kRows : kBoxCols) * Bytes;

  char* data;

  template <class T>
  LEAN_INLINE T& at(unsigned row, unsigned col) const {
    const unsigned within = col % kBoxCols;
    const unsigned plain = col / kBoxCols * kBoxBytes + (Tile::kSwapped ? within * kSmemRowBytes + row * Bytes : row * kSmemRowBytes + within * Bytes);
    return *reinterpret_cast<T*>(data + swizzled<kSmemRowBytes>(plain));
  }

  LEAN_INLINE void fill(const uint32_t* words, int cols) const {
    constexpr int kRun = 32 / Bytes;
    LEAN_UNROLL for (int col = 0; col < kCols; col += kRun) {
      if (col >= cols) break;
      if constexpr (Bytes == 2) fill_two_groups(words + col / 4, col);
      else fill_wide_group(words + col / 2, col);
    }
  }

  // The reverse, for 16-bit elements in subtiles of 16 rows.
  LEAN_INLINE void read(uint32_t* words, int cols) const {
    LEAN_UNROLL for (int col = 0; col < kCols; col += 16) {
      if (col >= cols) break;
      uint32_t* p = words + col / 4;
      if constexpr (Tile::kSwapped) cute::SM75_U16x8_LDSM_T::copy(vector_of_lane(col), p[0], p[1], p[2], p[3]);
      else cute::SM75_U32x4_LDSM_N::copy(vector_of_lane(col), p[0], p[1], p[2], p[3]);
    }
  }

  LEAN_INLINE void load_boxes(const LeanTensorMap* map, int cols, Coord origin, uint64_t* barrier) const {
    each_box(cols, origin, [&](char* box, int x, int y) { load_box<false>(box, map, x, y, origin.batch, 0, CacheHint::EVICT_NORMAL, barrier); });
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
      if (row < row_end(params, origin) && col < col_end(params, origin)) element_of<Bits>(out, row, col, origin.batch) = at<Bits>(in.row, in.col);
    }
    if (kOutputs > 1) cute::tma_store_arrive();  // buffers are counted by their groups of copies, and another output may have some
  }

  static LEAN_INLINE bool crosses_group(int cols, Coord origin) {
    return kHasGroups && (Tile::kSwapped ? origin.col + cols : origin.row + kRows) > origin.end;
  }

  // For a subtile that crosses its group's end, where TMA would write on into the next group. Each lane takes 16 bytes.
  LEAN_INLINE void store_vectors(const LeanParams& params, const LeanMatrix& out, unsigned cols, Coord origin) const {
    constexpr int kWidth = sizeof(Vector) / Bytes;
    const int tokens = origin.end - (Tile::kSwapped ? origin.col : origin.row);
    _Pragma("unroll 1") for (int i = kWidth * lane_index(); i < max(tokens, 0) * int(Tile::kSwapped ? kRows : cols); i += 32 * kWidth) {
      const Coord in = place_of(i, cols);
      const int row = origin.row + in.row, col = origin.col + in.col;
      if (row < row_end(params, origin) && col < col_end(params, origin))
        reinterpret_cast<uint4&>(element_of<Bits>(out, row, col)) = at<uint4>(in.row, in.col);
    }
    cute::tma_store_arrive();  // buffers are counted by their groups of copies
  }

 private:
  using Bits = cute::conditional_t<Bytes == 2, uint16_t, uint32_t>;
  using Vector = cute::uint128_t;
  static constexpr int kLoadsInFlight = 8;  // for each lane, so that a warp covers 16 columns

  // Where stores stop.
  static LEAN_INLINE int row_end(const LeanParams& params, Coord origin) { return kHasGroups && !Tile::kSwapped ? origin.end : params.rows; }
  static LEAN_INLINE int col_end(const LeanParams& params, Coord origin) { return kHasGroups && Tile::kSwapped ? origin.end : params.cols; }

  // The position of the i-th element in the output's order.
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

  // ldmatrix and stmatrix move 8x8 matrices. A lane addresses row (lane % 8) of matrix (lane / 8).
  LEAN_INLINE Vector& vector_of_lane(int col) const {
    const unsigned lane = lane_index(), smem_row = lane % 8, top = lane / 8 % 2 * 8, left = lane / 16 * 8;
    if constexpr (kRows == 8) return at<Vector>(0, col + lane % 16);
    else return Tile::kSwapped ? at<Vector>(top, col + left + smem_row) : at<Vector>(top + smem_row, col + left);
  }

  LEAN_INLINE void fill_two_groups(const uint32_t* p, int col) const {
    if constexpr (kRows == 8) cute::SM90_U16x4_STSM_T::copy(p[0], p[2], vector_of_lane(col));
    else if constexpr (Tile::kSwapped) cute::SM90_U16x8_STSM_T::copy(p[0], p[1], p[2], p[3], vector_of_lane(col));
    else cute::SM90_U32x4_STSM_N::copy(p[0], p[1], p[2], p[3], vector_of_lane(col));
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

// A thread's share of a subtile of output `Index`, as pairs of columns in accumulator order.
template <class Tile, class Element, int Index>
struct Subtile {
  static constexpr int kIndex = Index, kBytes = sizeof(Element);
  uint32_t words[Tile::kSubtileCols / 8 * kBytes];

  LEAN_INLINE void put(int pair, float left, float right) {
    if constexpr (kBytes == 2) words[pair] = round_pair<Element>(left, right);
    else words[2 * pair] = __float_as_uint(left), words[2 * pair + 1] = __float_as_uint(right);
  }
};

// Writes rounded results to global memory. Each warp works alone, so there are no CTA barriers.
template <class Tile>
class SubtileWriter {
  static constexpr int kBuffers = Tile::kStoreBuffers;

 public:
  struct Staging {
    alignas(1024) char buffers[Tile::kConsumerWarps][kBuffers][16 * Tile::kSubtileCols * 2];
  };

  LEAN_INLINE SubtileWriter(const LeanParams& params, Staging& staging, int warp) : params_(params), buffers_(staging.buffers[warp][0]) {}

  // The first `cols` columns of the subtile at `origin`.
  template <class Subtile>
  LEAN_INLINE void write(const Subtile& subtile, int cols, Coord origin) {
    using Buffer = SubtileBuffer<Tile, Subtile::kBytes>;
    LEAN_UNROLL for (int first = 0; first < Tile::kSubtileCols; first += Buffer::kCols) {
      if (first >= cols) break;
      const int count = min(Buffer::kCols, cols - first);
      const Coord to = {origin.row, origin.col + first, kHasGroups ? 0 : origin.batch, origin.begin, origin.end};
      const Buffer buffer = {next_buffer()};
      buffer.fill(subtile.words + first / 8 * Subtile::kBytes, count);
      cute::tma_store_fence();
      __syncwarp();
      if (!params_.out_is_mapped[Subtile::kIndex])
        buffer.store_elements(params_, params_.outs[Subtile::kIndex], count, to);
      else if (Buffer::crosses_group(count, to))
        buffer.store_vectors(params_, params_.outs[Subtile::kIndex], count, to);
      else if (lane_index() == 0)
        buffer.store_boxes(&params_.out_maps[Subtile::kIndex], count, to);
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
