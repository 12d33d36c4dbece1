// Copies a problem to the GPU, loads a kernel's library, and launches the kernel on it.
#pragma once

#include "abi.h"
#include "gpu.h"
#include "problem.h"

namespace repro {

// How many bytes on the GPU differ from their copy on the host.
inline int64_t count_changes(CUdeviceptr now, const std::vector<uint8_t>& before) {
  static std::vector<uint8_t> piece(4 << 20);
  int64_t count = 0;
  for (size_t start = 0; start < before.size(); start += piece.size()) {
    const size_t bytes = std::min(piece.size(), before.size() - start);
    CUDA(cuMemcpyDtoH, piece.data(), now + start, bytes);
    if (memcmp(piece.data(), &before[start], bytes))
      for (size_t i = 0; i < bytes; i++) count += piece[i] != before[start + i];
  }
  return count;
}

// A problem's tensors on the GPU, each between guard bands.
class DeviceTensors {
 public:
  const Problem& problem;
  const Gpu& gpu;
  const Outputs blanks;
  CutlassPluginArgs args{};  // with no workspace

  DeviceTensors(const Problem& problem, const Gpu& gpu, bool uses_pdl) : problem(problem), gpu(gpu), blanks(problem.blank_outputs()) {
    if (problem.operands.size() > CUTLASS_PLUGIN_MAX_OPERANDS) problem.manifest["operands"].refuse("is too long");
    args.m = problem.m, args.n = problem.n, args.k = problem.k;
    args.stream = gpu.stream, args.device = gpu.ordinal, args.flags = uses_pdl ? CUTLASS_PLUGIN_PDL : 0;
    args.batches = problem.batches, args.out = upload(blanks[0], outputs_), args.out_batch_stride = blanks[0].batch_stride;
    if (problem.is_grouped()) args.a_rows = problem.a().rows;
    for (size_t i = 0; i < problem.operands.size(); i++) {
      const bool is_stored = problem.operands[i].is("store");
      const Tensor& operand = is_stored ? blanks[outputs_.size()] : problem.operands[i];
      args.operands[i] = upload(operand, is_stored ? outputs_ : inputs_), args.batch_strides[i] = operand.batch_stride;
    }
  }

  void poison_outputs() const {
    for (const auto& [blank, image] : outputs_) CUDA(cuMemcpyHtoD, image, blank->image.data(), blank->image.size());
  }

  // `found` must be a copy of `blanks`.
  void read_outputs(Outputs& found) const {
    for (size_t i = 0; i < found.size(); i++) CUDA(cuMemcpyDtoH, found[i].image.data(), outputs_[i].image, found[i].image.size());
  }

  // The bytes that changed in the operands and their guard bands.
  int64_t count_damaged_bytes() const {
    int64_t count = 0;
    for (const auto& [operand, image] : inputs_) count += count_changes(image, operand->image);
    return count;
  }

  void release() const {
    for (const auto* copies : {&inputs_, &outputs_})
      for (const Copy& copy : *copies) CUDA(cuMemFree, copy.image);
  }

 private:
  struct Copy {
    const Tensor* tensor;
    CUdeviceptr image;
  };

  static CutlassPluginMatrix upload(const Tensor& tensor, std::vector<Copy>& copies) {
    uint8_t* image = allocate(tensor.image.size());
    copies.push_back({&tensor, address(image)});
    CUDA(cuMemcpyHtoD, address(image), tensor.image.data(), tensor.image.size());
    return {image + tensor.start, tensor.row_stride, tensor.col_stride};
  }

  std::vector<Copy> inputs_, outputs_;
};

// A kernel's shared library, with the C interface of abi.h.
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

// One kernel on one problem, with its workspace.
class Launch {
 public:
  const DeviceTensors& tensors;
  const KernelLibrary& kernel;
  CutlassPluginArgs args;

  Launch(const DeviceTensors& tensors, const KernelLibrary& kernel) : tensors(tensors), kernel(kernel), args(tensors.args) {
    kernel.load(args.device);
    args.workspace_bytes = kernel.workspace_size(args);
    uint8_t* workspace = allocate(args.workspace_bytes + 2 * kGuardBytes);
    CUDA(cuMemsetD8, address(workspace), kPoison, args.workspace_bytes + 2 * kGuardBytes);
    args.workspace = workspace + kGuardBytes;
  }

  void run() const {
    kernel.launch(args);
    tensors.gpu.finish();
  }

  // The bytes that changed in the operands, in their guard bands, and in those of the workspace.
  int64_t count_damaged_bytes() const {
    const std::vector<uint8_t> guard(kGuardBytes, kPoison);
    return tensors.count_damaged_bytes() + count_changes(address(args.workspace) - kGuardBytes, guard) +
           count_changes(address(args.workspace) + args.workspace_bytes, guard);
  }

  void release() const { CUDA(cuMemFree, address(args.workspace) - kGuardBytes); }
};

}  // namespace repro
