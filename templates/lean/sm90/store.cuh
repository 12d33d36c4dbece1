// Writes rounded results to global memory. Each warp works alone, so there are no CTA barriers.
#pragma once

#include "lean/sm90/slab_buffer.cuh"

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
    using Buffer = SlabBuffer<Tile, Slab::kBytes>;
    LEAN_UNROLL for (int first = 0; first < Tile::kSlabCols; first += Buffer::kCols) {
      if (first >= cols) break;
      const int count = min(Buffer::kCols, cols - first);
      const Coord to = {origin.row, origin.col + first, origin.batch};
      const Buffer buffer = {next_buffer()};
      buffer.fill(slab.words + first / 8 * Slab::kBytes, count);
      cute::tma_store_fence();
      __syncwarp();
      if (!params_.out_is_mapped[Slab::kIndex])
        buffer.store_elements(params_, params_.outs[Slab::kIndex], count, to);
      else if (lane_index() == 0)
        buffer.store_boxes(&params_.out_maps[Slab::kIndex], count, to);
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
