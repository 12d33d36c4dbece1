// Joins a mainloop, an epilogue and a tile scheduler into the Launcher that entry.cuh asks for.
//
// CUTLASS_PLUGIN_PDL is ignored, because CUTLASS reads an epilogue's scalars ahead of its dependency wait.
#pragma once

#include <numeric>

#include "stock/sm90/epilogue.cuh"
#include "stock/sm90/mainloop.cuh"

// This one needs the collectives to have been declared.
#include <cutlass/gemm/kernel/gemm_universal.hpp>

namespace stock::sm90 {

template <class Mainloop, class Epilogue, class Scheduler>
class Launcher {
  using Output = typename Epilogue::Output;
  using Gemm = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, typename Mainloop::Collective,
                                                    typename Epilogue::Collective, Scheduler>;

  static constexpr int kTileM = cute::size<0>(typename Output::Tile{}), kTileN = cute::size<1>(typename Output::Tile{});
  static constexpr int kClusterM = cute::size<0>(typename Output::Cluster{}), kClusterN = cute::size<1>(typename Output::Cluster{});
  static constexpr bool kIsStreamK = cute::is_same_v<Scheduler, cutlass::gemm::StreamKScheduler>;
  static constexpr int kWidestSwizzle = 8;

 public:
  using Params = typename Gemm::Params;
  static constexpr int kThreads = Gemm::MaxThreadsPerBlock, kSharedBytes = Gemm::SharedStorageSize;
  static_assert(kSharedBytes <= cutlass::gemm::collective::detail::sm90_smem_capacity_bytes);

  static CUTLASS_DEVICE void run(const Params& params) {
    extern __shared__ __align__(1024) char shared[];
    Gemm()(params, shared);
  }

  // In place of `can_implement`, which gives no reason, and looks at extents where TMA cares about strides.
  static CutlassPluginStatus check(const CutlassPluginArgs& args) {
    TRY(Mainloop::check(args));
    TRY(Epilogue::check(args));
    if (kIsStreamK && uintptr_t(args.workspace) % cutlass::MinWorkspaceAlignment)
      return fail(CUTLASS_PLUGIN_UNSUPPORTED, "the workspace does not start on a %d-byte boundary", cutlass::MinWorkspaceAlignment);
    return CUTLASS_PLUGIN_OK;
  }

  static size_t workspace_bytes(const CutlassPluginArgs& args, const Device& device) {
    return Gemm::get_workspace_size(arguments(args, device));
  }

  static CutlassPluginStatus prepare(const CutlassPluginArgs& args, const Device& device, Params* params, Launch* launch) {
    // The driver encodes tensor maps only in a current context, which a new thread lacks. A green one must stay current.
    if (!context_of(nullptr)) TRY_CUDA(cudaSetDevice, device.index);
    const typename Gemm::Arguments all = arguments(args, device);
    if (Gemm::initialize_workspace(all, args.workspace, cudaStream_t(args.stream)) != cutlass::Status::kSuccess)
      return fail(CUTLASS_PLUGIN_DRIVER_ERROR, "the workspace could not be cleared");
    *params = Gemm::to_underlying_arguments(all, args.workspace);
    launch->grid = Gemm::get_grid_shape(*params);
    if (kClusterM * kClusterN > 1) {
      cudaLaunchAttribute& cluster = launch->attributes[launch->attribute_count++];
      cluster.id = cudaLaunchAttributeClusterDimension;
      cluster.val.clusterDim = {kClusterM, kClusterN, 1};
    }
    return CUTLASS_PLUGIN_OK;
  }

 private:
  static typename Gemm::Arguments arguments(const CutlassPluginArgs& args, const Device& device) {
    const int rows = Output::kSwapped ? args.n : args.m, cols = Output::kSwapped ? args.m : args.n;
    typename Gemm::Arguments all{cutlass::gemm::GemmUniversalMode::kGemm, {rows, cols, int(args.k), 1},
                                 Mainloop::arguments(args), Epilogue::arguments(args), {device.index, device.sms}};
    if constexpr (kIsStreamK) {
      all.scheduler.reduction_mode = cutlass::gemm::kernel::detail::ReductionMode::Deterministic;
    } else {
      // A swizzle keeps a wave's operands in L2, but one that does not divide the grid pads it with idle tiles.
      const int down = cute::ceil_div(rows, kTileM * kClusterM), across = cute::ceil_div(cols, kTileN * kClusterN);
      all.scheduler.max_swizzle_size = std::gcd(std::gcd(down, across), kWidestSwizzle);
    }
    return all;
  }
};

}  // namespace stock::sm90
