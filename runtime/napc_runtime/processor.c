// Which prebuilt kernels this processor can run: see PROCESSORS in processors.py. This file is built for the
// machine's baseline, so it runs on all. It asks the processor itself, as /proc describes the host of an emulator.

#ifdef __x86_64__
#include <cpuid.h>

#define HAS_ALL(bits, wanted) (((bits) & (wanted)) == (wanted))

// The registers that the system saves for each thread. Instructions that use others fault.
#define SAVES_AVX 0x06u
#define SAVES_AVX512 0xe6u

#define LEAF_1_AVX (bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)
#define LEAF_7_AVX2 (bit_AVX2 | bit_BMI | bit_BMI2)
#define LEAF_7_AVX512 (bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL)

int napc_processor_level(void) {
    unsigned a, b, c, d, saved;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !HAS_ALL(c, LEAF_1_AVX)) return 0;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!HAS_ALL(saved, SAVES_AVX) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !HAS_ALL(b, LEAF_7_AVX2)) return 0;
    if (!HAS_ALL(saved, SAVES_AVX512) || !HAS_ALL(b, LEAF_7_AVX512)) return 1;
    return a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVX512BF16) ? 3 : 2;
}
#else
int napc_processor_level(void) { return 0; }
#endif
