// Copies a problem to the GPU, loads a kernel's library, and launches the kernel on it.
#pragma once

#include "abi.h"
#include "gpu.h"
#include "problem.h"

namespace repro {

// Transfers pass through page-locked memory, a piece at a time, and all cores work on each piece. The driver's own copy
// of pageable memory uses one core, and would be most of a kernel's validation.
constexpr size_t kStagingBytes = 32 << 20;

inline uint8_t* staging() {
  static void* memory = nullptr;
  if (!memory) CUDA(cuMemAllocHost, &memory, kStagingBytes);
  return static_cast<uint8_t*>(memory);
}

inline void copy_to_gpu(CUdeviceptr to, const std::vector<uint8_t>& from) {
  uint8_t* piece = staging();
  for (size_t start = 0; start < from.size(); start += kStagingBytes) {
    const size_t bytes = std::min(kStagingBytes, from.size() - start);
    parallel_runs(bytes, [&](size_t first, size_t count) { memcpy(piece + first, &from[start + first], count); });
    CUDA(cuMemcpyHtoD, to + start, piece, bytes);  // which returns only once page-locked memory has been read
  }
}

// Calls `take`, from many threads, with each run of the GPU's bytes: its offset, its values and its size.
inline void read_from_gpu(CUdeviceptr from, size_t size, const std::function<void(size_t, const uint8_t*, size_t)>& take) {
  uint8_t* piece = staging();
  for (size_t start = 0; start < size; start += kStagingBytes) {
    const size_t bytes = std::min(kStagingBytes, size - start);
    CUDA(cuMemcpyDtoH, piece, from + start, bytes);
    parallel_runs(bytes, [&](size_t first, size_t count) { take(start + first, piece + first, count); });
  }
}

// How many bytes on the GPU differ from their copy on the host.
inline int64_t count_changes(CUdeviceptr now, const std::vector<uint8_t>& before) {
  std::atomic<int64_t> total{0};
  read_from_gpu(now, before.size(), [&](size_t offset, const uint8_t* found, size_t bytes) {
    if (!memcmp(found, &before[offset], bytes)) return;
    int64_t count = 0;
    for (size_t i = 0; i < bytes; i++) count += found[i] != before[offset + i];
    total += count;
  });
  return total;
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
      const bool is_stored = problem.operands[i].is_written();
      const Tensor& operand = is_stored ? blanks[outputs_.size()] : problem.operands[i];
      args.operands[i] = upload(operand, is_stored ? outputs_ : inputs_);
      if (problem.has_batch_axis()) args.batch_strides[i] = operand.batch_stride;
      else args.rows[i] = operand.rows;
    }
  }

  void poison_outputs() const {
    for (const auto& [blank, image] : outputs_) copy_to_gpu(image, blank->image);
  }

  // `found` must be a copy of `blanks`.
  void read_outputs(Outputs& found) const {
    for (size_t i = 0; i < found.size(); i++) {
      std::vector<uint8_t>& image = found[i].image;
      read_from_gpu(outputs_[i].image, image.size(), [&](size_t offset, const uint8_t* values, size_t bytes) { memcpy(&image[offset], values, bytes); });
    }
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
    copy_to_gpu(address(image), tensor.image);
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
