// Tries any number of kernels on one problem, whose operands and reference are made once.
#pragma once

#include "check.h"
#include "launch.h"

namespace repro {

struct Refusal {
  std::string reason;
};

// The first and the last index, and one from each of the even bands between them.
inline Indices sample(int64_t extent, int64_t most, Random& random) {
  if (extent <= most) return all_below(extent);
  Indices indices{0};
  for (int64_t band = 1; band + 1 < most; band++) indices.push_back(band * extent / most + random.next() % (extent / most));
  indices.push_back(extent - 1);
  return indices;
}

class Examination {
 public:
  Examination(const std::string& manifest, Gpu& gpu)
      : manifest_(Json::parse(manifest, "the problem")), problem_(manifest_, nullptr, manifest_["seed"].integer()),
        resident_(problem_, gpu, manifest_["pdl"].flag()), outputs_(resident_.blanks) {
    gpu.set_patience(manifest_["stall_seconds"].number());
    Random random(manifest_["seed"].integer());
    std::mutex lock;
    for (const Part& part : problem_.parts) {
      const Grid grid{sample(problem_.batches, kBatches, random), sample(problem_.m, kRows, random), sample(part.n, kCols, random)};
      evaluate_grid(problem_, part, grid, [&](const std::vector<Evaluation>& block) {
        const std::lock_guard guard(lock);
        expected_.insert(expected_.end(), block.begin(), block.end());
      });
    }
  }

  // Empty if there is none. Throws a Refusal if nothing ran, and a Failure if the kernel faults or stalls.
  std::string find_flaw(const std::string& library) {
    std::optional<KernelLibrary> kernel;
    std::optional<Launch> launch;
    try {
      resident_.poison_outputs();
      launch.emplace(resident_, kernel.emplace(library));
      kernel->launch(launch->args);
    } catch (const Failure& failure) {
      resident_.gpu.finish();  // a launch that was under way may be what failed
      if (launch) launch->release();
      throw Refusal{failure.message};
    }
    launch->run();  // once more, right behind itself and over a used workspace, as in a race

    resident_.read_outputs(outputs_);
    if (const int64_t bytes = count_stray_bytes(outputs_) + launch->count_damaged_bytes())
      return format("%ld bytes outside the output were written", bytes);
    if (const int64_t values = count_unwritten(outputs_)) return format("%ld values were never written", values);
    if (const Accuracy accuracy = compare(outputs_, expected_); accuracy.wrong)
      return format("%ld of %ld checked values are wrong; the first is ", accuracy.wrong, accuracy.checked) +
             accuracy.describe_first_wrong(outputs_);
    launch->release();
    return "";
  }

  void release() const { resident_.release(); }

 private:
  static constexpr int64_t kBatches = 2, kRows = 64, kCols = 256;

  const Json manifest_;
  const Problem problem_;
  const Resident resident_;
  Outputs outputs_;
  std::vector<Evaluation> expected_;
};

}  // namespace repro
