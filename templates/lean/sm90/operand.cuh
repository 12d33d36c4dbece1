// An operand tile in shared memory: how TMA fills it and how WGMMA finds it.
#pragma once

#include "lean/sm90/atoms.cuh"

namespace lean {

// The tile is a row of panels, each made of swizzled lines of 128 or 64 bytes that run along the
// operand's contiguous axis. `Sharers` CTAs need the same tile; each loads a slice of every panel for all.
// The lines are divided among `Maps` matrices: in equal shares, or `Interleaved` eight at a time.
template <int Extent, int Depth, Major Order, int Sharers, int Bytes = 2, int Maps = 1, bool Interleaved = false>
struct OperandTile {
  static constexpr bool kIsKMajor = Order == Major::K;
  static constexpr int kLineBytes = kIsKMajor && Depth * Bytes < 128 ? 64 : 128, kLineElements = kLineBytes / Bytes;
  static constexpr int kLines = kIsKMajor ? Extent : Depth;
  static constexpr int kPanels = (kIsKMajor ? Depth : Extent) / kLineElements;
  static constexpr int kPanelBytes = kLines * kLineBytes, kSliceLines = kLines / Maps / Sharers;
  static constexpr int kBoxLines = Interleaved ? 8 : kSliceLines;
  static_assert(!Interleaved || Sharers == 1);
  static_assert(kPanels * kLines * kLineElements == Extent * Depth, "the tile must be whole panels");
  static_assert(kSliceLines % 8 == 0 && kSliceLines * Sharers * Maps == kLines, "slices must be whole swizzle atoms");

  // One CTA's part in loading a strip of tiles along K.
  struct Source {
    const LeanTensorMap* maps;
    int origin, slice;
    uint16_t sharers;
    CacheHint hint;
    int batch;

    LEAN_INLINE int x(int step, int panel) const { return (kIsKMajor ? step * Depth : origin) + panel * kLineElements; }
    LEAN_INLINE int y(int step) const { return (kIsKMajor ? origin : step * Depth) + slice * kSliceLines; }
  };

  alignas(1024) char panels[kPanels][kPanelBytes];

  LEAN_INLINE void load(Source from, int step, uint64_t* landed) {
    each_box([&](int p, int line, int i) {
      char* to = panels[p] + (line * Maps + (i * Sharers + from.slice) * kBoxLines) * kLineBytes;
      load_box<(Sharers > 1)>(to, from.maps + i, from.x(step, p), from.y(step) + line, from.batch, from.sharers, from.hint, landed);
    });
  }

  static LEAN_INLINE void prefetch_to_l2(Source from, int step) {
    each_box([&](int p, int line, int i) { prefetch_box(from.maps + i, from.x(step, p), from.y(step) + line, from.hint); });
  }

  LEAN_INLINE uint64_t descriptor() const {
    cute::GmmaDescriptor descriptor;
    using cute::SM90::GMMA::LayoutType;
    descriptor.bitfield.layout_type_ = uint8_t(kLineBytes == 128 ? LayoutType::B128 : LayoutType::B64);
    descriptor.bitfield.stride_byte_offset_ = 8 * kLineBytes >> 4;
    descriptor.bitfield.leading_byte_offset_ = kIsKMajor ? 1 : kPanelBytes >> 4;
    return descriptor.desc_ | (cute::cast_smem_ptr_to_uint(panels) >> 4 & 0x3fff);
  }

  // What to add to the descriptor to start at (index, k). `index` is a multiple of 64, and `k` of an MMA's depth.
  static LEAN_INLINE uint32_t offset(uint32_t index, uint32_t k) {
    const uint32_t along = kIsKMajor ? k : index, line = kIsKMajor ? index : k;
    return (along / kLineElements * kPanelBytes + line * kLineBytes + along % kLineElements * Bytes) >> 4;
  }

 private:
  template <class Visit>
  static LEAN_INLINE void each_box(Visit visit) {
    LEAN_UNROLL for (int line = 0; line < kSliceLines; line += kBoxLines)
      LEAN_UNROLL for (int p = 0; p < kPanels; p++)
        LEAN_UNROLL for (int i = 0; i < Maps; i++) visit(p, line, i);
  }
};

}  // namespace lean
