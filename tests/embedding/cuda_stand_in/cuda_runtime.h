// What nvcc would give a plan's source.

#include "cuda_runtime_api.h"
#include "simulator.h"

cudaError_t allow_shared(void *kernel, int bytes);
cudaError_t simulate(void (*enter)(void *, const void *), void *kernel, const void *call, unsigned blocks, unsigned threads,
                     size_t shared_bytes, cudaStream_t stream);

// These are static, because each plan has its own struct of the name Call.
template <class Call> static cudaError_t cudaFuncSetAttribute(void (*kernel)(Call), cudaFuncAttribute, int bytes) {
    return allow_shared((void *)kernel, bytes);
}

template <class Call>
static cudaError_t cudaLaunchKernel(void (*kernel)(Call), dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                                    cudaStream_t stream) {
    auto enter = [](void *function, const void *call) { ((void (*)(Call))function)(*(const Call *)call); };
    return simulate(enter, (void *)kernel, arguments[0], grid.x, block.x, shared_bytes, stream);
}
