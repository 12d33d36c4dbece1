// Times a kernel as the autotuner does: by replaying a CUDA graph whose calls rotate through more copies of the weights than L2 holds.
#pragma once

#include "launch.h"

namespace repro {

struct Times {
  double back_to_back_us;  // as `cutlass-backend bench` reports
  double spaced_us;        // as the autotuner measures, with a tiny kernel before every second call
};

class Timer {
 public:
  explicit Timer(const Launch& launch) : launch_(launch), stream_(launch.tensors.gpu.stream), method_(launch.tensors.problem.manifest["timing"]) {
    copy_weight();
    CUmodule module;
    CUDA(cuModuleLoadData, &module, kHelpers);
    CUDA(cuModuleGetFunction, &spacer_, module, "spacer");
    CUDA(cuModuleGetFunction, &reader_, module, "reader");
    flush_bytes_ = overflowing_bytes(kFlushL2Multiple);
    flush_data_ = allocate(flush_bytes_);
  }

  Times measure(int rounds) const {
    const double rough_us = std::max(1., median_us([&] { launch_.kernel.launch(launch_.args); }, 1, 3));
    const double wanted = std::min<double>(method_["max_calls"].integer(1), method_["replay_us"].integer(1) / rough_us);
    const int calls = std::min(copies_.size() * std::ceil(wanted / copies_.size()),
                               std::ceil(method_["max_replay_us"].integer(1) / rough_us));
    const CUgraphExec back_to_back = capture(calls, false), spaced = capture(calls, true);
    const auto replay = [&](CUgraphExec graph) { return [this, graph] { CUDA(cuGraphLaunch, graph, stream_); }; };
    // An idle GPU starts at a clock that its power limit will not let it keep. In bench, the other kernels absorb that.
    const int warm_up = std::ceil(method_["warm_up_us"].integer() / median_us(replay(back_to_back), 1, 1));
    return {median_us(replay(back_to_back), warm_up, rounds, /*flushes_l2*/ true) / calls, median_us(replay(spaced), 1, rounds) / calls};
  }

 private:
  static constexpr int kFlushL2Multiple = 4, kReaderThreads = 256;
  static constexpr const char* kHelpers = R"(
    .version 7.0
    .target sm_80
    .address_size 64
    .visible .entry spacer(.param .u64 word) {
      .reg .u64 %to;
      ld.param.u64 %to, [word];
      st.u32 [%to], 0;
      ret;
    }
    .visible .entry reader(.param .u64 data) {
      .reg .u32 %index, %word<4>;
      .reg .u64 %from;
      ld.param.u64 %from, [data];
      mov.u32 %word0, %ctaid.x;
      mov.u32 %word1, %ntid.x;
      mov.u32 %word2, %tid.x;
      mad.lo.u32 %index, %word0, %word1, %word2;
      mad.wide.u32 %from, %index, 16, %from;
      ld.volatile.global.v4.u32 {%word0, %word1, %word2, %word3}, [%from];
      ret;
    })";

  // A multiple of the size of L2, but at most a quarter of the free memory.
  size_t overflowing_bytes(size_t l2_multiple) const {
    size_t free, total;
    CUDA(cuMemGetInfo, &free, &total);
    return std::min(l2_multiple * launch_.tensors.gpu.attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE), free / 4);
  }

  // Reads enough memory to flush L2, as the other kernels in bench do between two replays of a graph. Without such a
  // gap, launches that overlap by PDL settle at a different pace.
  void flush_l2() const {
    void* data = flush_data_;
    void* parameters[] = {&data};
    CUDA(cuLaunchKernel, reader_, flush_bytes_ / (16 * kReaderThreads), 1, 1, kReaderThreads, 1, 1, 0, stream_, parameters, nullptr);
  }

  void copy_weight() {
    const Problem& problem = launch_.tensors.problem;
    std::vector<const Tensor*> weight;
    for (const Part& part : problem.parts)
      for (const Weight& each : part.weights) weight.insert(weight.end(), each.tensors.begin(), each.tensors.end());
    size_t bytes = 0;
    for (const Tensor* tensor : weight) bytes += tensor->span_bytes();
    const size_t room = overflowing_bytes(method_["l2_multiple"].integer(1, 1024));
    const int64_t count = std::min(method_["max_calls"].integer(1), ceil_div(room, bytes));

    copies_.assign(std::max<int64_t>(count, 1), launch_.args);
    for (size_t copy = 1; copy < copies_.size(); copy++)
      for (size_t i = 0; i < weight.size(); i++) {
        void*& data = copies_[copy].operands[weight[i] - problem.operands.data()].data;
        uint8_t* fresh = allocate(weight[i]->span_bytes());
        CUDA(cuMemcpyDtoD, address(fresh), address(data), weight[i]->span_bytes());
        data = fresh;
      }
  }

  CUgraphExec capture(int calls, bool is_spaced) const {
    void* word = allocate(sizeof(uint32_t));
    void* parameters[] = {&word};
    CUDA(cuStreamBeginCapture, stream_, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    for (int call = 0; call < calls; call++) {
      if (is_spaced && call % 2 == 0) CUDA(cuLaunchKernel, spacer_, 1, 1, 1, 1, 1, 1, 0, stream_, parameters, nullptr);
      launch_.kernel.launch(copies_[call % copies_.size()]);
    }
    CUgraph graph;
    CUgraphExec executable;
    CUDA(cuStreamEndCapture, stream_, &graph);
    CUDA(cuGraphInstantiateWithFlags, &executable, graph, 0);
    return executable;
  }

  // All rounds are queued before any is read, so the GPU never waits for the host.
  double median_us(const std::function<void()>& enqueue, int warm_up, int rounds, bool flushes_l2 = false) const {
    std::vector<CUevent> marks(2 * rounds);
    for (CUevent& mark : marks) CUDA(cuEventCreate, &mark, CU_EVENT_DEFAULT);
    for (int round = 0; round < warm_up; round++) enqueue();
    for (int round = 0; round < rounds; round++) {
      if (flushes_l2) flush_l2();
      CUDA(cuEventRecord, marks[2 * round], stream_);
      enqueue();
      CUDA(cuEventRecord, marks[2 * round + 1], stream_);
    }
    launch_.tensors.gpu.finish();
    std::vector<float> ms(rounds);
    for (int round = 0; round < rounds; round++) CUDA(cuEventElapsedTime, &ms[round], marks[2 * round], marks[2 * round + 1]);
    std::nth_element(ms.begin(), ms.begin() + rounds / 2, ms.end());
    return 1000. * ms[rounds / 2];
  }

  const Launch& launch_;
  const CUstream stream_;
  const Json& method_;
  std::vector<CutlassPluginArgs> copies_;
  CUfunction spacer_, reader_;
  uint8_t* flush_data_;
  size_t flush_bytes_;
};

}  // namespace repro
