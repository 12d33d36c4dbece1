// Runs one GEMM kernel on the problem in manifest.json, checks the result, and times it.
#include "options.h"
#include "report.h"
#include "timer.h"

namespace repro {

// Code for sm80 comes with PTX, which any later GPU runs. Code for sm90 uses instructions that only it has.
void require_arch(const Gpu& gpu, const std::string& arch) {
  if (arch == "sm80" ? gpu.capability() < 80 : arch != format("sm%d", gpu.capability()))
    throw Failure{Exit::no_gpu, format("the kernel is for %s, and %s is sm%d", arch.c_str(), gpu.name().c_str(), gpu.capability())};
}

void save(const std::string& folder, const Problem& problem, const Tensor& out) {
  if (is_same_file(folder, own_folder() + "tensors")) throw Failure{Exit::bad_input, "--save would overwrite the captured tensors"};
  mkdir(folder.c_str(), 0777);  // opening a file reports any failure
  for (const Tensor& operand : problem.operands) operand.save(folder + "/" + operand.name + ".bin");
  out.save(folder + "/out.bin");
}

void report_accuracy(const Problem& problem, const Accuracy& accuracy, Report& report) {
  report.line("error", format("%.2e relative to float64, over %ld of %ld values; the worst is %.2f of its tolerance",
                              accuracy.relative_error(), accuracy.checked, problem.m * problem.n, accuracy.worst_share));
  report.field("relative_error", accuracy.relative_error());
  report.field("worst_share_of_tolerance", accuracy.worst_share);
  report.field("checked_values", accuracy.checked);
  const auto& first = accuracy.first_wrong;
  report.fault("wrong_values", accuracy.wrong,
               format("values are wrong; the first is out[%ld, %ld] = %g, and should be %g +- %.2g", first.row, first.col,
                      first.got, first.expected, first.allowed));
  if (!accuracy.wrong) return;
  report.field("first_wrong_row", first.row);
  report.field("first_wrong_column", first.col);
}

void compare_with_capture(const Problem& problem, const std::string& file, const Tensor& out, Report& report) {
  Tensor captured = problem.blank_output();
  captured.load(file);
  const int64_t differences = count_differences(out, captured);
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
  const std::string shape = format("%ldx%ldx%ld", problem.m, problem.n, problem.k);
  report.line("problem", shape + (is_captured ? ", on captured operands" : format(", on operands from seed %u", seed)));
  report.field("problem", shape);
  if (!is_captured) report.field("seed", seed);

  const Launch launch(problem, kernel, gpu, options.allows_pdl && manifest["pdl"].flag());
  launch.run();
  const Tensor out = launch.output();
  if (options.save_folder) save(*options.save_folder, problem, out);

  report_accuracy(problem, check_values(problem, out, options.checks_all, Random(seed)), report);
  report.fault("unwritten_values", count_unwritten(out), "values were never written");
  report.fault("stray_bytes", count_stray_bytes(out) + launch.count_damaged_bytes(), "bytes outside the output were written");
  if (const Json* file = is_captured ? manifest["out"].find("file") : nullptr)
    compare_with_capture(problem, folder + file->text(), out, report);

  if (!options.rounds) return;
  launch.poison_output();
  report_times(problem, Timer(launch).measure(options.rounds), report);
  const Tensor last = launch.output();
  report.fault("unrepeatable_values", count_differences(out, last), "values changed from one launch to another");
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
