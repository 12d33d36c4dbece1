// CUTLASS 2.x's 2:4 GEMM. The weight must be its left operand, so it computes the transpose.
#pragma once

#include <cute/tensor.hpp>  // which the next header needs and does not include
#include <cutlass/gemm/kernel/default_gemm_sparse_with_visitor.h>

#include "stock/entry.cuh"
#include "stock/sm80/output.cuh"

namespace stock {

template <class Element, class Tile, class Warp, int kStages, class Output>
struct SparseGemm {
  static constexpr int kVector = 8, kChannelUnit = 32, kMetadataDepth = 32, kMaxGridY = 65535;
  using Swizzle = cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<8>;
  using Kernel = typename cutlass::gemm::kernel::DefaultSparseGemmWithVisitor<
      Element, cutlass::layout::RowMajor, kVector, Element, cutlass::layout::ColumnMajor, kVector, EpilogueElement,
      cutlass::layout::RowMajor, float, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80, Tile, Warp,
      cutlass::gemm::GemmShape<16, 8, 32>, Output, Swizzle, kStages, cutlass::arch::OpMultiplyAdd>::GemmKernel;
  using Params = typename Kernel::Params;
  using Shared = typename Kernel::SharedStorage;
  static constexpr int kThreads = Kernel::kThreadCount, kSharedBytes = sizeof(Shared);
  static_assert(std::is_same_v<typename Output::ThreadMap, typename Kernel::Epilogue::OutputTileIterator::ThreadMap>);

  static __device__ void run(const Params& params, Shared& shared) { Kernel()(params, shared); }

  static CutlassPluginStatus check(const CutlassPluginArgs& args) {
    // A partial tile along K would be filled with zeros, which are illegal as metadata.
    if (args.n % kChannelUnit || args.k % Tile::kK)
      return fail(CUTLASS_PLUGIN_UNSUPPORTED, "N must be a multiple of %d, and K of %d", kChannelUnit, Tile::kK);
    if (Swizzle::get_grid_shape(tiles(args)).y > kMaxGridY) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "M has too many tiles");
    TRY(activations(args).check("a", sizeof(Element), 16));
    TRY(values(args).check("b", sizeof(Element), 16));
    return metadata(args).check("the metadata", 1, 16);
  }

  static size_t workspace_bytes(const CutlassPluginArgs&, const Device&) { return 0; }

  static CutlassPluginStatus prepare(const CutlassPluginArgs& args, const Device&, Params* params, Launch* launch) {
    const Pitched a = activations(args), b = values(args), e = metadata(args);
    *params = Params(size(args), tiles(args), {static_cast<Element*>(b.data), b.pitch}, {static_cast<Element*>(a.data), a.pitch},
                     {static_cast<uint16_t*>(e.data), e.pitch / 2}, Output::arguments(args, /*first input*/ 3));
    launch->grid = Swizzle::get_grid_shape(tiles(args));
    return CUTLASS_PLUGIN_OK;
  }

 private:
  using Coord = cutlass::gemm::GemmCoord;

  static Coord size(const CutlassPluginArgs& args) { return {int(args.n), int(args.m), int(args.k)}; }
  static Coord tiles(const CutlassPluginArgs& args) { return Swizzle::get_tiled_shape(size(args), Tile::toCoord(), 1); }

  static Pitched activations(const CutlassPluginArgs& args) { return {args.operands[0], args.m, args.k, true}; }
  static Pitched values(const CutlassPluginArgs& args) { return {args.operands[1], args.k / 2, args.n, false}; }
  static Pitched metadata(const CutlassPluginArgs& args) { return {args.operands[2], args.k / kMetadataDepth, args.n * 4, true}; }
};

}  // namespace stock
