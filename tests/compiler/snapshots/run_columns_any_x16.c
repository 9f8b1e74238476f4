/* Updates base.image.
   Lanes hold columns; registers 1 x 1 x 1 sums. */
static __attribute__((noinline)) void update0_base_image(const Call *call, idx team, idx example, idx t, idx begin, idx end) {
    const idx height = call->height;
    const idx width = call->width;
    const idx steps = call->steps;
    const idx input0_frames = call->input0_frames;
    const idx slot_size = 32 * height + 16 * (width / 16) * height;
    cell *b0_base_image = call->b0_base_image + slot_size * team + 16;
    const idx channel_stride = 16 * (width / 16) + 32;
    for (idx tile_y = begin; tile_y < end; ++tile_y) {
        for (idx tile_x = 0; tile_x < ((width + 15) / 16); ++tile_x) {
            float *input0 = call->input0 + (wide)(example * input0_frames + most(input0_frames + t - steps - 1, 0)) * (height * width);
            cell *cells = &b0_base_image[16 * tile_x + channel_stride * tile_y];
            store(&cells[0], load_some(&input0[16 * tile_x + tile_y * width], width - 16 * tile_x));
        }
    }
}

/* Updates initial base.state.
   Lanes hold columns; registers 1 x 1 x 1 sums. */
static __attribute__((noinline)) void update1_initial_base_state(const Call *call, idx team, idx example, idx t, idx begin, idx end) {
    const idx height = call->height;
    const idx width = call->width;
    const idx steps = call->steps;
    const idx state0_frames = call->state0_frames;
    const idx slot = 2 * team + (t % 2);
    const idx slot_size = 128 * (width / 16) + 128 * height + 64 * (width / 16) * height + 256;
    cell *b1_base_state = call->b1_base_state + 64 * (width / 16) + slot * slot_size + 144;
    const idx channel_stride = 16 * (width / 16) + 32;
    const idx row_stride = 64 * (width / 16) + 128;
    for (idx tile_y = begin; tile_y < end; ++tile_y) {
        for (idx tile_k = 0; tile_k < 4; ++tile_k) {
            for (idx tile_x = 0; tile_x < ((width + 15) / 16); ++tile_x) {
                real term = splat(0.0f);
                if (1 <= state0_frames) {
                    float *state0 = call->state0 + (wide)(example * state0_frames + most(state0_frames + t - steps - 1, 0)) * (4 * height * width);
                    const real value = load_some(&state0[16 * tile_x + height * tile_k * width + tile_y * width], width - 16 * tile_x);
                    term = value;
                }
                cell *cells = &b1_base_state[16 * tile_x + channel_stride * tile_k + row_stride * tile_y];
                store(&cells[0], term);
            }
        }
    }
    fill_frame(b1_base_state, 4, channel_stride, extent(height, 1, 1, row_stride), extent(width, 1, 1, 1), WRAP, 0.0f, begin, least(end, height));
}

/* Updates base.state.
   Lanes hold columns; registers 4 x 4 x 1 sums. */
static __attribute__((noinline)) void update2_base_state(const Call *call, idx team, idx example, idx t, idx begin, idx end) {
    const idx height = call->height;
    const idx width = call->width;
    const float *weights = call->weights;
    const idx slot = 2 * team + ((t + 1) % 2);
    const idx slot_size = 128 * (width / 16) + 128 * height + 64 * (width / 16) * height + 256;
    cell *b1_base_state_before = call->b1_base_state + 64 * (width / 16) + slot * slot_size + 144;
    const idx channel_stride = 16 * (width / 16) + 32;
    const idx row_stride = 64 * (width / 16) + 128;
    const idx slot_size2 = 32 * height + 16 * (width / 16) * height;
    cell *b0_base_image = call->b0_base_image + slot_size2 * team + 16;
    const idx slot2 = 2 * team + (t % 2);
    cell *b1_base_state = call->b1_base_state + 64 * (width / 16) + slot2 * slot_size + 144;
    for (idx tile_y = begin; tile_y < end; ++tile_y) {
        for (idx tile_x = 0; tile_x < ((width + 15) / 16); ++tile_x) {
            real sum[4][4];
            UNROLL for (idx k = 0; k < 4; ++k) {
                UNROLL for (idx y = 0; y < 4; ++y) {
                    sum[k][y] = splat(0.0f);
                }
            }
            /* window(base.state.lateral.weights * base.state[t-1], 3x3, offset (-1, -1)) */
            UNROLL_BY(1) for (idx u = 0; u < 3; ++u) {
                UNROLL_BY(1) for (idx c = 0; c < 4; ++c) {
                    cell *cells = &b1_base_state_before[16 * tile_x + 4 * row_stride * tile_y + c * channel_stride + u];
                    cell *row = step(cells, -row_stride);
                    const real s = held(load(&row[-1]));
                    const real s2 = held(load(&cells[-1]));
                    cell *row2 = step(row, 2 * row_stride);
                    const real s3 = held(load(&row2[-1]));
                    cell *row3 = step(row2, row_stride);
                    const real s4 = held(load(&row3[-1]));
                    UNROLL for (idx k = 0; k < 4; ++k) {
                        const real w = held(splat(weights[36 * c + 4 * u + k]));
                        sum[k][0] += w * s;
                        sum[k][1] += w * s2;
                        sum[k][2] += w * s3;
                        sum[k][3] += w * s4;
                    }
                    cell *row4 = step(row3, row_stride);
                    const real s5 = held(load(&row4[-1]));
                    UNROLL for (idx k = 0; k < 4; ++k) {
                        const real w = held(splat(weights[36 * c + 4 * u + k + 12]));
                        sum[k][0] += w * s2;
                        sum[k][1] += w * s3;
                        sum[k][2] += w * s4;
                        sum[k][3] += w * s5;
                    }
                    cell *row5 = step(row4, row_stride);
                    const real s6 = held(load(&row5[-1]));
                    UNROLL for (idx k = 0; k < 4; ++k) {
                        const real w = held(splat(weights[36 * c + 4 * u + k + 24]));
                        sum[k][0] += w * s3;
                        sum[k][1] += w * s4;
                        sum[k][2] += w * s5;
                        sum[k][3] += w * s6;
                    }
                }
            }
            real done[4][4];
            UNROLL for (idx k = 0; k < 4; ++k) {
                UNROLL for (idx y = 0; y < 4; ++y) {
                    done[k][y] = sum[k][y];
                }
            }
            UNROLL_BY(1) for (idx y = 0; y < 4; ++y) {
                UNROLL for (idx k = 0; k < 4; ++k) {
                    if (4 * tile_y + y <= height - 1) {
                        cell *cells = &b0_base_image[16 * tile_x + 4 * channel_stride * tile_y + channel_stride * y];
                        cell *cells2 = &b1_base_state[16 * tile_x + 4 * row_stride * tile_y + row_stride * y];
                        store(&cells2[channel_stride * k], logistic(done[k][y] + (splat(weights[k + 144]) * load(&cells[0]))));
                    }
                }
            }
        }
    }
    fill_frame(b1_base_state, 4, channel_stride, extent(height, 1, 1, row_stride), extent(width, 1, 1, 1), WRAP, 0.0f, 4 * begin, least(4 * end, height));
}

/* Updates output(out).
   Lanes hold columns; registers 1 x 1 x 1 sums. */
static __attribute__((noinline)) void update3_output_out(const Call *call, idx team, idx example, idx t, idx begin, idx end) {
    const idx height = call->height;
    const idx width = call->width;
    const idx steps = call->steps;
    const idx output0_frames = call->output0_frames;
    const idx slot = 2 * team + (t % 2);
    const idx slot_size = 128 * (width / 16) + 128 * height + 64 * (width / 16) * height + 256;
    cell *b1_base_state = call->b1_base_state + 64 * (width / 16) + slot * slot_size + 144;
    const idx channel_stride = 16 * (width / 16) + 32;
    const idx row_stride = 64 * (width / 16) + 128;
    float *output0 = call->output0 + (wide)(example * output0_frames + most(output0_frames + t - steps - 1, 0)) * (4 * height * width);
    for (idx tile_y = begin; tile_y < end; ++tile_y) {
        for (idx tile_k = 0; tile_k < 4; ++tile_k) {
            for (idx tile_x = 0; tile_x < ((width + 15) / 16); ++tile_x) {
                cell *cells = &b1_base_state[16 * tile_x + channel_stride * tile_k + row_stride * tile_y];
                store_some(&output0[16 * tile_x + height * tile_k * width + tile_y * width], width - 16 * tile_x, load(&cells[0]));
            }
        }
    }
}

/* Updates next_state(base.state).
   Lanes hold columns; registers 1 x 1 x 1 sums. */
static __attribute__((noinline)) void update4_next_state_base_state(const Call *call, idx team, idx example, idx t, idx begin, idx end) {
    const idx height = call->height;
    const idx width = call->width;
    const idx steps = call->steps;
    const idx next_state0_frames = call->next_state0_frames;
    const idx slot = 2 * team + (t % 2);
    const idx slot_size = 128 * (width / 16) + 128 * height + 64 * (width / 16) * height + 256;
    cell *b1_base_state = call->b1_base_state + 64 * (width / 16) + slot * slot_size + 144;
    const idx channel_stride = 16 * (width / 16) + 32;
    const idx row_stride = 64 * (width / 16) + 128;
    float *next_state0 = call->next_state0 + (wide)(example * next_state0_frames + most(next_state0_frames + t - steps - 1, 0)) * (4 * height * width);
    for (idx tile_y = begin; tile_y < end; ++tile_y) {
        for (idx tile_k = 0; tile_k < 4; ++tile_k) {
            for (idx tile_x = 0; tile_x < ((width + 15) / 16); ++tile_x) {
                cell *cells = &b1_base_state[16 * tile_x + channel_stride * tile_k + row_stride * tile_y];
                store_some(&next_state0[16 * tile_x + height * tile_k * width + tile_y * width], width - 16 * tile_x, load(&cells[0]));
            }
        }
    }
}

/* One thread's share of a call. */
void napc_main(const Call *call, idx thread) {
    const idx batch = call->batch;
    const idx height = call->height;
    const idx steps = call->steps;
    const idx first_output = call->first_output;
    const idx has_sequence_input = call->has_sequence_input;
    const idx return_state = call->return_state;
    const idx teams = call->teams;
    const idx members = call->members;
    const idx team = (thread / members);
    const Team crew = team_of(call->barriers, team, (thread % members), members);
    for (idx example = team; example < batch; example += teams) {
        for (idx t = 0; t < steps + 1; ++t) {
            if (is_stopped(call->stop)) return;
            if (has_sequence_input ? (1 <= t && t <= steps) : (t == 1)) {
                for (idx member = claim_share(&crew); member >= 0; member = team_barrier(&crew)) {
                    update0_base_image(call, team, example, t, share(height, member, members), share(height, member + 1, members));
                }
            }
            if (t == 0) {
                for (idx member = claim_share(&crew); member >= 0; member = team_barrier(&crew)) {
                    update1_initial_base_state(call, team, example, t, share(height, member, members), share(height, member + 1, members));
                }
            }
            if (1 <= t && t <= steps) {
                for (idx member = claim_share(&crew); member >= 0; member = team_barrier(&crew)) {
                    update2_base_state(call, team, example, t, share((height + 3) / 4, member, members), share((height + 3) / 4, member + 1, members));
                }
            }
            if (1 <= t && t <= steps && first_output <= t) {
                for (idx member = claim_share(&crew); member >= 0; member = team_barrier(&crew)) {
                    update3_output_out(call, team, example, t, share(height, member, members), share(height, member + 1, members));
                }
            }
            if (return_state && t == steps) {
                for (idx member = claim_share(&crew); member >= 0; member = team_barrier(&crew)) {
                    update4_next_state_base_state(call, team, example, t, share(height, member, members), share(height, member + 1, members));
                }
            }
        }
    }
}

