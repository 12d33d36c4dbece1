// The process in which each kernel first runs, so that its faults cannot reach the user's. screening/worker.py drives it.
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

#include "examination.h"

namespace repro {

void reply(const char* word, std::string text = "") {
  std::replace(text.begin(), text.end(), '\n', ' ');
  printf("\n@ %s %s\n", word, text.c_str());
  fflush(stdout);
}

// Without the driver's clean-up, which may wait for a kernel.
[[noreturn]] void reply_and_end(const char* word, const std::string& text) {
  reply(word, text);
  _exit(0);
}

// Empty once the other end has closed, or has been silent for long enough. Requests come one at a time.
std::string next_request(int patience_ms) {
  std::string request;
  char piece[4096];
  for (pollfd input{STDIN_FILENO, POLLIN, 0}; request.empty() || request.back();) {
    const ssize_t bytes = poll(&input, 1, patience_ms) > 0 ? read(STDIN_FILENO, piece, sizeof piece) : 0;
    if (bytes <= 0) return "";
    request.append(piece, bytes);
  }
  request.pop_back();
  return request;
}

// Ours and the libraries' messages end alike. Zero if it names none.
int cuda_error_in(const std::string& message) {
  const std::string lead = "(CUDA error ";
  const size_t at = message.rfind(lead);
  return at == message.npos ? 0 : atoi(&message[at + lead.size()]);
}

// A verdict reaches every machine that shares the cache, so a sick GPU must not condemn a kernel.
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

void examine(Examination& examination, const std::string& library) {
  try {
    const std::string flaw = examination.find_flaw(library);
    flaw.empty() ? reply("ok") : reply_and_end("failed", flaw);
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
  std::optional<Examination> examination;
  for (std::string request; !(request = next_request(1000 * idle_seconds)).empty();) {
    const size_t space = request.find(' ');
    const std::string word = request.substr(0, space), argument = request.substr(space + 1);
    if (word == "kernel" && examination) {
      examine(*examination, argument);
      continue;
    }
    if (examination) examination->release(), examination.reset();
    if (word == "problem") examination.emplace(argument, gpu);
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
