// A kernel's library, and its call on a problem.
#pragma once

#include "resident.h"

namespace repro {

class KernelLibrary {
 public:
  explicit KernelLibrary(const std::string& path) : library_(open_library(path, Exit::bad_input)) {}

  void load(int device) const { check(load_(device)); }
  void launch(const CutlassPluginArgs& args) const { check(launch_(&args)); }
  size_t workspace_size(const CutlassPluginArgs& args) const { return workspace_size_(&args); }

 private:
  void check(CutlassPluginStatus status) const {
    if (status) throw Failure{status == CUTLASS_PLUGIN_DRIVER_ERROR ? Exit::cuda_error : Exit::bad_input, last_error_()};
  }

#define ENTRY_POINT(name)                     \
  decltype(&cutlass_plugin_##name) name##_ = \
      reinterpret_cast<decltype(name##_)>(find_symbol(library_, "cutlass_plugin_" #name, Exit::bad_input))

  void* library_;
  ENTRY_POINT(load);
  ENTRY_POINT(launch);
  ENTRY_POINT(workspace_size);
  ENTRY_POINT(last_error);
};

class Launch {
 public:
  const Resident& resident;
  const KernelLibrary& kernel;
  CutlassPluginArgs args;

  Launch(const Resident& resident, const KernelLibrary& kernel) : resident(resident), kernel(kernel), args(resident.args) {
    kernel.load(args.device);
    args.workspace_bytes = kernel.workspace_size(args);
    uint8_t* workspace = allocate(args.workspace_bytes + 2 * kGuardBytes);
    CUDA(cuMemsetD8, address(workspace), kPoison, args.workspace_bytes + 2 * kGuardBytes);
    args.workspace = workspace + kGuardBytes;
  }

  void run() const {
    kernel.launch(args);
    resident.gpu.finish();
  }

  // In the operands, around them, and around the workspace.
  int64_t count_damaged_bytes() const {
    const std::vector<uint8_t> guard(kGuardBytes, kPoison);
    return resident.count_damaged_bytes() + count_changes(address(args.workspace) - kGuardBytes, guard) +
           count_changes(address(args.workspace) + args.workspace_bytes, guard);
  }

  void release() const { CUDA(cuMemFree, address(args.workspace) - kGuardBytes); }
};

}  // namespace repro
