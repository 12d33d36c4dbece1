// A kernel's library, and a problem's tensors on the GPU, each between guard bands.
#pragma once

#include "abi.h"
#include "check.h"
#include "gpu.h"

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
  const Problem& problem;
  const KernelLibrary& kernel;
  const Gpu& gpu;
  CutlassPluginArgs args;

  Launch(const Problem& problem, const KernelLibrary& kernel, const Gpu& gpu, bool uses_pdl)
      : problem(problem), kernel(kernel), gpu(gpu), args{} {
    if (problem.operands.size() > CUTLASS_PLUGIN_MAX_OPERANDS) problem.manifest["operands"].refuse("is too long");
    args.m = problem.m, args.n = problem.n, args.k = problem.k;
    args.stream = gpu.stream, args.device = gpu.ordinal, args.flags = uses_pdl ? CUTLASS_PLUGIN_PDL : 0;
    const Outputs blanks = problem.blank_outputs();
    args.batches = problem.batches, args.out = upload(blanks[0]), args.out_batch_stride = blanks[0].batch_stride;
    outputs_.push_back(address(args.out.data));
    for (size_t i = 0; i < problem.operands.size(); i++) {
      const bool is_stored = problem.operands[i].is("store");
      const Tensor& operand = is_stored ? blanks[outputs_.size()] : problem.operands[i];
      args.operands[i] = upload(operand), args.batch_strides[i] = operand.batch_stride;
      if (is_stored) outputs_.push_back(address(args.operands[i].data));
    }

    args.workspace_bytes = kernel.workspace_size(args);
    uint8_t* workspace = allocate(args.workspace_bytes + 2 * kGuardBytes);
    CUDA(cuMemsetD8, address(workspace), kPoison, args.workspace_bytes + 2 * kGuardBytes);
    args.workspace = workspace + kGuardBytes;
    kernel.load(gpu.ordinal);
  }

  void run() const {
    kernel.launch(args);
    gpu.finish();
  }

  void poison_outputs() const {
    auto first = outputs_.begin();
    for (const Tensor& blank : problem.blank_outputs()) CUDA(cuMemcpyHtoD, *first++ - blank.start, blank.image.data(), blank.image.size());
  }

  Outputs outputs() const {
    Outputs found = problem.blank_outputs();
    auto first = outputs_.begin();
    for (Tensor& out : found) CUDA(cuMemcpyDtoH, out.image.data(), *first++ - out.start, out.image.size());
    return found;
  }

  // In the operands, around them, and around the workspace.
  int64_t count_damaged_bytes() const {
    const std::vector<uint8_t> guard(kGuardBytes, kPoison);
    int64_t count = count_changes(address(args.workspace) - kGuardBytes, guard) +
                    count_changes(address(args.workspace) + args.workspace_bytes, guard);
    for (size_t i = 0; i < problem.operands.size(); i++)
      if (!problem.operands[i].is("store"))
        count += count_changes(address(args.operands[i].data) - problem.operands[i].start, problem.operands[i].image);
    return count;
  }

 private:
  static CutlassPluginMatrix upload(const Tensor& tensor) {
    uint8_t* image = allocate(tensor.image.size());
    CUDA(cuMemcpyHtoD, address(image), tensor.image.data(), tensor.image.size());
    return {image + tensor.start, tensor.row_stride, tensor.col_stride};
  }

  static int64_t count_changes(CUdeviceptr now, const std::vector<uint8_t>& before) {
    std::vector<uint8_t> piece(std::min<size_t>(before.size(), 16 << 20));
    int64_t count = 0;
    for (size_t start = 0; start < before.size(); start += piece.size()) {
      const size_t bytes = std::min(piece.size(), before.size() - start);
      CUDA(cuMemcpyDtoH, piece.data(), now + start, bytes);
      if (memcmp(piece.data(), &before[start], bytes))
        for (size_t i = 0; i < bytes; i++) count += piece[i] != before[start + i];
    }
    return count;
  }

  std::vector<CUdeviceptr> outputs_;  // where the first element of each is
};

}  // namespace repro
