// The kernel for a few tokens, on any arch from sm80 up. A weight's codes go from global memory straight to
// registers, and a CTA's warps divide K, so that even a small weight keeps many loads in flight.
#pragma once

#include "lean/groups.cuh"
#include "lean/sm80/atoms.cuh"
#include "lean/weight_format.cuh"
#include "pointwise.cuh"

namespace lean {

struct DecodeParts : Parts<LeanDecodeParams> {
  LeanRouting routing;
};

// How a thread walks along K: its share of the codes, their scales and zero points, and the activations.
// A step is 64 bytes of each row, 16 for each lane of a quad. That is not the order of K which the MMA assumes,
// but the activations are read in the same one. A warp takes every `Warps`th step.
template <int Rows, int Cols, int Warps, class Format>
class Stream {
  using Element = typename Format::Element;
  using ScaleAndZero = typename Format::ScaleAndZero;
  using Scale = typename Format::Scale;

  struct alignas(16) Words {
    uint32_t at[4];
  };

 public:
  static constexpr int kThreadRows = Rows / 8, kThreadCols = (Cols + 7) / 8;
  static constexpr int kLaneDepth = 128 / Format::kBits, kStepDepth = 4 * kLaneDepth, kStride = Warps * kStepDepth;
  // A step that lies within one group can scale its partial sums instead of its weights.
  static constexpr bool kScalesSteps = Format::kGroupSize >= kStepDepth && Format::kScaleCanWait;

  // With fewer than eight tokens, the MMA's spare columns hold the same tokens further along K, which saves
  // loads and registers. Each such fold has its own MMAs, of which only its own columns mean anything.
  static constexpr int kFolds = 8 * kThreadCols / Cols, kTokenLoads = kLaneDepth / 8 / kFolds;
  static LEAN_INLINE int fold_of_pair(int index) { return index / 4 % kFolds; }

  // A quad's rows are adjacent, so that one load brings their scales.
  static LEAN_INLINE int row_of_thread(int r) { return lane_index() / 4 * kThreadRows + r; }

  // Held as whole words: the compiler would repack 16-bit members at once, and so wait for their load.
  static constexpr int kScaleWords = (kThreadRows * sizeof(Scale) + 3) / 4;
  struct alignas(kScaleWords < 4 ? 4 * kScaleWords : 16) ScaleVector {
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

  // Rows past the edge repeat earlier ones.
  LEAN_INLINE Stream(const LeanDecodeParams& params, const LeanRouting& routing, const LeanDecodeWeight& weight, Coord origin, int first_step)
      : params_(params), weight_(weight) {
    k_ = first_step * kStepDepth;
    const unsigned k = lane_k(0);
    first_row_ = min(origin.row + row_of_thread(0), (params.rows - 1) / kThreadRows * kThreadRows);
    LEAN_UNROLL for (int r = 0; r < kThreadRows; r++)
      codes_[r] = reinterpret_cast<const Words*>(start_of<char>(weight.codes, origin.batch)) + row(r) * (weight.codes.row_stride / 16) + k / kLaneDepth;
    const int token = origin.col + lane_index() / 4 % Cols;
    tokens_left_ = (kHasGroups ? origin.end : params.cols) - token;
    LEAN_UNROLL for (int c = 0; c < kTokenPointers; c++) {
      const int source = kIsGathered ? source_row(routing, min(token + 8 * c, origin.end - 1)) : token;
      tokens_[c] = static_cast<const Element*>(params.activations.data) + source * params.activations.col_stride + k + 8 * fold();
    }
    if constexpr (kIsGrouped)
      LEAN_UNROLL for (int i = 0; i < Format::kScaleOperands; i++) scales_[i] = start_of<Scale>(weight.aux[i], origin.batch) + first_row_;
    LEAN_UNROLL for (int r = 0; r < kThreadRows; r++) channel_scales_[r] = Format::read_scales(weight.aux, row(r), origin.batch);
  }

  // `ahead` counts the warp's own steps.
  LEAN_INLINE bool is_whole(int ahead) const { return k_ <= params_.depth - (ahead * kStride + kStepDepth); }

  LEAN_INLINE void advance(int steps) {
    k_ += steps * kStride;
    LEAN_UNROLL for (int r = 0; r < kThreadRows; r++) codes_[r] += steps * kStride / kLaneDepth;
    LEAN_UNROLL for (int c = 0; c < kTokenPointers; c++) tokens_[c] += steps * kStride;
  }

  // Leaves alone what belongs to no token or lies wholly past K, so `step` should start as zeros.
  template <bool Ragged>
  LEAN_INLINE void read(int ahead, Step& step) const {
    const int left = params_.depth - lane_k(ahead);
    if constexpr (kIsGrouped)
      if (!Ragged || kScalesSteps || left > 0)
        LEAN_UNROLL for (int i = 0; i < Format::kScaleOperands; i++) step.scales[i] = *reinterpret_cast<const ScaleVector*>(scale_address(i, ahead));
    if (Ragged && left <= 0) return;
    LEAN_UNROLL for (int r = 0; r < kThreadRows; r++) {
      step.codes[r] = load_once(codes_[r] + ahead * kStride / kLaneDepth);
      if (Ragged && Format::kIsFloat) keep_bytes(step.codes[r], min(left, kLaneDepth) * Format::kBits / 8);  // only a NaN would outlive a zero activation
    }
    LEAN_UNROLL for (int c = 0; c < kThreadCols; c++) {
      if (8 * c >= tokens_left_) continue;
      const Element* start = kIsGathered ? tokens_[c % kTokenPointers] : tokens_[0] + 8 * c * params_.activations.col_stride;
      const Words* token = reinterpret_cast<const Words*>(start + ahead * kStride);
      LEAN_UNROLL for (int i = 0; i < kTokenLoads; i++) {
        const int count = left - 8 * (i * kFolds + fold());
        if (!Ragged || count > 0) step.tokens[c][i] = token[i * kFolds];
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

  static LEAN_INLINE int fold() { return lane_index() / 4 / Cols; }
  LEAN_INLINE unsigned lane_k(int ahead) const { return k_ + ahead * kStride + lane_index() % 4 * kLaneDepth; }
  LEAN_INLINE int row(int r) const { return min(first_row_ + r, params_.rows - 1); }

  LEAN_INLINE const Scale* scale_address(int index, int ahead) const {
    // Left to itself, the compiler would hold a 64-bit multiple of the pitch for each stage.
    const unsigned group = (Format::kGroupSize < kStepDepth ? lane_k(ahead) : k_ + ahead * kStride) / Format::kGroupSize;
    const Scale* at;
    asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(at) : "r"(group), "r"(weight_.scale_pitches[index]), "l"(scales_[index]));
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
  const Element* tokens_[kTokenPointers];
  const Scale* scales_[2];
  ScaleAndZero channel_scales_[kThreadRows];
  int first_row_, tokens_left_, k_;
};

// A CTA computes Rows of the weight by Cols tokens. Each warp keeps Stages steps in flight.
// The two weights of a gated kernel each have half of the warps.
template <int Rows, int Cols, int Warps, int Stages, class Format, class Expression, class Outputs, class... Inputs>
class Decode {
  static constexpr int kWarpsPerWeight = Warps / kWeights;
  using Element = typename Format::Element;
  using Reader = Stream<Rows, Cols, kWarpsPerWeight, Format>;
  using Step = typename Reader::Step;
  using Mma = WarpMma<Element>;

  static constexpr int kThreadRows = Reader::kThreadRows, kThreadCols = Reader::kThreadCols, kFolds = Reader::kFolds;
  static constexpr int kThreads = 32 * Warps, kOwned = (Rows * Cols + kThreads - 1) / kThreads;

  // Of every eight columns of the MMA, a thread holds `first_col()` and the next.
  // A tile of eight rows, which reads DRAM in the longest runs, leaves the MMA's lower half empty.
  using Accumulators = float[kThreadRows + kThreadRows % 2][kThreadCols][2];
  static LEAN_INLINE unsigned first_col() { return lane_index() % 4 * 2; }

  // An output's scales and epilogue inputs, read ahead of the mainloop.
  struct Extras {
    float scales[kWeights], inputs[sizeof...(Inputs) + 1];
  };

 public:
  static LEAN_INLINE void run(const LeanDecodeParams& params, const LeanRouting& routing) {
    const unsigned tile = cta_index(params);
    Coord origin = {int(tile / params.tiles_across * Rows), int(tile % params.tiles_across * Cols)};
    const int warp = warp_index(), weight_index = kWeights > 1 ? warp / kWarpsPerWeight : 0, member = warp - weight_index * kWarpsPerWeight;
    const LeanDecodeWeight& weight = params.weights[weight_index];
    wait_for_previous_kernel();
    if constexpr (kHasGroups)
      if (!find_tile<Rows, Cols>(routing, tile, origin)) return;

    constexpr auto kInputs = cute::make_index_sequence<sizeof...(Inputs)>{};
    Extras extras[kOwned];
    LEAN_UNROLL for (int i = 0; i < kOwned; i++) extras[i] = read_extras(params, routing, origin, output_of_thread(i), kInputs);

    Accumulators acc = {};
    multiply_whole_steps(Reader(params, routing, weight, origin, member), acc);
    if (params.depth % Reader::kStepDepth && member == kWarpsPerWeight - 1) {
      const Reader reader(params, routing, weight, origin, params.depth / Reader::kStepDepth);
      Step last = {};
      reader.template read<true>(0, last);
      multiply(reader, last, acc);
    }
    // Any earlier, and the next kernel's CTAs would crowd onto whichever SMs happen to have room.
    let_next_kernel_start();

    __shared__ float partial[Warps * kFolds][Cols][Rows + 4];  // the padding spreads a quad's columns over the banks
    for_each_accumulator([&](int r, int c, int i) {
      partial[warp * kFolds + first_col() / Cols][8 * c + first_col() % Cols + i][Reader::row_of_thread(r)] = acc[r][c][i];
    });
    __syncthreads();

    LEAN_UNROLL for (int i = 0; i < kOwned; i++) {
      const Coord at = output_of_thread(i);
      if (at.col >= Cols || origin.row + at.row >= params.rows || origin.col + at.col >= (kHasGroups ? origin.end : params.cols)) continue;
      float totals[kWeights] = {};
      LEAN_UNROLL for (int from = 0; from < Warps * kFolds; from++) totals[from / (kWarpsPerWeight * kFolds)] += partial[from][at.col][at.row];
      finish(params, {origin.row + at.row, origin.col + at.col}, totals, extras[i], kInputs, Outputs{});
    }
  }

 private:
  static LEAN_INLINE void multiply_whole_steps(Reader reader, Accumulators& acc) {
    Step in_flight[Stages] = {};
    const auto load = [&](int ahead) {
      if (reader.is_whole(ahead)) reader.template read<false>(ahead, in_flight[ahead % Stages]);
    };
    LEAN_UNROLL for (int i = 0; i < Stages; i++) load(i);
    _Pragma("unroll 1") for (;; reader.advance(Stages))
      LEAN_UNROLL for (int i = 0; i < Stages; i++) {
        if (!reader.is_whole(i)) return;
        multiply(reader, in_flight[i], acc);
        load(i + Stages);
      }
  }

  static LEAN_INLINE void multiply(const Reader& reader, const Step& step, Accumulators& acc) {
    if constexpr (kFolds == 1 && !Reader::kScalesSteps) {
      add_products(reader, step, 0, acc);
    } else {
      LEAN_UNROLL for (int fold = 0; fold < kFolds; fold++) {
        Accumulators partial = {};
        add_products(reader, step, fold, partial);
        for_each_accumulator([&](int r, int c, int i) {
          const float scale = Reader::kScalesSteps ? float(step.scales[0].of_row(r)) : 1.f;
          if (first_col() / Cols == fold) acc[r][c][i] += scale * partial[r][c][i];
        });
      }
    }
  }

  static LEAN_INLINE void add_products(const Reader& reader, const Step& step, int fold, Accumulators& partial) {
    LEAN_UNROLL for (int p = 0; p < Reader::kLaneDepth / 2; p += 2)
      LEAN_UNROLL for (int r = 0; r < kThreadRows; r += 2) {
        if (Reader::fold_of_pair(p) != fold) continue;
        uint32_t w[4];
        LEAN_UNROLL for (int i = 0; i < 4; i++) w[i] = r + i % 2 < kThreadRows ? reader.weights(step, r + i % 2, p + i / 2) : 0;
        LEAN_UNROLL for (int c = 0; c < kThreadCols; c++) {
          float *upper = partial[r][c], *lower = partial[r + 1][c];
          Mma::fma(upper[0], upper[1], lower[0], lower[1], w[0], w[1], w[2], w[3], Reader::activations(step, c, p),
                   Reader::activations(step, c, p + 1), upper[0], upper[1], lower[0], lower[1]);
        }
      }
  }

  template <class Visit>
  static LEAN_INLINE void for_each_accumulator(Visit visit) {
    LEAN_UNROLL for (int r = 0; r < kThreadRows; r++)
      LEAN_UNROLL for (int c = 0; c < kThreadCols; c++) visit(r, c, 0), visit(r, c, 1);
  }

  static LEAN_INLINE Coord output_of_thread(int i) {
    const unsigned index = threadIdx.x + i * kThreads;
    return {int(index % Rows), int(index / Rows)};
  }

  template <size_t... I>
  static LEAN_INLINE Extras read_extras(const LeanDecodeParams& params, const LeanRouting& routing, Coord origin, Coord at, cute::index_sequence<I...>) {
    const int row = min(origin.row + at.row, params.rows - 1), col = min(origin.col + at.col, params.cols - 1);
    Extras extras = {{}, {float(element_of<Inputs>(params.inputs[I], row, source_row(routing, col), origin.batch))...}};
    LEAN_UNROLL for (int i = 0; i < kWeights; i++) extras.scales[i] = Format::accumulator_scale(Format::read_scales(params.weights[i].aux, row, origin.batch));
    return extras;
  }

  template <size_t... I, class... Out>
  static LEAN_INLINE void finish(const LeanDecodeParams& params, Coord at, const float* totals, const Extras& extras,
                                 cute::index_sequence<I...>, Types<Out...>) {
    float results[kOutputs];
    Expression::evaluate(results, totals[0] * extras.scales[0], totals[kWeights - 1] * extras.scales[kWeights - 1], extras.inputs[I]...);
    int i = 0;
    ((write<Out>(params.outs[i], at, results[i]), i++), ...);
  }

  template <class Out>
  static LEAN_INLINE void write(const LeanMatrix& out, Coord at, float value) {
    if constexpr (sizeof(Out) == 2) element_of<uint16_t>(out, at.row, at.col) = round_pair<Out>(value, 0.f);
    else element_of<float>(out, at.row, at.col) = value;
  }
};

}  // namespace lean
