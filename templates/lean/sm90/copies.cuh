// What the producer's threads load by cp.async, because TMA cannot: gathered rows of `a`, and block scales.
// A stage's barrier counts one arrival from each of these threads, which comes when its copies have landed.
#pragma once

#include "lean/groups.cuh"
#include "lean/sm90/scheduler.cuh"

namespace lean {

LEAN_INLINE void arrive_after_copies(uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(cute::cast_smem_ptr_to_uint(barrier)) : "memory");
}

LEAN_INLINE void wait_for_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The row of `a` for one of a tile's tokens, or -1 past the group's end. Nothing is loaded for those,
// since whatever shared memory holds there reaches only rows that are not stored.
template <class Tile>
LEAN_INLINE int row_to_copy(const LeanParams& params, const WorkTile& work, int token) {
  const int first = Tile::kSwapped ? work.n : work.m;
  return source_row_before(params.routing, first + token, min(kHasGroups ? work.end : params.routing.a_rows, first + Tile::kTokens));
}

// Fills a K-major OperandTile as TMA would. Eight threads take the 16-byte pieces of one row of each panel.
template <class Tile, int Threads>
class TokenCopier {
  static constexpr int kRowsPerPass = Threads / 8, kPasses = Tile::kTokens / kRowsPerPass;
  static_assert(kPasses * kRowsPerPass == Tile::kTokens);

 public:
  LEAN_INLINE TokenCopier(const LeanParams& params, const WorkTile& work) : routing_(params.routing) {
    LEAN_UNROLL for (int i = 0; i < kPasses; i++) rows_[i] = row_to_copy<Tile>(params, work, i * kRowsPerPass + thread() / 8);
  }

  template <class Operand>
  LEAN_INLINE void load(Operand& tokens, int k_tile) const {
    static_assert(Operand::kIsKMajor && Operand::kSmemRowBytes == 128 && Operand::kSmemRows == Tile::kTokens);
    const unsigned start = cute::cast_smem_ptr_to_uint(tokens.panels) + swizzled<128>(16 * thread());
    const int first_byte = k_tile * Operand::kPanels * 128, byte = first_byte + thread() % 8 * 16;
    const auto copy_rows = [&](auto copy) {
      LEAN_UNROLL for (int i = 0; i < kPasses; i++) {
        const int down = i * kRowsPerPass;
        const char* from;  // formed here, or the compiler would hold 64 bits for each row
        asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(from) : "r"(rows_[i]), "r"(routing_.a_pitch), "l"(routing_.a + byte));
        LEAN_UNROLL for (int panel = 0; panel < Operand::kPanels; panel++)
          copy((start ^ down % 8 * 16) + down * 128 + panel * Operand::kPanelBytes, from + 128 * panel, rows_[i], 128 * panel);
      }
    };
    // A copy of a size that varies takes several times the instructions.
    if (first_byte + Operand::kPanels * 128 <= routing_.a_row_bytes)
      copy_rows([](unsigned to, const char* from, int row, int) {
        asm volatile("{ .reg .pred p; setp.ge.s32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }"
                     :: "r"(to), "l"(from), "r"(row) : "memory");
      });
    else
      copy_rows([&](unsigned to, const char* from, int row, int further) {  // what lies past K becomes zeros
        asm volatile("{ .reg .pred p; setp.ge.s32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %3; }"
                     :: "r"(to), "l"(from), "r"(row), "r"(min(max(routing_.a_row_bytes - byte - further, 0), 16)) : "memory");
      });
  }

 private:
  static LEAN_INLINE unsigned thread() { return threadIdx.x % Threads; }

  const LeanRouting& routing_;
  int rows_[kPasses];
};

// The scales of block-scaled FP8 for one stage, with a set for each run of 128 along K. The tile's channels are cut
// into segments, each of which lies within one block of the weight.
template <class Tile>
struct BlockScales {
  static constexpr int kBlock = 128, kRuns = (Tile::kDepth + kBlock - 1) / kBlock;
  static constexpr int kSegment = Tile::kChannels % kBlock ? Tile::kChannels & -Tile::kChannels : kBlock;
  static constexpr int kSegmentsPerWeight = Tile::kChannels / kSegment, kSegments = kWeights * kSegmentsPerWeight;

  alignas(16) float of_tokens[kRuns][Tile::kTokens], of_segments[kRuns][kSegments];

  template <int Threads>
  class Copier {
    static constexpr int kPasses = (Tile::kTokens + Threads - 1) / Threads;

   public:
    LEAN_INLINE Copier(const LeanParams& params, const WorkTile& work) : params_(params) {
      LEAN_UNROLL for (int i = 0; i < kPasses; i++) rows_[i] = row_to_copy<Tile>(params, work, i * Threads + thread());
      const int channel = (Tile::kSwapped ? work.m : work.n) + thread() % kSegmentsPerWeight * kSegment;
      const int block = min(channel, (Tile::kSwapped ? params.rows : params.cols) - 1) / kBlock;
      weight_scales_ = &element_of<float>(weight_scales(), Tile::kSwapped ? block : 0, Tile::kSwapped ? 0 : block, work.group);
    }

    LEAN_INLINE void load(BlockScales& scales, int k_tile) const {
      LEAN_UNROLL for (int run = 0; run < kRuns; run++) {
        // Past K the sums are zeros, but a stale scale might be NaN.
        const int block = min(k_tile * kRuns + run, params_.routing.k_blocks - 1);
        const float* from = &element_of<float>(params_.routing.a_scales, rows_[0], block);
        LEAN_UNROLL for (int i = 0; i < kPasses; i++) {
          if constexpr (kIsGathered) from = &element_of<float>(params_.routing.a_scales, rows_[i], block);
          if (rows_[i] >= 0) copy(&scales.of_tokens[run][i * Threads + thread()], from);
          from += Threads * params_.routing.a_scales.row_stride;  // an address for each pass would spill
        }
        if (thread() < kSegments)
          copy(&scales.of_segments[run][thread()], weight_scales_ + block * (Tile::kSwapped ? weight_scales().col_stride : weight_scales().row_stride));
      }
    }

   private:
    static LEAN_INLINE unsigned thread() { return threadIdx.x % Threads; }
    LEAN_INLINE const LeanMatrix& weight_scales() const { return params_.aux[thread() / kSegmentsPerWeight % kWeights][0]; }

    static LEAN_INLINE void copy(float* to, const float* from) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(cute::cast_smem_ptr_to_uint(to)), "l"(from) : "memory");
    }

    const LeanParams& params_;
    const float* weight_scales_;
    int rows_[kPasses];
  };

  // What a thread's partial sums in one block of 64 rows are multiplied by, as they are promoted.
  class Factors {
    static constexpr int kHalves = Tile::kInterleavesWeights ? 2 : 1;

   public:
    Factors() = default;

    LEAN_INLINE Factors(const BlockScales& scales, int run, int block) {
      const int row = Tile::first_row_of_warp(threadIdx.x / 32) + (Tile::kHasBlockPerWeight ? 0 : 64 * block);
      if constexpr (Tile::kSwapped) {
        LEAN_UNROLL for (int half = 0; half < kHalves; half++) {
          const float of_weight = scales.of_segments[run][(Tile::kHasBlockPerWeight ? block : half) * kSegmentsPerWeight + row / kSegment];
          LEAN_UNROLL for (int group = 0; group < Tile::kCols / 8; group++) {
            const float2 pair = reinterpret_cast<const float2&>(scales.of_tokens[run][8 * group + lane_index() % 4 * 2]);
            held_[half][2 * group] = pair.x * of_weight, held_[half][2 * group + 1] = pair.y * of_weight;
          }
        }
      } else {
        LEAN_UNROLL for (int half = 0; half < 2; half++)
          LEAN_UNROLL for (int i = 0; i < kSegments; i++)
            held_[half][i] = scales.of_tokens[run][row + 8 * half + lane_index() / 4] * scales.of_segments[run][i];
      }
    }

    LEAN_INLINE void promote(int i, float partial, float& total) const {
      const int half = i / 2 % 2, group = i / 4;
      total = fmaf(partial, Tile::kSwapped ? held_[half % kHalves][2 * group + i % 2] : held_[half][8 * group / kSegment], total);
    }

   private:
    float held_[2][Tile::kSwapped ? Tile::kCols / 4 : kSegments];
  };
};

// All that `Threads` of the producer copy for one tile.
template <class Tile, class Mainloop, int Threads>
class Copies {
  struct Nothing {
    LEAN_INLINE Nothing(const LeanParams&, const WorkTile&) {}
  };

 public:
  LEAN_INLINE Copies(const LeanParams& params, const WorkTile& work) : tokens_(params, work), scales_(params, work) {}

  LEAN_INLINE void load(typename Mainloop::Stage& stage, int k_tile, uint64_t* barrier) const {
    if constexpr (kCopiesTokens) tokens_.load(Mainloop::tokens_in(stage), k_tile);
    if constexpr (kIsBlockScaled) scales_.load(stage.scales, k_tile);
    if constexpr (kCopiesTokens || kIsBlockScaled) arrive_after_copies(barrier);
  }

 private:
  cute::conditional_t<kCopiesTokens != 0, TokenCopier<Tile, Threads>, Nothing> tokens_;
  cute::conditional_t<kIsBlockScaled != 0, typename BlockScales<Tile>::template Copier<Threads>, Nothing> scales_;
};

}  // namespace lean
