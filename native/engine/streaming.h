/* Streaming by strips: how far each stage may advance, and how many rows each tensor must keep. */

static int32_t get_clamped_source_row(const struct run *run, const struct row_access *read,
                                      int index, int32_t y) {
    float fraction;
    int32_t row = get_source_row(run, read, index, y, &fraction);
    return clamp_i64(row, 0, run->layouts[read->tensor].height - 1);
}

/* Returns whether earlier stages have computed every row that row y of a tensor depends on. */
static int is_row_ready(const struct run *run, int index, int32_t y) {
    const struct op *op = get_op(run, index);
    for (int i = 0; i < op->read_count; i++) {
        const struct row_access *read = run->reads + op->first_read + i;
        const struct tensor *source = run->tensors + read->tensor;
        int32_t row = get_clamped_source_row(run, read, index, y);
        if (source->ring_rows) {
            if (!is_row_ready(run, read->tensor, row)) return 0;
        } else if (is_root(run, read->tensor) && source->stage != run->tensors[index].stage) {
            if (row >= run->stages[source->stage].end) return 0;
        }
    }
    return 1;
}

/* Grows each shared source to hold every row from the one that row y of a tensor reads. */
static void grow_source_capacities(struct run *run, int index, int32_t y) {
    const struct op *op = get_op(run, index);
    for (int i = 0; i < op->read_count; i++) {
        const struct row_access *read = run->reads + op->first_read + i;
        const struct tensor *source = run->tensors + read->tensor;
        struct tensor_layout *layout = run->layouts + read->tensor;
        int32_t row = get_clamped_source_row(run, read, index, y);
        if (source->ring_rows)
            grow_source_capacities(run, read->tensor, row);
        else if (source->op >= 0)
            layout->capacity = max_i64(layout->capacity, run->stages[source->stage].end - row);
    }
}

/* Shortens the stage's rows to one strip, and then to those whose sources are ready. */
static void limit_to_strip(const struct run *run, struct stage *stage) {
    int64_t strip_rows = run->args->strip_rows, working_height = run->args->working_hw[0];
    int64_t row_count = (strip_rows * stage->height + working_height / 2) / working_height;
    stage->end = min_i64(stage->begin + max_i64(row_count, 1), stage->height);
    for (int index = stage->first_tensor; index <= stage->last_tensor; index++) {
        if (!is_root(run, index)) continue;
        while (stage->end > stage->begin && !is_row_ready(run, index, stage->end - 1)) stage->end--;
    }
}

/* Moves every stage to its rows of the next strip. Returns whether any stage has rows. */
static int advance_strip(struct run *run) {
    int has_rows = 0;
    for (struct stage *stage = run->stages; stage < run->stages + run->plan->stage_count; stage++) {
        stage->begin = stage->end;
        stage->end = stage->height;
        if (run->args->strip_rows) limit_to_strip(run, stage);
        has_rows |= stage->end > stage->begin;
    }
    return has_rows;
}

/* Finds each shared tensor's capacity by simulating the run. */
static void compute_streaming_capacities(struct run *run) {
    while (advance_strip(run)) {
        for (int index = 0; index < run->plan->tensor_count; index++) {
            const struct stage *stage = run->stages + run->tensors[index].stage;
            if (is_root(run, index) && stage->begin < stage->height)
                grow_source_capacities(run, index, stage->begin);
        }
    }
    for (int i = 0; i < run->plan->stage_count; i++) run->stages[i].end = 0;
}
