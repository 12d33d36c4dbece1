// The decode kernel's loads from global memory to registers.
#pragma once

#include "lean/groups.cuh"
#include "lean/weight_format.cuh"

namespace lean {

// How a thread walks along K: its share of the codes, their scales and zero points, and the activations.
// A step is 64 bytes of each row, 16 for each lane of a quad. That is not the order of K which the MMA assumes,
// but the activations are read in the same one. A warp takes every `Warps`th step.
// Unless it `ReadsTokens`, those come from a prologue.
template <int Rows, int Cols, int Warps, class Format, bool ReadsTokens>
class Stream {
  using Element = typename Format::Element;
  using ScaleAndZero = typename Format::ScaleAndZero;
  using Scale = typename Format::Scale;

 public:
  static constexpr int kThreadRows = Rows / 8, kThreadCols = (Cols + 7) / 8;
  static constexpr int kLaneDepth = 128 / Format::kBits, kStepDepth = 4 * kLaneDepth, kStride = Warps * kStepDepth;
  // A step that lies within one group can scale its partial sums instead of its weights.
  static constexpr bool kScalesSteps = Format::kGroupSize >= kStepDepth && Format::kScaleCanWait;

  // With fewer than eight tokens, the MMA's spare columns hold the same tokens further along K, which saves
  // loads and registers. Each such fold has its own MMAs, of which only its own columns mean anything.
  static constexpr int kFolds = 8 * kThreadCols / Cols, kTokenLoads = kLaneDepth / 8 / kFolds;
  static LEAN_INLINE int fold() { return lane_index() / 4 / Cols; }
  static LEAN_INLINE int fold_of_pair(int index) { return index / 4 % kFolds; }

  // A quad's rows are adjacent, so that one load brings their scales.
  static LEAN_INLINE int row_of_thread(int r) { return lane_index() / 4 * kThreadRows + r; }

  // Held as whole words: the compiler would repack 16-bit members at once, and so wait for their load.
  static constexpr int kScaleWords = (kThreadRows * sizeof(Scale) + 3) / 4;
  struct ScaleVector {
    uint32_t words[kScaleWords];

    LEAN_INLINE Scale of_row(int r) const {
      if constexpr (sizeof(Scale) == 4) return __uint_as_float(words[r]);
      else return Scale::bitcast(uint16_t(words[r / 2] >> r % 2 * 16));
    }
  };

  struct Step {
    Words codes[kThreadRows], tokens[kThreadCols][kTokenLoads];
    ScaleVector scales[2];
  };

  LEAN_INLINE Stream(const LeanDecodeParams& params, const LeanRouting& routing, const LeanDecodeWeight& weight, Coord origin, int first_step)
      : params_(params), weight_(weight) {
    move_to(routing, origin, first_step);
  }

  // Rows past the edge repeat earlier ones. This reads nothing, unless the tokens are gathered.
  LEAN_INLINE void move_to(const LeanRouting& routing, Coord origin, int first_step) {
    k_ = first_step * kStepDepth;
    const unsigned k = lane_k(0), first_row = min(origin.row + row_of_thread(0), (params_.rows - 1) & -kThreadRows);
    const char* codes = start_of<char>(weight_.codes, origin.batch) + k / 8 * Format::kBits;
    LEAN_UNROLL for (int r = 0; r < kThreadRows; r++) {
      rows_[r] = min(first_row + r, params_.rows - 1);
      codes_[r] = computed<Words>(codes + uint64_t(rows_[r]) * weight_.code_pitch);
    }
    const unsigned token = origin.col + lane_index() / 4 % Cols;
    tokens_left_ = origin.end - token;
    if constexpr (ReadsTokens)
      LEAN_UNROLL for (int c = 0; c < kTokenPointers; c++) {
        const unsigned source = kIsGathered ? source_row(routing, min(token + 8 * c, origin.end - 1)) : token;
        tokens_[c] = computed<Element>(static_cast<const Element*>(params_.activations.data) + source * params_.activations.col_stride + (k + 8 * fold()));
      }
    if constexpr (kIsGrouped)
      LEAN_UNROLL for (int i = 0; i < Format::kScaleOperands; i++) {
        const unsigned group = (Format::kGroupSize < kStepDepth ? k : k_) / Format::kGroupSize;
        const char* first = reinterpret_cast<const char*>(start_of<Scale>(weight_.aux[i], origin.batch) + first_row);
        scales_[i] = computed<char>(first + uint64_t(group) * weight_.scale_pitches[i]);
      }
  }

  // Always true, but only once the addresses are known. Waiting for it keeps the compiler from moving that work after the wait.
  LEAN_INLINE bool is_ready() const {
    uint32_t bits = 0;
    const auto include = [&](const void* at) { bits |= uint64_t(at) >> 32; };
    LEAN_UNROLL for (int r = 0; r < kThreadRows; r++) include(codes_[r]);
    if constexpr (ReadsTokens) include(tokens_[0]);
    if constexpr (kIsGrouped)
      LEAN_UNROLL for (int i = 0; i < Format::kScaleOperands; i++) include(scales_[i]);
    return bits != ~0u;
  }

  LEAN_INLINE void read_channel_scales(int batch) {
    LEAN_UNROLL for (int r = 0; r < kThreadRows; r++) channel_scales_[r] = Format::read_scales(weight_.aux, rows_[r], batch);
  }

  // `ahead` counts the warp's own steps.
  LEAN_INLINE bool is_whole(int ahead) const { return k_ <= params_.depth - (ahead * kStride + kStepDepth); }

  LEAN_INLINE int k(int ahead) const { return k_ + ahead * kStride; }

  LEAN_INLINE void advance(int steps) {
    k_ += steps * kStride;
    LEAN_UNROLL for (int r = 0; r < kThreadRows; r++) codes_[r] += steps * kStride / kLaneDepth;
    LEAN_UNROLL for (int c = 0; c < kTokenPointers; c++) tokens_[c] += steps * kStride;
  }

  // Steps are read in order. It leaves alone what belongs to no token, which reaches no output, and what lies wholly
  // past K, so a Ragged step should start as zeros.
  template <bool Ragged>
  LEAN_INLINE void read(int ahead, Step& step) {
    const int left = params_.depth - lane_k(ahead);
    if constexpr (kIsGrouped)
      if (!Ragged || kScalesSteps || left > 0)
        LEAN_UNROLL for (int i = 0; i < Format::kScaleOperands; i++) {
          load(step.scales[i].words, scales_[i]);
          scales_[i] += uint64_t(kStride / Format::kGroupSize) * weight_.scale_pitches[i];
        }
    if (Ragged && left <= 0) return;
    LEAN_UNROLL for (int r = 0; r < kThreadRows; r++) {
      step.codes[r] = load_once(codes_[r] + ahead * kStride / kLaneDepth);
      if (Ragged && Format::kIsFloat) keep_bytes(step.codes[r], min(left, kLaneDepth) * Format::kBits / 8);  // only a NaN would outlive a zero activation
    }
    LEAN_UNROLL for (int c = 0; c < kThreadCols; c++) {
      if (!ReadsTokens || 8 * c >= tokens_left_) continue;
      const Element* start = kIsGathered ? tokens_[c % kTokenPointers] : tokens_[0] + 8 * c * params_.activations.col_stride;
      const Words* token = reinterpret_cast<const Words*>(start + ahead * kStride);
      LEAN_UNROLL for (int i = 0; i < kTokenLoads; i++) {
        const int count = left - 8 * (i * kFolds + fold());
        if (!Ragged || count > 0) load(step.tokens[c][i].at, token + i * kFolds);
        if (Ragged) keep_bytes(step.tokens[c][i], 2 * min(count, 8));
      }
    }
  }

  // Pair `index` of a lane's share of a step, counting along K.
  LEAN_INLINE uint32_t weights(const Step& step, int r, int index) const {
    using Dequantizer = typename Format::template Dequantizer<Format::kScaleOperands && !Format::kScalesAccumulators && !kScalesSteps>;
    const Dequantizer dequantize(kIsGrouped ? ScaleAndZero{step.scales[0].of_row(r), step.scales[1].of_row(r)} : channel_scales_[r]);
    if constexpr (Format::kIsDense) return step.codes[r].at[index];
    else if constexpr (Format::kBits == 4) return dequantize.nibbles(step.codes[r].at[index % 4], index / 4);
    else return dequantize.bytes(step.codes[r].at[index / 2], index % 2 * 2, index % 2 * 2 + 1);
  }

  static LEAN_INLINE uint32_t activations(const Step& step, int c, int index) {
    return step.tokens[c][index / 4 / kFolds].at[index % 4];
  }

 private:
  static constexpr bool kIsGrouped = Format::kIsGrouped;
  static constexpr int kTokenPointers = kIsGathered ? kThreadCols : 1;

  LEAN_INLINE unsigned lane_k(int ahead) const { return k_ + ahead * kStride + lane_index() % 4 * kLaneDepth; }

  // The compiler would otherwise work an address out again wherever it is used. int4 is limited by instruction issue.
  template <class T>
  static LEAN_INLINE const T* computed(const void* address) {
    asm volatile("" : "+l"(address));
    return static_cast<const T*>(address);
  }

  // The compiler cannot see that a `computed` address is global.
  template <int Count>
  static LEAN_INLINE void load(uint32_t (&to)[Count], const void* from) {
    if constexpr (Count == 1) asm volatile("ld.global.u32 %0, [%1];" : "=r"(to[0]) : "l"(from));
    else if constexpr (Count == 2) asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));
    else asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from));
    static_assert(Count == 1 || Count == 2 || Count == 4);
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
  const Element* tokens_[kTokenPointers];
  const char* scales_[2];  // of the next step to be read
  ScaleAndZero channel_scales_[kThreadRows];
  unsigned rows_[kThreadRows];
  int tokens_left_, k_;
};

}  // namespace lean
