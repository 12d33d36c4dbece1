// The mixed kernel for a few tokens, on any arch from sm80 up. Codes go from global memory straight to
// registers, and a CTA's warps divide K, so that even a small weight keeps many loads in flight.
#pragma once

#include "lean/sm80/stream.cuh"
#include "pointwise.cuh"

#include <cute/arch/mma_sm80.hpp>
#include <cute/numeric/integer_sequence.hpp>

namespace lean {

// A CTA computes Rows of the weight by Cols tokens. Each warp keeps Stages steps of the weight in flight.
template <int Rows, int Cols, int Warps, int Stages, class Format, class Expression, class... Inputs>
class Decode {
  using Element = typename Format::Element;
  using Reader = Stream<Rows, Cols, Warps, Format>;
  using Step = typename Reader::Step;
  using Mma = cute::conditional_t<cute::is_same_v<Element, bf16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                                  cute::SM80_16x8x16_F32F16F16F32_TN>;

  static constexpr int kThreadRows = Reader::kThreadRows, kThreadCols = Reader::kThreadCols, kFolds = Reader::kFolds;
  static constexpr int kThreads = 32 * Warps, kOutputs = (Rows * Cols + kThreads - 1) / kThreads;

  using Accumulators = float[kFolds][Rows / 16][kThreadCols][4];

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

    Accumulators acc = {};
    multiply_whole_steps(Reader(params, origin, warp), acc);
    if (params.depth % Reader::kStepDepth && warp == Warps - 1) {
      const Reader reader(params, origin, params.depth / Reader::kStepDepth);
      Step last = {};
      reader.template read<true>(0, last);
      multiply(reader, last, acc);
    }
    let_next_kernel_start();

    __shared__ float partial[Warps * kFolds][Cols][Rows + 4];  // the padding spreads a quad's columns over the banks
    LEAN_UNROLL for (int fold = 0; fold < kFolds; fold++)
      LEAN_UNROLL for (int r = 0; r < kThreadRows; r++)
        LEAN_UNROLL for (int c = 0; c < 2 * kThreadCols; c++)
          if (const unsigned col = c / 2 * 8 + lane_index() % 4 * 2 + c % 2; col / Cols == fold)
            partial[warp * kFolds + fold][col % Cols][Reader::row_of_thread(r)] = acc[fold][r / 2][c / 2][r % 2 * 2 + c % 2];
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
    LEAN_UNROLL for (int p = 0; p < Reader::kLaneDepth / 2; p += 2)
      LEAN_UNROLL for (int r = 0; r < kThreadRows; r += 2) {
        uint32_t w[4];
        LEAN_UNROLL for (int i = 0; i < 4; i++) w[i] = reader.weights(step, r + i % 2, p + i / 2);
        LEAN_UNROLL for (int c = 0; c < kThreadCols; c++) {
          float* d = acc[p / 4 % kFolds][r / 2][c];
          Mma::fma(d[0], d[1], d[2], d[3], w[0], w[1], w[2], w[3], Reader::activations(step, c, p),
                   Reader::activations(step, c, p + 1), d[0], d[1], d[2], d[3]);
        }
      }
  }

  static LEAN_INLINE Coord output_of_thread(int i) {
    const unsigned index = threadIdx.x + i * kThreads;
    return {int(index % Rows), int(index / Rows)};
  }

  template <size_t... I>
  static LEAN_INLINE Extras read_extras(const LeanDecodeParams& params, Coord origin, Coord at, cute::index_sequence<I...>) {
    const int row = min(origin.row + at.row, params.rows - 1), col = min(origin.col + at.col, params.cols - 1);
    const float scale = Format::sum_factor(Format::read_sides(params.sides, row));
    return {scale, {float(element_of<Inputs>(params.inputs[I], row, col))...}};
  }

  template <size_t... I>
  static LEAN_INLINE void write(const LeanMatrix& out, Coord at, float sum, const Extras& extras, cute::index_sequence<I...>) {
    const float value = Expression::evaluate(sum * extras.scale, extras.inputs[I]...);
    static_cast<uint16_t*>(out.data)[at.row * out.row_stride + at.col * out.col_stride] = round_pair<Element>(value, 0.f);
  }
};

}  // namespace lean
