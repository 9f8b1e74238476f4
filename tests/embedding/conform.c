/* Runs an export named `case` on a conformance case, in the current folder. The arguments are the batch, height, width
   and steps. Arrays are raw float32 files: it reads inputN and targetN, and writes outputN and gradient0. */

#include <stdio.h>
#include <stdlib.h>

#include "napc_case.h"

#define CHECK(call) if ((call) != NAPC_OK) return fputs(napc_case_error(net), stderr), 1

static FILE *open_array(const char *role, int number, const char *mode) {
    char name[32];
    snprintf(name, sizeof name, "%s%d", role, number);
    return fopen(name, mode);
}

static napc_in read_array(const char *role, int number) {
    FILE *file = open_array(role, number, "rb");
    if (!file) return (napc_in){NULL, 0};
    fseek(file, 0, SEEK_END);
    const size_t bytes = ftell(file);
    rewind(file);
    float *data = malloc(bytes);
    return (napc_in){data, fread(data, 1, bytes, file) / sizeof(float)};
}

static void write_array(const char *role, int number, napc_out array) {
    fwrite(array.data, sizeof(float), array.count, open_array(role, number, "wb"));
}

static napc_out new_array(size_t count) { return (napc_out){malloc(count * sizeof(float)), count}; }

int main(int count, char **words) {
    if (count != 5) return 2;
    const napc_sizes sizes = {atol(words[1]), atol(words[2]), atol(words[3]), atol(words[4])};
    napc_case_net *net = napc_case_create();
    CHECK(napc_case_set_threads(net, 3));
    napc_in inputs[NAPC_CASE_INPUTS];
    napc_out outputs[NAPC_CASE_OUTPUTS];
    for (int i = 0; i < NAPC_CASE_INPUTS; ++i) inputs[i] = read_array("input", i);
    for (int i = 0; i < NAPC_CASE_OUTPUTS; ++i) outputs[i] = new_array(sizes.steps * napc_case_output_shape(i, sizes).count);
    CHECK(napc_case_run(net, sizes, inputs, outputs));
    for (int i = 0; i < NAPC_CASE_OUTPUTS; ++i) write_array("output", i, outputs[i]);
#ifdef WITH_GRADIENT
    napc_in targets[NAPC_CASE_OUTPUTS];
    for (int i = 0; i < NAPC_CASE_OUTPUTS; ++i) targets[i] = read_array("target", i);
    const napc_out gradient = new_array(NAPC_CASE_PARAMETERS + 1);
    CHECK(napc_case_gradient(net, sizes, inputs, targets, (napc_in){NULL, 0}, gradient));
    write_array("gradient", 0, gradient);
#endif
    return 0;
}
