// An epilogue expression as a visitor tree: one node evaluates all of it in fp32, over a leaf for each input.
#pragma once

#include <utility>

#include "pointwise.cuh"
#include "stock/sm90/inputs.cuh"

namespace stock::sm90 {

template <class Element_, bool kSwapped_, class Tile_, class Cluster_, class Schedule_>
struct Output {
  using Element = Element_;
  using Tile = Tile_;
  using Cluster = Cluster_;
  using Schedule = Schedule_;
  static constexpr bool kSwapped = kSwapped_;
  using Layout = OutputLayout<kSwapped>;
  using Subtile = cutlass::epilogue::collective::EpilogueTileAuto;
  using Descriptor = cutlass::epilogue::collective::detail::EpilogueDescriptor<Tile, Subtile, void, Element, Schedule>;
};

template <class Expression>
struct Elementwise {
  template <class Fragment>
  struct Function {
    template <class... Fragments>
    CUTLASS_DEVICE Fragment operator()(const Fragments&... operands) const {
      Fragment result;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Fragment::kElements; i++) result[i] = Expression::evaluate(operands[i]...);
      return result;
    }
  };
};

// `kFirstInput` is where the inputs start among the operands.
template <class Output_, class Expression, int kFirstInput, class... Inputs>
class Epilogue {
 public:
  using Output = Output_;

 private:
  using Element = typename Output::Element;
  using Layout = typename Output::Layout;
  using Root = fusion::Sm90Compute<Elementwise<Expression>::template Function, Element, float, cutlass::FloatRoundStyle::round_to_nearest>;
  using Tree = fusion::Sm90EVT<Root, fusion::Sm90AccFetch, typename Inputs::Node...>;

 public:
  using Collective = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, typename Output::Tile, typename Output::Cluster, typename Output::Subtile,
      float, float, /*C*/ void, Layout, kTmaAlignment<Element>, /*D*/ Element, Layout, kTmaAlignment<Element>,
      typename Output::Schedule, Tree>::CollectiveOp;

  static CutlassPluginStatus check(const CutlassPluginArgs& args) {
    if (args.n % kTmaAlignment<Element>) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "N is not a multiple of %d", kTmaAlignment<Element>);
    CutlassPluginStatus status = check_for_tma<Element>("out", rows_of(args.out, args));
    [[maybe_unused]] const CutlassPluginMatrix* input = args.operands + kFirstInput;
    ((status = status ? status : Inputs::check(*input++, args)), ...);
    return status;
  }

  static typename Collective::Arguments arguments(const CutlassPluginArgs& args) {
    const auto stride = stride_of<typename Collective::StrideD>(rows_of(args.out, args));
    return {tree_arguments(args, std::index_sequence_for<Inputs...>()), nullptr, stride, static_cast<Element*>(args.out.data), stride};
  }

 private:
  template <size_t... kIndex>
  static typename Tree::Arguments tree_arguments(const CutlassPluginArgs& args, std::index_sequence<kIndex...>) {
    return {fusion::Sm90AccFetch::Arguments{}, Inputs::arguments(args.operands[kFirstInput + kIndex], args)..., typename Root::Arguments{}};
  }
};

}  // namespace stock::sm90
