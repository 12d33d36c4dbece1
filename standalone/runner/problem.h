// What the manifest describes: out[M, N] = epilogue(a[M, K] x weight[K, N], inputs...).
#pragma once

#include "epilogue.h"
#include "seeded.h"
#include "weight.h"

namespace repro {

constexpr int kManifestVersion = 1;

inline Json read_manifest(const std::string& folder) {
  Json manifest = Json::parse(read_text(folder + "manifest.json"), "manifest.json");
  if (manifest["version"].integer() != kManifestVersion) manifest["version"].refuse(format("must be %d", kManifestVersion));
  return manifest;
}

class Problem {
 public:
  const Json& manifest;
  const int64_t m, n, k;
  const std::vector<Tensor> operands;  // in the order of abi.h
  const Weight weight;
  const Expression epilogue;

  // Without a folder, even captured operands give way to seeded ones.
  Problem(const Json& manifest, const std::string* folder, uint64_t seed)
      : manifest(manifest), m(extent("m")), n(extent("n")), k(extent("k")), operands(make_operands(folder, seed)),
        weight(spec(), operands, n, k), epilogue(spec()["epilogue"], inputs()) {
    require_shape(a(), m, k);
  }
  Problem(const Problem&) = delete;

  const Json& spec() const { return manifest["kernel"]["spec"]; }
  const Tensor& a() const { return operands[0]; }

  Tensor blank_output() const {
    Tensor out(manifest["out"]);
    require_shape(out, m, n);
    if (!out.element.is_float() || out.span_bytes() < out.value_bytes()) manifest["out"].refuse("must be floats that do not overlap");
    return out;
  }

  double flops() const { return 2. * m * n * k; }

  // Each operand and the output, once.
  double bytes() const {
    double sum = m * n * Element::named(manifest["out"]["type"]).bytes;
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
      if (folder && description.find("file")) tensor.load(*folder + description["file"].text());
      else fill(tensor, description, Random(seed).fork(made.size()));
    }
    return made;
  }

  std::vector<const Tensor*> inputs() const {
    std::vector<const Tensor*> found;
    for (size_t i = 1 + weight.tensors.size(); i < operands.size(); i++) {
      const Tensor& input = *found.emplace_back(&operands[i]);
      require_shape(input, input.rows > 1 ? m : 1, input.cols > 1 ? n : 1);
    }
    return found;
  }
};

}  // namespace repro
