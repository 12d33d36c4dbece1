// The leaves of the visitor tree. Each names the CUTLASS node that reads one kind of epilogue input, says what that
// node cannot read, and makes its arguments. `Output` is the Output of epilogue.cuh.
#pragma once

#include <cutlass/epilogue/collective/collective_builder.hpp>

#include "stock/sm90/frame.cuh"

namespace stock::sm90 {

namespace fusion = cutlass::epilogue::fusion;

template <class Output, class Element>
struct ScalarInput {
  using Node = fusion::Sm90ScalarBroadcast<Element>;

  static CutlassPluginStatus check(CutlassPluginMatrix, const CutlassPluginArgs&) { return CUTLASS_PLUGIN_OK; }

  static typename Node::Arguments arguments(CutlassPluginMatrix matrix, const CutlassPluginArgs&) {
    return {{}, {static_cast<const Element*>(matrix.data)}};
  }
};

// Read one element at a time, so it may start anywhere.
template <class Output, class Element, bool kRunsAlongN>
struct VectorInput {
  using Tile = typename Output::Tile;
  using Node = cute::conditional_t<
      kRunsAlongN != Output::kSwapped,
      fusion::Sm90RowBroadcast<0, Tile, Element, float, cute::Stride<cute::_0, cute::_1, cute::_0>, 1, /*nullable*/ false>,
      fusion::Sm90ColBroadcast<0, Tile, Element, float, cute::Stride<cute::_1, cute::_0, cute::_0>, 1, /*nullable*/ false>>;

  static CutlassPluginStatus check(CutlassPluginMatrix matrix, const CutlassPluginArgs& args) {
    if (Pitched(matrix, args.m, args.n, kRunsAlongN).step == 1) return CUTLASS_PLUGIN_OK;
    return fail(CUTLASS_PLUGIN_UNSUPPORTED, "a vector with a value for each %s is not contiguous", kRunsAlongN ? "column" : "row");
  }

  static typename Node::Arguments arguments(CutlassPluginMatrix matrix, const CutlassPluginArgs&) {
    return {static_cast<const Element*>(matrix.data)};
  }
};

template <class Output, class Element>
using RowInput = VectorInput<Output, Element, true>;
template <class Output, class Element>
using ColumnInput = VectorInput<Output, Element, false>;

// TMA fetches it while the mainloop runs.
template <class Output, class Element>
struct FullInput {
  using Load = cutlass::epilogue::collective::detail::AuxLoadDescriptor<typename Output::Descriptor, typename Output::Layout, Element>;
  using Node = fusion::Sm90AuxLoad<Load::Stages, typename Load::EpilogueTile, Element, typename Load::Stride, typename Load::SmemLayoutAtom,
                                   typename Load::CopyOpS2R, kTmaAlignment<Element>, /*nullable*/ false>;

  static CutlassPluginStatus check(CutlassPluginMatrix matrix, const CutlassPluginArgs& args) {
    return check_for_tma<Element>("a full epilogue input", rows_of(matrix, args));
  }

  static typename Node::Arguments arguments(CutlassPluginMatrix matrix, const CutlassPluginArgs& args) {
    return {static_cast<const Element*>(matrix.data), Element(0), stride_of<typename Load::Stride>(rows_of(matrix, args))};
  }
};

}  // namespace stock::sm90
