/* Updates base.image.
   Sources from global memory; registers 1 x 1 x 1 sums. */
INLINE void update0_base_image(const Call *call, idx t, idx block, idx thread) {
    const idx steps = call->steps;
    const idx has_sequence_input = call->has_sequence_input;
    const idx input0_frames = call->input0_frames;
    const idx segment = call->segment;
    const idx first_example = call->first_example;
    const idx examples = call->examples;
    const idx item = 128 * block + thread;
    const idx tile_x = item % 64;
    const idx tile_y = (item / 64) % 64;
    const idx example = (item / 64) / 64;
    const idx slot = has_sequence_input ? (((t % segment) == 0) ? (t / segment) + segment - 1 : (t % segment) - 1) : 0;
    cell *b0_base_image = call->b0_base_image + (wide)(example + examples * slot) * (4096);
    float *input0 = call->input0 + (wide)(example * input0_frames + first_example * input0_frames + most(input0_frames + t - steps - 1, 0)) * (4096);
    auto *cells = &b0_base_image[64 * tile_y + tile_x];
    cells[0] = input0[64 * tile_y + tile_x];
}

/* Updates initial base.state.
   Sources from global memory; registers 1 x 1 x 1 sums. */
INLINE void update1_initial_base_state(const Call *call, idx t, idx block, idx thread) {
    const idx steps = call->steps;
    const idx state0_frames = call->state0_frames;
    const idx segment = call->segment;
    const idx first_example = call->first_example;
    const idx examples = call->examples;
    const idx item = 128 * block + thread;
    const idx tile_x = item % 64;
    const idx tile_y = (item / 64) % 64;
    const idx tile_k = ((item / 64) / 64) % 4;
    const idx example = ((item / 64) / 64) / 4;
    const idx slot = ((t % segment) == 0) ? (t / segment) + segment - 1 : (t % segment) - 1;
    cell *b1_base_state = call->b1_base_state + (wide)(example + examples * slot) * (16384);
    real term = 0.0f;
    if (1 <= state0_frames) {
        float *state0 = call->state0 + (wide)(example * state0_frames + first_example * state0_frames + most(state0_frames + t - steps - 1, 0)) * (16384);
        term = state0[4096 * tile_k + 64 * tile_y + tile_x];
    }
    auto *cells = &b1_base_state[4096 * tile_k + 64 * tile_y + tile_x];
    cells[0] = term;
}

/* Updates base.state.
   Sources staged for 1 x 4 x 32 threads; registers 4 x 8 x 1 sums. */
INLINE void update2_base_state(const Call *call, idx t, idx block, idx thread) {
    const idx has_sequence_input = call->has_sequence_input;
    const idx segment = call->segment;
    const idx examples = call->examples;
    const float *weights = call->weights;
    const idx block_x = block % 2;
    const idx block_y = (block / 2) % 2;
    const idx example = (block / 2) / 2;
    const idx thread_x = thread % 32;
    const idx thread_y = thread / 32;
    const idx slot = (((t - 1) % segment) == 0) ? ((t - 1) / segment) + segment - 1 : ((t - 1) % segment) - 1;
    cell *b1_base_state_before = call->b1_base_state + (wide)(example + examples * slot) * (16384);
    const idx slot2 = has_sequence_input ? (((t % segment) == 0) ? (t / segment) + segment - 1 : (t % segment) - 1) : 0;
    cell *b0_base_image = call->b0_base_image + (wide)(example + examples * slot2) * (4096);
    const idx slot3 = ((t % segment) == 0) ? (t / segment) + segment - 1 : (t % segment) - 1;
    cell *b1_base_state = call->b1_base_state + (wide)(example + examples * slot3) * (16384);
    real sum[4][8];
    UNROLL for (idx k = 0; k < 4; ++k) {
        UNROLL for (idx y = 0; y < 8; ++y) {
            sum[k][y] = 0.0f;
        }
    }
    /* window(base.state.lateral.weights * base.state[t-1], 3x3, offset (-1, -1)) */
    {
        for (idx i = thread; i < 4624; i += 128) {
            const idx x = i % 34;
            const idx y = (i / 34) % 34;
            const idx c = (i / 34) / 34;
            const idx row = copied_nearby(WRAP, 32 * block_y + y - 1, 64);
            const idx column = copied_nearby(WRAP, 32 * block_x + x - 1, 64);
            shared[i] = b1_base_state_before[4096 * c + 64 * row + column];
        }
        __syncthreads();
        UNROLL_BY(1) for (idx u = 0; u < 3; ++u) {
            UNROLL_BY(1) for (idx c = 0; c < 4; ++c) {
                auto *cells = &shared[1156 * c + 272 * thread_y + thread_x + u];
                const real s = cells[0];
                const real s2 = cells[34];
                const real s3 = cells[68];
                const real s4 = cells[102];
                const real s5 = cells[136];
                const real s6 = cells[170];
                const real s7 = cells[204];
                const real s8 = cells[238];
                UNROLL for (idx k = 0; k < 4; ++k) {
                    auto *taps = &weights[36 * c + 4 * u];
                    const real w = one_of_4(&taps[0], k);
                    sum[k][0] += w * s;
                    sum[k][1] += w * s2;
                    sum[k][2] += w * s3;
                    sum[k][3] += w * s4;
                    sum[k][4] += w * s5;
                    sum[k][5] += w * s6;
                    sum[k][6] += w * s7;
                    sum[k][7] += w * s8;
                }
                const real s9 = cells[272];
                UNROLL for (idx k = 0; k < 4; ++k) {
                    auto *taps = &weights[36 * c + 4 * u];
                    const real w = one_of_4(&taps[12], k);
                    sum[k][0] += w * s2;
                    sum[k][1] += w * s3;
                    sum[k][2] += w * s4;
                    sum[k][3] += w * s5;
                    sum[k][4] += w * s6;
                    sum[k][5] += w * s7;
                    sum[k][6] += w * s8;
                    sum[k][7] += w * s9;
                }
                const real s10 = cells[306];
                UNROLL for (idx k = 0; k < 4; ++k) {
                    auto *taps = &weights[36 * c + 4 * u];
                    const real w = one_of_4(&taps[24], k);
                    sum[k][0] += w * s3;
                    sum[k][1] += w * s4;
                    sum[k][2] += w * s5;
                    sum[k][3] += w * s6;
                    sum[k][4] += w * s7;
                    sum[k][5] += w * s8;
                    sum[k][6] += w * s9;
                    sum[k][7] += w * s10;
                }
            }
        }
    }
    UNROLL for (idx y = 0; y < 8; ++y) {
        UNROLL for (idx k = 0; k < 4; ++k) {
            if (32 * block_y + 8 * thread_y + y <= 63 && 32 * block_x + thread_x <= 63) {
                auto *cells = &b0_base_image[2048 * block_y + 512 * thread_y + 32 * block_x + thread_x];
                const real value = logistic(sum[k][y] + (one_of_4(&weights[144], k) * __ldg(&cells[64 * y])));
                auto *cells2 = &b1_base_state[2048 * block_y + 512 * thread_y + 32 * block_x + thread_x];
                cells2[4096 * k + 64 * y] = value;
            }
        }
    }
}

/* Updates next_state(base.state).
   Sources from global memory; registers 1 x 1 x 1 sums. */
INLINE void update3_next_state_base_state(const Call *call, idx t, idx block, idx thread) {
    const idx steps = call->steps;
    const idx next_state0_frames = call->next_state0_frames;
    const idx segment = call->segment;
    const idx first_example = call->first_example;
    const idx examples = call->examples;
    const idx item = 128 * block + thread;
    const idx tile_x = item % 64;
    const idx tile_y = (item / 64) % 64;
    const idx tile_k = ((item / 64) / 64) % 4;
    const idx example = ((item / 64) / 64) / 4;
    const idx slot = ((t % segment) == 0) ? (t / segment) + segment - 1 : (t % segment) - 1;
    cell *b1_base_state = call->b1_base_state + (wide)(example + examples * slot) * (16384);
    float *next_state0 = call->next_state0 + (wide)(example * next_state0_frames + first_example * next_state0_frames + most(next_state0_frames + t - steps - 1, 0)) * (16384);
    auto *cells = &b1_base_state[4096 * tile_k + 64 * tile_y + tile_x];
    next_state0[4096 * tile_k + 64 * tile_y + tile_x] = __ldg(&cells[0]);
}

/* Updates target of out.
   Sources from global memory; registers 1 x 1 x 1 sums. */
INLINE void update4_target_of_out(const Call *call, idx t, idx block, idx thread) {
    const idx steps = call->steps;
    const idx target0_frames = call->target0_frames;
    const idx first_example = call->first_example;
    const idx examples = call->examples;
    const idx item = 128 * block + thread;
    const idx tile_x = item % 64;
    const idx tile_y = (item / 64) % 64;
    const idx tile_k = ((item / 64) / 64) % 4;
    const idx example = ((item / 64) / 64) / 4;
    const idx slot = (2 <= target0_frames) ? (t % 2) : 0;
    cell *b2_target_of_out = call->b2_target_of_out + (wide)(example + examples * slot) * (16384);
    float *target0 = call->target0 + (wide)(example * target0_frames + first_example * target0_frames + most(t + target0_frames - steps - 1, 0)) * (16384);
    auto *cells = &b2_target_of_out[4096 * tile_k + 64 * tile_y + tile_x];
    cells[0] = target0[4096 * tile_k + 64 * tile_y + tile_x];
}

/* Updates error of out.
   Sources from global memory; registers 1 x 1 x 1 sums. */
INLINE void update5_error_of_out(const Call *call, idx t, idx block, idx thread) {
    const idx pullback = call->pullback;
    const idx target0_frames = call->target0_frames;
    const idx segment = call->segment;
    const idx examples = call->examples;
    const idx item = 128 * block + thread;
    const idx tile_x = item % 64;
    const idx tile_y = (item / 64) % 64;
    const idx tile_k = ((item / 64) / 64) % 4;
    const idx example = ((item / 64) / 64) / 4;
    const idx slot = (2 <= target0_frames) ? (t % 2) : 0;
    cell *b2_target_of_out = call->b2_target_of_out + (wide)(example + examples * slot) * (16384);
    const idx slot2 = ((t % segment) == 0) ? (t / segment) + segment - 1 : (t % segment) - 1;
    cell *b1_base_state = call->b1_base_state + (wide)(example + examples * slot2) * (16384);
    const idx slot3 = t % (segment + 2);
    cell *b3_error_of_out = call->b3_error_of_out + (wide)(example + examples * slot3) * (16384);
    const real value = call->step_weights[t];
    real term = 0.0f;
    if (pullback) {
        auto *cells = &b2_target_of_out[4096 * tile_k + 64 * tile_y + tile_x];
        const real value2 = __ldg(&cells[0]);
        term = value2;
    }
    real term2 = 0.0f;
    if (pullback == 0) {
        auto *cells = &b1_base_state[4096 * tile_k + 64 * tile_y + tile_x];
        auto *cells2 = &b2_target_of_out[4096 * tile_k + 64 * tile_y + tile_x];
        const real value2 = __ldg(&cells2[0]);
        term2 = value * (__ldg(&cells[0]) - value2);
    }
    auto *cells = &b3_error_of_out[4096 * tile_k + 64 * tile_y + tile_x];
    cells[0] = if_equal(value, 0.0f, 0.0f, term + term2);
}

/* Updates base.state error.
   Sources staged for 1 x 4 x 32 threads; registers 4 x 8 x 1 sums. */
INLINE void update6_base_state_error(const Call *call, idx t, idx block, idx thread) {
    const idx steps = call->steps;
    const idx target0_frames = call->target0_frames;
    const idx next_state_gradient0_frames = call->next_state_gradient0_frames;
    const idx segment = call->segment;
    const idx first_example = call->first_example;
    const idx examples = call->examples;
    const float *weights = call->weights;
    const idx block_x = block % 2;
    const idx block_y = (block / 2) % 2;
    const idx example = (block / 2) / 2;
    const idx thread_x = thread % 32;
    const idx thread_y = thread / 32;
    const idx slot = t % (segment + 2);
    cell *b3_error_of_out = call->b3_error_of_out + (wide)(example + examples * slot) * (16384);
    const idx slot2 = (t + 1) % (segment + 2);
    cell *b4_base_state_error_after = call->b4_base_state_error + (wide)(example + examples * slot2) * (16384);
    const idx slot3 = ((t % segment) == 0) ? (t / segment) + segment - 1 : (t % segment) - 1;
    cell *b1_base_state = call->b1_base_state + (wide)(example + examples * slot3) * (16384);
    cell *b4_base_state_error = call->b4_base_state_error + (wide)(example + examples * slot) * (16384);
    real sum[4][8];
    UNROLL for (idx k = 0; k < 4; ++k) {
        UNROLL for (idx y = 0; y < 8; ++y) {
            sum[k][y] = 0.0f;
        }
    }
    /* window(base.state.lateral.weights' * base.state error[t+1], 3x3, offset (-1, -1)) */
    if (0 <= t && t <= steps - 1) {
        {
            for (idx i = thread; i < 4624; i += 128) {
                const idx x = i % 34;
                const idx y = (i / 34) % 34;
                const idx c = (i / 34) / 34;
                const idx row = copied_nearby(WRAP, 32 * block_y + y - 1, 64);
                const idx column = copied_nearby(WRAP, 32 * block_x + x - 1, 64);
                shared[i] = b4_base_state_error_after[4096 * c + 64 * row + column];
            }
            __syncthreads();
            UNROLL_BY(1) for (idx u = 0; u < 3; ++u) {
                UNROLL_BY(1) for (idx c = 0; c < 4; ++c) {
                    auto *cells = &shared[1156 * c + 272 * thread_y + thread_x + u];
                    const real s = cells[0];
                    const real s2 = cells[34];
                    const real s3 = cells[68];
                    const real s4 = cells[102];
                    const real s5 = cells[136];
                    const real s6 = cells[170];
                    const real s7 = cells[204];
                    const real s8 = cells[238];
                    UNROLL for (idx k = 0; k < 4; ++k) {
                        auto *taps = &weights[36 * c + 4 * u];
                        const real w = one_of_4(&taps[160], k);
                        sum[k][0] += w * s;
                        sum[k][1] += w * s2;
                        sum[k][2] += w * s3;
                        sum[k][3] += w * s4;
                        sum[k][4] += w * s5;
                        sum[k][5] += w * s6;
                        sum[k][6] += w * s7;
                        sum[k][7] += w * s8;
                    }
                    const real s9 = cells[272];
                    UNROLL for (idx k = 0; k < 4; ++k) {
                        auto *taps = &weights[36 * c + 4 * u];
                        const real w = one_of_4(&taps[172], k);
                        sum[k][0] += w * s2;
                        sum[k][1] += w * s3;
                        sum[k][2] += w * s4;
                        sum[k][3] += w * s5;
                        sum[k][4] += w * s6;
                        sum[k][5] += w * s7;
                        sum[k][6] += w * s8;
                        sum[k][7] += w * s9;
                    }
                    const real s10 = cells[306];
                    UNROLL for (idx k = 0; k < 4; ++k) {
                        auto *taps = &weights[36 * c + 4 * u];
                        const real w = one_of_4(&taps[184], k);
                        sum[k][0] += w * s3;
                        sum[k][1] += w * s4;
                        sum[k][2] += w * s5;
                        sum[k][3] += w * s6;
                        sum[k][4] += w * s7;
                        sum[k][5] += w * s8;
                        sum[k][6] += w * s9;
                        sum[k][7] += w * s10;
                    }
                }
            }
        }
    }
    UNROLL for (idx y = 0; y < 8; ++y) {
        UNROLL for (idx k = 0; k < 4; ++k) {
            if (32 * block_y + 8 * thread_y + y <= 63 && 32 * block_x + thread_x <= 63) {
                real term = 0.0f;
                if (1 <= t && t <= steps && 1 <= target0_frames) {
                    auto *cells = &b3_error_of_out[2048 * block_y + 512 * thread_y + 32 * block_x + thread_x];
                    term = __ldg(&cells[4096 * k + 64 * y]);
                }
                real term2 = 0.0f;
                if (1 <= next_state_gradient0_frames && t == steps) {
                    float *next_state_gradient0 = call->next_state_gradient0 + (wide)(example * next_state_gradient0_frames + first_example * next_state_gradient0_frames + most(next_state_gradient0_frames + t - steps - 1, 0)) * (16384);
                    const real value = next_state_gradient0[4096 * k + 2048 * block_y + 512 * thread_y + 64 * y + 32 * block_x + thread_x];
                    term2 = value;
                }
                auto *cells = &b1_base_state[2048 * block_y + 512 * thread_y + 32 * block_x + thread_x];
                const real value = __ldg(&cells[4096 * k + 64 * y]);
                auto *cells2 = &b4_base_state_error[2048 * block_y + 512 * thread_y + 32 * block_x + thread_x];
                cells2[4096 * k + 64 * y] = ((sum[k][y] + term) + term2) * (value * (1.0f - value));
            }
        }
    }
}

/* Updates initial state_gradient(base.state).
   Sources staged for 1 x 4 x 32 threads; registers 4 x 8 x 1 sums. */
INLINE void update7_initial_state_gradient_base_state(const Call *call, idx t, idx block, idx thread) {
    const idx steps = call->steps;
    const idx state0_frames = call->state0_frames;
    const idx state_gradient0_frames = call->state_gradient0_frames;
    const idx segment = call->segment;
    const idx first_example = call->first_example;
    const idx examples = call->examples;
    const float *weights = call->weights;
    const idx block_x = block % 2;
    const idx block_y = (block / 2) % 2;
    const idx example = (block / 2) / 2;
    const idx thread_x = thread % 32;
    const idx thread_y = thread / 32;
    const idx slot = (t + 1) % (segment + 2);
    cell *b4_base_state_error_after = call->b4_base_state_error + (wide)(example + examples * slot) * (16384);
    float *state_gradient0 = call->state_gradient0 + (wide)(example * state_gradient0_frames + first_example * state_gradient0_frames + most(state_gradient0_frames + t - steps - 1, 0)) * (16384);
    real sum[4][8];
    UNROLL for (idx k = 0; k < 4; ++k) {
        UNROLL for (idx y = 0; y < 8; ++y) {
            sum[k][y] = 0.0f;
        }
    }
    /* window(base.state.lateral.weights' * base.state error[t+1], 3x3, offset (-1, -1)) */
    if (0 <= t && t <= steps - 1) {
        {
            for (idx i = thread; i < 4624; i += 128) {
                const idx x = i % 34;
                const idx y = (i / 34) % 34;
                const idx c = (i / 34) / 34;
                const idx row = copied_nearby(WRAP, 32 * block_y + y - 1, 64);
                const idx column = copied_nearby(WRAP, 32 * block_x + x - 1, 64);
                shared[i] = __ldg(&b4_base_state_error_after[4096 * c + 64 * row + column]);
            }
            __syncthreads();
            UNROLL_BY(1) for (idx u = 0; u < 3; ++u) {
                UNROLL_BY(1) for (idx c = 0; c < 4; ++c) {
                    auto *cells = &shared[1156 * c + 272 * thread_y + thread_x + u];
                    const real s = cells[0];
                    const real s2 = cells[34];
                    const real s3 = cells[68];
                    const real s4 = cells[102];
                    const real s5 = cells[136];
                    const real s6 = cells[170];
                    const real s7 = cells[204];
                    const real s8 = cells[238];
                    UNROLL for (idx k = 0; k < 4; ++k) {
                        auto *taps = &weights[36 * c + 4 * u];
                        const real w = one_of_4(&taps[160], k);
                        sum[k][0] += w * s;
                        sum[k][1] += w * s2;
                        sum[k][2] += w * s3;
                        sum[k][3] += w * s4;
                        sum[k][4] += w * s5;
                        sum[k][5] += w * s6;
                        sum[k][6] += w * s7;
                        sum[k][7] += w * s8;
                    }
                    const real s9 = cells[272];
                    UNROLL for (idx k = 0; k < 4; ++k) {
                        auto *taps = &weights[36 * c + 4 * u];
                        const real w = one_of_4(&taps[172], k);
                        sum[k][0] += w * s2;
                        sum[k][1] += w * s3;
                        sum[k][2] += w * s4;
                        sum[k][3] += w * s5;
                        sum[k][4] += w * s6;
                        sum[k][5] += w * s7;
                        sum[k][6] += w * s8;
                        sum[k][7] += w * s9;
                    }
                    const real s10 = cells[306];
                    UNROLL for (idx k = 0; k < 4; ++k) {
                        auto *taps = &weights[36 * c + 4 * u];
                        const real w = one_of_4(&taps[184], k);
                        sum[k][0] += w * s3;
                        sum[k][1] += w * s4;
                        sum[k][2] += w * s5;
                        sum[k][3] += w * s6;
                        sum[k][4] += w * s7;
                        sum[k][5] += w * s8;
                        sum[k][6] += w * s9;
                        sum[k][7] += w * s10;
                    }
                }
            }
        }
    }
    UNROLL for (idx y = 0; y < 8; ++y) {
        UNROLL for (idx k = 0; k < 4; ++k) {
            if (32 * block_y + 8 * thread_y + y <= 63 && 32 * block_x + thread_x <= 63) {
                real term = 0.0f;
                if (1 <= state0_frames) {
                    term = sum[k][y];
                }
                state_gradient0[4096 * k + 2048 * block_y + 512 * thread_y + 64 * y + 32 * block_x + thread_x] = term;
            }
        }
    }
}

/* Updates input_gradient(image).
   Sources from global memory; registers 1 x 8 x 1 sums. */
INLINE void update8_input_gradient_image(const Call *call, idx t, idx block, idx thread) {
    const idx steps = call->steps;
    const idx input_gradient0_frames = call->input_gradient0_frames;
    const idx segment = call->segment;
    const idx first_example = call->first_example;
    const idx examples = call->examples;
    const float *weights = call->weights;
    const idx item = 128 * block + thread;
    const idx tile_x = item % 64;
    const idx tile_y = (item / 64) % 8;
    const idx example = (item / 64) / 8;
    const idx slot = t % (segment + 2);
    cell *b4_base_state_error = call->b4_base_state_error + (wide)(example + examples * slot) * (16384);
    float *input_gradient0 = call->input_gradient0 + (wide)(example * input_gradient0_frames + first_example * input_gradient0_frames + most(input_gradient0_frames + t - steps - 1, 0)) * (4096);
    real sum[8];
    UNROLL for (idx y = 0; y < 8; ++y) {
        sum[y] = 0.0f;
    }
    /* window(base.state.input.weights' * base.state error[t], 1x1) */
    UNROLL_BY(2) for (idx c = 0; c < 4; ++c) {
        auto *cells = &b4_base_state_error[4096 * c + 512 * tile_y + tile_x];
        const real s = __ldg(&cells[0]);
        const real s2 = __ldg(&cells[64]);
        const real s3 = __ldg(&cells[128]);
        const real s4 = __ldg(&cells[192]);
        const real s5 = __ldg(&cells[256]);
        const real s6 = __ldg(&cells[320]);
        const real s7 = __ldg(&cells[384]);
        const real s8 = __ldg(&cells[448]);
        auto *taps = &weights[c];
        const real w = __ldg(&taps[304]);
        sum[0] += w * s;
        sum[1] += w * s2;
        sum[2] += w * s3;
        sum[3] += w * s4;
        sum[4] += w * s5;
        sum[5] += w * s6;
        sum[6] += w * s7;
        sum[7] += w * s8;
    }
    UNROLL for (idx y = 0; y < 8; ++y) {
        input_gradient0[512 * tile_y + 64 * y + tile_x] += sum[y];
    }
}

/* Sums the gradient of loss.
   Registers 4 x 1 x 1 x 1 weights; 264 slices of the cells, each for a warp. */
INLINE void correlate9_loss(const Call *call, idx block, idx thread) {
    const idx steps = call->steps;
    const idx pullback = call->pullback;
    const idx target0_frames = call->target0_frames;
    const idx segment = call->segment;
    const idx first_example = call->first_example;
    const idx examples = call->examples;
    const idx first_step = call->first_step;
    const idx last_step = call->last_step;
    const idx worker = 128 * block + thread;
    const idx lane = worker % 32;
    const idx slice = worker / 32;
    real sum[4];
    UNROLL for (idx i = 0; i < 4; ++i) {
        sum[i] = 0.0f;
    }
    for (idx unit = slice; unit < examples + examples * last_step - examples * first_step; unit += 264) {
        const idx step2 = unit % (last_step - first_step + 1);
        const idx example = unit / (last_step - first_step + 1);
        const idx t = first_step + step2;
        if (1 <= t && t <= steps && 1 <= target0_frames && pullback == 0) {
            const idx slot = t % (segment + 2);
            cell *b3_error_of_out = call->b3_error_of_out + (wide)(example + examples * slot) * (16384);
            for (idx place = lane; place < 1024; place += 32) {
                const idx tile_x = place % 64;
                const idx tile_y = place / 64;
                real error[4][4];
                UNROLL for (idx y = 0; y < 4; ++y) {
                    UNROLL for (idx k = 0; k < 4; ++k) {
                        const real value = call->step_weights[t];
                        auto *cells = &b3_error_of_out[256 * tile_y + tile_x];
                        const real value2 = __ldg(&cells[4096 * k + 64 * y]);
                        error[y][k] = if_equal(value, 0.0f, 0.0f, value2 * (value2 * (0.5f / value)));
                    }
                }
                UNROLL for (idx y = 0; y < 4; ++y) {
                    UNROLL for (idx k = 0; k < 4; ++k) {
                        sum[k] += error[y][k];
                    }
                }
            }
        }
    }
    const idx fresh = first_example == 0 && last_step == steps;
    partial *to = call->partials + (4 * slice);
    add_warp_sums(to, sum, lane, fresh);
}

/* Sums the gradient of base.state.input.weights.
   Registers 4 x 1 x 1 x 1 weights; 264 slices of the cells, each for a warp. */
INLINE void correlate10_base_state_input_weights(const Call *call, idx block, idx thread) {
    const idx steps = call->steps;
    const idx has_sequence_input = call->has_sequence_input;
    const idx segment = call->segment;
    const idx first_example = call->first_example;
    const idx examples = call->examples;
    const idx first_step = call->first_step;
    const idx last_step = call->last_step;
    const idx worker = 128 * block + thread;
    const idx lane = worker % 32;
    const idx slice = worker / 32;
    real sum[4];
    UNROLL for (idx i = 0; i < 4; ++i) {
        sum[i] = 0.0f;
    }
    for (idx unit = slice; unit < examples + examples * last_step - examples * first_step; unit += 264) {
        const idx step2 = unit % (last_step - first_step + 1);
        const idx example = unit / (last_step - first_step + 1);
        const idx t = first_step + step2;
        if (1 <= t && t <= steps) {
            const idx slot = t % (segment + 2);
            cell *b4_base_state_error = call->b4_base_state_error + (wide)(example + examples * slot) * (16384);
            const idx slot2 = has_sequence_input ? (((t % segment) == 0) ? (t / segment) + segment - 1 : (t % segment) - 1) : 0;
            cell *b0_base_image = call->b0_base_image + (wide)(example + examples * slot2) * (4096);
            for (idx place = lane; place < 1024; place += 32) {
                const idx tile_x = place % 64;
                const idx tile_y = place / 64;
                real error[4][4];
                UNROLL for (idx y = 0; y < 4; ++y) {
                    UNROLL for (idx k = 0; k < 4; ++k) {
                        auto *cells = &b4_base_state_error[256 * tile_y + tile_x];
                        error[y][k] = __ldg(&cells[4096 * k + 64 * y]);
                    }
                }
                UNROLL for (idx y = 0; y < 4; ++y) {
                    auto *cells = &b0_base_image[256 * tile_y + tile_x];
                    const real source = __ldg(&cells[64 * y]);
                    UNROLL for (idx k = 0; k < 4; ++k) {
                        sum[k] += error[y][k] * source;
                    }
                }
            }
        }
    }
    const idx fresh = first_example == 0 && last_step == steps;
    partial *to = call->partials + (4 * slice + 1056);
    add_warp_sums(to, sum, lane, fresh);
}

/* Sums the gradient of base.state.lateral.weights.
   Registers 4 x 4 x 3 x 1 weights; 264 slices of the cells, each for a warp. */
INLINE void correlate11_base_state_lateral_weights(const Call *call, idx block, idx thread) {
    const idx steps = call->steps;
    const idx segment = call->segment;
    const idx first_example = call->first_example;
    const idx examples = call->examples;
    const idx first_step = call->first_step;
    const idx last_step = call->last_step;
    const idx worker = 128 * block + thread;
    const idx lane = worker % 32;
    const idx item = (worker / 32) % 3;
    const idx slice = (worker / 32) / 3;
    real sum[48];
    UNROLL for (idx i = 0; i < 48; ++i) {
        sum[i] = 0.0f;
    }
    for (idx unit = slice; unit < examples + examples * last_step - examples * first_step; unit += 264) {
        const idx step2 = unit % (last_step - first_step + 1);
        const idx example = unit / (last_step - first_step + 1);
        const idx t = first_step + step2;
        if (1 <= t && t <= steps) {
            const idx slot = t % (segment + 2);
            cell *b4_base_state_error = call->b4_base_state_error + (wide)(example + examples * slot) * (16384);
            const idx slot2 = (((t - 1) % segment) == 0) ? ((t - 1) / segment) + segment - 1 : ((t - 1) % segment) - 1;
            cell *b1_base_state_before = call->b1_base_state + (wide)(example + examples * slot2) * (16384);
            for (idx place = lane; place < 1024; place += 32) {
                const idx tile_x = place % 64;
                const idx tile_y = place / 64;
                real error[4][4];
                UNROLL for (idx y = 0; y < 4; ++y) {
                    UNROLL for (idx k = 0; k < 4; ++k) {
                        auto *cells = &b4_base_state_error[256 * tile_y + tile_x];
                        error[y][k] = __ldg(&cells[4096 * k + 64 * y]);
                    }
                }
                UNROLL for (idx c = 0; c < 4; ++c) {
                    UNROLL for (idx v = 0; v < 3; ++v) {
                        UNROLL for (idx y = 0; y < 4; ++y) {
                            const idx row = copied_nearby(WRAP, 4 * tile_y + v + y - 1, 64);
                            const idx column = copied_nearby(WRAP, item + tile_x - 1, 64);
                            auto *cells = &b1_base_state_before[64 * row + column];
                            const real source = __ldg(&cells[4096 * c]);
                            UNROLL for (idx k = 0; k < 4; ++k) {
                                sum[12 * c + 4 * v + k] += error[y][k] * source;
                            }
                        }
                    }
                }
            }
        }
    }
    const idx fresh = first_example == 0 && last_step == steps;
    partial *to = call->partials + (144 * slice + 48 * item + 2112);
    add_warp_sums(to, sum, lane, fresh);
}

/* Wave 0 of each turn of the forward pass:
     next_state(base.state)
     base.state
     initial base.state
     base.image */
extern "C" __global__ void __launch_bounds__(128, 4) forward_0(const Call arguments) {
    const Call *call = &arguments;
    const idx steps = call->steps;
    const idx has_sequence_input = call->has_sequence_input;
    const idx return_state = call->return_state;
    const idx pullback = call->pullback;
    const idx examples = call->examples;
    const idx first_step = call->first_step;
    const idx last_step = call->last_step;
    const idx turn = call->turn;
    idx block = blockIdx.x;
    if (2 <= turn && first_step + turn <= last_step + 2 && return_state && first_step + turn == steps + 2 && pullback == 0) {
        if (block < 128 * examples) return update3_next_state_base_state(call, first_step + turn - 2, block, threadIdx.x);
        block -= 128 * examples;
    }
    if (1 <= turn && first_step + turn <= last_step + 1 && 2 <= first_step + turn && first_step + turn <= steps + 1) {
        if (block < 4 * examples) return update2_base_state(call, first_step + turn - 1, block, threadIdx.x);
        block -= 4 * examples;
    }
    if (1 <= turn && first_step + turn <= last_step + 1 && first_step + turn == 1) {
        if (block < 128 * examples) return update1_initial_base_state(call, first_step + turn - 1, block, threadIdx.x);
        block -= 128 * examples;
    }
    if (0 <= turn && first_step + turn <= last_step && (has_sequence_input ? (1 <= first_step + turn && first_step + turn <= steps) : (first_step + turn == 1))) {
        if (block < 32 * examples) return update0_base_image(call, first_step + turn, block, threadIdx.x);
    }
}

/* Wave 0 of each turn of the backward pass:
     input_gradient(image)
     initial state_gradient(base.state)
     base.state error
     error of out
     target of out */
extern "C" __global__ void __launch_bounds__(128, 4) backward_0(const Call arguments) {
    const Call *call = &arguments;
    const idx steps = call->steps;
    const idx pullback = call->pullback;
    const idx target0_frames = call->target0_frames;
    const idx state_gradient0_frames = call->state_gradient0_frames;
    const idx examples = call->examples;
    const idx first_step = call->first_step;
    const idx last_step = call->last_step;
    const idx turn = call->turn;
    idx block = blockIdx.x;
    if (first_step + turn <= last_step + 3 && 3 <= turn && turn <= last_step + 2 && last_step <= steps + turn - 3 && pullback) {
        if (block < 4 * examples) return update8_input_gradient_image(call, last_step - turn + 3, block, threadIdx.x);
        block -= 4 * examples;
    }
    if (first_step + turn <= last_step + 2 && 2 <= turn && last_step == turn - 2 && 1 <= state_gradient0_frames) {
        if (block < 4 * examples) return update7_initial_state_gradient_base_state(call, last_step - turn + 2, block, threadIdx.x);
        block -= 4 * examples;
    }
    if (first_step + turn <= last_step + 2 && 2 <= turn && turn <= last_step + 1 && last_step <= steps + turn - 2) {
        if (block < 4 * examples) return update6_base_state_error(call, last_step - turn + 2, block, threadIdx.x);
        block -= 4 * examples;
    }
    if (first_step + turn <= last_step + 1 && 1 <= turn && turn <= last_step && last_step <= steps + turn - 1 && 1 <= target0_frames) {
        if (block < 128 * examples) return update5_error_of_out(call, last_step - turn + 1, block, threadIdx.x);
        block -= 128 * examples;
    }
    if (first_step + turn <= last_step && 0 <= turn && turn <= last_step - 1 && last_step <= steps + turn && 1 <= target0_frames && ((2 <= target0_frames) || (last_step == steps + turn))) {
        if (block < 128 * examples) return update4_target_of_out(call, last_step - turn, block, threadIdx.x);
    }
}

/* The gradients of the weights:
     loss
     base.state.input.weights
     base.state.lateral.weights */
extern "C" __global__ void __launch_bounds__(128, 3) correlate(const Call arguments) {
    const Call *call = &arguments;
    idx block = blockIdx.x;
    if (block < 66) return correlate9_loss(call, block, threadIdx.x);
    block -= 66;
    if (block < 66) return correlate10_base_state_input_weights(call, block, threadIdx.x);
    block -= 66;
    if (block < 198) return correlate11_base_state_lateral_weights(call, block, threadIdx.x);
}

/* Adds up the slices' partial sums, a thread for each parameter. */
extern "C" __global__ void __launch_bounds__(128) napc_reduce(const Call arguments) {
    const idx p = blockIdx.x * 128 + threadIdx.x;
    if (p <= 148) arguments.gradient[p] = sum_partials(&arguments, arguments.partials, p);
}

