// The kernel for a few tokens, on any arch from sm80 up. A weight's codes go from global memory straight to
// registers, and a CTA's warps divide K, so that even a small weight keeps many loads in flight.
#pragma once

#include "lean/sm80/atoms.cuh"
#include "lean/sm80/decode_stream.cuh"
#include "lean/sm80/prologue.cuh"
#include "pointwise.cuh"

namespace lean {

struct DecodeParts : Parts<LeanDecodeParams> {
  LeanRouting routing;
  LeanPrologueParams prologue;
};

// A tile is Rows of the weight by Cols tokens. A CTA computes one, or with a prologue several, to pay for that once.
// Each warp keeps Stages steps in flight.
// The two weights of a gated kernel each have half of the warps.
template <int Rows, int Cols, int Warps, int Stages, class Format, class Steps, class Expression, class Outputs, class... Inputs>
class Decode {
  static constexpr int kWarpsPerWeight = Warps / kWeights;
  using Element = typename Format::Element;
  using Reader = Stream<Rows, Cols, kWarpsPerWeight, Format, !Steps::kExists>;
  using Tokens = Prologue<Cols, Warps, Format, Steps>;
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
  static LEAN_INLINE void run(const LeanDecodeParams& params, const LeanRouting& routing, const LeanPrologueParams& prologue, float eps) {
    const unsigned tile = cta_index(params);
    Coord origin = {int(tile * Rows), 0, 0, 0, params.cols};
    if (params.tiles_across > 1) origin.row = tile / params.tiles_across * Rows, origin.col = tile % params.tiles_across * Cols;
    const int warp = warp_index(), weight_index = kWeights > 1 ? warp / kWarpsPerWeight : 0, member = warp - weight_index * kWarpsPerWeight;
    const LeanDecodeWeight& weight = params.weights[weight_index];
    Tokens tokens(params, prologue, origin.col, warp);
    tokens.prefetch();
    if constexpr (kHasGroups) {
      wait_for_previous_kernel();
      if (!find_tile<Rows, Cols>(routing, tile, origin)) return;
    }
    Reader reader(params, routing, weight, origin, member);
    if (reader.is_ready()) wait_for_previous_kernel();

    tokens.start();
    Step in_flight[Stages];
    fill_stages(reader, origin, in_flight);
    tokens.finish(eps, blockIdx.x < params.tiles_across);

    __shared__ float partial[Warps * kFolds][Cols][Rows + 4];  // the padding spreads a quad's columns over the banks
    _Pragma("unroll 1") for (;; origin.row += params.row_step) {
      constexpr auto kInputs = cute::make_index_sequence<sizeof...(Inputs)>{};
      Extras extras[kOwned];
      LEAN_UNROLL for (int i = 0; i < kOwned; i++) extras[i] = read_extras(params, routing, origin, output_of_thread(i), kInputs);

      const bool is_last = !Steps::kExists || params.rows - origin.row <= params.row_step;
      Accumulators acc = {};
      multiply_whole_steps(reader, tokens, in_flight, acc);
      if (unsigned(params.depth) % Reader::kStepDepth && member == kWarpsPerWeight - 1) {
        reader.move_to(routing, origin, unsigned(params.depth) / Reader::kStepDepth);
        Step last = {};
        reader.template read<true>(0, last);
        tokens.template read<Reader::kFolds>(reader.k(0), last.tokens);
        multiply(reader, last, acc);
      }
      if (is_last) {
        // Any earlier, and the next kernel's CTAs would crowd onto whichever SMs happen to have room.
        let_next_kernel_start();
      } else {
        reader.move_to(routing, {origin.row + params.row_step, origin.col, 0, 0, origin.end}, member);
        fill_stages(reader, origin, in_flight);
      }

      for_each_accumulator([&](int r, int c, int i) {
        partial[warp * kFolds + first_col() / Cols][8 * c + first_col() % Cols + i][Reader::row_of_thread(r)] = acc[r][c][i];
      });
      __syncthreads();

      LEAN_UNROLL for (int i = 0; i < kOwned; i++) {
        const Coord at = output_of_thread(i);
        if (at.col >= Cols || origin.row + at.row >= params.rows || origin.col + at.col >= origin.end) continue;
        float totals[kWeights] = {};
        LEAN_UNROLL for (int from = 0; from < Warps * kFolds; from++) totals[from / (kWarpsPerWeight * kFolds)] += partial[from][at.col][at.row];
        LEAN_UNROLL for (int w = 0; w < kWeights; w++) totals[w] *= tokens.scale_of(at.col);
        finish(params, {origin.row + at.row, origin.col + at.col}, totals, extras[i], kInputs, Outputs{});
      }
      if (is_last) break;
      __syncthreads();
    }
  }

 private:
  static LEAN_INLINE void fill_stages(Reader& reader, Coord origin, Step (&in_flight)[Stages]) {
    reader.read_channel_scales(origin.batch);
    LEAN_UNROLL for (int i = 0; i < Stages; i++)
      if (reader.is_whole(i)) reader.template read<false>(i, in_flight[i]);
  }

  static LEAN_INLINE void multiply_whole_steps(Reader& reader, const Tokens& tokens, Step (&in_flight)[Stages], Accumulators& acc) {
    _Pragma("unroll 1") for (;; reader.advance(Stages))
      LEAN_UNROLL for (int i = 0; i < Stages; i++) {
        if (!reader.is_whole(i)) return;
        tokens.template read<Reader::kFolds>(reader.k(i), in_flight[i].tokens);
        multiply(reader, in_flight[i], acc);
        if (reader.is_whole(i + Stages)) reader.template read<false>(i + Stages, in_flight[i]);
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
    Extras extras = {{}, {float(element_of<Inputs>(params.inputs[I], row, row_of_input<I>(params.inputs[I], source_row(routing, col)), origin.batch))...}};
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
