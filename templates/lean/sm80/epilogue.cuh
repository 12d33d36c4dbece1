// The epilogue of the cp.async kernel. Accumulators pass through shared memory in fp32, which adds up the splits of K in a
// fixed order, and leaves each thread with a run of rows: 16 adjacent bytes of the output.
#pragma once

#include "lean/sm80/tile.cuh"
#include "pointwise.cuh"

namespace lean {

constexpr int kRunRows = 8;

// Readers of an epilogue's inputs, for the run that starts at `row`. Elements are read singly, so they need no alignment.
template <class Element, int Slot>
struct PerElement {
  const LeanAsyncParams& params;
  int row, batch;

  LEAN_INLINE PerElement(const LeanAsyncParams& params, int row, int batch) : params(params), row(row), batch(batch) {}
  LEAN_INLINE float at(int i, int col) const {
    const LeanMatrix& input = params.inputs[Slot];
    return float(element_of<Element>(input, min(row + i, params.rows - 1), row_of_input<Slot>(input, col), batch));
  }
};

template <class Element, int Slot>
struct PerColumn {
  const LeanAsyncParams& params;

  LEAN_INLINE PerColumn(const LeanAsyncParams& params, int, int) : params(params) {}
  LEAN_INLINE float at(int, int col) const { return float(element_of<Element>(params.inputs[Slot], 0, source_row(params.routing, col))); }
};

// With a stride of zero, a scalar.
template <class Element, int Slot>
struct PerRow {
  float held[kRunRows];

  LEAN_INLINE PerRow(const LeanAsyncParams& params, int row, int batch) {
    LEAN_UNROLL for (int i = 0; i < kRunRows; i++) held[i] = PerElement<Element, Slot>(params, row, batch).at(i, 0);
  }
  LEAN_INLINE float at(int i, int) const { return held[i]; }
};

template <class Tile, class Weight, class Expression, class... Inputs>
class Epilogue : Inputs... {
  using Element = typename Weight::Element;
  // All of a tile's accumulators would not fit, so each warp stages a subtile of its columns at a time.
  static constexpr int kSubtileCols = Tile::kWarpCols % 32 == 0 ? 32 : Tile::kWarpCols % 16 == 0 ? 16 : 8;
  static constexpr int kStagedCols = Tile::kWarpsAcross * kSubtileCols, kRuns = Tile::kOutRows / kRunRows;

 public:
  using Staging = float[Tile::kSplits][kStagedCols][Tile::kRows + 4];  // the padding spreads a quad's columns over the banks

  LEAN_INLINE Epilogue(const LeanAsyncParams& params, Coord origin)
      : Inputs(params, origin.row + row_of_run(), origin.batch)..., params_(params), row_(origin.row + row_of_run()), col_(origin.col), end_(origin.end) {
    LEAN_UNROLL for (int weight = 0; weight < kWeights; weight++)
      LEAN_UNROLL for (int i = 0; i < kRunRows; i++)
        factors_[weight][i] = Weight::accumulator_scale(params, weight, min(row_ + i, params.rows - 1), origin.batch);
  }

  LEAN_INLINE void finish(const typename Tile::Accumulators& acc, Staging& staging) const {
    LEAN_UNROLL for (int first = 0; first < Tile::kWarpCols; first += kSubtileCols) {
      if (first) __syncthreads();
      stage(acc, first, staging);
      __syncthreads();
      _Pragma("unroll 1") for (unsigned staged_col = threadIdx.x / kRuns; staged_col < kStagedCols; staged_col += Tile::kThreads / kRuns) {
        const int col = col_ + staged_col / kSubtileCols * Tile::kWarpCols + first + staged_col % kSubtileCols;
        if (col < (kHasGroups ? end_ : params_.cols) && row_ < params_.rows) finish_run(staging, staged_col, col);
      }
    }
  }

 private:
  static LEAN_INLINE int row_of_run() { return threadIdx.x % kRuns * kRunRows; }

  // Swaps the halves of four runs in every eight, so that threads that each read a half use all banks.
  static LEAN_INLINE unsigned place_of(unsigned row) { return row ^ (row / 8 & 4); }

  static LEAN_INLINE void stage(const typename Tile::Accumulators& acc, int first_col, Staging& staging) {
    const WarpOrigin warp = Tile::origin_of_warp();
    auto* staged_cols = staging[warp.k / Tile::kWarpDepth] + warp.col / Tile::kWarpCols * kSubtileCols + lane_index() % 4 * 2;
    LEAN_UNROLL for (int block = 0; block < Tile::kBlocks; block++)
      LEAN_UNROLL for (int col = 0; col < kSubtileCols; col += 8)
        LEAN_UNROLL for (int i = 0; i < 4; i++)
          staged_cols[col + i % 2][place_of(warp.row + 16 * block + i / 2 * 8 + lane_index() / 4)] = acc[block][(first_col + col) / 8][i];
  }

  LEAN_INLINE void finish_run(const Staging& staging, int staged_col, int col) const {
    uint32_t pairs[kRunRows / 2];
    LEAN_UNROLL for (int i = 0; i < kRunRows; i += 4) {
      const float4 first = total_of(staging, staged_col, row_of_run() + i);
      const float4 second = kWeights > 1 ? total_of(staging, staged_col, Tile::kOutRows + row_of_run() + i) : first;
      pairs[i / 2] = round_pair<Element>(evaluate(first.x, second.x, i, col), evaluate(first.y, second.y, i + 1, col));
      pairs[i / 2 + 1] = round_pair<Element>(evaluate(first.z, second.z, i + 2, col), evaluate(first.w, second.w, i + 3, col));
    }
    write(pairs, col);
  }

  static LEAN_INLINE float4 total_of(const Staging& staging, int staged_col, int row) {
    const auto part = [&](int split) { return *reinterpret_cast<const float4*>(&staging[split][staged_col][place_of(row)]); };
    float4 total = part(0);
    LEAN_UNROLL for (int split = 1; split < Tile::kSplits; split++) {
      const float4 more = part(split);
      total = {total.x + more.x, total.y + more.y, total.z + more.z, total.w + more.w};
    }
    return total;
  }

  LEAN_INLINE float evaluate(float first, float second, int i, int col) const {
    float result;
    Expression::evaluate(&result, first * factors_[0][i], second * factors_[kWeights - 1][i], Inputs::at(i, col)...);
    return result;
  }

  LEAN_INLINE void write(const uint32_t (&pairs)[kRunRows / 2], int col) const {
    const LeanMatrix& out = params_.out;
    uint16_t* to = static_cast<uint16_t*>(out.data) + row_ * out.row_stride + col * out.col_stride;
    if (params_.out_is_aligned && row_ + kRunRows <= params_.rows) {
      *reinterpret_cast<uint4*>(to) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    } else {
      LEAN_UNROLL for (int i = 0; i < kRunRows; i++)
        if (row_ + i < params_.rows) to[i * out.row_stride] = pairs[i / 2] >> i % 2 * 16;
    }
  }

  const LeanAsyncParams& params_;
  int row_, col_, end_;
  float factors_[kWeights][kRunRows];
};

}  // namespace lean
