// The validation worker: each kernel first runs here, so that its faults cannot reach the user's process.
// standalone/worker.py drives it.
//
//   worker DEVICE IDLE_SECONDS
//
// A request on stdin is a word, a space, an argument and a zero byte:
//   problem MANIFEST    puts seeded operands on the GPU, and computes the reference
//   kernel PATH         runs that library on them
//   release             frees them. On a GPU that is nearly full, the worker then ends, to free its context too
// Starting and each request get one line, "@ WORD text", among whatever the driver or a kernel prints:
//   ok         it is done; a kernel has passed
//   done       the same, and the worker ends
//   refused    the kernel could not be loaded or launched, so nothing ran
//   failed     the kernel faulted, stalled or was wrong. The worker ends, since its context may be damaged
//   excused    the GPU or the driver failed while the kernel was tried, as with an ECC error. The worker ends
//   unable     the worker itself cannot go on, and ends
#include <malloc.h>
#include <poll.h>
#include <sys/resource.h>

#include "launch.h"
#include "reference.h"

namespace repro {

// Thrown when a kernel could not be loaded or launched.
struct Refusal {
  std::string reason;
};

// At most `most` indices: the first, the last, and a random one from each of the equal groups between them.
inline Indices sample(int64_t extent, int64_t most, Random& random) {
  if (extent <= most) return all_below(extent);
  Indices indices{0};
  for (int64_t group = 1; group + 1 < most; group++) indices.push_back(group * extent / most + random.next() % (extent / most));
  indices.push_back(extent - 1);
  return indices;
}

// Validates any number of kernels on one problem, whose operands and reference are made once.
class Validator {
 public:
  Validator(const std::string& manifest, Gpu& gpu)
      : manifest_(Json::parse(manifest, "the problem")), problem_(manifest_, nullptr, manifest_["seed"].integer()),
        tensors_(problem_, gpu, manifest_["pdl"].flag()), outputs_(tensors_.blanks) {
    gpu.set_timeout(manifest_["stall_seconds"].number());
    Random random(manifest_["seed"].integer());
    std::mutex lock;
    for (const Part& part : problem_.parts) {
      const Grid grid{sample(problem_.batches, kBatches, random), sample(problem_.m, kRows, random), sample(part.n, problem_.is_grouped() ? kGroupedCols : kCols, random)};
      evaluate_grid(problem_, part, grid, [&](const std::vector<Evaluation>& block) {
        const std::lock_guard guard(lock);
        expected_.insert(expected_.end(), block.begin(), block.end());
      });
    }
  }

  // What is wrong with the kernel's output, or an empty string. Throws a Refusal if nothing ran, and a Failure if the
  // kernel faults or stalls.
  std::string find_error(const std::string& library) {
    std::optional<KernelLibrary> kernel;
    std::optional<Launch> launch;
    try {
      tensors_.poison_outputs();
      launch.emplace(tensors_, kernel.emplace(library));
      kernel->launch(launch->args);
    } catch (const Failure& failure) {
      tensors_.gpu.finish();  // a launch that was under way may be what failed
      if (launch) launch->release();
      throw Refusal{failure.message};
    }
    launch->run();  // once more, right behind itself and over a used workspace, as in autotuning

    tensors_.read_outputs(outputs_);
    if (const int64_t bytes = count_stray_bytes(outputs_) + launch->count_damaged_bytes())
      return format("%ld bytes outside the output were written", bytes);
    if (const int64_t values = count_unwritten(problem_, outputs_)) return format("%ld values were never written", values);
    Accuracy accuracy = compare(outputs_, expected_);
    accuracy.merge(check_residual_sum(problem_, outputs_));
    if (accuracy.wrong)
      return format("%ld of %ld checked values are wrong; the first is ", accuracy.wrong, accuracy.checked) +
             accuracy.describe_first_wrong(outputs_);
    launch->release();
    return "";
  }

  void release() const { tensors_.release(); }

 private:
  static constexpr int64_t kBatches = 2, kRows = 64, kCols = 256;
  static constexpr int64_t kGroupedCols = 64;  // since each row may need another weight

  const Json manifest_;
  const Problem problem_;
  const DeviceTensors tensors_;
  Outputs outputs_;
  std::vector<Evaluation> expected_;
};

void reply(const char* word, std::string text = "") {
  std::replace(text.begin(), text.end(), '\n', ' ');
  printf("\n@ %s %s\n", word, text.c_str());
  fflush(stdout);
}

// Exits without the driver's clean-up, which may wait for a kernel that hangs.
[[noreturn]] void reply_and_end(const char* word, const std::string& text) {
  reply(word, text);
  _exit(0);
}

// Returns an empty string once the other end has closed, or has been silent for too long. Requests come singly.
std::string next_request(int timeout_ms) {
  std::string request;
  char piece[4096];
  for (pollfd input{STDIN_FILENO, POLLIN, 0}; request.empty() || request.back();) {
    const ssize_t bytes = poll(&input, 1, timeout_ms) > 0 ? read(STDIN_FILENO, piece, sizeof piece) : 0;
    if (bytes <= 0) return "";
    request.append(piece, bytes);
  }
  request.pop_back();
  return request;
}

// The code at the end of a message from this program or a kernel's library, or zero if there is none.
int cuda_error_in(const std::string& message) {
  const std::string lead = "(CUDA error ";
  const size_t at = message.rfind(lead);
  return at == message.npos ? 0 : atoi(&message[at + lead.size()]);
}

// A validation failure reaches every machine that shares the cache, so a faulty GPU must not be blamed on a kernel.
bool is_the_kernels_fault(const Failure& failure) {
  switch (cuda_error_in(failure.message)) {
    case CUDA_SUCCESS:  // a stall
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_LAUNCH_TIMEOUT:
    case CUDA_ERROR_ASSERT:
    case CUDA_ERROR_HARDWARE_STACK_ERROR:
    case CUDA_ERROR_ILLEGAL_INSTRUCTION:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
    case CUDA_ERROR_INVALID_ADDRESS_SPACE:
    case CUDA_ERROR_INVALID_PC:
    case CUDA_ERROR_LAUNCH_FAILED:
      return true;
    default:
      return false;
  }
}

void validate(Validator& validator, const std::string& library) {
  try {
    const std::string error = validator.find_error(library);
    error.empty() ? reply("ok") : reply_and_end("failed", error);
  } catch (const Refusal& refusal) {
    if (cuda_error_in(refusal.reason) == CUDA_ERROR_OUT_OF_MEMORY) reply_and_end("unable", refusal.reason);
    reply("refused", refusal.reason);
  } catch (const Failure& failure) {
    reply_and_end(is_the_kernels_fault(failure) ? "failed" : "excused", failure.message);
  }
}

bool is_gpu_nearly_full() {
  size_t free, total;
  CUDA(cuMemGetInfo, &free, &total);
  return free < total / 32;
}

void serve(int device, int idle_seconds) {
  Gpu gpu(device, idle_seconds);
  reply("ok", gpu.name());
  std::optional<Validator> validator;
  for (std::string request; !(request = next_request(1000 * idle_seconds)).empty();) {
    const size_t space = request.find(' ');
    const std::string word = request.substr(0, space), argument = request.substr(space + 1);
    if (word == "kernel" && validator) {
      validate(*validator, argument);
      continue;
    }
    if (validator) validator->release(), validator.reset();
    if (word == "problem") validator.emplace(argument, gpu);
    else if (word != "release") throw Failure{Exit::bad_input, "there is no request " + word};
    else if (is_gpu_nearly_full()) reply_and_end("done", "");
    reply("ok");
  }
}

// When the host runs out of memory, this process should go and not the job. A kernel's crash needs no core file.
void be_expendable() {
  if (FILE* score = fopen("/proc/self/oom_score_adj", "w")) fputs("1000", score), fclose(score);
  const rlimit none{};
  setrlimit(RLIMIT_CORE, &none);
}

// Faulting in fresh pages for each problem would take longer than filling them.
void reuse_freed_memory() {
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, INT_MAX);
}

}  // namespace repro

int main(int count, char** words) {
  using namespace repro;
  if (count != 3) return fputs("Usage: worker DEVICE IDLE_SECONDS\n", stderr), int(Exit::bad_input);
  be_expendable();
  reuse_freed_memory();
  try {
    serve(atoi(words[1]), atoi(words[2]));
  } catch (const Failure& failure) {
    reply_and_end("unable", failure.message);
  } catch (const std::exception& error) {
    reply_and_end("unable", format("the host has no memory or threads to spare (%s)", error.what()));
  }
  _exit(0);
}
