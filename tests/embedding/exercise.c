/* Takes two exports through all their plans and through bad weights, for the sanitizers to watch.
   Arrays are allocated to the byte. The argument is a weights file for `motion`. */

#include <assert.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "napc_motion.h"
#include "napc_pool.h"

static napc_out filled(size_t count) {
    const napc_out array = {malloc(count * sizeof(float)), count};
    for (size_t i = 0; i < count; ++i) array.data[i] = (float)(i % 7) / 7;
    return array;
}

static napc_in in(napc_out array) { return (napc_in){array.data, array.count}; }

static void check_and_free(napc_out array) {
    for (size_t i = 0; i < array.count; ++i) assert(isfinite(array.data[i]));
    free(array.data);
}

static void call_motion(napc_motion_net *net, napc_sizes sizes, size_t frames, int with_gradient) {
    const napc_out video = filled(frames * napc_motion_input_shape(0, sizes).count);
    const napc_out outputs[] = {filled(frames * napc_motion_output_shape(0, sizes).count), filled(video.count)};
    const napc_out gradient = filled(NAPC_MOTION_PARAMETERS + 1);
    const napc_in inputs[] = {in(video)}, targets[] = {in(outputs[0]), {NULL, 0}};
    if (with_gradient) assert(napc_motion_gradient(net, sizes, inputs, targets, (napc_in){NULL, 0}, gradient) == NAPC_OK);
    const napc_out of_video = filled(video.count), of_parameters = {gradient.data, NAPC_MOTION_PARAMETERS};
    if (with_gradient) assert(napc_motion_pullback(net, sizes, inputs, targets, of_parameters, &of_video) == NAPC_OK);
    check_and_free(of_video);
    assert(napc_motion_run(net, sizes, inputs, outputs) == NAPC_OK);
    napc_motion_reset(net);
    for (int t = 0; t < 3 && frames == 1; ++t) assert(napc_motion_step(net, sizes, inputs, outputs) == NAPC_OK);
    check_and_free(video);
    check_and_free(outputs[0]);
    check_and_free(outputs[1]);
    check_and_free(gradient);
}

static void *exercise_motion(void *threads) {
    napc_motion_net *net = napc_motion_create();
    assert(napc_motion_set_threads(net, *(int *)threads) == NAPC_OK);
    call_motion(net, (napc_sizes){1, 1, 1, 1}, 1, 1);
    call_motion(net, (napc_sizes){1, 37, 41, 4}, 4, 1);
    call_motion(net, (napc_sizes){35, 5, 3, 6}, 1, 1);
    call_motion(net, (napc_sizes){0, 5, 3, 6}, 1, 1);
    call_motion(net, (napc_sizes){1, 701, 703, 2}, 1, 0);
    napc_motion_destroy(net);
    return NULL;
}

static void read_damaged_weights(const char *path) {
    unsigned char whole[4096];
    FILE *file = fopen(path, "rb");
    const size_t size = fread(whole, 1, sizeof whole, file);
    fclose(file);
    napc_motion_net *net = napc_motion_create();
    assert(napc_motion_load_weights(net, path) == NAPC_OK);
    for (size_t cut = 0; cut < size; ++cut) {
        unsigned char *part = malloc(cut);
        memcpy(part, whole, cut);
        assert(napc_motion_read_weights(net, part, cut) == NAPC_BAD_WEIGHTS);
        free(part);
        for (const char *wrong = "\"\\{}[],:9\xff"; *wrong; ++wrong) {
            unsigned char *changed = memcpy(malloc(size), whole, size);
            changed[cut] = (unsigned char)*wrong;
            const napc_status status = napc_motion_read_weights(net, changed, size);
            assert(status == NAPC_OK || status == NAPC_BAD_WEIGHTS);
            free(changed);
        }
    }
    napc_motion_destroy(net);
}

static void exercise_pool(void) {
    napc_pool_net *net = napc_pool_create();
    const float image[] = {1, 2, 3, 4};
    float sum;
    const napc_in input = {image, 4};
    const napc_out output = {&sum, 1};
    assert(NAPC_POOL_INPUT_float == 0 && NAPC_POOL_OUTPUT_NAN == 0 && !napc_pool_parameter(0));
    assert(napc_pool_run(net, napc_pool_usual_sizes(1), &input, &output) == NAPC_OK);
    assert(napc_pool_run(net, (napc_sizes){1, 1, 4, 1}, &input, &output) == NAPC_BAD_ARGUMENT);
    printf("%g; %s\n", sum, napc_pool_error(net));
    napc_pool_destroy(net);
}

int main(int count, char **arguments) {
    assert(count == 2);
    int threads[] = {1, 3};
    pthread_t other;
    assert(!pthread_create(&other, NULL, exercise_motion, &threads[0]));
    exercise_motion(&threads[1]);
    pthread_join(other, NULL);
    read_damaged_weights(arguments[1]);
    exercise_pool();
    return 0;
}
