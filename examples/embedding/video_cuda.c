/* video.c for a GPU: the arrays lie in its memory, and each call takes a stream.

       napc export examples/embedding/motion.yaml --format cuda -o build/motion-cuda
       nvcc -O2 -ftz=true -Ibuild/motion-cuda examples/embedding/video_cuda.c build/motion-cuda/[a-z]*.c* -o build/video_cuda
       build/video_cuda */

#include <stdio.h>
#include <stdlib.h>

#include "napc_motion.h"

enum { HEIGHT = 24, WIDTH = 32, FRAMES = 5, PIXELS = HEIGHT * WIDTH, BLOCKS = PIXELS / 4 };

static void stop(const char *why) {
    fprintf(stderr, "%s\n", why);
    exit(1);
}

static void check(cudaError_t error) {
    if (error != cudaSuccess) stop(cudaGetErrorString(error));
}

static float *on_device(size_t count) {
    void *data;
    check(cudaMalloc(&data, count * sizeof(float)));
    return data;
}

int main(void) {
    static float frame[PIXELS], motion[BLOCKS];
    float *device_frame = on_device(PIXELS), *device_motion = on_device(BLOCKS), *device_background = on_device(PIXELS);
    const napc_sizes sizes = {.batch = 1, .height = HEIGHT, .width = WIDTH, .steps = 1};
    const napc_in inputs[] = {[NAPC_MOTION_INPUT_video] = {device_frame, PIXELS}};
    const napc_out outputs[] = {
        [NAPC_MOTION_OUTPUT_motion] = {device_motion, BLOCKS},
        [NAPC_MOTION_OUTPUT_background] = {device_background, PIXELS},
    };
    cudaStream_t stream;
    check(cudaStreamCreate(&stream));

    napc_motion_net *net = napc_motion_create();
    for (int t = 0; t < FRAMES; ++t) {
        for (int i = 0; i < PIXELS; ++i) frame[i] = t > 0 && i / WIDTH / 2 == 5 && i % WIDTH / 2 == 3 * t;
        check(cudaMemcpyAsync(device_frame, frame, sizeof frame, cudaMemcpyHostToDevice, stream));
        if (napc_motion_step(net, sizes, inputs, outputs, stream) != NAPC_OK) stop(napc_motion_error(net));
        check(cudaMemcpyAsync(motion, device_motion, sizeof motion, cudaMemcpyDeviceToHost, stream));
        check(cudaStreamSynchronize(stream));

        int peak = 0;
        for (int i = 0; i < BLOCKS; ++i) peak = motion[i] > motion[peak] ? i : peak;
        printf("frame %d: motion %.2f at row %d, column %d\n", t, motion[peak], peak / (WIDTH / 2), peak % (WIDTH / 2));
    }
    napc_motion_destroy(net);
    check(cudaStreamDestroy(stream));
    check(cudaFree(device_frame));
    check(cudaFree(device_motion));
    check(cudaFree(device_background));
    return 0;
}
