// Writes rounded results to global memory. Each warp works alone, so there are no CTA barriers.
#pragma once

#include "lean/sm90/shapes.cuh"

namespace lean {

// A warp stages a slab of 16 rows by up to 64 columns in shared memory, laid out as the output is
// (so transposed when the operands are swapped), and TMA takes it from there in one or more boxes.
template <class Tile>
class SlabWriter {
 public:
  static constexpr int kSlabCols = Tile::kCols < 64 ? Tile::kCols : 64;
  static constexpr int kBuffers = Tile::kStoreBuffers;

  struct Staging {
    alignas(1024) char slabs[Tile::kConsumerWarps][kBuffers][16 * kSlabCols * 2];
  };

  LEAN_INLINE SlabWriter(const LeanParams& params, Staging& staging, int warp)
      : params_(params), slabs_(staging.slabs[warp][0]) {}

  // `pairs` holds the first `cols` columns of the slab at `origin`, in accumulator order.
  LEAN_INLINE void write(const uint32_t* pairs, int cols, Coord origin) {
    char* slab = slabs_ + buffer_ * sizeof(Staging::slabs[0][0]);
    buffer_ = (buffer_ + 1) % kBuffers;
    if (lane_index() == 0) cute::tma_store_wait<kBuffers - 1>();
    __syncwarp();
    stage(slab, pairs, cols);
    cute::tma_store_fence();
    __syncwarp();
    if (!params_.out_is_mapped)
      copy_elements(slab, cols, origin);
    else if (lane_index() == 0)
      copy_boxes(slab, cols, origin);
  }

  // Shared memory must outlive the copies that read it.
  LEAN_INLINE void drain() {
    if (lane_index() == 0) cute::tma_store_wait<0>();
  }

 private:
  // Boxes must end with the tile, or they would overwrite its neighbour.
  static constexpr int kBoxCols = Tile::kCols % 64 == 0 ? 64 : Tile::kCols % 32 == 0 ? 32 : 16;
  static constexpr int kBoxBytes = 16 * kBoxCols * 2;
  static constexpr int kLineBytes = Tile::kSwapped ? 16 * 2 : kBoxCols * 2;

  static LEAN_INLINE unsigned offset(unsigned row, unsigned col) {
    const unsigned within = col % kBoxCols;
    const unsigned plain = col / kBoxCols * kBoxBytes +
                           (Tile::kSwapped ? within * kLineBytes + row * 2 : row * kLineBytes + within * 2);
    return plain ^ (plain / 128 % (kLineBytes / 16) * 16);
  }

  // Each stmatrix stores four 8x8 matrices. A lane addresses line (lane % 8) of matrix (lane / 8).
  static LEAN_INLINE void stage(char* slab, const uint32_t* pairs, int cols) {
    const unsigned lane = lane_index(), line = lane % 8, top = lane / 8 % 2 * 8, left = lane / 16 * 8;
    LEAN_UNROLL for (int col = 0; col < kSlabCols; col += 16) {
      if (col >= cols) break;
      const uint32_t* p = pairs + col / 4;
      char* to = slab + (Tile::kSwapped ? offset(top, col + left + line) : offset(top + line, col + left));
      using Atom = cute::conditional_t<Tile::kSwapped, cute::SM90_U16x8_STSM_T, cute::SM90_U32x4_STSM_N>;
      Atom::copy(p[0], p[1], p[2], p[3], *reinterpret_cast<cute::uint128_t*>(to));
    }
  }

  LEAN_INLINE void copy_boxes(const char* slab, int cols, Coord origin) const {
    LEAN_UNROLL for (int box = 0; box < kSlabCols / kBoxCols; box++) {
      if (box * kBoxCols >= cols) break;
      const int col = origin.col + box * kBoxCols;
      cute::SM90_TMA_STORE_2D::copy(&params_.out_map, slab + box * kBoxBytes, Tile::kSwapped ? origin.row : col,
                                    Tile::kSwapped ? col : origin.row);
    }
    cute::tma_store_arrive();
  }

  // For outputs that TMA cannot address, such as logits over an odd vocabulary.
  LEAN_INLINE void copy_elements(const char* slab, unsigned cols, Coord origin) const {
    const LeanMatrix& out = params_.out;
    _Pragma("unroll 1") for (unsigned i = lane_index(); i < 16 * cols; i += 32) {
      const int down = Tile::kSwapped ? i % 16 : i / cols, across = Tile::kSwapped ? i / 16 : i % cols;
      const int row = origin.row + down, col = origin.col + across;
      if (row < params_.rows && col < params_.cols)
        static_cast<uint16_t*>(out.data)[row * out.row_stride + col * out.col_stride] =
            *reinterpret_cast<const uint16_t*>(slab + offset(down, across));
    }
  }

  const LeanParams& params_;
  char* slabs_;
  unsigned buffer_ = 0;
};

}  // namespace lean
