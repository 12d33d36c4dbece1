// CUTLASS computes D[rows, cols] = A B. That is `out`, or with swapped operands its transpose.
#pragma once

#include <cute/tensor.hpp>
#include <cutlass/layout/matrix.h>

#include "stock/entry.cuh"

namespace stock::sm90 {

constexpr int kTmaAlignmentBytes = 16;

template <class Element>
constexpr int kTmaAlignment = kTmaAlignmentBytes / sizeof(Element);

template <class Element>
CutlassPluginStatus check_for_tma(const char* name, const Pitched& view) {
  return view.check(name, sizeof(Element), kTmaAlignmentBytes);
}

// Fills in whichever of the first two modes is not contiguous. There is one batch, whose stride stays zero.
template <class Stride>
Stride stride_of(const Pitched& view) {
  constexpr int kStridedMode = cute::is_static_v<cute::tuple_element_t<0, Stride>> ? 1 : 0;
  Stride stride{};
  cute::get<kStridedMode>(stride) = view.pitch;
  return stride;
}

template <bool kSwapped>
using OutputLayout = cute::conditional_t<kSwapped, cutlass::layout::ColumnMajor, cutlass::layout::RowMajor>;

// Of `out`, or of an input that has its shape.
inline Pitched rows_of(CutlassPluginMatrix matrix, const CutlassPluginArgs& args) { return Pitched(matrix, args.m, args.n, true); }

}  // namespace stock::sm90
