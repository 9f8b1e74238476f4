#define NAPC_SIM_SCHEDULER
#include "simulator.h"

#include <stdlib.h>

#include "cuda_runtime_api.h"

// Tests set and read these.
extern "C" {
int stand_in_device, stand_in_shared_limit = MAX_SHARED, stand_in_allocations, stand_in_launches;
int stand_in_awaited_launches;  // those before the event that a stream last waited for
size_t stand_in_largest_allocation = 1 << 30;
cudaStream_t stand_in_stream;  // work on any other is refused
}

static void *allowed_kernel;
static size_t allowed_bytes;

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorLaunchFailure ? fault : error == cudaErrorMemoryAllocation ? "out of memory" : "invalid argument";
}

cudaError_t cudaGetDevice(int *device) {
    *device = stand_in_device;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int) {
    *value = attribute == cudaDevAttrMultiProcessorCount ? 132 : stand_in_shared_limit;
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *unused, size_t *total) {
    *unused = *total = 1 << 30;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **data, size_t bytes) {
    if (bytes > stand_in_largest_allocation || posix_memalign(data, 256, bytes)) return cudaErrorMemoryAllocation;
    memset(*data, POISON, bytes);
    ++stand_in_allocations;
    return cudaSuccess;
}

cudaError_t cudaFree(void *data) {
    free(data);
    --stand_in_allocations;
    return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
    *stream = stand_in_stream = (cudaStream_t)&stand_in_stream;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return stream == stand_in_stream ? cudaSuccess : cudaErrorInvalidValue; }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return cudaStreamSynchronize(stream); }

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus *status) {
    *status = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

struct CUevent_st {
    int launches;
};

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) { return cudaMalloc((void **)event, sizeof **event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return cudaFree(event); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    event->launches = stand_in_launches;
    return cudaStreamSynchronize(stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    stand_in_awaited_launches = event->launches;
    return cudaStreamSynchronize(stream);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
    memcpy(to, from, bytes);
    return cudaStreamSynchronize(stream);
}

cudaError_t cudaMemsetAsync(void *data, int value, size_t bytes, cudaStream_t stream) {
    memset(data, value, bytes);
    return cudaStreamSynchronize(stream);
}

cudaError_t allow_shared(void *kernel, int bytes) {
    allowed_kernel = kernel;
    allowed_bytes = bytes;
    return bytes <= stand_in_shared_limit ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t simulate(void (*enter)(void *, const void *), void *kernel, const void *call, unsigned blocks, unsigned threads,
                     size_t shared_bytes, cudaStream_t stream) {
    const size_t room = kernel == allowed_kernel ? allowed_bytes : 48 << 10;
    if (!blocks || !threads || threads > MAX_THREADS || shared_bytes > room) return cudaErrorInvalidValue;
    ++stand_in_launches;
    if (napc_sim_launch(enter, kernel, call, blocks, threads, shared_bytes, 0)) return cudaErrorLaunchFailure;
    return cudaStreamSynchronize(stream);
}
