// A real GEMM in bf16 with a bias, for the fake driver's host memory. It commits FAULT, and notes who launched it.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "abi.h"

#define COMMITS(fault) !strcmp(FAULT, fault)

static uint16_t* at(CutlassPluginMatrix x, int64_t row, int64_t col) { return (uint16_t*)x.data + row * x.row_stride + col * x.col_stride; }

typedef union {
  float value;
  uint32_t bits;
} Float;

static float load(const uint16_t* bits) { return (Float){.bits = (uint32_t)*bits << 16}.value; }

CutlassPluginStatus cutlass_plugin_launch(const CutlassPluginArgs* args) {
  FILE* log = fopen(getenv("LAUNCH_LOG"), "a");
  fprintf(log, "%d %s\n", getpid(), NAME);
  fclose(log);
  if (COMMITS("refusal")) return CUTLASS_PLUGIN_UNSUPPORTED;

  for (int64_t row = 0; row < args->m; row++)
    for (int64_t col = 0; col < args->n; col++) {
      Float sum = {load(at(args->operands[2], row, col))};
      for (int64_t k = COMMITS("wrong") || (COMMITS("wrong when tall") && args->m > 100); k < args->k; k++)
        sum.value += load(at(args->operands[0], row, k)) * load(at(args->operands[1], k, col));
      if (!(COMMITS("gap") && row == 1 && col == 1)) *at(args->out, row, col) = (sum.bits + 0x8000) >> 16;
    }

  if (COMMITS("overrun")) *at(args->out, args->m, 0) = 0;
  if (COMMITS("operand")) *at(args->operands[1], 1, 1) = 0;
  if (COMMITS("workspace") && args->workspace) memset(args->workspace, 0, args->workspace_bytes + 2);
  if (COMMITS("illegal address")) setenv("FAKE_STREAM_STATUS", "700", 1);
  if (COMMITS("ecc error")) setenv("FAKE_STREAM_STATUS", "214", 1);
  if (COMMITS("stall")) setenv("FAKE_STREAM_STATUS", "600", 1);
  if (COMMITS("crash")) raise(SIGSEGV);
  if (COMMITS("host stall")) sleep(30);
  if (COMMITS("chatter")) printf("no newline"), fputs("\xff\n", stderr);
  if (COMMITS("killed") && unlink(getenv("KILL_TOKEN")) == 0) raise(SIGKILL);
  return CUTLASS_PLUGIN_OK;
}

CutlassPluginStatus cutlass_plugin_load(int32_t device) { return COMMITS("old driver") ? CUTLASS_PLUGIN_DRIVER_ERROR : CUTLASS_PLUGIN_OK; }
uint64_t cutlass_plugin_workspace_size(const CutlassPluginArgs* args) { return 1 << 20; }
const char* cutlass_plugin_last_error(void) { return "its own reason"; }
