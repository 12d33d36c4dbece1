// The command line.
#pragma once

#include <getopt.h>

#include <cstdlib>
#include <cstring>
#include <optional>

#include "failure.h"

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

}  // namespace repro
