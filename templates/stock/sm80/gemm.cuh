// CUTLASS 2.x's stream-K GEMM, for a dense or an int8 weight. It falls back to whole tiles where they fill the
// waves, and sums partial tiles in a fixed order.
#pragma once

#include <cute/tensor.hpp>  // which the next header needs and does not include
#include <cutlass/gemm/kernel/default_gemm_universal_with_visitor.h>
#include <cutlass/gemm/threadblock/threadblock_swizzle_streamk.h>

#include "stock/entry.cuh"
#include "stock/sm80/output.cuh"

namespace stock {

template <class Element_, class Layout_, int kVector_>
struct Operand {
  using Element = Element_;
  using Layout = Layout_;
  static constexpr int kVector = kVector_;

  static Pitched view(CutlassPluginMatrix matrix, int64_t rows, int64_t cols) {
    return {matrix, rows, cols, std::is_same_v<Layout, cutlass::layout::RowMajor>};
  }

  static CutlassPluginStatus check(const char* name, Pitched view) {
    TRY(view.check(name, sizeof(Element), sizeof(Element) * kVector));
    if (view.width % kVector == 0) return CUTLASS_PLUGIN_OK;
    return fail(CUTLASS_PLUGIN_UNSUPPORTED, "the rows or columns of %s are not a multiple of %d elements long", name, kVector);
  }
};

template <class A, class B, class Tile, class Warp, int kStages, class Output>
struct Gemm {
  static constexpr auto kAsIs = cutlass::ComplexTransform::kNone;
  using Multiply = std::conditional_t<std::is_same_v<typename A::Element, typename B::Element>,
                                      cutlass::arch::OpMultiplyAdd, cutlass::arch::OpMultiplyAddMixedInputUpcast>;
  using Kernel = typename cutlass::gemm::kernel::DefaultGemmWithVisitor<
      typename A::Element, typename A::Layout, kAsIs, A::kVector, typename B::Element, typename B::Layout, kAsIs, B::kVector,
      EpilogueElement, cutlass::layout::RowMajor, kRun, float, float, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80,
      Tile, Warp, cutlass::gemm::GemmShape<16, 8, 16>, Output, cutlass::gemm::threadblock::ThreadblockSwizzleStreamK,
      kStages, Multiply>::GemmKernel;
  using Params = typename Kernel::Params;
  using Shared = typename Kernel::SharedStorage;
  static constexpr int kThreads = Kernel::kThreadCount, kSharedBytes = sizeof(Shared);
  static_assert(std::is_same_v<typename Output::ThreadMap, typename Kernel::Epilogue::OutputTileIterator::ThreadMap>);

  static __device__ void run(const Params& params, Shared& shared) { Kernel::invoke(params, shared); }

  static CutlassPluginStatus check(const CutlassPluginArgs& args) {
    TRY(A::check("a", a(args)));
    return B::check("b", b(args));
  }

  static size_t workspace_bytes(const CutlassPluginArgs& args, const Device& device) {
    return make_params(args, device).get_workspace_size();
  }

  static CutlassPluginStatus prepare(const CutlassPluginArgs& args, const Device& device, Params* params, Launch* launch) {
    *params = make_params(args, device);
    launch->grid = params->get_grid_dims();
    if (params->init_workspace(args.workspace, cudaStream_t(args.stream)) == cutlass::Status::kSuccess) return CUTLASS_PLUGIN_OK;
    TRY_CUDA(cudaGetLastError);
    return fail(CUTLASS_PLUGIN_NEEDS_WORKSPACE, "the workspace is null");
  }

 private:
  static Pitched a(const CutlassPluginArgs& args) { return A::view(args.operands[0], args.m, args.k); }
  static Pitched b(const CutlassPluginArgs& args) { return B::view(args.operands[1], args.k, args.n); }

  static Params make_params(const CutlassPluginArgs& args, const Device& device) {
    typename Kernel::Arguments arguments;
    arguments.problem_size = {int(args.m), int(args.n), int(args.k)};
    arguments.ptr_A = a(args).data, arguments.lda = a(args).pitch;
    arguments.ptr_B = b(args).data, arguments.ldb = b(args).pitch;
    arguments.epilogue = Output::arguments(args, /*first input*/ 2);
    return Params(arguments, device.sms, device.ctas_per_sm);
  }
};

}  // namespace stock
