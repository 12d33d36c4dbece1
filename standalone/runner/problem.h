// The GEMM that the manifest describes: out[M, N] = epilogue(a[M, K] x weight[K, N], inputs...), for each batch or group.
#pragma once

#include <numeric>
#include <optional>

#include "bounds.h"
#include "prologue.h"
#include "support.h"
#include "tensor.h"

namespace repro {

constexpr int64_t kScaleBlock = 128;

// The [K, N] matrix that `b` and its scales, zero points or 2:4 metadata stand for.
class Weight {
 public:
  std::vector<const Tensor*> tensors;  // b first

  Weight(const Json& spec, const Tensor* b, const Tensor* end, int64_t n, int64_t k) : tensors{b}, b_(b) {
    const auto take = [&](const char* kind) { return b + 1 != end && b[1].is(kind) ? tensors.emplace_back(++b) : nullptr; };
    scales_ = take("scales"), zeros_ = scales_ ? take("zeros") : nullptr, metadata_ = take("metadata");
    is_int4_ = b_->element.name == "int4";
    channels_per_scale_ = spec.find("block_scaled") ? kScaleBlock : 1;
    const Json* group_size = scales_ && channels_per_scale_ == 1 ? spec["weights"].find("group_size") : nullptr;
    group_size_ = channels_per_scale_ > 1 ? kScaleBlock : group_size ? group_size->integer(1) : k;
    has_offsets_ = zeros_ && spec["weights"]["zeros"].text() == "offset";
    is_semi_structured_ = metadata_ && spec.find("semi_structured");
    may_be_rounded_ = group_size || has_offsets_;

    require_shape(*b_, is_int4_ ? ceil_div(k, 32) * 16 : metadata_ ? ceil_div(k, 4) * 2 : k, n);
    if (scales_) require_shape(*scales_, ceil_div(k, group_size_), ceil_div(n, channels_per_scale_));
    if (zeros_) require_shape(*zeros_, ceil_div(k, group_size_), n);
    if (is_semi_structured_) require_shape(*metadata_, ceil_div(k, 32), ceil_div(n, 32) * 32 * 4);
    else if (metadata_) require_shape(*metadata_, ceil_div(k, 128), ceil_div(n, 64) * 64 * 16);
  }

  bool is_sparse() const { return metadata_; }

  // Whether a kernel may round each dequantised weight to the activations' type. It has no need to with one scale
  // for all of K, which it can apply to the accumulators.
  bool may_be_rounded() const { return may_be_rounded_; }

  double operator()(int64_t k, int64_t n, int64_t batch) const {
    if (metadata_) return kept_value(k, n);
    const double code = is_int4_ ? int4_code(k, n, batch) : (*b_)(k, n, batch);
    if (!scales_) return code;
    const double scale = (*scales_)(k / group_size_, n / channels_per_scale_, batch), zero = zeros_ ? (*zeros_)(k / group_size_, n, batch) : 0;
    return has_offsets_ ? code * scale + zero : (code - zero) * scale;
  }

 private:
  // Of 32 consecutive codes, number 8p + 2t + h is stored plus 8, at bit 16h + 4p of 32-bit word t.
  int int4_code(int64_t k, int64_t n, int64_t batch) const {
    const int p = k / 8 % 4, t = k / 2 % 4, h = k % 2, bit = 32 * t + 16 * h + 4 * p;
    return int(b_->bits(k / 32 * 16 + bit / 8, n, batch) >> bit % 8 & 15) - 8;
  }

  double kept_value(int64_t k, int64_t n) const {
    const uint32_t indices = (is_semi_structured_ ? semi_structured_byte(k, n) : metadata_byte(k, n)) >> (k / 4 % 2 * 4), position = k % 4;
    return indices % 4 == position ? (*b_)(k / 4 * 2, n) : indices / 4 % 4 == position ? (*b_)(k / 4 * 2 + 1, n) : 0;
  }

  // A row of the metadata covers 128 of K, with 16 bytes for each channel. With 16-bit values, those of
  // 16 channels are interleaved in the order in which a warp hands them to its MMAs.
  uint32_t metadata_byte(int64_t k, int64_t n) const {
    const int byte = k / 8 % 16, mma = byte / 4, half = byte / 2 % 2;
    const int64_t interleaved = n / 16 * 256 + half * 128 + n % 8 * 16 + mma * 4 + n / 8 % 2 * 2 + byte % 2;
    return metadata_->bits(k / 128, b_->element.bytes == 1 ? n * 16 + byte : interleaved);
  }

  // In the metadata layout of CUTLASS 2.x, a row covers 32 of K, and 32 channels are interleaved.
  uint32_t semi_structured_byte(int64_t k, int64_t n) const {
    return metadata_->bits(k / 32, n / 32 * 128 + n % 8 * 16 + n / 16 % 2 * 8 + k / 16 % 2 * 4 + n / 8 % 2 * 2 + k / 8 % 2);
  }

  const Tensor *b_, *scales_, *zeros_, *metadata_;
  int64_t group_size_, channels_per_scale_;
  bool is_int4_, is_semi_structured_, has_offsets_, may_be_rounded_;
};

// The weights and epilogue behind a range of output columns. A horizontally fused GEMM has several, and others one.
class Part {
 public:
  const int64_t first_col, n;
  std::vector<Weight> weights;  // two for a gated GEMM
  const Tensor *a_scales, *offsets, *indices;  // or null

  // Consumes its operands from `next` onwards.
  Part(const Json& spec, const Tensor*& next, const Tensor* end, int64_t first_col, int64_t m, int64_t n, int64_t k, int64_t a_rows)
      : first_col(first_col), n(n) {
    const size_t most_weights = spec.find("parts") ? 1 : 2;
    for (; next != end && next->is("b") && weights.size() < most_weights; next += weights.back().tensors.size())
      weights.emplace_back(spec, next, end, n, k);
    if (weights.empty()) throw Failure{Exit::bad_input, "the manifest has no operand b"};

    const auto take = [&](const char* kind, bool is_needed) {
      if (is_needed && (next == end || !next->is(kind))) throw Failure{Exit::bad_input, format("the manifest has no operand %s", kind)};
      return is_needed ? next++ : nullptr;
    };
    a_scales = take("rowscales", spec.find("block_scaled"));
    offsets = take("offsets", spec.find("grouped") || spec.find("grouped_k"));
    indices = take("indices", spec.find("gathered"));
    if (a_scales) require_shape(*a_scales, a_rows, ceil_div(k, kScaleBlock));
    if (indices) require_shape(*indices, 1, m);

    std::vector<const Tensor*> inputs;
    for (; next != end && next->is("input"); inputs.push_back(next++))
      require_shape(*next, next->rows, next->cols > 1 ? n : 1);
    int stores = 0;
    for (; next != end && next->is("store") && stores < kMaxStores; stores++) require_shape(*next++, m, n);
    epilogue_.emplace(spec["epilogue"], inputs, a_rows, weights.size(), stores);
  }

  void evaluate(Evaluation& at) const { at.results[0] = (*epilogue_)(at); }

 private:
  std::optional<Expression> epilogue_;
};

constexpr int kManifestVersion = 1;

inline Json read_manifest(const std::string& folder) {
  Json manifest = Json::parse(read_text(folder + "manifest.json"), "manifest.json");
  if (manifest["version"].integer() != kManifestVersion) manifest["version"].refuse(format("must be %d", kManifestVersion));
  return manifest;
}

using Outputs = std::vector<Tensor>;  // out, then the matrices that the epilogue or the prologue stores

// A range of rows, or along K.
struct Span {
  int64_t begin, end;
};

class Problem {
 public:
  const Json& manifest;
  const int64_t m, n, k, batches;
  const std::vector<Tensor> operands;  // in the order of abi.h, with blanks for what is stored
  const Prologue prologue;
  const std::vector<Part> parts;

  // Captured operands are loaded from `folder`. If that is null, all operands are drawn from the seed.
  Problem(const Json& manifest, const std::string* folder, uint64_t seed)
      : manifest(manifest), m(extent("m")), n(extent("n")), k(extent("k")),
        batches(manifest["problem"].find("batches") ? extent("batches") : 1), operands(make_operands(folder, seed)),
        prologue(spec(), operands), parts(make_parts()) {
    require_shape(a(), a_rows(), k);
    if (parts[0].offsets) require_shape(*parts[0].offsets, 1, batches);
    for (int64_t group = 0; parts[0].offsets && group < batches; group++) {
      const int64_t least = group ? ends_.back() : 0;
      ends_.push_back(std::clamp<int64_t>((*parts[0].offsets)(0, group), least, is_grouped() ? m : k));
    }
  }
  Problem(const Problem&) = delete;

  const Json& spec() const { return manifest["kernel"]["spec"]; }
  const Tensor& a() const { return operands[0]; }

  // Whether its groups are of rows. They then share one result, and `batches` counts them.
  bool is_grouped() const { return spec().find("grouped"); }
  bool has_batch_axis() const { return spec().find("batched") || parts[0].offsets; }
  int64_t out_batches() const { return is_grouped() ? 1 : batches; }
  int64_t written_rows() const { return is_grouped() ? ends_.back() : m; }

  Span rows_of(int64_t batch) const { return is_grouped() ? span_of(batch) : Span{0, m}; }
  Span depth_of(int64_t batch) const { return ends_.empty() || is_grouped() ? Span{0, k} : span_of(batch); }

  int64_t source_row(int64_t row) const { return parts[0].indices ? std::clamp<int64_t>((*parts[0].indices)(0, row), 0, a().rows - 1) : row; }

  // An element of `a`, after any prologue or with any block scale, for a row from `source_row`.
  double activation(int64_t row, int64_t depth, int64_t batch) const {
    if (prologue.exists()) return prologue(row, depth);
    return a()(row, depth, batch) * (parts[0].a_scales ? (*parts[0].a_scales)(row, depth / kScaleBlock) : 1);
  }

  std::string shape() const { return format("%ldx%ldx%ld", m, n, k) + (batches > 1 ? format("x%ld", batches) : ""); }

  // The manifest's entry for each output, in the order of Outputs.
  std::vector<const Json*> output_descriptions() const {
    std::vector<const Json*> found{&manifest["out"]};
    for (size_t i = 0; i < operands.size(); i++)
      if (operands[i].is_written()) found.push_back(&manifest["operands"].at(i));
    return found;
  }

  Outputs blank_outputs() const {
    Outputs outputs;
    for (const Json* description : output_descriptions()) {
      Tensor& out = outputs.emplace_back(*description);
      require_shape(out, m, out.is("sum") ? k : n);
      if (out.element.bytes < 2 || out.batches != out_batches() || out.span_bytes() < out.value_bytes())
        description->refuse("must be floats or int32, for each batch, that do not overlap");
      out.make_blank();
    }
    return outputs;
  }

  double flops() const { return 2. * m * n * k * (ends_.empty() ? batches : 1) * parts[0].weights.size(); }

  // The bytes moved if each operand is read once and each output is written once.
  double bytes() const {
    double sum = double(m) * n * out_batches() * Element::named(manifest["out"]["type"]).bytes;
    int64_t active = 0;  // an empty group's weight is not read
    for (int64_t batch = 0; batch < batches; batch++) active += rows_of(batch).end > rows_of(batch).begin;
    for (const Tensor& operand : operands) sum += operand.value_bytes() * (operand.batches > 1 ? double(active) / batches : 1);
    return sum;
  }

 private:
  std::vector<int64_t> ends_;  // of the groups

  Span span_of(int64_t group) const { return {group ? ends_[group - 1] : 0, ends_[group]}; }
  int64_t a_rows() const { return spec().find("gathered") ? a().rows : m; }

  int64_t extent(const char* name) const { return manifest["problem"][name].integer(1, INT32_MAX); }

  std::vector<Tensor> make_operands(const std::string* folder, uint64_t seed) const {
    std::vector<Tensor> made;
    made.reserve(manifest["operands"].items().size());
    for (const Json& description : manifest["operands"].items()) {
      Tensor& tensor = made.emplace_back(description);
      if (tensor.batch_stride && tensor.batches != batches) description.refuse(format("must have %ld batches", batches));
      if (tensor.is_written()) continue;
      if ((tensor.is("offsets") || tensor.is("indices")) && (tensor.element.name != "int32" || tensor.rows != 1 || tensor.batches != 1))
        description.refuse("must be one row of int32");
      if (folder && description.find("file")) tensor.load(*folder + description["file"].text());
      else if (tensor.is("offsets") || tensor.is("indices")) fill_routing(tensor, description, Random(seed).fork(made.size()));
      else fill(tensor, description, Random(seed).fork(made.size()));
    }
    if (made.empty()) manifest["operands"].refuse("is empty");
    return made;
  }

  std::vector<Part> make_parts() const {
    std::vector<int64_t> shares;
    if (const Json* listed = spec().find("parts"))
      for (const Json& share : listed->items()) shares.push_back(share.integer(1, INT32_MAX));
    if (shares.empty()) shares = {1};
    const int64_t total = std::accumulate(shares.begin(), shares.end(), int64_t(0));
    if (n % total) spec()["parts"].refuse("does not divide N");

    std::vector<Part> made;
    const Tensor *next = operands.data() + 1, *end = operands.data() + operands.size() - prologue.operands();
    int64_t first_col = 0;
    for (int64_t share : shares) first_col += made.emplace_back(spec(), next, end, first_col, m, n / total * share, k, a_rows()).n;
    if (next != end) manifest["operands"].refuse("has no use for " + next->name);
    return made;
  }
};

}  // namespace repro
