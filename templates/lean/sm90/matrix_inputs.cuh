// Readers for an epilogue's full matrices, with any strides.
#pragma once

#include "lean/pairs.cuh"
#include "lean/sm90/inputs.cuh"

namespace lean {

template <class Tile, class Element, int Slot>
class MatrixInput {
 protected:
  LEAN_INLINE MatrixInput(const LeanParams& params, Coord warp) : params_(params), warp_(warp) {}

  // From the warp's origin. A run of `height` by `width` that starts there is moved back inside the matrix.
  LEAN_INLINE const Element& read(int down, int across, int height = 1, int width = 1) const {
    const int row = min(warp_.row + down, params_.rows - height), col = min(warp_.col + across, params_.cols - width);
    return element_of<Element>(params_.inputs[Slot], row, col, warp_.batch);
  }

  const LeanParams& params_;
  Coord warp_;
};

// Reads each element as it is used, having brought the tile into L2 during the mainloop.
template <class Tile, class Element, int Slot>
struct PerElement : MatrixInput<Tile, Element, Slot>, Unbuffered<Tile, Slot> {
  LEAN_INLINE PerElement(const LeanParams& params, Coord warp) : MatrixInput<Tile, Element, Slot>(params, warp) {
    constexpr int kRun = 32 / sizeof(Element);  // a sector
    constexpr int kRunsDown = Tile::kSwapped ? (Tile::kSlabRows + kRun - 1) / kRun : Tile::kSlabRows;
    constexpr int kRunsAcross = Tile::kSwapped ? Tile::kOutCols : (Tile::kOutCols + kRun - 1) / kRun;
    _Pragma("unroll 1") for (unsigned i = lane_index(); i < Tile::kBlocks * kRunsDown * kRunsAcross; i += 32) {
      const int across = i % kRunsAcross, down = i / kRunsAcross % kRunsDown, block = i / (kRunsAcross * kRunsDown);
      const Element& first = Tile::kSwapped ? this->read(64 * block + down * kRun, across) : this->read(64 * block + down, across * kRun);
      asm volatile("prefetch.global.L2 [%0];" :: "l"(&first));
    }
  }

  LEAN_INLINE float4 at(int block, int group) const {
    const int row = 64 * block + lane_index() / 4, col = 8 * group + lane_index() % 4 * 2;
    return {float(this->read(row, col)), float(this->read(row, col + 1)), float(this->read(row + 8, col)), float(this->read(row + 8, col + 1))};
  }
};

// For the 16-bit matrix that comes through the ring.
template <class Tile, class Element, int Slot>
class Delivered {
 public:
  LEAN_INLINE Delivered(const LeanParams&, Coord) {}

  LEAN_INLINE void fetch(int) {}
  LEAN_INLINE void advance(int slab, SlabBuffer<Tile, 2> delivered) { delivered.read(pairs_, Tile::cols_in_slab(slab)); }

  LEAN_INLINE float4 at(int, int group) const {
    const float2 upper = Pairs<Element>::widen(pairs_[group % 8 * 2]), lower = Pairs<Element>::widen(pairs_[group % 8 * 2 + 1]);
    return {upper.x, upper.y, lower.x, lower.y};
  }

 private:
  uint32_t pairs_[Tile::kSlabCols / 4];
};

// For other 16-bit matrices. A slab is made of 8x8 blocks, and a quad takes one line from each of four: a lane
// loads all 16 bytes of one, and then trades with the other three. A quarter of the loads means a quarter of L1's time.
template <class Tile, class Element, int Slot>
class PerLine : MatrixInput<Tile, Element, Slot> {
  static constexpr int kLoads = Tile::kSwapped ? Tile::kSlabCols / 16 : (Tile::kSlabCols + 31) / 32 * 2;

  struct alignas(16) Line {
    uint32_t pairs[4];
  };

 public:
  LEAN_INLINE PerLine(const LeanParams& params, Coord warp) : MatrixInput<Tile, Element, Slot>(params, warp) {}

  // A whole tile at once is slower, and so is prefetching it into L2.
  LEAN_INLINE void fetch(int slab) {
    if (this->params_.inputs_are_aligned >> Slot & 1) load<true>(slab);
    else load<false>(slab);
  }

  LEAN_INLINE void advance(int, SlabBuffer<Tile, 2>) {
    LEAN_UNROLL for (int i = 0; i < kLoads; i++) held_[i] = transposed_in_quad(next_[i]);
  }

  LEAN_INLINE float4 at(int, int group) const {
    const float2 upper = pair(group % 8, 0), lower = pair(group % 8, 1);
    return {upper.x, upper.y, lower.x, lower.y};
  }

 private:
  template <bool IsAligned>
  LEAN_INLINE void load(int slab) {
    const int first_row = Tile::row_of_slab(slab), first_col = Tile::col_of_slab(slab);
    constexpr int kDown = Tile::kSwapped, kAcross = !Tile::kSwapped;  // along a line
    const int line = lane_index() / 4, member = lane_index() % 4;
    LEAN_UNROLL for (int i = 0; i < kLoads; i++) {
      if (first_col + (Tile::kSwapped ? 16 * i : i / 2 * 32) >= Tile::kOutCols) break;
      const int row = first_row + (Tile::kSwapped ? member % 2 * 8 : i % 2 * 8 + line);
      const int col = first_col + (Tile::kSwapped ? 16 * i + member / 2 * 8 + line : i / 2 * 32 + member * 8);
      if constexpr (IsAligned) {
        next_[i] = reinterpret_cast<const Line&>(this->read(row, col, 1 + 7 * kDown, 1 + 7 * kAcross));
      } else {
        const auto bits = [&](int j) -> uint32_t { return this->read(row + j * kDown, col + j * kAcross).raw(); };
        LEAN_UNROLL for (int j = 0; j < 4; j++) next_[i].pairs[j] = bits(2 * j) | bits(2 * j + 1) << 16;
      }
    }
  }

  // Pair j of lane i becomes pair i of lane j.
  static LEAN_INLINE Line transposed_in_quad(Line line) {
    LEAN_UNROLL for (int distance = 1; distance <= 2; distance++)
      LEAN_UNROLL for (int i = 0; i < 4; i++) {
        if (i & distance) continue;
        uint32_t &low = line.pairs[i], &high = line.pairs[i + distance];
        const bool is_high = lane_index() & distance;
        const uint32_t traded = __shfl_xor_sync(~0u, is_high ? low : high, distance);
        low = is_high ? traded : low, high = is_high ? high : traded;
      }
    return line;
  }

  LEAN_INLINE float2 pair(int group, int half) const {
    uint32_t bits;
    if constexpr (Tile::kSwapped)
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(bits) : "r"(held_[group / 2].pairs[group % 2 * 2 + half]));
    else
      bits = held_[group / 4 * 2 + half].pairs[group % 4];
    return Pairs<Element>::widen(bits);
  }

  Line held_[kLoads], next_[kLoads] = {};
};

}  // namespace lean
