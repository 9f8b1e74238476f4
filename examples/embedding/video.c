/* Steps through a synthetic video of a moving square, and prints where the network sees the most motion.

       napc export examples/embedding/motion.yaml -o build/motion
       cc -O2 -march=native -Ibuild/motion examples/embedding/video.c build/motion/[a-z]*.c -lm -pthread -o build/video
       build/video [WEIGHTS] */

#include <stdio.h>
#include <stdlib.h>

#include "napc_motion.h"

enum { HEIGHT = 24, WIDTH = 32, FRAMES = 5 };

static void check(napc_motion_net *net, napc_status status) {
    if (status == NAPC_OK) return;
    fprintf(stderr, "%s\n", napc_motion_error(net));
    napc_motion_destroy(net);
    exit(1);
}

int main(int count, char **arguments) {
    static float frame[HEIGHT * WIDTH], background[HEIGHT * WIDTH], motion[HEIGHT / 2 * WIDTH / 2];
    const napc_sizes sizes = {.batch = 1, .height = HEIGHT, .width = WIDTH, .steps = 1};
    const napc_in inputs[] = {[NAPC_MOTION_INPUT_video] = {frame, HEIGHT * WIDTH}};
    const napc_out outputs[] = {
        [NAPC_MOTION_OUTPUT_motion] = {motion, HEIGHT / 2 * WIDTH / 2},
        [NAPC_MOTION_OUTPUT_background] = {background, HEIGHT * WIDTH},
    };
    const napc_shape blocks = napc_motion_output_shape(NAPC_MOTION_OUTPUT_motion, sizes);

    napc_motion_net *net = napc_motion_create();
    if (count > 1) check(net, napc_motion_load_weights(net, arguments[1]));
    for (int t = 0; t < FRAMES; ++t) {
        for (int i = 0; i < HEIGHT * WIDTH; ++i) frame[i] = t > 0 && i / WIDTH / 2 == 5 && i % WIDTH / 2 == 3 * t;
        check(net, napc_motion_step(net, sizes, inputs, outputs));

        size_t peak = 0;
        for (size_t i = 0; i < blocks.count; ++i) peak = motion[i] > motion[peak] ? i : peak;
        printf("frame %d: motion %.2f at row %d, column %d\n", t, motion[peak], (int)(peak / blocks.columns),
               (int)(peak % blocks.columns));
    }
    napc_motion_destroy(net);
    return 0;
}
