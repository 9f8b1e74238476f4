/* As many independent multiply-adds on the widest vectors as the processor can take. */
#if defined(__AVX512F__)
enum { LANES = 16, CHAINS = 24 };
#elif defined(__AVX__)
enum { LANES = 8, CHAINS = 12 };
#elif defined(__aarch64__)
enum { LANES = 4, CHAINS = 24 };
#else
enum { LANES = 4, CHAINS = 12 };
#endif

typedef float Vector __attribute__((vector_size(4 * LANES)));

/* Returns the number of floating-point operations done. The volatiles keep the compiler from skipping any. */
double multiply_add(long rounds) {
    volatile float half = 0.5f;
    volatile Vector sink;
    Vector factor = (Vector){0} + half, sums[CHAINS];
#pragma GCC unroll 24
    for (int i = 0; i < CHAINS; i++) sums[i] = (Vector){0} + half;
    for (long round = 0; round < rounds; round++) {
#pragma GCC unroll 24
        for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + factor;
    }
#pragma GCC unroll 24
    for (int i = 0; i < CHAINS; i++) sink = sums[i];
    return 2.0 * LANES * CHAINS * rounds;
}
