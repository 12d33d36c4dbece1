// The visitor that CUTLASS's epilogue hands its accumulators to, eight adjacent columns at a time.
// The ready-made visitors want aligned inputs and a row-major output, which a sparse GEMM's is not.
#pragma once

#include <cutlass/gemm_coord.h>
#include <cutlass/numeric_conversion.h>
#include <cutlass/epilogue/threadblock/default_thread_map_tensor_op.h>

#include "abi.h"
#include "pointwise.cuh"

namespace stock {

constexpr int kRun = 8;
// Only its width matters, but CUTLASS has a conflict-free epilogue for this type alone.
using EpilogueElement = cutlass::half_t;

template <class Element>
using Run = cutlass::AlignedArray<Element, kRun, 16>;

// Adjacent elements of one row, which may cross the matrix's edge.
template <class Element>
struct RunAt {
  Element* first;
  int64_t step;
  int count;

  __device__ RunAt(CutlassPluginMatrix matrix, int row, int col, int cols)
      : first(static_cast<Element*>(matrix.data) + row * matrix.row_stride + col * matrix.col_stride),
        step(matrix.col_stride), count(cols - col) {}

  __device__ bool is_one_access() const { return step == 1 && count >= kRun && uintptr_t(first) % 16 == 0; }

  __device__ Run<Element> load() const {
    if (is_one_access()) return *reinterpret_cast<const Run<Element>*>(first);
    Run<Element> run;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kRun; i++) run[i] = i < count ? first[i * step] : Element(0);
    return run;
  }

  __device__ void store(const Run<Element>& run) const {
    if (is_one_access()) return void(*reinterpret_cast<Run<Element>*>(first) = run);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kRun; i++)
      if (i < count) first[i * step] = run[i];
  }
};

// Rows and columns are CUTLASS's, here and below: with a sparse weight, those of the transpose.
template <int kIndex_, class Element_, bool kByRow_, bool kByCol_>
struct Input {
  using Element = Element_;
  static constexpr int kIndex = kIndex_;
  static constexpr bool kByRow = kByRow_, kByCol = kByCol_;
};

template <class Tile, class Warp, class Element, bool kIsTransposed, class Expression, class... Inputs>
struct Output {
  using ThreadMap = typename cutlass::epilogue::threadblock::DefaultThreadMapTensorOp<Tile, Warp, 1, EpilogueElement, kRun>::Type;
  static_assert(ThreadMap::Iterations::kGroup == 1 && ThreadMap::Iterations::kCluster == 1);
  static constexpr int kRunsAcross = ThreadMap::Iterations::kColumn, kRunsDown = Tile::kM / kRun;

  struct Arguments {
    CutlassPluginMatrix out, inputs[sizeof...(Inputs) + 1];
    int m, n;
  };
  using Params = Arguments;

  // The transpose gathers here, so that it too is stored in whole sectors.
  struct SharedStorage {
    Run<Element> tile[kIsTransposed ? Tile::kN : 1][kIsTransposed ? kRunsDown : 1];
  };

  static Arguments arguments(const CutlassPluginArgs& args, int first_input) {
    Arguments made = {args.out, {}, int(args.m), int(args.n)};
    for (int i = 0; i < int(sizeof...(Inputs)); i++) {
      made.inputs[i] = args.operands[first_input + i];
      if (kIsTransposed) std::swap(made.inputs[i].row_stride, made.inputs[i].col_stride);
    }
    return made;
  }

  static __host__ __device__ Params to_underlying_arguments(cutlass::gemm::GemmCoord, const Arguments& arguments, void*) { return arguments; }

  // Holds an input's values for one run. Those that are the same in every row are read once.
  template <class In>
  struct Reader {
    Run<typename In::Element> runs[kRunsAcross];

    __device__ void read(const Params& params, int across, int row, int col, int cols) {
      const RunAt<typename In::Element> at(params.inputs[In::kIndex], In::kByRow ? row : 0, In::kByCol ? col : 0, cols);
      if constexpr (In::kByCol) runs[across] = at.load();
      else runs[across][0] = *at.first;
    }

    __device__ float value(int across, int i) const { return float(runs[across][In::kByCol ? i : 0]); }
  };

  struct Callbacks : Reader<Inputs>... {
    const Params& params;
    SharedStorage& shared;
    cutlass::MatrixCoord corner, origin;  // of the tile, and of this thread within it

    __device__ int rows() const { return kIsTransposed ? params.n : params.m; }
    __device__ int cols() const { return kIsTransposed ? params.m : params.n; }
    __device__ int col_in_tile(int across) const { return origin.column() + across * ThreadMap::Delta::kColumn; }

    __device__ void begin_epilogue() {
      CUTLASS_PRAGMA_UNROLL
      for (int across = 0; across < kRunsAcross; across++) read</*kByRow=*/false>(across, 0);
    }

    __device__ void visit(int step, int down, int across, int, const cutlass::Array<float, kRun>& acc) {
      const int row_in_tile = origin.row() + step * ThreadMap::Shape::kRow + down * ThreadMap::Delta::kRow;
      const int row = corner.row() + row_in_tile, col = corner.column() + col_in_tile(across);
      if (row >= rows() || col >= cols()) return;
      read</*kByRow=*/true>(across, row);
      cutlass::Array<float, kRun> values;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kRun; i++) values[i] = Expression::evaluate(acc[i], Reader<Inputs>::value(across, i)...);
      Run<Element> run;
      static_cast<cutlass::Array<Element, kRun>&>(run) = cutlass::NumericArrayConverter<Element, float, kRun>()(values);

      if constexpr (kIsTransposed) {
        // Through `data`, because an Array's own subscript rewrites a whole word, half of which is another thread's.
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kRun; i++) staged(col_in_tile(across) + i, row_in_tile / kRun).data()[row_in_tile % kRun] = run[i];
      } else {
        RunAt<Element>(params.out, row, col, params.n).store(run);
      }
    }

    __device__ void end_epilogue() {
      if constexpr (kIsTransposed) {
        __syncthreads();
        for (int index = threadIdx.x; index < Tile::kN * kRunsDown; index += ThreadMap::kThreads) {
          const int out_row = index / kRunsDown, run = index % kRunsDown;
          const int m = corner.column() + out_row, n = corner.row() + run * kRun;
          if (m < params.m && n < params.n) RunAt<Element>(params.out, m, n, params.n).store(staged(out_row, run));
        }
      }
    }

    __device__ void begin_step(int) {}
    __device__ void begin_row(int) {}
    __device__ void end_row(int) {}
    __device__ void end_step(int) {}

    template <bool kByRow>
    __device__ void read(int across, int row) {
      const int col = corner.column() + col_in_tile(across);
      ((Inputs::kByRow == kByRow ? Reader<Inputs>::read(params, across, row, col, cols()) : void()), ...);
    }

    // Neighbouring threads write rows that are kRun apart, so the swizzle follows that index.
    __device__ Run<Element>& staged(int out_row, int run) const { return shared.tile[out_row][run ^ out_row / kRun % 8]; }
  };

  __device__ Output(const Params& params, SharedStorage& shared) : params_(params), shared_(shared) {}

  template <class Shape>
  __device__ Callbacks get_callbacks(cutlass::gemm::GemmCoord tile, int thread, Shape) const {
    return {Reader<Inputs>()..., params_, shared_, {tile.m() * Tile::kM, tile.n() * Tile::kN}, ThreadMap::initial_offset(thread)};
  }

 private:
  const Params& params_;
  SharedStorage& shared_;
};

}  // namespace stock
