// The kernel for a few tokens, on any arch from sm80 up. A weight's codes go from global memory straight to
// registers, and a CTA's warps divide K, so that even a small weight keeps many loads in flight.
#pragma once

#include "lean/sm80/mma.cuh"
#include "lean/sm80/stream.cuh"
#include "pointwise.cuh"

#include <cute/numeric/integer_sequence.hpp>

namespace lean {

// A CTA computes Rows of the weight by Cols tokens. Each warp keeps Stages steps in flight.
// The two weights of a gated kernel each have half of the warps.
template <int Rows, int Cols, int Warps, int Stages, class Format, class Expression, class Outputs, class... Inputs>
class Decode {
  static constexpr int kTeamWarps = Warps / kWeights;
  using Element = typename Format::Element;
  using Reader = Stream<Rows, Cols, kTeamWarps, Format>;
  using Step = typename Reader::Step;
  using Mma = WarpMma<Element>;

  static constexpr int kThreadRows = Reader::kThreadRows, kThreadCols = Reader::kThreadCols, kFolds = Reader::kFolds;
  static constexpr int kThreads = 32 * Warps, kOwned = (Rows * Cols + kThreads - 1) / kThreads;

  // Of every eight columns of the MMA, a thread holds `first_col()` and the next.
  // A tile of eight rows, which reads DRAM in the longest runs, leaves the MMA's lower half empty.
  using Sums = float[kThreadRows + kThreadRows % 2][kThreadCols][2];
  static LEAN_INLINE unsigned first_col() { return lane_index() % 4 * 2; }

  // An output's scales and epilogue inputs, read ahead of the mainloop.
  struct Extras {
    float scales[kWeights], inputs[sizeof...(Inputs) + 1];
  };

 public:
  static LEAN_INLINE void run(const LeanDecodeParams& params) {
    const unsigned tile = cta_index(params);
    const Coord origin = {int(tile / params.tiles_across * Rows), int(tile % params.tiles_across * Cols)};
    const int warp = warp_index(), team = kWeights > 1 ? warp / kTeamWarps : 0, member = warp - team * kTeamWarps;
    const LeanDecodeWeight& weight = params.weights[team];
    wait_for_previous_kernel();

    constexpr auto kInputs = cute::make_index_sequence<sizeof...(Inputs)>{};
    Extras extras[kOwned];
    LEAN_UNROLL for (int i = 0; i < kOwned; i++) extras[i] = read_extras(params, origin, output_of_thread(i), kInputs);

    Sums acc = {};
    multiply_whole_steps(Reader(params, weight, origin, member), acc);
    if (params.depth % Reader::kStepDepth && member == kTeamWarps - 1) {
      const Reader reader(params, weight, origin, params.depth / Reader::kStepDepth);
      Step last = {};
      reader.template read<true>(0, last);
      multiply(reader, last, acc);
    }
    // Any earlier, and the next kernel's CTAs would crowd onto whichever SMs happen to have room.
    let_next_kernel_start();

    __shared__ float partial[Warps * kFolds][Cols][Rows + 4];  // the padding spreads a quad's columns over the banks
    for_each_sum([&](int r, int c, int i) {
      partial[warp * kFolds + first_col() / Cols][8 * c + first_col() % Cols + i][Reader::row_of_thread(r)] = acc[r][c][i];
    });
    __syncthreads();

    LEAN_UNROLL for (int i = 0; i < kOwned; i++) {
      const Coord at = output_of_thread(i);
      if (at.col >= Cols || origin.row + at.row >= params.rows || origin.col + at.col >= params.cols) continue;
      float sums[kWeights] = {};
      LEAN_UNROLL for (int from = 0; from < Warps * kFolds; from++) sums[from / (kTeamWarps * kFolds)] += partial[from][at.col][at.row];
      finish(params, {origin.row + at.row, origin.col + at.col}, sums, extras[i], kInputs, Outputs{});
    }
  }

 private:
  static LEAN_INLINE void multiply_whole_steps(Reader reader, Sums& acc) {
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

  static LEAN_INLINE void multiply(const Reader& reader, const Step& step, Sums& acc) {
    if constexpr (kFolds == 1 && !Reader::kScalesSteps) {
      add_products(reader, step, 0, acc);
    } else {
      LEAN_UNROLL for (int fold = 0; fold < kFolds; fold++) {
        Sums sums = {};
        add_products(reader, step, fold, sums);
        for_each_sum([&](int r, int c, int i) {
          const float scale = Reader::kScalesSteps ? float(step.sides[0].of_row(r)) : 1.f;
          if (first_col() / Cols == fold) acc[r][c][i] += scale * sums[r][c][i];
        });
      }
    }
  }

  static LEAN_INLINE void add_products(const Reader& reader, const Step& step, int fold, Sums& sums) {
    LEAN_UNROLL for (int p = 0; p < Reader::kLaneDepth / 2; p += 2)
      LEAN_UNROLL for (int r = 0; r < kThreadRows; r += 2) {
        if (Reader::fold_of_pair(p) != fold) continue;
        uint32_t w[4];
        LEAN_UNROLL for (int i = 0; i < 4; i++) w[i] = r + i % 2 < kThreadRows ? reader.weights(step, r + i % 2, p + i / 2) : 0;
        LEAN_UNROLL for (int c = 0; c < kThreadCols; c++) {
          float *upper = sums[r][c], *lower = sums[r + 1][c];
          Mma::fma(upper[0], upper[1], lower[0], lower[1], w[0], w[1], w[2], w[3], Reader::activations(step, c, p),
                   Reader::activations(step, c, p + 1), upper[0], upper[1], lower[0], lower[1]);
        }
      }
  }

  template <class Visit>
  static LEAN_INLINE void for_each_sum(Visit visit) {
    LEAN_UNROLL for (int r = 0; r < kThreadRows; r++)
      LEAN_UNROLL for (int c = 0; c < kThreadCols; c++) visit(r, c, 0), visit(r, c, 1);
  }

  static LEAN_INLINE Coord output_of_thread(int i) {
    const unsigned index = threadIdx.x + i * kThreads;
    return {int(index % Rows), int(index / Rows)};
  }

  template <size_t... I>
  static LEAN_INLINE Extras read_extras(const LeanDecodeParams& params, Coord origin, Coord at, cute::index_sequence<I...>) {
    const int row = min(origin.row + at.row, params.rows - 1), col = min(origin.col + at.col, params.cols - 1);
    Extras extras = {{}, {float(element_of<Inputs>(params.inputs[I], row, col))...}};
    LEAN_UNROLL for (int i = 0; i < kWeights; i++) extras.scales[i] = Format::sum_factor(Format::read_sides(params.weights[i].sides, row));
    return extras;
  }

  template <size_t... I, class... Out>
  static LEAN_INLINE void finish(const LeanDecodeParams& params, Coord at, const float* sums, const Extras& extras,
                                 cute::index_sequence<I...>, Types<Out...>) {
    float results[kOutputs];
    Expression::evaluate(results, sums[0] * extras.scales[0], sums[kWeights - 1] * extras.scales[kWeights - 1], extras.inputs[I]...);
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
