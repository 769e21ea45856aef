// The build of llama.cpp includes this first. In GCC 12, _tile_loadconfig tells the optimizer that
// it reads only 8 of its 64 bytes. The others are then never written, and llama.cpp crashes on AMX.
#ifdef __AMX_TILE__
#include <immintrin.h>
// NOLINTNEXTLINE(bugprone-reserved-identifier)
#define _tile_loadconfig(config) __asm__ volatile("ldtilecfg (%0)" : : "r"(config) : "memory")
#endif
