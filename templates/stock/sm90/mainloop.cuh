// CUTLASS's mainloops, and their arguments. From the operands' types the builder picks a dense, mixed or FP8 one.
#pragma once

#include <cutlass/gemm/collective/collective_builder.hpp>

#include "stock/sm90/frame.cuh"

namespace stock::sm90 {

template <class Element_, bool kIsKMajor_>
struct Operand {
  using Element = Element_;
  static constexpr bool kIsKMajor = kIsKMajor_;

  static const Element* data(const Pitched& view) { return static_cast<const Element*>(view.data); }
};

// `A` and `B` are our `a` and `b`. Whichever is the MMA's left operand is `Lhs`.
template <class A, class B, class OpClass, class Schedule, class Epilogue>
class Mainloop {
  using Output = typename Epilogue::Output;
  using Lhs = cute::conditional_t<Output::kSwapped, B, A>;
  using Rhs = cute::conditional_t<Output::kSwapped, A, B>;
  using RowMajor = cutlass::layout::RowMajor;
  using ColumnMajor = cutlass::layout::ColumnMajor;

  static constexpr bool kIsSparse = cute::is_same_v<OpClass, cutlass::arch::OpClassSparseTensorOp>;
  static constexpr int kAtomChannels = 64, kAtomDepth = 128, kAtomBytes = kAtomChannels * kAtomDepth / 8;  // of metadata
  static constexpr int kPaddingBytes = 1024;  // the builder leaves out what aligning the buffers costs
  using Stages = cutlass::gemm::collective::StageCountAutoCarveout<int(sizeof(typename Epilogue::Collective::SharedStorage)) + kPaddingBytes>;

 public:
  using Collective = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, OpClass,
      typename Lhs::Element, cute::conditional_t<Lhs::kIsKMajor, RowMajor, ColumnMajor>, kTmaAlignment<typename Lhs::Element> * (kIsSparse ? 2 : 1),
      typename Rhs::Element, cute::conditional_t<Rhs::kIsKMajor, ColumnMajor, RowMajor>, kTmaAlignment<typename Rhs::Element>,
      float, typename Output::Tile, typename Output::Cluster, Stages, Schedule>::CollectiveOp;

  static CutlassPluginStatus check(const CutlassPluginArgs& args) {
    TRY(check_for_tma<typename A::Element>("a", a_view(args)));
    TRY(check_for_tma<typename B::Element>("b", b_view(args)));
    return kIsSparse ? check_for_tma<uint8_t>("the metadata", metadata_view(args)) : CUTLASS_PLUGIN_OK;
  }

  static typename Collective::Arguments arguments(const CutlassPluginArgs& args) {
    const Pitched lhs = Output::kSwapped ? b_view(args) : a_view(args), rhs = Output::kSwapped ? a_view(args) : b_view(args);
    const auto rhs_stride = stride_of<typename Collective::StrideB>(rhs);
    if constexpr (kIsSparse) {
      const Pitched metadata = metadata_view(args);
      const auto* positions = static_cast<const typename Collective::ElementE*>(metadata.data);
      return {Lhs::data(lhs), values_layout(lhs), Rhs::data(rhs), rhs_stride, positions, metadata_layout(metadata)};
    } else {
      return {Lhs::data(lhs), stride_of<typename Collective::StrideA>(lhs), Rhs::data(rhs), rhs_stride};
    }
  }

 private:
  static Pitched a_view(const CutlassPluginArgs& args) { return Pitched(args.operands[0], args.m, args.k, A::kIsKMajor); }

  static Pitched b_view(const CutlassPluginArgs& args) {
    return Pitched(args.operands[1], kIsSparse ? cute::ceil_div(args.k, 4) * 2 : args.k, args.n, !B::kIsKMajor);
  }

  static Pitched metadata_view(const CutlassPluginArgs& args) {
    return Pitched(args.operands[2], cute::ceil_div(args.k, kAtomDepth), cute::ceil_div(args.n, kAtomChannels) * kAtomBytes, true);
  }

  // Sparse layouts count in the dense weight's elements: two for a kept value, and eight for a byte of metadata.
  // CUTLASS's own `fill_layoutA` and `fill_layoutE` take no pitch, and the first has TMA read a row's padding.
  static auto values_layout(const Pitched& values) {
    using namespace cute;
    return typename Collective::LayoutA(make_shape(int(values.count), make_shape(_2{}, int(values.width)), 1),
                                        make_stride(2 * values.pitch, make_stride(_1{}, _2{}), int64_t(0)));
  }

  static auto metadata_layout(const Pitched& metadata) {
    using namespace cute;
    using Atom = typename Collective::SparseConfig::TensorEAtom;
    static_assert(size<0>(Atom{}) == kAtomChannels && size<1>(Atom{}) == kAtomDepth, "CUTLASS's metadata layout is not ours");
    return typename Collective::LayoutE(
        make_shape(make_shape(shape<0>(Atom{}), int(metadata.width / kAtomBytes)), make_shape(shape<1>(Atom{}), int(metadata.count)), 1),
        make_stride(make_stride(stride<0>(Atom{}), Int<8 * kAtomBytes>{}), make_stride(stride<1>(Atom{}), 8 * metadata.pitch), int64_t(0)));
  }
};

}  // namespace stock::sm90
