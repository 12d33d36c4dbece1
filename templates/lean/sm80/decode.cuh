// The mixed kernel for a few tokens, on any arch from sm80 up. Codes go from global memory straight to
// registers, and a CTA's warps divide K, so that even a small weight keeps many loads in flight.
#pragma once

#include "lean/sm80/stream.cuh"
#include "pointwise.cuh"

#include <cute/arch/mma_sm80.hpp>
#include <cute/numeric/integer_sequence.hpp>

namespace lean {

// A CTA computes Rows of the weight by Cols tokens. Each warp keeps Stages steps in flight.
template <int Rows, int Cols, int Warps, int Stages, class Format, class Expression, class... Inputs>
class Decode {
  using Element = typename Format::Element;
  using Reader = Stream<Rows, Cols, Warps, Format>;
  using Step = typename Reader::Step;
  using Mma = cute::conditional_t<cute::is_same_v<Element, bf16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                                  cute::SM80_16x8x16_F32F16F16F32_TN>;

  static constexpr int kThreadRows = Reader::kThreadRows, kThreadCols = Reader::kThreadCols, kFolds = Reader::kFolds;
  static constexpr int kThreads = 32 * Warps, kOutputs = (Rows * Cols + kThreads - 1) / kThreads;

  // Of every eight columns of the MMA, a thread holds `first_col()` and the next.
  using Sums = float[kThreadRows][kThreadCols][2];
  static LEAN_INLINE unsigned first_col() { return lane_index() % 4 * 2; }

  // An output's scale and epilogue inputs, read ahead of the mainloop.
  struct Extras {
    float scale, inputs[sizeof...(Inputs) + 1];
  };

 public:
  static LEAN_INLINE void run(const LeanDecodeParams& params) {
    const Coord origin = {int(blockIdx.x / params.tiles_across * Rows), int(blockIdx.x % params.tiles_across * Cols)};
    const int warp = warp_index();
    wait_for_previous_kernel();

    constexpr auto kInputs = cute::make_index_sequence<sizeof...(Inputs)>{};
    Extras extras[kOutputs];
    LEAN_UNROLL for (int i = 0; i < kOutputs; i++) extras[i] = read_extras(params, origin, output_of_thread(i), kInputs);

    Sums acc = {};
    multiply_whole_steps(Reader(params, origin, warp), acc);
    if (params.depth % Reader::kStepDepth && warp == Warps - 1) {
      const Reader reader(params, origin, params.depth / Reader::kStepDepth);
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

    LEAN_UNROLL for (int i = 0; i < kOutputs; i++) {
      const Coord at = output_of_thread(i);
      if (at.col >= Cols || origin.row + at.row >= params.rows || origin.col + at.col >= params.cols) continue;
      float sum = 0;
      LEAN_UNROLL for (int from = 0; from < Warps * kFolds; from++) sum += partial[from][at.col][at.row];
      write(params.out, {origin.row + at.row, origin.col + at.col}, sum, extras[i], kInputs);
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
        LEAN_UNROLL for (int i = 0; i < 4; i++) w[i] = reader.weights(step, r + i % 2, p + i / 2);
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
    return {Format::sum_factor(Format::read_sides(params.sides, row)), {float(element_of<Inputs>(params.inputs[I], row, col))...}};
  }

  template <size_t... I>
  static LEAN_INLINE void write(const LeanMatrix& out, Coord at, float sum, const Extras& extras, cute::index_sequence<I...>) {
    const float value = Expression::evaluate(sum * extras.scale, extras.inputs[I]...);
    static_cast<uint16_t*>(out.data)[at.row * out.row_stride + at.col * out.col_stride] = round_pair<Element>(value, 0.f);
  }
};

}  // namespace lean
