/* Updates base.image.
   Registers 1 x 1 x 1 sums. */
static NOINLINE void update_image(const float *image_input, cell *image_now, idx frame, idx plane, idx columns,
        idx tiles_across, idx begin, idx end, idx row_stride) {
    const float *image_input_own = &image_input[(wide)frame * plane];
    for (idx tile_y = begin; tile_y < end; ++tile_y) {
        for (idx tile_x = 0; tile_x < tiles_across; ++tile_x) {
            cell *image_now_tile = &image_now[16 * tile_x + row_stride * tile_y];
            const float *image_input_own_tile = &image_input_own[16 * tile_x + columns * tile_y];
            store(image_now_tile, load_some(image_input_own_tile, columns - 16 * tile_x));
        }
    }
}

/* Updates initial base.state.
   Registers 1 x 1 x 1 sums. */
static NOINLINE void start_state(const float *state_state, cell *state_now, idx first_example, idx plane, idx columns,
        idx tiles_across, idx rows, idx begin, idx end, idx is_read, idx channel_stride, idx row_stride) {
    const float *state_state_own = &state_state[4 * (wide)first_example * plane];
    for (idx tile_y = begin; tile_y < end; ++tile_y) {
        for (idx tile_k = 0; tile_k < 4; ++tile_k) {
            for (idx tile_x = 0; tile_x < tiles_across; ++tile_x) {
                real state_term;
                state_term = splat(0.0f);
                const float *state_state_own_tile = &state_state_own[16 * tile_x + columns * tile_y + plane * tile_k];
                if (is_read)
                    state_term = load_some(state_state_own_tile, columns - 16 * tile_x);
                cell *state_now_tile = &state_now[16 * tile_x + channel_stride * tile_k + row_stride * tile_y];
                store(state_now_tile, state_term);
            }
        }
    }
    fill_halo(state_now, 4, channel_stride, extent(rows, 1, 1, row_stride), extent(columns, 1, 1, 1), WRAP, 0.0f, begin, end);
}

/* Updates base.state.
   Registers 4 x 4 x 1 sums. */
static NOINLINE void update_state(const cell *state_before, const cell *image_now, cell *state_now,
        const float *weights, idx channel_stride, idx row_stride, idx row_stride2, idx tiles_across, idx rows,
        idx columns, idx begin, idx end, idx is_far, idx is_read) {
    for (idx tile_y = begin; tile_y < end; ++tile_y) {
        for (idx tile_x = 0; tile_x < tiles_across; ++tile_x) {
            cell *state_now_tile = &state_now[16 * tile_x + 4 * row_stride * tile_y];
            if (is_far) {
                UNROLL for (idx k = 0; k < 4; ++k) {
                    UNROLL for (idx y = 0; y < 4; ++y)
                        prefetch(&state_now_tile[channel_stride * k + row_stride * y + 32], 1);
                }
            }
            real state_sum[4][4];
            UNROLL for (idx k = 0; k < 4; ++k) {
                UNROLL for (idx y = 0; y < 4; ++y)
                    state_sum[k][y] = splat(0.0f);
            }
            /* 3 x 3 taps of state */
            if (is_read) {
                UNROLL_BY(1) for (idx u = 0; u < 3; ++u) {
                    UNROLL_BY(1) for (idx c = 0; c < 4; ++c) {
                        const cell *state_before_tile = &state_before[16 * tile_x + 4 * row_stride * tile_y + c * channel_stride + u];
                        const cell *state_before_row = step_pointer(state_before_tile, -row_stride);
                        const real state_in = keep_in_register(load(&state_before_row[-1]));
                        const cell *state_before_row2 = step_pointer(state_before_row, row_stride);
                        const real state_in2 = keep_in_register(load(&state_before_row2[-1]));
                        const cell *state_before_row3 = step_pointer(state_before_row2, row_stride);
                        const real state_in3 = keep_in_register(load(&state_before_row3[-1]));
                        const cell *state_before_row4 = step_pointer(state_before_row3, row_stride);
                        const real state_in4 = keep_in_register(load(&state_before_row4[-1]));
                        const float *weights_tile = &weights[36 * c + 4 * u];
                        UNROLL for (idx k = 0; k < 4; ++k) {
                            const real weight = keep_in_register(splat(weights_tile[k]));
                            state_sum[k][0] += weight * state_in;
                            state_sum[k][1] += weight * state_in2;
                            state_sum[k][2] += weight * state_in3;
                            state_sum[k][3] += weight * state_in4;
                        }
                        const cell *state_before_row5 = step_pointer(state_before_row4, row_stride);
                        const real state_in5 = keep_in_register(load(&state_before_row5[-1]));
                        UNROLL for (idx k = 0; k < 4; ++k) {
                            const real weight = keep_in_register(splat(weights_tile[k + 12]));
                            state_sum[k][0] += weight * state_in2;
                            state_sum[k][1] += weight * state_in3;
                            state_sum[k][2] += weight * state_in4;
                            state_sum[k][3] += weight * state_in5;
                        }
                        const cell *state_before_row6 = step_pointer(state_before_row5, row_stride);
                        const real state_in6 = keep_in_register(load(&state_before_row6[-1]));
                        UNROLL for (idx k = 0; k < 4; ++k) {
                            const real weight = keep_in_register(splat(weights_tile[k + 24]));
                            state_sum[k][0] += weight * state_in3;
                            state_sum[k][1] += weight * state_in4;
                            state_sum[k][2] += weight * state_in5;
                            state_sum[k][3] += weight * state_in6;
                        }
                    }
                }
            }
            real state_done[4][4];
            UNROLL for (idx k = 0; k < 4; ++k) {
                UNROLL for (idx y = 0; y < 4; ++y)
                    state_done[k][y] = state_sum[k][y];
            }
            UNROLL_BY(1) for (idx y = 0; y < 4; ++y) {
                cell *state_now_tile2 = &state_now[16 * tile_x + 4 * row_stride * tile_y + row_stride * y];
                const cell *image_now_tile = &image_now[16 * tile_x + 4 * row_stride2 * tile_y + row_stride2 * y];
                if (4 * tile_y + y <= rows - 1) {
                    UNROLL for (idx k = 0; k < 4; ++k)
                        store(&state_now_tile2[channel_stride * k], logistic(state_done[k][y] + splat(weights[k + 144]) * load(image_now_tile)));
                }
            }
        }
    }
    fill_halo(state_now, 4, channel_stride, extent(rows, 1, 1, row_stride), extent(columns, 1, 1, 1), WRAP, 0.0f, 4 * begin, imin(4 * end, rows));
}

/* Updates output(out).
   Registers 1 x 1 x 1 sums. */
static NOINLINE void update_out_output(const cell *state_now, float *out_output, idx channel_stride, idx row_stride,
        idx frame, idx plane, idx columns, idx tiles_across, idx begin, idx end, idx is_far) {
    float *out_output_own = &out_output[4 * (wide)frame * plane];
    for (idx tile_y = begin; tile_y < end; ++tile_y) {
        for (idx tile_k = 0; tile_k < 4; ++tile_k) {
            for (idx tile_x = 0; tile_x < tiles_across; ++tile_x) {
                const cell *state_now_tile = &state_now[16 * tile_x + channel_stride * tile_k + row_stride * tile_y];
                float *out_output_own_tile = &out_output_own[16 * tile_x + columns * tile_y + plane * tile_k];
                if (is_far) {
                    prefetch(&state_now_tile[256], 1);
                    prefetch(&out_output_own_tile[256], 1);
                }
                store_some(out_output_own_tile, columns - 16 * tile_x, load(state_now_tile));
            }
        }
    }
}

/* Updates next_state(base.state).
   Registers 1 x 1 x 1 sums. */
static NOINLINE void update_state_next_state(const cell *state_now, float *state_next_state, idx channel_stride,
        idx row_stride, idx first_example, idx plane, idx columns, idx tiles_across, idx begin, idx end) {
    float *state_next_state_own = &state_next_state[4 * (wide)first_example * plane];
    for (idx tile_y = begin; tile_y < end; ++tile_y) {
        for (idx tile_k = 0; tile_k < 4; ++tile_k) {
            for (idx tile_x = 0; tile_x < tiles_across; ++tile_x) {
                float *state_next_state_own_tile = &state_next_state_own[16 * tile_x + columns * tile_y + plane * tile_k];
                const cell *state_now_tile = &state_now[16 * tile_x + channel_stride * tile_k + row_stride * tile_y];
                store_some(state_next_state_own_tile, columns - 16 * tile_x, load(state_now_tile));
            }
        }
    }
}

/* One step of the forward pass. */
static NOINLINE void step_forward(const Call *call, const Team *crew, idx team, idx example, idx t) {
    const idx runs = call->has_sequence_input ? (1 <= t) : (t == 1);
    const idx base_at = call->base_team_cells * team + 16;
    const idx base_frame = call->input0_frames * example + imax(call->input0_frames + t - call->steps - 1, 0);
    const idx runs2 = t == 0;
    const idx state_part = call->in_place ? example : team;
    const idx slot = t % 2;
    const idx base_at2 = call->base_origin + call->base_size * slot + call->base_team_cells2 * state_part;
    if (runs || runs2)
        EACH_SHARE(member, crew) {
            if (runs) {
                const idx begin = share_start(crew, call->height, member);
                const idx end = share_start(crew, call->height, member + 1);
                update_image(call->input0, &call->base_image_cells[base_at], base_frame, call->base_plane, call->width, call->base_tiles_across, begin, end, call->base_row_stride);
            }
            if (runs2) {
                const idx begin = share_start(crew, call->height, member);
                const idx end = share_start(crew, call->height, member + 1);
                start_state(call->state0, &call->base_state_cells[base_at2], example, call->base_plane, call->width, call->base_tiles_across, call->height, begin, end, call->base_is_read, call->base_row_stride, call->base_row_stride2);
            }
        }
    const idx runs3 = 1 <= t;
    const idx slot2 = (t + 1) % 2;
    const idx base_at3 = call->base_origin + call->base_size * slot2 + call->base_team_cells2 * state_part;
    const idx base_is_read = (2 <= t) || (1 <= call->states_given);
    if (runs3)
        EACH_SHARE(member, crew) {
            const idx begin = share_start(crew, call->base_tiles, member);
            const idx end = share_start(crew, call->base_tiles, member + 1);
            update_state(&call->base_state_cells[base_at3], &call->base_image_cells[base_at], &call->base_state_cells[base_at2], call->weights, call->base_row_stride, call->base_row_stride2, call->base_row_stride, call->base_tiles_across, call->height, call->width, begin, end, call->base_is_far, base_is_read);
        }
    const idx runs4 = 1 <= t && call->first_output <= t;
    const idx base_frame2 = call->output0_frames * example + imax(call->output0_frames + t - call->steps - 1, 0);
    const idx runs5 = call->return_state && call->in_place == 0 && t == call->steps;
    if (runs4 || runs5)
        EACH_SHARE(member, crew) {
            if (runs4) {
                const idx begin = share_start(crew, call->height, member);
                const idx end = share_start(crew, call->height, member + 1);
                update_out_output(&call->base_state_cells[base_at2], call->output0, call->base_row_stride, call->base_row_stride2, base_frame2, call->base_plane, call->width, call->base_tiles_across, begin, end, call->base_is_far);
            }
            if (runs5) {
                const idx begin = share_start(crew, call->height, member);
                const idx end = share_start(crew, call->height, member + 1);
                update_state_next_state(&call->base_state_cells[base_at2], call->next_state0, call->base_row_stride, call->base_row_stride2, example, call->base_plane, call->width, call->base_tiles_across, begin, end);
            }
        }
}

/* One thread's share of a call. */
void napc_main(const Call *call, idx thread) {
    const idx team = thread / call->members;
    const Team crew = team_of(call->barriers, team, thread % call->members, call->members);
    for (idx example = team; example < call->batch; example += call->teams) {
        const idx first_step = (call->in_place && 2 <= call->steps) ? call->steps : 0;
        for (idx t = first_step; t < call->steps + 1; ++t) {
            const idx stopped = is_stopped(call->stop);
            if (stopped)
                return;
            step_forward(call, &crew, team, example, t);
        }
    }
    if (call->in_place && thread == 0)
        count_step(call->steps_done);
}
