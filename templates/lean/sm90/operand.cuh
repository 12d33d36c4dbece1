// An operand tile in shared memory: how TMA fills it and how WGMMA finds it.
#pragma once

#include "lean/sm90/atoms.cuh"

namespace lean {

// The tile is a series of panels, each made of swizzled rows of 128 or 64 bytes that run along the
// operand's contiguous axis. `Multicast` CTAs need the same tile; each loads a slice of every panel for all.
// The rows are divided among `Maps` matrices: in equal shares, or `Interleaved` eight at a time.
template <int Extent, int Depth, Major Order, int Multicast, int Bytes = 2, int Maps = 1, bool Interleaved = false>
struct OperandTile {
  static constexpr bool kIsKMajor = Order == Major::K;
  static constexpr int kSmemRowBytes = kIsKMajor && Depth * Bytes < 128 ? 64 : 128, kSmemRowElements = kSmemRowBytes / Bytes;
  static constexpr int kSmemRows = kIsKMajor ? Extent : Depth;
  static constexpr int kPanels = (kIsKMajor ? Depth : Extent) / kSmemRowElements;
  static constexpr int kPanelBytes = kSmemRows * kSmemRowBytes, kSliceRows = kSmemRows / Maps / Multicast;
  static constexpr int kBoxRows = Interleaved ? 8 : kSliceRows;
  static_assert(!Interleaved || Multicast == 1);
  static_assert(kPanels * kSmemRows * kSmemRowElements == Extent * Depth, "the tile must be whole panels");
  static_assert(kSliceRows % 8 == 0 && kSliceRows * Multicast * Maps == kSmemRows, "slices must be whole swizzle atoms");

  // One CTA's part in loading a strip of tiles along K.
  struct Source {
    const LeanTensorMap* maps;
    int origin, slice;
    uint16_t multicast_mask;
    CacheHint hint;
    int batch, begin, end;

    LEAN_INLINE int x(int k_tile, int panel) const { return (kIsKMajor ? k_tile * Depth : origin) + panel * kSmemRowElements; }
    LEAN_INLINE int y(int k_tile) const {
      return (kIsKMajor ? origin : kHasGroupsAlongK ? end + k_tile * Depth - z(k_tile) : k_tile * Depth) + slice * kSliceRows;
    }
    // With groups along K, the tensor map has a matrix that starts at each row. A tile that would start before its group
    // takes the group's own matrix at a negative y, so that TMA gives zeros for the rows of the group before.
    LEAN_INLINE int z(int k_tile) const { return kHasGroupsAlongK ? max(end + k_tile * Depth, begin) : batch; }
  };

  alignas(1024) char panels[kPanels][kPanelBytes];

  LEAN_INLINE void load(Source from, int k_tile, uint64_t* barrier) {
    each_box([&](int p, int smem_row, int i) {
      char* to = panels[p] + (smem_row * Maps + (i * Multicast + from.slice) * kBoxRows) * kSmemRowBytes;
      load_box<(Multicast > 1)>(to, from.maps + i, from.x(k_tile, p), from.y(k_tile) + smem_row, from.z(k_tile), from.multicast_mask, from.hint, barrier);
    });
  }

  static LEAN_INLINE void prefetch_to_l2(Source from, int k_tile) {
    each_box([&](int p, int smem_row, int i) { prefetch_box(from.maps + i, from.x(k_tile, p), from.y(k_tile) + smem_row, from.batch, from.hint); });
  }

  LEAN_INLINE uint64_t descriptor() const {
    cute::GmmaDescriptor descriptor;
    using cute::SM90::GMMA::LayoutType;
    descriptor.bitfield.layout_type_ = uint8_t(kSmemRowBytes == 128 ? LayoutType::B128 : LayoutType::B64);
    descriptor.bitfield.stride_byte_offset_ = 8 * kSmemRowBytes >> 4;
    descriptor.bitfield.leading_byte_offset_ = kIsKMajor ? 1 : kPanelBytes >> 4;
    return descriptor.desc_ | (cute::cast_smem_ptr_to_uint(panels) >> 4 & 0x3fff);
  }

  // What to add to the descriptor to start at (index, k). `index` is a multiple of 64, and `k` of an MMA's depth.
  static LEAN_INLINE uint32_t offset(uint32_t index, uint32_t k) {
    const uint32_t along = kIsKMajor ? k : index, smem_row = kIsKMajor ? index : k;
    return (along / kSmemRowElements * kPanelBytes + smem_row * kSmemRowBytes + along % kSmemRowElements * Bytes) >> 4;
  }

 private:
  template <class Visit>
  static LEAN_INLINE void each_box(Visit visit) {
    LEAN_UNROLL for (int smem_row = 0; smem_row < kSliceRows; smem_row += kBoxRows)
      LEAN_UNROLL for (int p = 0; p < kPanels; p++)
        LEAN_UNROLL for (int i = 0; i < Maps; i++) visit(p, smem_row, i);
  }
};

}  // namespace lean
