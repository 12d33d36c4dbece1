// Runs one GEMM kernel on the problem in manifest.json, checks the result, and times it.
#include <getopt.h>

#include <cstdlib>
#include <cstring>
#include <optional>

#include "json.h"
#include "reference.h"
#include "support.h"
#include "timer.h"

namespace repro {

constexpr const char* kHelp = R"(Usage: repro [OPTIONS]

Runs the kernel in this program's folder on the problem in manifest.json, checks
the result against float64, and times it.

  --json         Print one JSON object instead of text.
  --all          Check every value, even of a large problem.
  --seed N       Use random operands from this seed, even if some were captured.
  --rounds N     Rounds in the median time. 0 launches once, for a debugger or a
                 profiler. Default: 31.
  --no-pdl       Launch without programmatic dependent launch.
  --device N     The GPU's index. Default: 0.
  --timeout N    Seconds to wait for the GPU before giving up. Default: 60.
  --save FOLDER  Write the operands and the output there, as NAME.bin.
  -h, --help     Show this text.

Exit status: 0 passed, 1 mismatch, 2 wrong usage or a damaged folder,
3 CUDA error or a kernel that hangs, 4 no GPU that can run the kernel.
)";

// The command line.
struct Options {
  bool wants_help = false, prints_json = false, checks_all = false, allows_pdl = true;
  int rounds = 31, device = 0, timeout_seconds = 60;
  std::optional<uint32_t> seed;
  std::optional<std::string> save_folder;

  void parse(int count, char** words) {
    const option known[] = {{"json", no_argument, nullptr, 'j'},          {"all", no_argument, nullptr, 'a'},
                            {"seed", required_argument, nullptr, 's'},    {"rounds", required_argument, nullptr, 'r'},
                            {"no-pdl", no_argument, nullptr, 'p'},        {"device", required_argument, nullptr, 'd'},
                            {"timeout", required_argument, nullptr, 't'}, {"save", required_argument, nullptr, 'o'},
                            {"help", no_argument, nullptr, 'h'},          {}};
    for (int word = 1, letter; (letter = getopt_long(count, words, "+:h", known, nullptr)) != -1; word = optind) {
      switch (letter) {
        case 'h': wants_help = true; break;
        case 'j': prints_json = true; break;
        case 'a': checks_all = true; break;
        case 'p': allows_pdl = false; break;
        case 's': seed = whole_number("--seed", 0, UINT32_MAX); break;
        case 'r': rounds = whole_number("--rounds", 0, 1000); break;
        case 'd': device = whole_number("--device", 0, 63); break;
        case 't': timeout_seconds = whole_number("--timeout", 1, 1000000); break;
        case 'o': save_folder = optarg; break;
        case ':': throw Failure{Exit::bad_input, format("%s needs a value", words[word])};
        default: throw Failure{Exit::bad_input, format("there is no option %s; see --help", words[word])};
      }
    }
    if (save_folder == "") throw Failure{Exit::bad_input, "--save needs a folder"};
    if (optind < count) throw Failure{Exit::bad_input, format("there is no option %s; see --help", words[optind])};
  }

 private:
  static int64_t whole_number(const char* option, int64_t least, int64_t most) {
    char* end;
    const int64_t value = strtoll(optarg, &end, 10);
    if (end == optarg || *end || value < least || value > most)
      throw Failure{Exit::bad_input, format("%s takes a whole number from %ld to %ld, not '%s'", option, least, most, optarg)};
    return value;
  }
};

// Prints text as it goes, so that a crash loses nothing, or one JSON object at the end.
class Report {
 public:
  explicit Report(const bool& is_json) : is_json_(is_json) {}

  void line(const char* label, const std::string& text) const {
    if (is_json_) return;
    printf("%-9s %s\n", label, text.c_str());
    fflush(stdout);
  }

  template <class Value>
  void field(const char* key, const Value& value) {
    fields_ += format(", \"%s\": ", key) + to_json(value);
  }

  // Reports a count that is zero unless the kernel is wrong.
  void fault(const char* key, int64_t count, const std::string& what) {
    field(key, count);
    if (count) line("MISMATCH", format("%ld %s", count, what.c_str()));
    has_faults_ |= count != 0;
  }

  Exit exit_status() const { return has_faults_ ? Exit::mismatch : Exit::passed; }

  void finish(Exit exit, const std::string& error) {
    if (!error.empty()) {
      fprintf(stderr, "repro: %s: %s\n", name_of(exit), error.c_str());
      field("error", error);
    } else {
      line("result", name_of(exit));
    }
    if (is_json_) printf("{\"version\": 1, \"result\": \"%s\"%s}\n", name_of(exit), fields_.c_str());
    fflush(stdout);
  }

 private:
  const bool& is_json_;
  bool has_faults_ = false;
  std::string fields_;
};

// Code for sm90 uses instructions that only it has. Any other comes with PTX, which later GPUs run.
void require_arch(const Gpu& gpu, const std::string& arch) {
  int oldest = INT_MAX;
  sscanf(arch.c_str(), "sm%4d", &oldest);
  if (arch == "sm90" ? gpu.capability() != 90 : gpu.capability() < oldest)
    throw Failure{Exit::no_gpu, format("the kernel is for %s, and %s is sm%d", arch.c_str(), gpu.name().c_str(), gpu.capability())};
}

void save(const std::string& folder, const Problem& problem, const Outputs& outputs) {
  if (is_same_file(folder, own_folder() + "tensors")) throw Failure{Exit::bad_input, "--save would overwrite the captured tensors"};
  mkdir(folder.c_str(), 0777);  // opening a file reports any failure
  for (const Tensor& operand : problem.operands)
    if (!operand.is_written()) operand.save(folder + "/" + operand.name + ".bin");
  for (const Tensor& out : outputs) out.save(folder + "/" + out.name + ".bin");
}

void report_accuracy(const Problem& problem, const Outputs& outputs, const Accuracy& accuracy, Report& report) {
  int64_t values = 0;
  for (const Tensor& out : outputs) values += out.batches * out.rows * out.cols;
  report.line("error", format("%.2e relative to float64, over %ld of %ld values; the worst is %.2f of its tolerance",
                              accuracy.relative_error(), accuracy.checked, values, accuracy.worst_share));
  report.field("relative_error", accuracy.relative_error());
  report.field("worst_share_of_tolerance", accuracy.worst_share);
  report.field("checked_values", accuracy.checked);
  if (!accuracy.wrong) return report.field("wrong_values", 0);

  const Position& position = accuracy.first_wrong.position;
  report.fault("wrong_values", accuracy.wrong, "values are wrong; the first is " + accuracy.describe_first_wrong(outputs));
  report.field("first_wrong_matrix", outputs[accuracy.first_wrong.output].name);
  report.field("first_wrong_batch", position.batch);
  report.field("first_wrong_row", position.row);
  report.field("first_wrong_column", position.col);
}

void compare_with_capture(const Problem& problem, const std::string& folder, const Outputs& outputs, Report& report) {
  Outputs captured = problem.blank_outputs();
  for (size_t i = 0; i < captured.size(); i++) captured[i].load(folder + (*problem.output_descriptions()[i])["file"].text());
  const int64_t differences = count_differences(problem, outputs, captured);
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

  const DeviceTensors tensors(problem, gpu, options.allows_pdl && manifest["pdl"].flag());
  const Launch launch(tensors, kernel);
  launch.run();
  Outputs outputs = tensors.blanks;
  tensors.read_outputs(outputs);
  if (options.save_folder) save(*options.save_folder, problem, outputs);

  report_accuracy(problem, outputs, check_values(problem, outputs, options.checks_all, Random(seed)), report);
  report.fault("unwritten_values", count_unwritten(problem, outputs), "values were never written");
  report.fault("stray_bytes", count_stray_bytes(outputs) + launch.count_damaged_bytes(), "bytes outside the output were written");
  if (is_captured && manifest["out"].find("file")) compare_with_capture(problem, folder, outputs, report);

  if (!options.rounds) return;
  tensors.poison_outputs();
  report_times(problem, Timer(launch).measure(options.rounds), report);
  Outputs last = tensors.blanks;
  tensors.read_outputs(last);
  report.fault("unrepeatable_values", count_differences(problem, outputs, last), "values changed from one launch to another");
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
    outcome.exit = report.exit_status();
  } catch (const Failure& failure) {
    outcome = failure;
  } catch (const std::bad_alloc&) {
    outcome = {Exit::bad_input, "the problem does not fit in this host's memory"};
  }
  report.finish(outcome.exit, outcome.message);
  if (outcome.exit == Exit::cuda_error) _exit(int(outcome.exit));  // the driver's clean-up may wait for the kernel
  return int(outcome.exit);
}
