// How a thread of the decode kernel walks along K: its share of the codes, their scales and zeros, and the activations.
#pragma once

#include "lean/weight_format.cuh"

namespace lean {

// A step is 64 bytes of each row, 16 for each lane of a quad. That is not the order of K which the MMA assumes,
// but the activations are read in the same one. A warp takes every `Warps`th step.
template <int Rows, int Cols, int Warps, class Format>
class Stream {
  using Element = typename Format::Element;
  using Sides = typename Format::Sides;
  using Scale = typename Format::Scale;

  struct alignas(16) Words {
    uint32_t at[4];
  };

 public:
  static constexpr int kThreadRows = Rows / 8, kThreadCols = (Cols + 7) / 8;
  static constexpr int kLaneDepth = 128 / Format::kBits, kStepDepth = 4 * kLaneDepth, kStride = Warps * kStepDepth;
  // A step that lies within one group can scale its sums instead of its weights.
  static constexpr bool kScalesSteps = Format::kGroupSize >= kStepDepth && Format::kScaleCanWait;

  // With fewer than eight tokens, the MMA's spare columns hold the same tokens further along K, which saves
  // loads and registers. Each such fold has its own MMAs, of which only its own columns mean anything.
  static constexpr int kFolds = 8 * kThreadCols / Cols, kTokenLoads = kLaneDepth / 8 / kFolds;
  static LEAN_INLINE int fold_of_pair(int index) { return index / 4 % kFolds; }

  // A quad's rows are adjacent, so that one load brings their scales.
  static LEAN_INLINE int row_of_thread(int r) { return lane_index() / 4 * kThreadRows + r; }

  // Held as whole words: the compiler would repack 16-bit members at once, and so wait for their load.
  static constexpr int kSideWords = (kThreadRows * sizeof(Scale) + 3) / 4;
  struct alignas(kSideWords < 4 ? 4 * kSideWords : 16) Side {
    uint32_t words[kSideWords];

    LEAN_INLINE Scale of_row(int r) const {
      if constexpr (sizeof(Scale) == 4) return __uint_as_float(words[r]);
      else return Scale::bitcast(uint16_t(words[r / 2] >> r % 2 * 16));
    }
  };

  struct Step {
    Words codes[kThreadRows], tokens[kThreadCols][kTokenLoads];
    Side sides[2];
  };

  // Rows past the edge repeat earlier ones.
  LEAN_INLINE Stream(const LeanDecodeParams& params, const LeanDecodeWeight& weight, Coord origin, int first_step)
      : params_(params), weight_(weight) {
    k_ = first_step * kStepDepth;
    const unsigned k = lane_k(0);
    first_row_ = min(origin.row + row_of_thread(0), (params.rows - 1) / kThreadRows * kThreadRows);
    LEAN_UNROLL for (int r = 0; r < kThreadRows; r++)
      codes_[r] = static_cast<const Words*>(weight.codes.data) + row(r) * (weight.codes.row_stride / 16) + k / kLaneDepth;
    const int token = origin.col + lane_index() / 4 % Cols;
    tokens_left_ = params.cols - token;
    tokens_ = static_cast<const Element*>(params.activations.data) + token * params.activations.col_stride + k + 8 * fold();
    if constexpr (kIsGrouped)
      LEAN_UNROLL for (int i = 0; i < Format::kSides; i++) sides_[i] = static_cast<const Scale*>(weight.sides[i].data) + first_row_;
    LEAN_UNROLL for (int r = 0; r < kThreadRows; r++) row_sides_[r] = Format::read_sides(weight.sides, row(r));
  }

  // `ahead` counts the warp's own steps.
  LEAN_INLINE bool is_whole(int ahead) const { return k_ <= params_.depth - (ahead * kStride + kStepDepth); }

  LEAN_INLINE void advance(int steps) {
    k_ += steps * kStride;
    LEAN_UNROLL for (int r = 0; r < kThreadRows; r++) codes_[r] += steps * kStride / kLaneDepth;
    tokens_ += steps * kStride;
  }

  // Leaves alone what belongs to no token or lies wholly past K, so `step` should start as zeros.
  template <bool Ragged>
  LEAN_INLINE void read(int ahead, Step& step) const {
    const int left = params_.depth - lane_k(ahead);
    if constexpr (kIsGrouped)
      if (!Ragged || kScalesSteps || left > 0)
        LEAN_UNROLL for (int i = 0; i < Format::kSides; i++) step.sides[i] = *reinterpret_cast<const Side*>(side(i, ahead));
    if (Ragged && left <= 0) return;
    LEAN_UNROLL for (int r = 0; r < kThreadRows; r++) {
      step.codes[r] = load_once(codes_[r] + ahead * kStride / kLaneDepth);
      if (Ragged && Format::kIsFloat) keep_bytes(step.codes[r], min(left, kLaneDepth) * Format::kBits / 8);  // only a NaN would outlive a zero activation
    }
    LEAN_UNROLL for (int c = 0; c < kThreadCols; c++) {
      if (8 * c >= tokens_left_) continue;
      const Words* token = reinterpret_cast<const Words*>(tokens_ + 8 * c * params_.activations.col_stride + ahead * kStride);
      LEAN_UNROLL for (int i = 0; i < kTokenLoads; i++) {
        const int count = left - 8 * (i * kFolds + fold());
        if (!Ragged || count > 0) step.tokens[c][i] = token[i * kFolds];
        if (Ragged) keep_bytes(step.tokens[c][i], 2 * min(count, 8));
      }
    }
  }

  // Pair `index` of a lane's share of a step, counting along K.
  LEAN_INLINE uint32_t weights(const Step& step, int r, int index) const {
    using Dequantizer = typename Format::template Dequantizer<Format::kSides && !Format::kScalesSums && !kScalesSteps>;
    const Dequantizer dequantize(kIsGrouped ? Sides{step.sides[0].of_row(r), step.sides[1].of_row(r)} : row_sides_[r]);
    if constexpr (Format::kIsDense) return step.codes[r].at[index];
    else if constexpr (Format::kBits == 4) return dequantize.nibbles(step.codes[r].at[index % 4], index / 4);
    else return dequantize.bytes(step.codes[r].at[index / 2], index % 2 * 2, index % 2 * 2 + 1);
  }

  static LEAN_INLINE uint32_t activations(const Step& step, int c, int index) {
    return step.tokens[c][index / 4 / kFolds].at[index % 4];
  }

 private:
  static constexpr bool kIsGrouped = Format::kIsGrouped;

  static LEAN_INLINE int fold() { return lane_index() / 4 / Cols; }
  LEAN_INLINE unsigned lane_k(int ahead) const { return k_ + ahead * kStride + lane_index() % 4 * kLaneDepth; }
  LEAN_INLINE int row(int r) const { return min(first_row_ + r, params_.rows - 1); }

  LEAN_INLINE const Scale* side(int index, int ahead) const {
    // Left to itself, the compiler would hold a 64-bit multiple of the pitch for each stage.
    const unsigned group = (Format::kGroupSize < kStepDepth ? lane_k(ahead) : k_ + ahead * kStride) / Format::kGroupSize;
    const Scale* at;
    asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(at) : "r"(group), "r"(weight_.side_pitches[index]), "l"(sides_[index]));
    return at;
  }

  // Leaves L1 to the activations. The rows of a dense weight are long enough to repay fetching further ahead.
  static LEAN_INLINE Words load_once(const Words* from) {
    Words words;
    if constexpr (Format::kIsDense) {
      uint64_t policy;
      asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
      asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                   : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3]) : "l"(from), "l"(policy));
    } else {
      asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3]) : "l"(from));
    }
    return words;
  }

  static LEAN_INLINE void keep_bytes(Words& words, int count) {
    LEAN_UNROLL for (int i = 0; i < 4; i++) words.at[i] &= __funnelshift_lc(~0u, 0, 8 * max(count - 4 * i, 0));
  }

  const LeanDecodeParams& params_;
  const LeanDecodeWeight& weight_;
  const Words* codes_[kThreadRows];
  const Element* tokens_;
  const Scale* sides_[2];
  Sides row_sides_[kThreadRows];
  int first_row_, tokens_left_, k_;
};

}  // namespace lean
