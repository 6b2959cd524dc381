// Tells which builds this processor can run. Python asks the portable build before it loads any other.
#include <cstring>

#include "threads.h"

EXPORT int64_t evoke_cpu_runs(const char* build) {
#if defined(__x86_64__)
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (!strcmp(build, "avx2")) return avx2;
  if (!strcmp(build, "avx512")) return avx512;
  if (!strcmp(build, "avx512_vnni")) return vnni;
  if (!strcmp(build, "avx512_bf16")) return vnni && __builtin_cpu_supports("avx512bf16");
#endif
  return !strcmp(build, "portable");
}
