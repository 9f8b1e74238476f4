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
    fill_halo(state_now, 4, channel_stride, extent(rows, 1, 1, row_stride), extent(columns, 1, 4, 1), WRAP, 0.0f, begin, end);
}

/* The matrix product of each position, for a tile of channels. */
static NOINLINE void multiply_squares(const float *weights, const float *sources, float *sums, idx vectors) {
    if (vectors == 3) {
        for (idx position = 0; position < 36; ++position) {
            real sum[4][3];
            UNROLL for (idx k = 0; k < 4; ++k) {
                UNROLL for (idx x = 0; x < 3; ++x)
                    sum[k][x] = splat(0.0f);
            }
            UNROLL_BY(2) for (idx c = 0; c < 4; ++c) {
                const float *sources_tile = &sources[240 * position + 48 * c];
                const real square = keep_in_register(load(sources_tile));
                const real square2 = keep_in_register(load(&sources_tile[16]));
                const real square3 = keep_in_register(load(&sources_tile[32]));
                const float *weights_tile = &weights[16 * position + 4 * c];
                UNROLL for (idx k = 0; k < 4; ++k) {
                    const real weight = keep_in_register(splat(weights_tile[k]));
                    sum[k][0] += weight * square;
                    sum[k][1] += weight * square2;
                    sum[k][2] += weight * square3;
                }
            }
            float *sums_tile = &sums[240 * position];
            UNROLL for (idx k = 0; k < 4; ++k) {
                UNROLL for (idx x = 0; x < 3; ++x)
                    store(&sums_tile[48 * k + 16 * x], sum[k][x]);
            }
        }
    }
    if (vectors == 2) {
        for (idx position = 0; position < 36; ++position) {
            real sum[4][2];
            UNROLL for (idx k = 0; k < 4; ++k) {
                UNROLL for (idx x = 0; x < 2; ++x)
                    sum[k][x] = splat(0.0f);
            }
            UNROLL_BY(2) for (idx c = 0; c < 4; ++c) {
                const float *sources_tile = &sources[240 * position + 48 * c];
                const real square = keep_in_register(load(sources_tile));
                const real square2 = keep_in_register(load(&sources_tile[16]));
                const float *weights_tile = &weights[16 * position + 4 * c];
                UNROLL for (idx k = 0; k < 4; ++k) {
                    const real weight = keep_in_register(splat(weights_tile[k]));
                    sum[k][0] += weight * square;
                    sum[k][1] += weight * square2;
                }
            }
            float *sums_tile = &sums[240 * position];
            UNROLL for (idx k = 0; k < 4; ++k) {
                UNROLL for (idx x = 0; x < 2; ++x)
                    store(&sums_tile[48 * k + 16 * x], sum[k][x]);
            }
        }
    }
    if (vectors == 1) {
        for (idx position = 0; position < 36; ++position) {
            real sum[4];
            UNROLL for (idx k = 0; k < 4; ++k)
                sum[k] = splat(0.0f);
            UNROLL_BY(2) for (idx c = 0; c < 4; ++c) {
                const float *sources_tile = &sources[240 * position + 48 * c];
                const real square = keep_in_register(load(sources_tile));
                const float *weights_tile = &weights[16 * position + 4 * c];
                UNROLL for (idx k = 0; k < 4; ++k)
                    sum[k] += splat(weights_tile[k]) * square;
            }
            float *sums_tile = &sums[240 * position];
            UNROLL for (idx k = 0; k < 4; ++k)
                store(&sums_tile[48 * k], sum[k]);
        }
    }
}

/* Updates base.state.
   Winograd F(4x4, 3x3), registers 4 x 3 sums. */
static NOINLINE void update_state(float *scratch, const cell *state_before, const cell *image_now,
        const float *transformed, const float *weights, cell *state_now, idx begin, idx end, idx channel_stride,
        idx row_stride, idx row_stride2, idx segments_across, idx together, idx pitch, idx rows, idx columns) {
    const idx last = end * segments_across;
    for (idx first = begin * segments_across; first < last; first += together) {
        const idx count = imin(together, last - first);
        const idx vectors = (count * pitch + 15) / 16;
        /* Transforms state. */
        for (idx c = 0; c < 4; ++c) {
            for (idx segment = 0; segment < count; ++segment) {
                const idx segment_x = (first + segment) % segments_across;
                const idx segment_y = (first + segment) / segments_across;
                const cell *source_row = &state_before[64 * segment_x + c * channel_stride + imin(4 * segment_y - 1, rows) * row_stride];
                const real cells = load(source_row);
                const real cells2 = load(&source_row[16]);
                const real cells3 = load(&source_row[32]);
                const real cells4 = load(&source_row[48]);
                const real cells5 = every_other(cells, cells2, 1, 0);
                const real cells6 = every_other(cells3, cells4, 1, 0);
                const real cells7 = every_other(cells5, cells6, 1, 0);
                const real cells8 = every_other(cells5, cells6, 1, 1);
                const real cells9 = every_other(cells, cells2, 1, 1);
                const real cells10 = every_other(cells3, cells4, 1, 1);
                const real cells11 = every_other(cells9, cells10, 1, 0);
                const real cells12 = every_other(cells9, cells10, 1, 1);
                const real cells13 = from_left(cells12, load(&source_row[-16]), 1, 15);
                const real cells14 = from_right(cells7, load(&source_row[64]), 1, 0);
                const real even = cells12 + (-2.25f) * cells11;
                const real odd = cells8 + (-2.25f) * cells7;
                const real even2 = cells12 + (-0.44444445f) * cells11;
                const real odd2 = cells8 + (-0.44444445f) * cells7;
                const real line = cells13 + cells12 + (-2.6944444f) * cells11;
                const real line2 = even + 0.6666667f * odd;
                const real line3 = even - 0.6666667f * odd;
                const real line4 = even2 + 1.5f * odd2;
                const real line5 = even2 - 1.5f * odd2;
                const real line6 = cells7 + cells14 + (-2.6944444f) * cells8;
                const cell *source_row2 = &state_before[64 * segment_x + c * channel_stride + imin(4 * segment_y, rows) * row_stride];
                const real cells15 = load(source_row2);
                const real cells16 = load(&source_row2[16]);
                const real cells17 = load(&source_row2[32]);
                const real cells18 = load(&source_row2[48]);
                const real cells19 = every_other(cells15, cells16, 1, 0);
                const real cells20 = every_other(cells17, cells18, 1, 0);
                const real cells21 = every_other(cells19, cells20, 1, 0);
                const real cells22 = every_other(cells19, cells20, 1, 1);
                const real cells23 = every_other(cells15, cells16, 1, 1);
                const real cells24 = every_other(cells17, cells18, 1, 1);
                const real cells25 = every_other(cells23, cells24, 1, 0);
                const real cells26 = every_other(cells23, cells24, 1, 1);
                const real cells27 = from_left(cells26, load(&source_row2[-16]), 1, 15);
                const real cells28 = from_right(cells21, load(&source_row2[64]), 1, 0);
                const real even3 = cells26 + (-2.25f) * cells25;
                const real odd3 = cells22 + (-2.25f) * cells21;
                const real even4 = cells26 + (-0.44444445f) * cells25;
                const real odd4 = cells22 + (-0.44444445f) * cells21;
                const real line7 = cells27 + cells26 + (-2.6944444f) * cells25;
                const real line8 = even3 + 0.6666667f * odd3;
                const real line9 = even3 - 0.6666667f * odd3;
                const real line10 = even4 + 1.5f * odd4;
                const real line11 = even4 - 1.5f * odd4;
                const real line12 = cells21 + cells28 + (-2.6944444f) * cells22;
                const cell *source_row3 = &state_before[64 * segment_x + c * channel_stride + imin(4 * segment_y + 1, rows) * row_stride];
                const real cells29 = load(source_row3);
                const real cells30 = load(&source_row3[16]);
                const real cells31 = load(&source_row3[32]);
                const real cells32 = load(&source_row3[48]);
                const real cells33 = every_other(cells29, cells30, 1, 0);
                const real cells34 = every_other(cells31, cells32, 1, 0);
                const real cells35 = every_other(cells33, cells34, 1, 0);
                const real cells36 = every_other(cells33, cells34, 1, 1);
                const real cells37 = every_other(cells29, cells30, 1, 1);
                const real cells38 = every_other(cells31, cells32, 1, 1);
                const real cells39 = every_other(cells37, cells38, 1, 0);
                const real cells40 = every_other(cells37, cells38, 1, 1);
                const real cells41 = from_left(cells40, load(&source_row3[-16]), 1, 15);
                const real cells42 = from_right(cells35, load(&source_row3[64]), 1, 0);
                const real even5 = cells40 + (-2.25f) * cells39;
                const real odd5 = cells36 + (-2.25f) * cells35;
                const real even6 = cells40 + (-0.44444445f) * cells39;
                const real odd6 = cells36 + (-0.44444445f) * cells35;
                const real line13 = cells41 + cells40 + (-2.6944444f) * cells39;
                const real line14 = even5 + 0.6666667f * odd5;
                const real line15 = even5 - 0.6666667f * odd5;
                const real line16 = even6 + 1.5f * odd6;
                const real line17 = even6 - 1.5f * odd6;
                const real line18 = cells35 + cells42 + (-2.6944444f) * cells36;
                const cell *source_row4 = &state_before[64 * segment_x + c * channel_stride + imin(4 * segment_y + 2, rows) * row_stride];
                const real cells43 = load(source_row4);
                const real cells44 = load(&source_row4[16]);
                const real cells45 = load(&source_row4[32]);
                const real cells46 = load(&source_row4[48]);
                const real cells47 = every_other(cells43, cells44, 1, 0);
                const real cells48 = every_other(cells45, cells46, 1, 0);
                const real cells49 = every_other(cells47, cells48, 1, 0);
                const real cells50 = every_other(cells47, cells48, 1, 1);
                const real cells51 = every_other(cells43, cells44, 1, 1);
                const real cells52 = every_other(cells45, cells46, 1, 1);
                const real cells53 = every_other(cells51, cells52, 1, 0);
                const real cells54 = every_other(cells51, cells52, 1, 1);
                const real cells55 = from_left(cells54, load(&source_row4[-16]), 1, 15);
                const real cells56 = from_right(cells49, load(&source_row4[64]), 1, 0);
                const real even7 = cells54 + (-2.25f) * cells53;
                const real odd7 = cells50 + (-2.25f) * cells49;
                const real even8 = cells54 + (-0.44444445f) * cells53;
                const real odd8 = cells50 + (-0.44444445f) * cells49;
                const real line19 = cells55 + cells54 + (-2.6944444f) * cells53;
                const real line20 = even7 + 0.6666667f * odd7;
                const real line21 = even7 - 0.6666667f * odd7;
                const real line22 = even8 + 1.5f * odd8;
                const real line23 = even8 - 1.5f * odd8;
                const real line24 = cells49 + cells56 + (-2.6944444f) * cells50;
                const cell *source_row5 = &state_before[64 * segment_x + c * channel_stride + imin(4 * segment_y + 3, rows) * row_stride];
                const real cells57 = load(source_row5);
                const real cells58 = load(&source_row5[16]);
                const real cells59 = load(&source_row5[32]);
                const real cells60 = load(&source_row5[48]);
                const real cells61 = every_other(cells57, cells58, 1, 0);
                const real cells62 = every_other(cells59, cells60, 1, 0);
                const real cells63 = every_other(cells61, cells62, 1, 0);
                const real cells64 = every_other(cells61, cells62, 1, 1);
                const real cells65 = every_other(cells57, cells58, 1, 1);
                const real cells66 = every_other(cells59, cells60, 1, 1);
                const real cells67 = every_other(cells65, cells66, 1, 0);
                const real cells68 = every_other(cells65, cells66, 1, 1);
                const real cells69 = from_left(cells68, load(&source_row5[-16]), 1, 15);
                const real cells70 = from_right(cells63, load(&source_row5[64]), 1, 0);
                const real even9 = cells68 + (-2.25f) * cells67;
                const real odd9 = cells64 + (-2.25f) * cells63;
                const real even10 = cells68 + (-0.44444445f) * cells67;
                const real odd10 = cells64 + (-0.44444445f) * cells63;
                const real line25 = cells69 + cells68 + (-2.6944444f) * cells67;
                const real line26 = even9 + 0.6666667f * odd9;
                const real line27 = even9 - 0.6666667f * odd9;
                const real line28 = even10 + 1.5f * odd10;
                const real line29 = even10 - 1.5f * odd10;
                const real line30 = cells63 + cells70 + (-2.6944444f) * cells64;
                const cell *source_row6 = &state_before[64 * segment_x + c * channel_stride + imin(4 * segment_y + 4, rows) * row_stride];
                const real cells71 = load(source_row6);
                const real cells72 = load(&source_row6[16]);
                const real cells73 = load(&source_row6[32]);
                const real cells74 = load(&source_row6[48]);
                const real cells75 = every_other(cells71, cells72, 1, 0);
                const real cells76 = every_other(cells73, cells74, 1, 0);
                const real cells77 = every_other(cells75, cells76, 1, 0);
                const real cells78 = every_other(cells75, cells76, 1, 1);
                const real cells79 = every_other(cells71, cells72, 1, 1);
                const real cells80 = every_other(cells73, cells74, 1, 1);
                const real cells81 = every_other(cells79, cells80, 1, 0);
                const real cells82 = every_other(cells79, cells80, 1, 1);
                const real cells83 = from_left(cells82, load(&source_row6[-16]), 1, 15);
                const real cells84 = from_right(cells77, load(&source_row6[64]), 1, 0);
                const real even11 = cells82 + (-2.25f) * cells81;
                const real odd11 = cells78 + (-2.25f) * cells77;
                const real even12 = cells82 + (-0.44444445f) * cells81;
                const real odd12 = cells78 + (-0.44444445f) * cells77;
                const real line31 = cells83 + cells82 + (-2.6944444f) * cells81;
                const real line32 = even11 + 0.6666667f * odd11;
                const real line33 = even11 - 0.6666667f * odd11;
                const real line34 = even12 + 1.5f * odd12;
                const real line35 = even12 - 1.5f * odd12;
                const real line36 = cells77 + cells84 + (-2.6944444f) * cells78;
                const real even13 = line25 + (-2.25f) * line13;
                const real odd13 = line19 + (-2.25f) * line7;
                const real even14 = line25 + (-0.44444445f) * line13;
                const real odd14 = line19 + (-0.44444445f) * line7;
                const real line37 = line + line25 + (-2.6944444f) * line13;
                const real line38 = even13 + 0.6666667f * odd13;
                const real line39 = even13 - 0.6666667f * odd13;
                const real line40 = even14 + 1.5f * odd14;
                const real line41 = even14 - 1.5f * odd14;
                const real line42 = line7 + line31 + (-2.6944444f) * line19;
                float *scratch_tile = &scratch[48 * c + pitch * segment];
                store(scratch_tile, line37);
                store(&scratch_tile[1440], line38);
                store(&scratch_tile[2880], line39);
                store(&scratch_tile[4320], line40);
                store(&scratch_tile[5760], line41);
                store(&scratch_tile[7200], line42);
                const real even15 = line26 + (-2.25f) * line14;
                const real odd15 = line20 + (-2.25f) * line8;
                const real even16 = line26 + (-0.44444445f) * line14;
                const real odd16 = line20 + (-0.44444445f) * line8;
                const real line43 = line2 + line26 + (-2.6944444f) * line14;
                const real line44 = even15 + 0.6666667f * odd15;
                const real line45 = even15 - 0.6666667f * odd15;
                const real line46 = even16 + 1.5f * odd16;
                const real line47 = even16 - 1.5f * odd16;
                const real line48 = line8 + line32 + (-2.6944444f) * line20;
                store(&scratch_tile[240], line43);
                store(&scratch_tile[1680], line44);
                store(&scratch_tile[3120], line45);
                store(&scratch_tile[4560], line46);
                store(&scratch_tile[6000], line47);
                store(&scratch_tile[7440], line48);
                const real even17 = line27 + (-2.25f) * line15;
                const real odd17 = line21 + (-2.25f) * line9;
                const real even18 = line27 + (-0.44444445f) * line15;
                const real odd18 = line21 + (-0.44444445f) * line9;
                const real line49 = line3 + line27 + (-2.6944444f) * line15;
                const real line50 = even17 + 0.6666667f * odd17;
                const real line51 = even17 - 0.6666667f * odd17;
                const real line52 = even18 + 1.5f * odd18;
                const real line53 = even18 - 1.5f * odd18;
                const real line54 = line9 + line33 + (-2.6944444f) * line21;
                store(&scratch_tile[480], line49);
                store(&scratch_tile[1920], line50);
                store(&scratch_tile[3360], line51);
                store(&scratch_tile[4800], line52);
                store(&scratch_tile[6240], line53);
                store(&scratch_tile[7680], line54);
                const real even19 = line28 + (-2.25f) * line16;
                const real odd19 = line22 + (-2.25f) * line10;
                const real even20 = line28 + (-0.44444445f) * line16;
                const real odd20 = line22 + (-0.44444445f) * line10;
                const real line55 = line4 + line28 + (-2.6944444f) * line16;
                const real line56 = even19 + 0.6666667f * odd19;
                const real line57 = even19 - 0.6666667f * odd19;
                const real line58 = even20 + 1.5f * odd20;
                const real line59 = even20 - 1.5f * odd20;
                const real line60 = line10 + line34 + (-2.6944444f) * line22;
                store(&scratch_tile[720], line55);
                store(&scratch_tile[2160], line56);
                store(&scratch_tile[3600], line57);
                store(&scratch_tile[5040], line58);
                store(&scratch_tile[6480], line59);
                store(&scratch_tile[7920], line60);
                const real even21 = line29 + (-2.25f) * line17;
                const real odd21 = line23 + (-2.25f) * line11;
                const real even22 = line29 + (-0.44444445f) * line17;
                const real odd22 = line23 + (-0.44444445f) * line11;
                const real line61 = line5 + line29 + (-2.6944444f) * line17;
                const real line62 = even21 + 0.6666667f * odd21;
                const real line63 = even21 - 0.6666667f * odd21;
                const real line64 = even22 + 1.5f * odd22;
                const real line65 = even22 - 1.5f * odd22;
                const real line66 = line11 + line35 + (-2.6944444f) * line23;
                store(&scratch_tile[960], line61);
                store(&scratch_tile[2400], line62);
                store(&scratch_tile[3840], line63);
                store(&scratch_tile[5280], line64);
                store(&scratch_tile[6720], line65);
                store(&scratch_tile[8160], line66);
                const real even23 = line30 + (-2.25f) * line18;
                const real odd23 = line24 + (-2.25f) * line12;
                const real even24 = line30 + (-0.44444445f) * line18;
                const real odd24 = line24 + (-0.44444445f) * line12;
                const real line67 = line6 + line30 + (-2.6944444f) * line18;
                const real line68 = even23 + 0.6666667f * odd23;
                const real line69 = even23 - 0.6666667f * odd23;
                const real line70 = even24 + 1.5f * odd24;
                const real line71 = even24 - 1.5f * odd24;
                const real line72 = line12 + line36 + (-2.6944444f) * line24;
                store(&scratch_tile[1200], line67);
                store(&scratch_tile[2640], line68);
                store(&scratch_tile[4080], line69);
                store(&scratch_tile[5520], line70);
                store(&scratch_tile[6960], line71);
                store(&scratch_tile[8400], line72);
            }
        }
        multiply_squares(transformed, scratch, &scratch[8640], vectors);
        /* Transforms the sums back. */
        for (idx k = 0; k < 4; ++k) {
            for (idx segment = 0; segment < count; ++segment) {
                const idx segment_x = (first + segment) % segments_across;
                const idx segment_y = (first + segment) / segments_across;
                float *scratch_tile = &scratch[48 * k + pitch * segment];
                const real sum = load(&scratch_tile[8640]);
                const real sum2 = load(&scratch_tile[10080]);
                const real sum3 = load(&scratch_tile[11520]);
                const real sum4 = load(&scratch_tile[12960]);
                const real sum5 = load(&scratch_tile[14400]);
                const real sum6 = load(&scratch_tile[15840]);
                const real even = sum2 + sum3;
                const real even2 = sum4 + sum5;
                const real odd = sum2 - sum3;
                const real odd2 = sum4 - sum5;
                const real line = sum + even + even2;
                const real line2 = 0.6666667f * odd + 1.5f * odd2;
                const real line3 = 0.44444445f * even + 2.25f * even2;
                const real line4 = sum6 + 0.2962963f * odd + 3.375f * odd2;
                const real sum7 = load(&scratch_tile[8880]);
                const real sum8 = load(&scratch_tile[10320]);
                const real sum9 = load(&scratch_tile[11760]);
                const real sum10 = load(&scratch_tile[13200]);
                const real sum11 = load(&scratch_tile[14640]);
                const real sum12 = load(&scratch_tile[16080]);
                const real even3 = sum8 + sum9;
                const real even4 = sum10 + sum11;
                const real odd3 = sum8 - sum9;
                const real odd4 = sum10 - sum11;
                const real line5 = sum7 + even3 + even4;
                const real line6 = 0.6666667f * odd3 + 1.5f * odd4;
                const real line7 = 0.44444445f * even3 + 2.25f * even4;
                const real line8 = sum12 + 0.2962963f * odd3 + 3.375f * odd4;
                const real sum13 = load(&scratch_tile[9120]);
                const real sum14 = load(&scratch_tile[10560]);
                const real sum15 = load(&scratch_tile[12000]);
                const real sum16 = load(&scratch_tile[13440]);
                const real sum17 = load(&scratch_tile[14880]);
                const real sum18 = load(&scratch_tile[16320]);
                const real even5 = sum14 + sum15;
                const real even6 = sum16 + sum17;
                const real odd5 = sum14 - sum15;
                const real odd6 = sum16 - sum17;
                const real line9 = sum13 + even5 + even6;
                const real line10 = 0.6666667f * odd5 + 1.5f * odd6;
                const real line11 = 0.44444445f * even5 + 2.25f * even6;
                const real line12 = sum18 + 0.2962963f * odd5 + 3.375f * odd6;
                const real sum19 = load(&scratch_tile[9360]);
                const real sum20 = load(&scratch_tile[10800]);
                const real sum21 = load(&scratch_tile[12240]);
                const real sum22 = load(&scratch_tile[13680]);
                const real sum23 = load(&scratch_tile[15120]);
                const real sum24 = load(&scratch_tile[16560]);
                const real even7 = sum20 + sum21;
                const real even8 = sum22 + sum23;
                const real odd7 = sum20 - sum21;
                const real odd8 = sum22 - sum23;
                const real line13 = sum19 + even7 + even8;
                const real line14 = 0.6666667f * odd7 + 1.5f * odd8;
                const real line15 = 0.44444445f * even7 + 2.25f * even8;
                const real line16 = sum24 + 0.2962963f * odd7 + 3.375f * odd8;
                const real sum25 = load(&scratch_tile[9600]);
                const real sum26 = load(&scratch_tile[11040]);
                const real sum27 = load(&scratch_tile[12480]);
                const real sum28 = load(&scratch_tile[13920]);
                const real sum29 = load(&scratch_tile[15360]);
                const real sum30 = load(&scratch_tile[16800]);
                const real even9 = sum26 + sum27;
                const real even10 = sum28 + sum29;
                const real odd9 = sum26 - sum27;
                const real odd10 = sum28 - sum29;
                const real line17 = sum25 + even9 + even10;
                const real line18 = 0.6666667f * odd9 + 1.5f * odd10;
                const real line19 = 0.44444445f * even9 + 2.25f * even10;
                const real line20 = sum30 + 0.2962963f * odd9 + 3.375f * odd10;
                const real sum31 = load(&scratch_tile[9840]);
                const real sum32 = load(&scratch_tile[11280]);
                const real sum33 = load(&scratch_tile[12720]);
                const real sum34 = load(&scratch_tile[14160]);
                const real sum35 = load(&scratch_tile[15600]);
                const real sum36 = load(&scratch_tile[17040]);
                const real even11 = sum32 + sum33;
                const real even12 = sum34 + sum35;
                const real odd11 = sum32 - sum33;
                const real odd12 = sum34 - sum35;
                const real line21 = sum31 + even11 + even12;
                const real line22 = 0.6666667f * odd11 + 1.5f * odd12;
                const real line23 = 0.44444445f * even11 + 2.25f * even12;
                const real line24 = sum36 + 0.2962963f * odd11 + 3.375f * odd12;
                real state_done[4][4];
                const real even13 = line5 + line9;
                const real even14 = line13 + line17;
                const real odd13 = line5 - line9;
                const real odd14 = line13 - line17;
                const real line25 = line + even13 + even14;
                const real line26 = 0.6666667f * odd13 + 1.5f * odd14;
                const real line27 = 0.44444445f * even13 + 2.25f * even14;
                const real line28 = line21 + 0.2962963f * odd13 + 3.375f * odd14;
                const real cells = interleave(line25, line27, 1, 0);
                const real cells2 = interleave(line25, line27, 1, 1);
                const real cells3 = interleave(line26, line28, 1, 0);
                const real cells4 = interleave(line26, line28, 1, 1);
                const real cells5 = interleave(cells, cells3, 1, 0);
                const real cells6 = interleave(cells, cells3, 1, 1);
                const real cells7 = interleave(cells2, cells4, 1, 0);
                const real cells8 = interleave(cells2, cells4, 1, 1);
                state_done[0][0] = cells5;
                state_done[0][1] = cells6;
                state_done[0][2] = cells7;
                state_done[0][3] = cells8;
                const real even15 = line6 + line10;
                const real even16 = line14 + line18;
                const real odd15 = line6 - line10;
                const real odd16 = line14 - line18;
                const real line29 = line2 + even15 + even16;
                const real line30 = 0.6666667f * odd15 + 1.5f * odd16;
                const real line31 = 0.44444445f * even15 + 2.25f * even16;
                const real line32 = line22 + 0.2962963f * odd15 + 3.375f * odd16;
                const real cells9 = interleave(line29, line31, 1, 0);
                const real cells10 = interleave(line29, line31, 1, 1);
                const real cells11 = interleave(line30, line32, 1, 0);
                const real cells12 = interleave(line30, line32, 1, 1);
                const real cells13 = interleave(cells9, cells11, 1, 0);
                const real cells14 = interleave(cells9, cells11, 1, 1);
                const real cells15 = interleave(cells10, cells12, 1, 0);
                const real cells16 = interleave(cells10, cells12, 1, 1);
                state_done[1][0] = cells13;
                state_done[1][1] = cells14;
                state_done[1][2] = cells15;
                state_done[1][3] = cells16;
                const real even17 = line7 + line11;
                const real even18 = line15 + line19;
                const real odd17 = line7 - line11;
                const real odd18 = line15 - line19;
                const real line33 = line3 + even17 + even18;
                const real line34 = 0.6666667f * odd17 + 1.5f * odd18;
                const real line35 = 0.44444445f * even17 + 2.25f * even18;
                const real line36 = line23 + 0.2962963f * odd17 + 3.375f * odd18;
                const real cells17 = interleave(line33, line35, 1, 0);
                const real cells18 = interleave(line33, line35, 1, 1);
                const real cells19 = interleave(line34, line36, 1, 0);
                const real cells20 = interleave(line34, line36, 1, 1);
                const real cells21 = interleave(cells17, cells19, 1, 0);
                const real cells22 = interleave(cells17, cells19, 1, 1);
                const real cells23 = interleave(cells18, cells20, 1, 0);
                const real cells24 = interleave(cells18, cells20, 1, 1);
                state_done[2][0] = cells21;
                state_done[2][1] = cells22;
                state_done[2][2] = cells23;
                state_done[2][3] = cells24;
                const real even19 = line8 + line12;
                const real even20 = line16 + line20;
                const real odd19 = line8 - line12;
                const real odd20 = line16 - line20;
                const real line37 = line4 + even19 + even20;
                const real line38 = 0.6666667f * odd19 + 1.5f * odd20;
                const real line39 = 0.44444445f * even19 + 2.25f * even20;
                const real line40 = line24 + 0.2962963f * odd19 + 3.375f * odd20;
                const real cells25 = interleave(line37, line39, 1, 0);
                const real cells26 = interleave(line37, line39, 1, 1);
                const real cells27 = interleave(line38, line40, 1, 0);
                const real cells28 = interleave(line38, line40, 1, 1);
                const real cells29 = interleave(cells25, cells27, 1, 0);
                const real cells30 = interleave(cells25, cells27, 1, 1);
                const real cells31 = interleave(cells26, cells28, 1, 0);
                const real cells32 = interleave(cells26, cells28, 1, 1);
                state_done[3][0] = cells29;
                state_done[3][1] = cells30;
                state_done[3][2] = cells31;
                state_done[3][3] = cells32;
                UNROLL_BY(1) for (idx y = 0; y < 4; ++y) {
                    cell *state_now_tile = &state_now[64 * segment_x + 4 * row_stride * segment_y + channel_stride * k + row_stride * y];
                    const float *weights_tile = &weights[k];
                    const cell *image_now_tile = &image_now[64 * segment_x + 4 * row_stride2 * segment_y + row_stride2 * y];
                    if (4 * segment_y + y <= rows - 1) {
                        UNROLL for (idx x = 0; x < 4; ++x)
                            if (64 * segment_x + 16 * x <= columns - 1)
                                store(&state_now_tile[16 * x], logistic(state_done[y][x] + splat(weights_tile[0]) * load(&image_now_tile[16 * x])));
                    }
                }
            }
        }
    }
    fill_halo(state_now, 4, channel_stride, extent(rows, 1, 1, row_stride), extent(columns, 1, 4, 1), WRAP, 0.0f, 4 * begin, imin(4 * end, rows));
}

/* Updates output(out).
   Registers 1 x 1 x 1 sums. */
static NOINLINE void update_out_output(const cell *state_now, float *out_output, idx channel_stride, idx row_stride,
        idx frame, idx plane, idx columns, idx tiles_across, idx begin, idx end) {
    float *out_output_own = &out_output[4 * (wide)frame * plane];
    for (idx tile_y = begin; tile_y < end; ++tile_y) {
        for (idx tile_k = 0; tile_k < 4; ++tile_k) {
            for (idx tile_x = 0; tile_x < tiles_across; ++tile_x) {
                float *out_output_own_tile = &out_output_own[16 * tile_x + columns * tile_y + plane * tile_k];
                const cell *state_now_tile = &state_now[16 * tile_x + channel_stride * tile_k + row_stride * tile_y];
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
    const idx slot = t % 2;
    const idx base_at2 = call->base_origin + call->base_size * slot + call->base_team_cells2 * team;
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
    const idx base_at3 = call->base_origin + call->base_size * slot2 + call->base_team_cells2 * team;
    if (runs3)
        EACH_SHARE(member, crew) {
            const idx begin = share_start(crew, call->base_tiles, member);
            const idx end = share_start(crew, call->base_tiles, member + 1);
            update_state(&call->squares[33664 * call->members * team + 33664 * member], &call->base_state_cells[base_at3], &call->base_image_cells[base_at], call->weights, &call->weights[736], &call->base_state_cells[base_at2], begin, end, call->base_row_stride, call->base_row_stride2, call->base_row_stride, call->base_segments_across, call->base_together, call->base_pitch, call->height, call->width);
        }
    const idx runs4 = 1 <= t && call->first_output <= t;
    const idx base_frame2 = call->output0_frames * example + imax(call->output0_frames + t - call->steps - 1, 0);
    const idx runs5 = call->return_state && t == call->steps;
    if (runs4 || runs5)
        EACH_SHARE(member, crew) {
            if (runs4) {
                const idx begin = share_start(crew, call->height, member);
                const idx end = share_start(crew, call->height, member + 1);
                update_out_output(&call->base_state_cells[base_at2], call->output0, call->base_row_stride, call->base_row_stride2, base_frame2, call->base_plane, call->width, call->base_tiles_across, begin, end);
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
        for (idx t = 0; t < call->steps + 1; ++t) {
            const idx stopped = is_stopped(call->stop);
            if (stopped)
                return;
            step_forward(call, &crew, team, example, t);
        }
    }
}
