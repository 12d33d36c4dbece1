// A compiler command over NVRTC: nvrtc_compile SOURCE CUBIN PTX [FLAG...]
#include <stdio.h>
#include <stdlib.h>

// Declared here, so that the library is all that a host needs.
typedef struct Program* Program;
int nvrtcCreateProgram(Program*, const char* source, const char* name, int, const char* const*, const char* const*);
int nvrtcCompileProgram(Program, int count, const char* const* flags);
int nvrtcGetProgramLogSize(Program, size_t*), nvrtcGetProgramLog(Program, char*);
int nvrtcGetCUBINSize(Program, size_t*), nvrtcGetCUBIN(Program, char*);
int nvrtcGetPTXSize(Program, size_t*), nvrtcGetPTX(Program, char*);
const char* nvrtcGetErrorString(int);

static void check(int status) {
  if (!status) return;
  fprintf(stderr, "error: %s\n", nvrtcGetErrorString(status));
  exit(1);
}

static void require(int succeeded, const char* path) {
  if (succeeded) return;
  perror(path);
  exit(1);
}

static char* fetch(Program program, int (*get_size)(Program, size_t*), int (*get)(Program, char*), size_t* size) {
  check(get_size(program, size));
  char* bytes = calloc(*size + 1, 1);
  check(get(program, bytes));
  return bytes;
}

static void save(const char* path, const char* bytes, size_t size) {
  FILE* file = fopen(path, "wb");
  require(file && fwrite(bytes, 1, size, file) == size && !fclose(file), path);
}

int main(int count, const char** words) {
  if (count < 4) return fputs("usage: nvrtc_compile SOURCE CUBIN PTX [FLAG...]\n", stderr), 2;
  char* source = NULL;
  size_t size = 0;
  FILE* file = fopen(words[1], "rb");
  require(file && getdelim(&source, &size, '\0', file) >= 0, words[1]);

  Program program;
  check(nvrtcCreateProgram(&program, source, words[1], 0, NULL, NULL));
  const int status = nvrtcCompileProgram(program, count - 4, words + 4);
  fputs(fetch(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog, &size), stderr);
  check(status);

  const char* ptx = fetch(program, nvrtcGetPTXSize, nvrtcGetPTX, &size);
  save(words[3], ptx, size - 1);
  const char* cubin = fetch(program, nvrtcGetCUBINSize, nvrtcGetCUBIN, &size);
  save(words[2], cubin, size);
}
