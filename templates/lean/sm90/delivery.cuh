// Brings one full matrix of the epilogue through the ring, as further steps after a tile's last one along K.
// The loads start under the last MMAs, and bypass L1, which is too small beside the ring to keep many in flight.
#pragma once

#include "lean/sm90/slab_buffer.cuh"

namespace lean {

// A step holds as many slabs as fit in a stage, each with a buffer for every warp.
template <class Tile, class Ring, class Stage>
class Delivery {
  using Buffer = SlabBuffer<Tile, 2>;
  using Cursor = typename Ring::Cursor;
  static constexpr int kWarps = Tile::kConsumerWarps, kBufferBytes = Buffer::kRows * Buffer::kCols * 2;
  static constexpr int kBarrier = 2;  // the warpgroups take turns on 0 and 1
  static constexpr int kSlabs = kDelivered < 0 ? 0 : Tile::kSlabs;
  static constexpr int kSlabsPerStep = kDelivered < 0 ? 1 : sizeof(Stage) / (kWarps * kBufferBytes);
  static_assert(kDelivered < 0 || !Tile::kPingPong, "a stage that one warpgroup held through its epilogue would stall the other");

 public:
  LEAN_INLINE Delivery(const LeanParams& params, Stage* stages, Ring& ring, Cursor& cursor)
      : params_(params), stages_(stages), ring_(ring), cursor_(cursor) {}

  // Producer. If TMA cannot address the matrix, the stages arrive empty.
  LEAN_INLINE void load(Coord tile) {
    const int loaded_warps = params_.delivered_is_mapped ? kWarps : 0;
    uint64_t* landed;
    LEAN_UNROLL for (int slab = 0; slab < kSlabs; slab++) {
      if (starts_step(slab)) landed = ring_.acquire(cursor_, loaded_warps * warp_bytes_from(slab));
      _Pragma("unroll 1") for (int warp = 0; warp < loaded_warps; warp++) {
        const Coord origin = {tile.row + Tile::first_row_of_warp(warp) + Tile::row_of_slab(slab), tile.col + Tile::col_of_slab(slab),
                              tile.batch * params_.delivered_varies};
        buffer(slab, warp).load_boxes(&params_.delivered_map, Tile::cols_in_slab(slab), origin, landed);
      }
      if (ends_step(slab)) cursor_.advance();
    }
  }

  // Consumer: waits for its part of a slab, which starts at `origin`.
  LEAN_INLINE Buffer open(int slab, Coord origin) const {
    const Buffer own = buffer(slab, threadIdx.x / 32);
    if constexpr (kDelivered >= 0) {
      if (starts_step(slab)) ring_.wait(cursor_);
      if (!params_.delivered_is_mapped) {
        // Other warps may have read a weight's codes from these bytes, and the ring hears from only one lane of each.
        if (slab == 0) cutlass::arch::NamedBarrier::sync(32 * kWarps, kBarrier);
        own.load_elements(params_, params_.inputs[kDelivered], Tile::cols_in_slab(slab), origin);
      }
    }
    return own;
  }

  // Consumer: once it has written the slab's results, whose fence also puts its reads before TMA's next writes.
  LEAN_INLINE void close(int slab) {
    if (kDelivered < 0 || !ends_step(slab)) return;
    ring_.release(cursor_.stage);
    cursor_.advance();
  }

 private:
  static constexpr bool starts_step(int slab) { return slab % kSlabsPerStep == 0; }
  static constexpr bool ends_step(int slab) { return starts_step(slab + 1) || slab + 1 == kSlabs; }

  static LEAN_INLINE int warp_bytes_from(int first_slab) {
    int cols = 0;
    LEAN_UNROLL for (int i = 0; i < kSlabsPerStep; i++) cols += first_slab + i < kSlabs ? Tile::cols_in_slab(first_slab + i) : 0;
    return Buffer::kRows * cols * 2;
  }

  LEAN_INLINE Buffer buffer(int slab, int warp) const {
    return {reinterpret_cast<char*>(&stages_[cursor_.stage]) + (slab % kSlabsPerStep * kWarps + warp) * kBufferBytes};
  }

  const LeanParams& params_;
  Stage* stages_;
  Ring& ring_;
  Cursor& cursor_;
};

}  // namespace lean
