// A problem's tensors on the GPU, each between guard bands.
#pragma once

#include "abi.h"
#include "gpu.h"
#include "problem.h"

namespace repro {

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

class Resident {
 public:
  const Problem& problem;
  const Gpu& gpu;
  const Outputs blanks;
  CutlassPluginArgs args{};  // with no workspace

  Resident(const Problem& problem, const Gpu& gpu, bool uses_pdl) : problem(problem), gpu(gpu), blanks(problem.blank_outputs()) {
    if (problem.operands.size() > CUTLASS_PLUGIN_MAX_OPERANDS) problem.manifest["operands"].refuse("is too long");
    args.m = problem.m, args.n = problem.n, args.k = problem.k;
    args.stream = gpu.stream, args.device = gpu.ordinal, args.flags = uses_pdl ? CUTLASS_PLUGIN_PDL : 0;
    args.batches = problem.batches, args.out = upload(blanks[0], outputs_), args.out_batch_stride = blanks[0].batch_stride;
    for (size_t i = 0; i < problem.operands.size(); i++) {
      const bool is_stored = problem.operands[i].is("store");
      const Tensor& operand = is_stored ? blanks[outputs_.size()] : problem.operands[i];
      args.operands[i] = upload(operand, is_stored ? outputs_ : inputs_), args.batch_strides[i] = operand.batch_stride;
    }
  }

  void poison_outputs() const {
    for (const auto& [blank, image] : outputs_) CUDA(cuMemcpyHtoD, image, blank->image.data(), blank->image.size());
  }

  // Into a copy of `blanks`.
  void read_outputs(Outputs& found) const {
    for (size_t i = 0; i < found.size(); i++) CUDA(cuMemcpyDtoH, found[i].image.data(), outputs_[i].image, found[i].image.size());
  }

  // In the operands and around them.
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

}  // namespace repro
