/* Calls the Halide pipeline on plain arrays, and keeps its buffers between calls to spare it page faults. */
#include <stdlib.h>

#include "contrast_norm.h"

/* Sits in front of each buffer. */
typedef struct Block {
    _Alignas(128) struct Block *next;
    size_t size;
} Block;

static _Thread_local Block *spare;

static void *take(void *context, size_t size) {
    Block **link = &spare;
    while (*link && (*link)->size != size) link = &(*link)->next;
    Block *block = *link;
    if (block) {
        *link = block->next;
    } else {
        /* Halide may read a vector past the end. */
        block = aligned_alloc(sizeof(Block), (size / sizeof(Block) + 3) * sizeof(Block));
        if (!block) return NULL;
        block->size = size;
    }
    return block + 1;
}

static void give_back(void *context, void *buffer) {
    Block *block = (Block *)buffer - 1;
    block->next = spare;
    spare = block;
}

int run(float *image, float *result, int height, int width, int threads) {
    halide_dimension_t shape[] = {{0, width, 1}, {0, height, width}};
    halide_buffer_t in = {.host = (uint8_t *)image, .type = {halide_type_float, 32, 1}, .dimensions = 2, .dim = shape};
    halide_buffer_t out = in;
    out.host = (uint8_t *)result;
    halide_set_custom_malloc(take);
    halide_set_custom_free(give_back);
    halide_set_num_threads(threads);
    return contrast_norm(&in, &out);
}
