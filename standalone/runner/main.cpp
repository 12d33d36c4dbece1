// Runs one GEMM kernel on the problem in manifest.json, checks the result, and times it.
#include "check.h"
#include "options.h"
#include "report.h"
#include "timer.h"

namespace repro {

// Code for sm80 comes with PTX, which any later GPU runs. Code for sm90 uses instructions that only it has.
void require_arch(const Gpu& gpu, const std::string& arch) {
  if (arch == "sm80" ? gpu.capability() < 80 : arch != format("sm%d", gpu.capability()))
    throw Failure{Exit::no_gpu, format("the kernel is for %s, and %s is sm%d", arch.c_str(), gpu.name().c_str(), gpu.capability())};
}

void save(const std::string& folder, const Problem& problem, const Outputs& outputs) {
  if (is_same_file(folder, own_folder() + "tensors")) throw Failure{Exit::bad_input, "--save would overwrite the captured tensors"};
  mkdir(folder.c_str(), 0777);  // opening a file reports any failure
  for (const Tensor& operand : problem.operands)
    if (!operand.is("store")) operand.save(folder + "/" + operand.name + ".bin");
  for (const Tensor& out : outputs) out.save(folder + "/" + out.name + ".bin");
}

void report_accuracy(const Problem& problem, const Outputs& outputs, const Accuracy& accuracy, Report& report) {
  const int64_t values = problem.batches * problem.m * problem.n * outputs.size();
  report.line("error", format("%.2e relative to float64, over %ld of %ld values; the worst is %.2f of its tolerance",
                              accuracy.relative_error(), accuracy.checked, values, accuracy.worst_share));
  report.field("relative_error", accuracy.relative_error());
  report.field("worst_share_of_tolerance", accuracy.worst_share);
  report.field("checked_values", accuracy.checked);
  if (!accuracy.wrong) return report.field("wrong_values", 0);

  const Place& place = accuracy.first_wrong.place;
  report.fault("wrong_values", accuracy.wrong, "values are wrong; the first is " + accuracy.describe_first_wrong(outputs));
  report.field("first_wrong_matrix", outputs[accuracy.first_wrong.output].name);
  report.field("first_wrong_batch", place.batch);
  report.field("first_wrong_row", place.row);
  report.field("first_wrong_column", place.col);
}

void compare_with_capture(const Problem& problem, const std::string& folder, const Outputs& outputs, Report& report) {
  Outputs captured = problem.blank_outputs();
  for (size_t i = 0; i < captured.size(); i++) captured[i].load(folder + (*problem.output_descriptions()[i])["file"].text());
  const int64_t differences = count_differences(outputs, captured);
  if (!differences) report.line("capture", "bit-identical to the captured output");
  report.fault("differences_from_capture", differences, "values differ from the captured output");
}

void report_times(const Problem& problem, Times times, Report& report) {
  const double us = times.back_to_back_us, tflops = problem.flops() / us / 1e6, gb_per_s = problem.bytes() / us / 1e3;
  report.line("time", format("%.2f us, %.1f TFLOP/s, %.0f GB/s", us, tflops, gb_per_s));
  report.field("us", us);
  report.field("tflops", tflops);
  report.field("gb_per_s", gb_per_s);

  std::string spaced = format("%.2f us with another kernel before every second call", times.spaced_us);
  report.field("spaced_us", times.spaced_us);
  if (const Json* tuner = problem.manifest.find("tuner")) {
    spaced += format(", where the tuner saw %.2f us on %s", (*tuner)["us"].number(), (*tuner)["gpu"].text().c_str());
    report.field("tuner_us", (*tuner)["us"].number());
  }
  report.line("", spaced);
}

void reproduce(const Options& options, Report& report) {
  const std::string folder = own_folder();
  const Json manifest = read_manifest(folder);
  report.line("kernel", manifest["name"].text());
  report.field("kernel", manifest["name"].text());
  const KernelLibrary kernel(folder + "kernel.so");

  const Gpu gpu(options.device, options.timeout_seconds);
  report.line("GPU", gpu.name() + ", with a driver for CUDA " + gpu.cuda_version());
  report.field("gpu", gpu.name());
  require_arch(gpu, manifest["kernel"]["arch"].text());

  const bool is_captured = !options.seed && manifest["operands"].at(0).find("file");
  const uint32_t seed = options.seed.value_or(manifest["seed"].integer(0, UINT32_MAX));
  const Problem problem(manifest, is_captured ? &folder : nullptr, seed);
  report.line("problem", problem.shape() + (is_captured ? ", on captured operands" : format(", on operands from seed %u", seed)));
  report.field("problem", problem.shape());
  if (!is_captured) report.field("seed", seed);

  const Resident resident(problem, gpu, options.allows_pdl && manifest["pdl"].flag());
  const Launch launch(resident, kernel);
  launch.run();
  Outputs outputs = resident.blanks;
  resident.read_outputs(outputs);
  if (options.save_folder) save(*options.save_folder, problem, outputs);

  report_accuracy(problem, outputs, check_values(problem, outputs, options.checks_all, Random(seed)), report);
  report.fault("unwritten_values", count_unwritten(outputs), "values were never written");
  report.fault("stray_bytes", count_stray_bytes(outputs) + launch.count_damaged_bytes(), "bytes outside the output were written");
  if (is_captured && manifest["out"].find("file")) compare_with_capture(problem, folder, outputs, report);

  if (!options.rounds) return;
  resident.poison_outputs();
  report_times(problem, Timer(launch).measure(options.rounds), report);
  Outputs last = resident.blanks;
  resident.read_outputs(last);
  report.fault("unrepeatable_values", count_differences(outputs, last), "values changed from one launch to another");
  report.fault("stray_bytes_after_timing", count_stray_bytes(last) + launch.count_damaged_bytes(),
               "bytes outside the output were written by then");
}

}  // namespace repro

int main(int count, char** words) {
  using namespace repro;
  Options options;
  Report report(options.prints_json);
  Failure outcome;
  try {
    options.parse(count, words);
    if (options.wants_help) return fputs(kHelp, stdout), 0;
    reproduce(options, report);
    outcome.exit = report.verdict();
  } catch (const Failure& failure) {
    outcome = failure;
  } catch (const std::bad_alloc&) {
    outcome = {Exit::bad_input, "the problem does not fit in this host's memory"};
  }
  report.finish(outcome.exit, outcome.message);
  if (outcome.exit == Exit::cuda_error) _exit(int(outcome.exit));  // the driver's clean-up may wait for the kernel
  return int(outcome.exit);
}
