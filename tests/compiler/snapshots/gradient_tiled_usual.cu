/* Updates next_state(base.state).
   Registers 1 x 4 x 1 sums. */
INLINE void update_state_next_state(const cell *state_now, float *state_next_state, idx block, idx thread,
        idx first_example) {
    const idx item = 128 * block + thread;
    const idx tile_x = item % 64;
    const idx tile_y = (item / 64) % 16;
    const idx tile_k = (item / 1024) % 4;
    const idx example = item / 4096;
    const cell *state_now_own = &state_now[16384 * (wide)example];
    float *state_next_state_own = &state_next_state[16384 * (wide)(example + first_example)];
    float *state_next_state_own_tile = &state_next_state_own[4096 * tile_k + 256 * tile_y + tile_x];
    const cell *state_now_own_tile = &state_now_own[4096 * tile_k + 256 * tile_y + tile_x];
    UNROLL for (idx y = 0; y < 4; ++y)
        state_next_state_own_tile[64 * y] = __ldg(&state_now_own_tile[64 * y]);
}

/* Updates base.state.
   Registers 4 x 8 x 1 sums; staged for 1 x 4 x 32 threads. */
INLINE void update_state(const cell *state_before, const cell *image_now, cell *state_now, const float *weights,
        idx block, idx thread, idx is_read) {
    const idx block_x = block % 2;
    const idx block_y = (block / 2) % 2;
    const idx example = block / 4;
    const idx thread_x = thread % 32;
    const idx thread_y = thread / 32;
    const cell *state_before_own = &state_before[16384 * (wide)example];
    const cell *image_now_own = &image_now[4096 * (wide)example];
    cell *state_now_own = &state_now[16384 * (wide)example];
    if (is_read)
        if (thread <= 119) {
            const idx copy_x = thread % 10;
            const idx copy_y = thread / 10;
            const idx column = copied_nearby(WRAP, 8 * block_x + copy_x - 1, 16);
            {
                cell *shared_tile = &shared[40 * copy_y + 4 * copy_x];
                UNROLL_BY(1) for (idx y = copy_y; y < 34; y += 12) {
                    const idx row = copied_nearby(WRAP, 32 * block_y + y - 1, 64);
                    const cell *state_before_own_tile = &state_before_own[64 * row + 4 * column];
                    UNROLL for (idx c = 0; c < 4; ++c)
                        copy_16_bytes(&shared_tile[1360 * c], &state_before_own_tile[4096 * c], 1);
                    shared_tile = step_pointer(shared_tile, 480);
                }
            }
        }
    wait_for_copies();
    __syncthreads();
    real state_sum[4][8];
    UNROLL for (idx k = 0; k < 4; ++k) {
        UNROLL for (idx y = 0; y < 8; ++y)
            state_sum[k][y] = 0.0f;
    }
    /* 3 x 3 taps of state */
    if (is_read) {
        UNROLL_BY(1) for (idx u = 0; u < 3; ++u)
            {
                cell *shared_tile = &shared[320 * thread_y + thread_x + u];
                const float *weights_tile = &weights[4 * u];
                UNROLL_BY(1) for (idx c = 0; c < 4; c += 2) {
                    UNROLL for (idx next_c = 0; next_c < 2; ++next_c) {
                        const real state_in = shared_tile[1360 * next_c + 3];
                        const real state_in2 = shared_tile[1360 * next_c + 43];
                        const real state_in3 = shared_tile[1360 * next_c + 83];
                        const real state_in4 = shared_tile[1360 * next_c + 123];
                        const real state_in5 = shared_tile[1360 * next_c + 163];
                        const real state_in6 = shared_tile[1360 * next_c + 203];
                        const real state_in7 = shared_tile[1360 * next_c + 243];
                        const real state_in8 = shared_tile[1360 * next_c + 283];
                        UNROLL for (idx k = 0; k < 4; ++k) {
                            const real weight = one_of_4(&weights_tile[36 * next_c], k);
                            state_sum[k][0] += weight * state_in;
                            state_sum[k][1] += weight * state_in2;
                            state_sum[k][2] += weight * state_in3;
                            state_sum[k][3] += weight * state_in4;
                            state_sum[k][4] += weight * state_in5;
                            state_sum[k][5] += weight * state_in6;
                            state_sum[k][6] += weight * state_in7;
                            state_sum[k][7] += weight * state_in8;
                        }
                        const real state_in9 = shared_tile[1360 * next_c + 323];
                        UNROLL for (idx k = 0; k < 4; ++k) {
                            const real weight = one_of_4(&weights_tile[36 * next_c + 12], k);
                            state_sum[k][0] += weight * state_in2;
                            state_sum[k][1] += weight * state_in3;
                            state_sum[k][2] += weight * state_in4;
                            state_sum[k][3] += weight * state_in5;
                            state_sum[k][4] += weight * state_in6;
                            state_sum[k][5] += weight * state_in7;
                            state_sum[k][6] += weight * state_in8;
                            state_sum[k][7] += weight * state_in9;
                        }
                        const real state_in10 = shared_tile[1360 * next_c + 363];
                        UNROLL for (idx k = 0; k < 4; ++k) {
                            const real weight = one_of_4(&weights_tile[36 * next_c + 24], k);
                            state_sum[k][0] += weight * state_in3;
                            state_sum[k][1] += weight * state_in4;
                            state_sum[k][2] += weight * state_in5;
                            state_sum[k][3] += weight * state_in6;
                            state_sum[k][4] += weight * state_in7;
                            state_sum[k][5] += weight * state_in8;
                            state_sum[k][6] += weight * state_in9;
                            state_sum[k][7] += weight * state_in10;
                        }
                    }
                    shared_tile = step_pointer(shared_tile, 2720);
                    weights_tile = step_pointer(weights_tile, 72);
                }
            }
    }
    cell *state_now_own_tile = &state_now_own[2048 * block_y + 512 * thread_y + 32 * block_x + thread_x];
    const cell *image_now_own_tile = &image_now_own[2048 * block_y + 512 * thread_y + 32 * block_x + thread_x];
    UNROLL for (idx y = 0; y < 8; ++y) {
        UNROLL for (idx k = 0; k < 4; ++k)
            state_now_own_tile[4096 * k + 64 * y] = logistic(state_sum[k][y] + one_of_4(&weights[144], k) * __ldg(&image_now_own_tile[64 * y]));
    }
}

/* Updates initial base.state.
   Registers 1 x 4 x 1 sums. */
INLINE void start_state(const float *state_state, cell *state_now, idx block, idx thread, idx first_example,
        idx is_read) {
    const idx item = 128 * block + thread;
    const idx tile_x = item % 64;
    const idx tile_y = (item / 64) % 16;
    const idx tile_k = (item / 1024) % 4;
    const idx example = item / 4096;
    const float *state_state_own = &state_state[16384 * (wide)(example + first_example)];
    cell *state_now_own = &state_now[16384 * (wide)example];
    const float *state_state_own_tile = &state_state_own[4096 * tile_k + 256 * tile_y + tile_x];
    cell *state_now_own_tile = &state_now_own[4096 * tile_k + 256 * tile_y + tile_x];
    UNROLL for (idx y = 0; y < 4; ++y) {
        real state_term;
        state_term = 0.0f;
        if (is_read)
            state_term = state_state_own_tile[64 * y];
        state_now_own_tile[64 * y] = state_term;
    }
}

/* Updates base.image.
   Registers 1 x 4 x 1 sums. */
INLINE void update_image(const float *image_input, cell *image_now, idx block, idx thread, idx frame, idx frames) {
    const idx item = 128 * block + thread;
    const idx tile_x = item % 64;
    const idx tile_y = (item / 64) % 16;
    const idx example = item / 1024;
    const float *image_input_own = &image_input[4096 * (wide)(example * frames + frame)];
    cell *image_now_own = &image_now[4096 * (wide)example];
    cell *image_now_own_tile = &image_now_own[256 * tile_y + tile_x];
    const float *image_input_own_tile = &image_input_own[256 * tile_y + tile_x];
    UNROLL for (idx y = 0; y < 4; ++y)
        image_now_own_tile[64 * y] = image_input_own_tile[64 * y];
}

/* Operations that run side by side, each on a range of blocks. */
extern "C" __global__ void __launch_bounds__(128, 4) forward(const Call arguments) {
    const Call *call = &arguments;
    if ((idx)blockIdx.x <= call->integer[0] - 1) {
        update_state_next_state(call->tensor[0], call->next_state0, (idx)blockIdx.x, (idx)threadIdx.x, call->integer[1]);
        return;
    }
    if ((idx)blockIdx.x <= call->integer[2] - 1) {
        update_state(call->tensor[1], call->tensor[2], call->tensor[3], call->weights, (idx)blockIdx.x - call->integer[0], (idx)threadIdx.x, call->integer[3]);
        return;
    }
    if ((idx)blockIdx.x <= call->integer[4] - 1) {
        start_state(call->state0, call->tensor[3], (idx)blockIdx.x - call->integer[2], (idx)threadIdx.x, call->integer[1], call->integer[5]);
        return;
    }
    update_image(call->input0, call->tensor[4], (idx)blockIdx.x - call->integer[4], (idx)threadIdx.x, call->integer[6], call->integer[7]);
}

/* Updates input_gradient(image).
   Registers 1 x 8 x 1 sums. */
INLINE void update_image_input_gradient(const cell *state_error_now, float *image_input_gradient,
        const float *weights, idx block, idx thread, idx frame, idx frames) {
    const idx item = 128 * block + thread;
    const idx tile_x = item % 64;
    const idx tile_y = (item / 64) % 8;
    const idx example = item / 512;
    const cell *state_error_now_own = &state_error_now[16384 * (wide)example];
    float *image_input_gradient_own = &image_input_gradient[4096 * (wide)(example * frames + frame)];
    real image_input_gradient_sum[8];
    UNROLL for (idx y = 0; y < 8; ++y)
        image_input_gradient_sum[y] = 0.0f;
    /* 1 x 1 taps of state_error */
    {
        const cell *state_error_now_own_tile = &state_error_now_own[512 * tile_y + tile_x];
        const float *weights_tile = weights;
        UNROLL_BY(2) for (idx c = 0; c < 4; ++c) {
            const real state_error_in = __ldg(state_error_now_own_tile);
            const real state_error_in2 = __ldg(&state_error_now_own_tile[64]);
            const real state_error_in3 = __ldg(&state_error_now_own_tile[128]);
            const real state_error_in4 = __ldg(&state_error_now_own_tile[192]);
            const real state_error_in5 = __ldg(&state_error_now_own_tile[256]);
            const real state_error_in6 = __ldg(&state_error_now_own_tile[320]);
            const real state_error_in7 = __ldg(&state_error_now_own_tile[384]);
            const real state_error_in8 = __ldg(&state_error_now_own_tile[448]);
            const real weight = __ldg(weights_tile);
            image_input_gradient_sum[0] += weight * state_error_in;
            image_input_gradient_sum[1] += weight * state_error_in2;
            image_input_gradient_sum[2] += weight * state_error_in3;
            image_input_gradient_sum[3] += weight * state_error_in4;
            image_input_gradient_sum[4] += weight * state_error_in5;
            image_input_gradient_sum[5] += weight * state_error_in6;
            image_input_gradient_sum[6] += weight * state_error_in7;
            image_input_gradient_sum[7] += weight * state_error_in8;
            state_error_now_own_tile = step_pointer(state_error_now_own_tile, 4096);
            weights_tile = step_pointer(weights_tile, 1);
        }
    }
    float *image_input_gradient_own_tile = &image_input_gradient_own[512 * tile_y + tile_x];
    UNROLL for (idx y = 0; y < 8; ++y)
        image_input_gradient_own_tile[64 * y] += image_input_gradient_sum[y];
}

/* Updates initial state_gradient(base.state).
   Registers 4 x 8 x 1 sums; staged for 1 x 4 x 32 threads. */
INLINE void start_state_state_gradient(const cell *state_error_after, float *state_state_gradient,
        const float *weights, idx block, idx thread, idx first_example, idx is_read, idx is_read2) {
    const idx block_x = block % 2;
    const idx block_y = (block / 2) % 2;
    const idx example = block / 4;
    const idx thread_x = thread % 32;
    const idx thread_y = thread / 32;
    const cell *state_error_after_own = &state_error_after[16384 * (wide)example];
    float *state_state_gradient_own = &state_state_gradient[16384 * (wide)(example + first_example)];
    if (is_read)
        if (thread <= 119) {
            const idx copy_x = thread % 10;
            const idx copy_y = thread / 10;
            const idx column = copied_nearby(WRAP, 8 * block_x + copy_x - 1, 16);
            {
                cell *shared_tile = &shared[40 * copy_y + 4 * copy_x];
                UNROLL_BY(1) for (idx y = copy_y; y < 34; y += 12) {
                    const idx row = copied_nearby(WRAP, 32 * block_y + y - 1, 64);
                    const cell *state_error_after_own_tile = &state_error_after_own[64 * row + 4 * column];
                    UNROLL for (idx c = 0; c < 4; ++c)
                        copy_16_bytes(&shared_tile[1360 * c], &state_error_after_own_tile[4096 * c], 1);
                    shared_tile = step_pointer(shared_tile, 480);
                }
            }
        }
    wait_for_copies();
    __syncthreads();
    real state_state_gradient_sum[4][8];
    UNROLL for (idx k = 0; k < 4; ++k) {
        UNROLL for (idx y = 0; y < 8; ++y)
            state_state_gradient_sum[k][y] = 0.0f;
    }
    /* 3 x 3 taps of state_error */
    if (is_read) {
        UNROLL_BY(1) for (idx u = 0; u < 3; ++u)
            {
                cell *shared_tile = &shared[320 * thread_y + thread_x + u];
                const float *weights_tile = &weights[4 * u];
                UNROLL_BY(1) for (idx c = 0; c < 4; c += 2) {
                    UNROLL for (idx next_c = 0; next_c < 2; ++next_c) {
                        const real state_error_in = shared_tile[1360 * next_c + 3];
                        const real state_error_in2 = shared_tile[1360 * next_c + 43];
                        const real state_error_in3 = shared_tile[1360 * next_c + 83];
                        const real state_error_in4 = shared_tile[1360 * next_c + 123];
                        const real state_error_in5 = shared_tile[1360 * next_c + 163];
                        const real state_error_in6 = shared_tile[1360 * next_c + 203];
                        const real state_error_in7 = shared_tile[1360 * next_c + 243];
                        const real state_error_in8 = shared_tile[1360 * next_c + 283];
                        UNROLL for (idx k = 0; k < 4; ++k) {
                            const real weight = one_of_4(&weights_tile[36 * next_c], k);
                            state_state_gradient_sum[k][0] += weight * state_error_in;
                            state_state_gradient_sum[k][1] += weight * state_error_in2;
                            state_state_gradient_sum[k][2] += weight * state_error_in3;
                            state_state_gradient_sum[k][3] += weight * state_error_in4;
                            state_state_gradient_sum[k][4] += weight * state_error_in5;
                            state_state_gradient_sum[k][5] += weight * state_error_in6;
                            state_state_gradient_sum[k][6] += weight * state_error_in7;
                            state_state_gradient_sum[k][7] += weight * state_error_in8;
                        }
                        const real state_error_in9 = shared_tile[1360 * next_c + 323];
                        UNROLL for (idx k = 0; k < 4; ++k) {
                            const real weight = one_of_4(&weights_tile[36 * next_c + 12], k);
                            state_state_gradient_sum[k][0] += weight * state_error_in2;
                            state_state_gradient_sum[k][1] += weight * state_error_in3;
                            state_state_gradient_sum[k][2] += weight * state_error_in4;
                            state_state_gradient_sum[k][3] += weight * state_error_in5;
                            state_state_gradient_sum[k][4] += weight * state_error_in6;
                            state_state_gradient_sum[k][5] += weight * state_error_in7;
                            state_state_gradient_sum[k][6] += weight * state_error_in8;
                            state_state_gradient_sum[k][7] += weight * state_error_in9;
                        }
                        const real state_error_in10 = shared_tile[1360 * next_c + 363];
                        UNROLL for (idx k = 0; k < 4; ++k) {
                            const real weight = one_of_4(&weights_tile[36 * next_c + 24], k);
                            state_state_gradient_sum[k][0] += weight * state_error_in3;
                            state_state_gradient_sum[k][1] += weight * state_error_in4;
                            state_state_gradient_sum[k][2] += weight * state_error_in5;
                            state_state_gradient_sum[k][3] += weight * state_error_in6;
                            state_state_gradient_sum[k][4] += weight * state_error_in7;
                            state_state_gradient_sum[k][5] += weight * state_error_in8;
                            state_state_gradient_sum[k][6] += weight * state_error_in9;
                            state_state_gradient_sum[k][7] += weight * state_error_in10;
                        }
                    }
                    shared_tile = step_pointer(shared_tile, 2720);
                    weights_tile = step_pointer(weights_tile, 72);
                }
            }
    }
    float *state_state_gradient_own_tile = &state_state_gradient_own[2048 * block_y + 512 * thread_y + 32 * block_x + thread_x];
    UNROLL for (idx y = 0; y < 8; ++y) {
        UNROLL for (idx k = 0; k < 4; ++k) {
            real state_state_gradient_term;
            state_state_gradient_term = 0.0f;
            if (is_read2)
                state_state_gradient_term = state_state_gradient_sum[k][y];
            state_state_gradient_own_tile[4096 * k + 64 * y] = state_state_gradient_term;
        }
    }
}

/* Updates base.state error.
   Registers 4 x 8 x 1 sums; staged for 1 x 4 x 32 threads. */
INLINE void update_state_error(const cell *error_of_out_now, const cell *state_error_after, const cell *state_now,
        const float *state_next_state_gradient, cell *state_error_now, const float *weights, idx block, idx thread,
        idx first_example, idx is_read, idx is_read2, idx is_read3) {
    const idx block_x = block % 2;
    const idx block_y = (block / 2) % 2;
    const idx example = block / 4;
    const idx thread_x = thread % 32;
    const idx thread_y = thread / 32;
    const cell *error_of_out_now_own = &error_of_out_now[16384 * (wide)example];
    const cell *state_error_after_own = &state_error_after[16384 * (wide)example];
    const cell *state_now_own = &state_now[16384 * (wide)example];
    const float *state_next_state_gradient_own = &state_next_state_gradient[16384 * (wide)(example + first_example)];
    cell *state_error_now_own = &state_error_now[16384 * (wide)example];
    if (is_read)
        if (thread <= 119) {
            const idx copy_x = thread % 10;
            const idx copy_y = thread / 10;
            const idx column = copied_nearby(WRAP, 8 * block_x + copy_x - 1, 16);
            {
                cell *shared_tile = &shared[40 * copy_y + 4 * copy_x];
                UNROLL_BY(1) for (idx y = copy_y; y < 34; y += 12) {
                    const idx row = copied_nearby(WRAP, 32 * block_y + y - 1, 64);
                    const cell *state_error_after_own_tile = &state_error_after_own[64 * row + 4 * column];
                    UNROLL for (idx c = 0; c < 4; ++c)
                        copy_16_bytes(&shared_tile[1360 * c], &state_error_after_own_tile[4096 * c], 1);
                    shared_tile = step_pointer(shared_tile, 480);
                }
            }
        }
    wait_for_copies();
    __syncthreads();
    real state_error_sum[4][8];
    UNROLL for (idx k = 0; k < 4; ++k) {
        UNROLL for (idx y = 0; y < 8; ++y)
            state_error_sum[k][y] = 0.0f;
    }
    /* 3 x 3 taps of state_error */
    if (is_read) {
        UNROLL_BY(1) for (idx u = 0; u < 3; ++u)
            {
                cell *shared_tile = &shared[320 * thread_y + thread_x + u];
                const float *weights_tile = &weights[4 * u];
                UNROLL_BY(1) for (idx c = 0; c < 4; c += 2) {
                    UNROLL for (idx next_c = 0; next_c < 2; ++next_c) {
                        const real state_error_in = shared_tile[1360 * next_c + 3];
                        const real state_error_in2 = shared_tile[1360 * next_c + 43];
                        const real state_error_in3 = shared_tile[1360 * next_c + 83];
                        const real state_error_in4 = shared_tile[1360 * next_c + 123];
                        const real state_error_in5 = shared_tile[1360 * next_c + 163];
                        const real state_error_in6 = shared_tile[1360 * next_c + 203];
                        const real state_error_in7 = shared_tile[1360 * next_c + 243];
                        const real state_error_in8 = shared_tile[1360 * next_c + 283];
                        UNROLL for (idx k = 0; k < 4; ++k) {
                            const real weight = one_of_4(&weights_tile[36 * next_c], k);
                            state_error_sum[k][0] += weight * state_error_in;
                            state_error_sum[k][1] += weight * state_error_in2;
                            state_error_sum[k][2] += weight * state_error_in3;
                            state_error_sum[k][3] += weight * state_error_in4;
                            state_error_sum[k][4] += weight * state_error_in5;
                            state_error_sum[k][5] += weight * state_error_in6;
                            state_error_sum[k][6] += weight * state_error_in7;
                            state_error_sum[k][7] += weight * state_error_in8;
                        }
                        const real state_error_in9 = shared_tile[1360 * next_c + 323];
                        UNROLL for (idx k = 0; k < 4; ++k) {
                            const real weight = one_of_4(&weights_tile[36 * next_c + 12], k);
                            state_error_sum[k][0] += weight * state_error_in2;
                            state_error_sum[k][1] += weight * state_error_in3;
                            state_error_sum[k][2] += weight * state_error_in4;
                            state_error_sum[k][3] += weight * state_error_in5;
                            state_error_sum[k][4] += weight * state_error_in6;
                            state_error_sum[k][5] += weight * state_error_in7;
                            state_error_sum[k][6] += weight * state_error_in8;
                            state_error_sum[k][7] += weight * state_error_in9;
                        }
                        const real state_error_in10 = shared_tile[1360 * next_c + 363];
                        UNROLL for (idx k = 0; k < 4; ++k) {
                            const real weight = one_of_4(&weights_tile[36 * next_c + 24], k);
                            state_error_sum[k][0] += weight * state_error_in3;
                            state_error_sum[k][1] += weight * state_error_in4;
                            state_error_sum[k][2] += weight * state_error_in5;
                            state_error_sum[k][3] += weight * state_error_in6;
                            state_error_sum[k][4] += weight * state_error_in7;
                            state_error_sum[k][5] += weight * state_error_in8;
                            state_error_sum[k][6] += weight * state_error_in9;
                            state_error_sum[k][7] += weight * state_error_in10;
                        }
                    }
                    shared_tile = step_pointer(shared_tile, 2720);
                    weights_tile = step_pointer(weights_tile, 72);
                }
            }
    }
    const cell *error_of_out_now_own_tile = &error_of_out_now_own[2048 * block_y + 512 * thread_y + 32 * block_x + thread_x];
    const float *state_next_state_gradient_own_tile = &state_next_state_gradient_own[2048 * block_y + 512 * thread_y + 32 * block_x + thread_x];
    const cell *state_now_own_tile = &state_now_own[2048 * block_y + 512 * thread_y + 32 * block_x + thread_x];
    cell *state_error_now_own_tile = &state_error_now_own[2048 * block_y + 512 * thread_y + 32 * block_x + thread_x];
    UNROLL for (idx y = 0; y < 8; ++y) {
        UNROLL for (idx k = 0; k < 4; ++k) {
            real state_error_term;
            state_error_term = 0.0f;
            if (is_read2)
                state_error_term = __ldg(&error_of_out_now_own_tile[4096 * k + 64 * y]);
            real state_error_term2;
            state_error_term2 = 0.0f;
            if (is_read3)
                state_error_term2 = state_next_state_gradient_own_tile[4096 * k + 64 * y];
            const real state_error_add = state_error_sum[k][y] + state_error_term + state_error_term2;
            const real state_in = __ldg(&state_now_own_tile[4096 * k + 64 * y]);
            state_error_now_own_tile[4096 * k + 64 * y] = state_error_add * (state_in * (1.0f - state_in));
        }
    }
}

/* Updates error of out.
   Registers 1 x 1 x 4 sums; 16-byte loads and stores. */
INLINE void update_error_of_out(const cell *target_of_out_now, const cell *state_now, cell *error_of_out_now,
        const float *step_weights, idx block, idx thread, idx t, idx is_read, idx is_read2) {
    const idx item = 128 * block + thread;
    const idx tile_x = item % 16;
    const idx tile_y = (item / 16) % 64;
    const idx tile_k = (item / 1024) % 4;
    const idx example = item / 4096;
    const cell *target_of_out_now_own = &target_of_out_now[16384 * (wide)example];
    const cell *state_now_own = &state_now[16384 * (wide)example];
    cell *error_of_out_now_own = &error_of_out_now[16384 * (wide)example];
    real error_of_out_chunk[4];
    const float *step_weights_tile = &step_weights[t];
    const cell *target_of_out_now_own_tile = &target_of_out_now_own[4096 * tile_k + 64 * tile_y + 4 * tile_x];
    const cell *state_now_own_tile = &state_now_own[4096 * tile_k + 64 * tile_y + 4 * tile_x];
    UNROLL for (idx x = 0; x < 4; ++x) {
        const float error_of_out_term = step_weights_tile[0];
        real error_of_out_term2;
        error_of_out_term2 = 0.0f;
        if (is_read) {
            const real target_of_out_in = one_of_4(target_of_out_now_own_tile, x);
            error_of_out_term2 = target_of_out_in;
        }
        real error_of_out_term3;
        error_of_out_term3 = 0.0f;
        if (is_read2) {
            const real target_of_out_in = one_of_4(target_of_out_now_own_tile, x);
            error_of_out_term3 = error_of_out_term * (one_of_4(state_now_own_tile, x) - target_of_out_in);
        }
        const real error_of_out_if_equal = if_equal(error_of_out_term, 0.0f, 0.0f, error_of_out_term2 + error_of_out_term3);
        error_of_out_chunk[x] = error_of_out_if_equal;
    }
    cell *error_of_out_now_own_tile = &error_of_out_now_own[4096 * tile_k + 64 * tile_y + 4 * tile_x];
    store_4(error_of_out_now_own_tile, error_of_out_chunk);
}

/* Updates target of out.
   Registers 1 x 4 x 1 sums. */
INLINE void update_target_of_out(const float *out_target, cell *target_of_out_now, idx block, idx thread, idx frame,
        idx frames) {
    const idx item = 128 * block + thread;
    const idx tile_x = item % 64;
    const idx tile_y = (item / 64) % 16;
    const idx tile_k = (item / 1024) % 4;
    const idx example = item / 4096;
    const float *out_target_own = &out_target[16384 * (wide)(example * frames + frame)];
    cell *target_of_out_now_own = &target_of_out_now[16384 * (wide)example];
    cell *target_of_out_now_own_tile = &target_of_out_now_own[4096 * tile_k + 256 * tile_y + tile_x];
    const float *out_target_own_tile = &out_target_own[4096 * tile_k + 256 * tile_y + tile_x];
    UNROLL for (idx y = 0; y < 4; ++y)
        target_of_out_now_own_tile[64 * y] = out_target_own_tile[64 * y];
}

/* Operations that run side by side, each on a range of blocks. */
extern "C" __global__ void __launch_bounds__(128, 4) backward(const Call arguments) {
    const Call *call = &arguments;
    if ((idx)blockIdx.x <= call->integer[0] - 1) {
        update_image_input_gradient(call->tensor[0], call->input_gradient0, &call->weights[call->integer[1]], (idx)blockIdx.x, (idx)threadIdx.x, call->integer[2], call->integer[3]);
        return;
    }
    if ((idx)blockIdx.x <= call->integer[4] - 1) {
        start_state_state_gradient(call->tensor[1], call->state_gradient0, &call->weights[call->integer[5]], (idx)blockIdx.x - call->integer[0], (idx)threadIdx.x, call->integer[6], call->integer[7], call->integer[8]);
        return;
    }
    if ((idx)blockIdx.x <= call->integer[9] - 1) {
        update_state_error(call->tensor[2], call->tensor[1], call->tensor[3], call->next_state_gradient0, call->tensor[4], &call->weights[call->integer[10]], (idx)blockIdx.x - call->integer[4], (idx)threadIdx.x, call->integer[6], call->integer[7], call->integer[11], call->integer[12]);
        return;
    }
    if ((idx)blockIdx.x <= call->integer[13] - 1) {
        update_error_of_out(call->tensor[5], call->tensor[6], call->tensor[7], call->step_weights, (idx)blockIdx.x - call->integer[9], (idx)threadIdx.x, call->integer[14], call->integer[15], call->integer[16]);
        return;
    }
    update_target_of_out(call->target0, call->tensor[8], (idx)blockIdx.x - call->integer[13], (idx)threadIdx.x, call->integer[17], call->integer[18]);
}

/* Sums the gradient of loss.
   Registers 4 x 1 x 1 x 1 weights, over all steps of a segment; 264 slices of the cells, each for a warp. */
INLINE void gradient_of_loss(const cell *error_of_out_steps, const float *step_weights, partial *partials, idx block,
        idx thread, idx segment_steps, idx examples, idx first_step, idx first_output, idx pullback, idx steps,
        idx target0_frames, idx segment, idx is_first) {
    const idx worker = 128 * block + thread;
    const idx lane = worker % 32;
    const idx slice = worker / 32;
    real weight_sum[4];
    UNROLL for (idx i = 0; i < 4; ++i)
        weight_sum[i] = 0.0f;
    for (idx unit = slice; unit < examples * segment_steps; unit += 264) {
        const idx step = unit % segment_steps;
        const idx example = unit / segment_steps;
        const idx t = first_step + step;
        if (1 <= t && t <= steps && first_output <= t && 1 <= target0_frames && pullback == 0) {
            const idx slot = t % (segment + 2);
            const cell *error_of_out_steps_own = &error_of_out_steps[16384 * (wide)(example + examples * slot)];
            for (idx place = lane; place < 1024; place += 32) {
                const idx tile_x = place % 64;
                const idx tile_y = place / 64;
                real error[4][4];
                const float *step_weights_tile = &step_weights[t];
                const cell *error_of_out_steps_own_tile = &error_of_out_steps_own[256 * tile_y + tile_x];
                UNROLL for (idx y = 0; y < 4; ++y) {
                    UNROLL for (idx k = 0; k < 4; ++k) {
                        const float error_term = step_weights_tile[0];
                        const real error_of_out_in = error_of_out_steps_own_tile[4096 * k + 64 * y];
                        const real error_if_equal = if_equal(error_term, 0.0f, 0.0f, error_of_out_in * (error_of_out_in * (0.5f / error_term)));
                        error[y][k] = error_if_equal;
                    }
                }
                UNROLL for (idx y = 0; y < 4; ++y) {
                    UNROLL for (idx k = 0; k < 4; ++k)
                        weight_sum[k] += error[y][k];
                }
            }
        }
    }
    partial *partials_tile = &partials[4 * slice];
    add_warp_sums(partials_tile, weight_sum, lane, is_first);
}

/* Sums the gradient of base.state.input.weights.
   Registers 4 x 1 x 1 x 1 weights, each for 128 threads; 264 blocks in 1 groups, which also sum the next 1; errors 4
   x 16 x 64 staged in 16-byte copies, sources 1 x 16 x 64 staged in 16-byte copies, sources 4 x 18 x 72 staged in
   16-byte copies. */
INLINE void gradient_of_state_input_weights(const cell *state_error_steps, const cell *image_steps,
        const cell *state_steps, partial *partials, idx block, idx thread, idx segment_steps, idx examples,
        idx first_step, idx steps, idx states_given, idx segment, idx has_sequence_input, idx is_first) {
    const idx lane = thread;
    real weight_sum[4];
    UNROLL for (idx i = 0; i < 4; ++i)
        weight_sum[i] = 0.0f;
    const idx lane2 = thread % 64;
    const idx tile_c = thread / 64;
    real weight_sum2[72];
    UNROLL for (idx i = 0; i < 72; ++i)
        weight_sum2[i] = 0.0f;
    for (idx unit = block; unit < 4 * examples * segment_steps; unit += 264) {
        const idx patch_y = unit % 4;
        const idx step = (unit / 4) % segment_steps;
        const idx example = (unit / 4) / segment_steps;
        const idx t = first_step + step;
        const idx runs = step <= segment_steps - 1 && 1 <= first_step + step && first_step + step <= steps;
        const idx runs2 = step <= segment_steps - 1 && 1 <= first_step + step && first_step + step <= steps && ((2 <= first_step + step) || (1 <= states_given));
        if (runs || runs2) {
            __syncthreads();
            const idx copier = opaque(thread);
            const idx slot = t % (segment + 2);
            const cell *state_error_steps_own = &state_error_steps[16384 * (wide)(example + examples * slot)];
            const idx copy_x = (copier % 128) % 16;
            const idx copy_y = (copier % 128) / 16;
            const idx column = copy_x;
            UNROLL_BY(1) for (idx y = copy_y; y < 16; y += 8) {
                const idx row = 16 * patch_y + y;
                cell *shared_tile = &shared[64 * y + 4 * copy_x];
                const cell *state_error_steps_own_tile = &state_error_steps_own[64 * row + 4 * column];
                UNROLL for (idx c = 0; c < 4; ++c)
                    copy_16_bytes(&shared_tile[1024 * c], &state_error_steps_own_tile[4096 * c], 1);
            }
            const idx slot2 = has_sequence_input ? (((t % segment) == 0) ? (t / segment) + segment - 1 : (t % segment) - 1) : 0;
            const cell *image_steps_own = &image_steps[4096 * (wide)(example + examples * slot2)];
            if (runs) {
                const idx column2 = copied_nearby(WRAP, copy_x, 16);
                UNROLL_BY(1) for (idx y = copy_y; y < 16; y += 8) {
                    const idx row = copied_nearby(WRAP, 16 * patch_y + y, 64);
                    cell *shared_tile = &shared[64 * y + 4 * copy_x];
                    const cell *image_steps_own_tile = &image_steps_own[64 * row + 4 * column2];
                    copy_16_bytes(&shared_tile[4096], image_steps_own_tile, 1);
                }
            }
            const idx slot3 = (((t - 1) % segment) == 0) ? ((t - 1) / segment) + segment - 1 : ((t - 1) % segment) - 1;
            const cell *state_steps_own = &state_steps[16384 * (wide)(example + examples * slot3)];
            if (runs2)
                if ((copier % 128) <= 125) {
                    const idx copy_x2 = (copier % 128) % 18;
                    const idx copy_y2 = (copier % 128) / 18;
                    const idx column2 = copied_nearby(WRAP, copy_x2 - 1, 16);
                    UNROLL_BY(1) for (idx y = copy_y2; y < 18; y += 7) {
                        const idx row = copied_nearby(WRAP, 16 * patch_y + y - 1, 64);
                        cell *shared_tile = &shared[72 * y + 4 * copy_x2];
                        const cell *state_steps_own_tile = &state_steps_own[64 * row + 4 * column2];
                        UNROLL for (idx c = 0; c < 4; ++c)
                            copy_16_bytes(&shared_tile[1296 * c + 5120], &state_steps_own_tile[4096 * c], 1);
                    }
                }
            wait_for_copies();
            __syncthreads();
            if (runs) {
                const idx end = 256;
                UNROLL_BY(1) for (idx place = lane; place < end; place += 128) {
                    const idx chunk = place % 16;
                    const idx patch_row = place / 16;
                    cell *shared_tile = &shared[64 * patch_row + 4 * chunk];
                    {
                        real error[4][4];
                        UNROLL for (idx k = 0; k < 4; ++k) {
                            UNROLL for (idx x = 0; x < 4; ++x)
                                error[k][x] = element_of_4(&shared_tile[1024 * k], x);
                        }
                        UNROLL for (idx x = 0; x < 4; ++x) {
                            const real source = element_of_4(&shared_tile[4096], x);
                            UNROLL for (idx k = 0; k < 4; ++k)
                                weight_sum[k] += error[k][x] * source;
                        }
                    }
                }
            }
            if (runs2) {
                const idx end = 256;
                UNROLL_BY(1) for (idx place = lane2; place < end; place += 64) {
                    const idx chunk = place % 16;
                    const idx patch_row = place / 16;
                    cell *shared_tile = &shared[64 * patch_row + 4 * chunk];
                    cell *shared_tile2 = &shared[2592 * tile_c + 72 * patch_row + 4 * chunk];
                    {
                        real error[4][4];
                        UNROLL for (idx k = 0; k < 4; ++k) {
                            UNROLL for (idx x = 0; x < 4; ++x)
                                error[k][x] = element_of_4(&shared_tile[1024 * k], x);
                        }
                        UNROLL for (idx c = 0; c < 2; ++c) {
                            UNROLL for (idx v = 0; v < 3; ++v) {
                                UNROLL for (idx x = 0; x < 4; ++x) {
                                    UNROLL for (idx u = 0; u < 3; ++u) {
                                        const real source = element_of_4(&shared_tile2[1296 * c + 72 * v + 5120], u + x + 3);
                                        UNROLL for (idx k = 0; k < 4; ++k)
                                            weight_sum2[36 * c + 12 * v + 4 * u + k] += error[k][x] * source;
                                    }
                                }
                            }
                        }
                    }
                }
            }
        }
    }
    __syncthreads();
    cell *shared_tile = &shared[4 * (thread / 32)];
    add_warp_sums(shared_tile, weight_sum, thread % 32, 1);
    __syncthreads();
    UNROLL_BY(1) for (idx i = lane; i < 4; i += 128) {
        cell *shared_tile2 = &shared[i];
        const real total = shared_tile2[0] + shared_tile2[4] + shared_tile2[8] + shared_tile2[12];
        partial *partials_tile = &partials[4 * block + i];
        partials_tile[0] = select(is_first, total, partials_tile[0] + total);
    }
    __syncthreads();
    cell *shared_tile2 = &shared[72 * (thread / 32)];
    add_warp_sums(shared_tile2, weight_sum2, thread % 32, 1);
    __syncthreads();
    UNROLL_BY(1) for (idx i = lane2; i < 72; i += 64) {
        cell *shared_tile3 = &shared[144 * (thread / 64) + i];
        const real total = shared_tile3[0] + shared_tile3[72];
        partial *partials_tile = &partials[144 * block + 72 * tile_c + i];
        partials_tile[1056] = select(is_first, total, partials_tile[1056] + total);
    }
}

/* Operations that run side by side, each on a range of blocks. */
extern "C" __global__ void __launch_bounds__(128, 3) weight_gradients(const Call arguments) {
    const Call *call = &arguments;
    if ((idx)blockIdx.x <= call->integer[0] - 1) {
        gradient_of_loss(call->tensor[0], call->step_weights, call->partials, (idx)blockIdx.x, (idx)threadIdx.x, call->integer[1], call->integer[2], call->integer[3], call->integer[4], call->integer[5], call->integer[6], call->integer[7], call->integer[8], call->integer[9]);
        return;
    }
    gradient_of_state_input_weights(call->tensor[1], call->tensor[2], call->tensor[3], &call->partials[call->integer[10]], (idx)blockIdx.x - call->integer[0], (idx)threadIdx.x, call->integer[1], call->integer[2], call->integer[3], call->integer[6], call->integer[11], call->integer[8], call->integer[12], call->integer[9]);
}

/* The gradient of parameter p, from its partial sums, always in the same order. The last one is the loss. */
INLINE partial sum_partials(const Call *call, const partial *partials, idx p) {
    partial sum = 0;
    for (const int *run = call->sum_runs + 3 * call->sum_starts[p]; run < call->sum_runs + 3 * call->sum_starts[p + 1]; run += 3)
        for (idx i = 0; i < run[2]; ++i) sum += partials[run[0] + i * run[1]];
    return sum;
}

/* Adds up the slices' partial sums, a thread for each parameter. */
extern "C" __global__ void __launch_bounds__(128) napc_reduce(const Call arguments) {
    const idx p = blockIdx.x * 128 + threadIdx.x;
    if (p <= 148) arguments.gradient[p] = sum_partials(&arguments, arguments.partials, p);
}
