// What the manifest describes: out[M, N] = epilogue(a[M, K] x weight[K, N], inputs...), for each batch and each part.
#pragma once

#include <numeric>

#include "part.h"
#include "seeded.h"

namespace repro {

constexpr int kManifestVersion = 1;

inline Json read_manifest(const std::string& folder) {
  Json manifest = Json::parse(read_text(folder + "manifest.json"), "manifest.json");
  if (manifest["version"].integer() != kManifestVersion) manifest["version"].refuse(format("must be %d", kManifestVersion));
  return manifest;
}

using Outputs = std::vector<Tensor>;  // out, then the matrices that the epilogue stores

class Problem {
 public:
  const Json& manifest;
  const int64_t m, n, k, batches;
  const std::vector<Tensor> operands;  // in the order of abi.h, with blanks for what is stored
  const std::vector<Part> parts;

  // Without a folder, even captured operands give way to seeded ones.
  Problem(const Json& manifest, const std::string* folder, uint64_t seed)
      : manifest(manifest), m(extent("m")), n(extent("n")), k(extent("k")),
        batches(manifest["problem"].find("batches") ? extent("batches") : 1), operands(make_operands(folder, seed)),
        parts(make_parts()) {
    require_shape(a(), m, k);
  }
  Problem(const Problem&) = delete;

  const Json& spec() const { return manifest["kernel"]["spec"]; }
  const Tensor& a() const { return operands[0]; }

  std::string shape() const { return format("%ldx%ldx%ld", m, n, k) + (batches > 1 ? format("x%ld", batches) : ""); }

  // In the order of Outputs.
  std::vector<const Json*> output_descriptions() const {
    std::vector<const Json*> found{&manifest["out"]};
    for (size_t i = 0; i < operands.size(); i++)
      if (operands[i].is("store")) found.push_back(&manifest["operands"].at(i));
    return found;
  }

  Outputs blank_outputs() const {
    Outputs outputs;
    for (const Json* description : output_descriptions()) {
      Tensor& out = outputs.emplace_back(*description);
      require_shape(out, m, n);
      if (out.element.bytes < 2 || out.batches != batches || out.span_bytes() < out.value_bytes())
        description->refuse("must be floats or int32, for each batch, that do not overlap");
      out.make_blank();
    }
    return outputs;
  }

  double flops() const { return 2. * m * n * k * batches * parts[0].weights.size(); }

  // Each operand and each output, once.
  double bytes() const {
    double sum = double(m) * n * batches * Element::named(manifest["out"]["type"]).bytes;
    for (const Tensor& operand : operands) sum += operand.value_bytes();
    return sum;
  }

 private:
  int64_t extent(const char* name) const { return manifest["problem"][name].integer(1, INT32_MAX); }

  std::vector<Tensor> make_operands(const std::string* folder, uint64_t seed) const {
    std::vector<Tensor> made;
    made.reserve(manifest["operands"].items().size());
    for (const Json& description : manifest["operands"].items()) {
      Tensor& tensor = made.emplace_back(description);
      if (tensor.batch_stride && tensor.batches != batches) description.refuse(format("must have %ld batches", batches));
      if (tensor.is("store")) continue;
      if (folder && description.find("file")) tensor.load(*folder + description["file"].text());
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
    const Tensor *next = operands.data() + 1, *end = operands.data() + operands.size();
    int64_t first_col = 0;
    for (int64_t share : shares) first_col += made.emplace_back(spec(), next, end, first_col, m, n / total * share, k).n;
    if (next != end) manifest["operands"].refuse("has no use for " + next->name);
    return made;
  }
};

}  // namespace repro
