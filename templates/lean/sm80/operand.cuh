// A K-major operand's tile in shared memory: how cp.async fills it, and where a thread finds its share.
#pragma once

#include "lean/sm80/tile.cuh"

#include <cute/arch/copy_sm75.hpp>

namespace lean {

// Writes 16 bytes, of which those after the first `bytes` are zeros and are not read.
LEAN_INLINE void copy_async(void* to, const char* from, int bytes, bool is_wanted) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2; }"
               :: "r"(cute::cast_smem_ptr_to_uint(to)), "l"(from), "r"(bytes), "r"(int(is_wanted)));
}

LEAN_INLINE void copy_8_bytes_async(void* to, const char* from, bool is_wanted) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 8; }"
               :: "r"(cute::cast_smem_ptr_to_uint(to)), "l"(from), "r"(int(is_wanted)));
}

LEAN_INLINE void commit_copies() { asm volatile("cp.async.commit_group;"); }

// Until all threads' copies have landed, but for the latest Pending commits.
template <int Pending>
LEAN_INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(Pending) : "memory");
  __syncthreads();
}

// Lines of Width elements, whose 16-byte pieces are swizzled.
template <int Lines, int Width, int ElementBytes, int Threads>
class SwizzledTile {
  static constexpr int kLineBytes = Width * ElementBytes, kPieces = kLineBytes / 16, kPieceWidth = 16 / ElementBytes;
  static constexpr int kLinesPerPass = Threads / kPieces;

 public:
  static LEAN_INLINE unsigned offset(unsigned line, unsigned byte) { return line * kLineBytes + (byte ^ swizzle(line)); }

  // What lies `lines` and `bytes` on from an `offset`. They are constants, and adding them must not carry
  // within a line or within eight lines.
  template <class T>
  LEAN_INLINE T& at(unsigned start, int lines, int bytes) {
    return *reinterpret_cast<T*>(bytes_ + (start ^ swizzle(lines) ^ bytes % 128) + (lines * kLineBytes + bytes / 128 * 128));
  }

  // A thread copies the same piece of several lines. It skips lines past the edge, since whatever shared memory
  // holds there reaches only outputs that do not exist.
  class Loader {
   public:
    LEAN_INLINE Loader(const LeanLines& source, int first_line) : source_(source) {
      const int line = threadIdx.x / kPieces;
      from_ = source.data + (first_line + line) * source.pitch + 16 * piece();
      to_ = offset(line, 16 * piece());
      lines_left_ = min(source.lines - first_line, Lines) - line;
    }

    // Only a Ragged step may reach past K, where it gets zeros.
    template <bool Ragged>
    LEAN_INLINE void load(SwizzledTile& tile, int step, bool is_wanted) const {
      const int width = Ragged ? min(max(source_.width - step * Width - piece() * kPieceWidth, 0), kPieceWidth) : kPieceWidth;
      const int lines = is_wanted ? lines_left_ : 0;
      const char* from = from_ + size_t(unsigned(step)) * kLineBytes;
      LEAN_UNROLL for (int line = 0; line < Lines; line += kLinesPerPass, from += kLinesPerPass * source_.pitch)
        copy_async(&tile.template at<char>(to_, line, 0), from, width * ElementBytes, line < lines);
    }

   private:
    static LEAN_INLINE int piece() { return threadIdx.x % kPieces; }

    const LeanLines& source_;
    const char* from_;
    unsigned to_;
    int lines_left_;
  };

 private:
  // The line's low three bits, reversed. That spreads over all banks 16 bytes of eight lines, as ldmatrix
  // reads them, and also 32 bytes of four or 64 of two, as plain loads do.
  static LEAN_INLINE unsigned swizzle(unsigned line) { return ((line & 1) << 6 | (line & 2) << 4 | (line & 4) << 2) % kLineBytes; }

  alignas(128) char bytes_[Lines * kLineBytes];
};

// A thread's share of 8 tokens by a chunk of K, in pairs. In the MMA's own order, lane t of a quad has the pairs
// at k = 2t + 8i. Any order will do if the weight has the same one, and the other gives it k = 8t + 2i.
template <class Tile, bool InMmaOrder>
class Activations {
 public:
  using Stage = SwizzledTile<Tile::kCols, Tile::kDepth, 2, Tile::kThreads>;

  LEAN_INLINE Activations(WarpOrigin warp) {
    const int lane = lane_index(), token = InMmaOrder ? lane % 8 : lane / 4, piece = InMmaOrder ? lane / 8 : lane % 4;
    start_ = Stage::offset(warp.col + token, 2 * warp.k + 16 * piece);
  }

  LEAN_INLINE uint4 read(Stage& stage, int group, int chunk) const {
    const int line = 8 * group, byte = 2 * kChunkDepth * chunk;
    if constexpr (!InMmaOrder) return stage.template at<uint4>(start_, line, byte);
    uint4 pairs;
    cute::SM75_U32x4_LDSM_N::copy(stage.template at<cute::uint128_t>(start_, line, byte), pairs.x, pairs.y, pairs.z, pairs.w);
    return pairs;
  }

 private:
  unsigned start_;
};

}  // namespace lean
