/* Lays out a run's tensors in its workspace. */

/* Returns the pixels of an extent along axis 0 (the height) or 1 (the width). */
static int32_t resolve_extent(const struct run_args *args, int extent, int axis) {
    int32_t unpadded = args->working_hw[axis] - args->padding_hw[axis];
    switch (extent) {
    case EXTENT_IMAGE: return args->image_hw[axis];
    case EXTENT_OUTPUT: return args->output_hw[axis];
    case EXTENT_UNPADDED: return unpadded;
    case EXTENT_FILTER: return axis ? args->image_hw[1] + unpadded : 1;
    default: return (args->working_hw[axis] + (1 << extent) - 1) >> extent;
    }
}

/* Adds an aligned block to `used_bytes`, and returns its offset. */
static int64_t reserve_bytes(int64_t *used_bytes, int64_t byte_count) {
    int64_t offset = *used_bytes;
    *used_bytes += align_up(byte_count);
    return offset;
}

static int64_t get_left_margin(const struct tensor *tensor) {
    return align_up(tensor->halo * tensor->pixel_bytes);
}

static void measure_tensor(struct run *run, int index) {
    const struct run_args *args = run->args;
    const struct tensor *tensor = run->tensors + index;
    struct tensor_layout *layout = run->layouts + index;
    layout->height = resolve_extent(args, tensor->height_extent, 0);
    layout->width = resolve_extent(args, tensor->width_extent, 1);
    int64_t stored_width = layout->width + max_i64(tensor->halo, OVERRUN);
    layout->pitch = get_left_margin(tensor) + align_up(stored_width * tensor->pixel_bytes);
    layout->pitch |= ALIGNMENT; /* An odd number of cache lines spreads the rows over all sets. */
    layout->capacity = args->strip_rows ? 1 : layout->height;

    if (tensor->ring_rows) {
        layout->capacity = tensor->ring_rows;
    } else if (tensor->binding == BINDING_IMAGE && args->encoding != ENCODING_DIRECT) {
        run->converted_tensor = index;
        layout->capacity = get_window_capacity(run);
        run->window_bytes = layout->capacity * layout->pitch;
    } else if (get_bound_buffer(run, index)) {
        layout->pitch = args->pitches[tensor->binding];
    }
    layout->row_pitch = layout->pitch * tensor->plane_count;
}

static void add_to_stage(struct run *run, int index) {
    struct stage *stage = run->stages + run->tensors[index].stage;
    if (!stage->height) stage->first_tensor = index;
    stage->last_tensor = index;
    stage->height = run->layouts[index].height;
}

/* Allocates padding rows in the workspace, and ring buffers in an arena that the stages reuse. */
static void allocate_rows(struct run *run) {
    int64_t stage_bytes[MAX_STAGES] = {0};
    for (int index = 0; index < run->plan->tensor_count; index++) {
        const struct tensor *tensor = run->tensors + index;
        struct tensor_layout *layout = run->layouts + index;
        int64_t margin = get_left_margin(tensor), *arena_bytes = stage_bytes + tensor->stage;
        if (tensor->padding_offset)
            layout->padding_row_offset =
                reserve_bytes(&run->workspace_bytes, layout->row_pitch) + margin;
        if (tensor->ring_rows) {
            layout->offset = reserve_bytes(arena_bytes, layout->capacity * layout->row_pitch) + margin;
            run->arena_bytes = max_i64(run->arena_bytes, *arena_bytes);
        }
    }
}

/* Whole tensors of one slot share memory. Streamed ones are all live at once, so they cannot. */
static void allocate_slot(struct run *run, int slot) {
    int64_t start = run->workspace_bytes;
    for (int index = 0; index < run->plan->tensor_count; index++) {
        const struct tensor *tensor = run->tensors + index;
        struct tensor_layout *layout = run->layouts + index;
        if (tensor->slot != slot || !is_root(run, index) || get_bound_buffer(run, index)) continue;
        if (run->args->strip_rows) start = run->workspace_bytes;
        layout->offset = start + get_left_margin(tensor);
        int64_t end = start + layout->capacity * layout->row_pitch;
        run->workspace_bytes = max_i64(run->workspace_bytes, end);
    }
}

static void allocate_workspace(struct run *run) {
    const struct plan_header *plan = run->plan;
    int64_t *used_bytes = &run->workspace_bytes, thread_count = run->thread_count;
    reserve_bytes(used_bytes, plan->tensor_count * sizeof(struct tensor_layout));
    run->chunks_offset =
        reserve_bytes(used_bytes, plan->stage_count * thread_count * sizeof(struct row_chunk));
    run->tag_bytes = align_up(plan->tensor_count * MAX_RING * sizeof(int32_t));
    run->tags_offset = reserve_bytes(used_bytes, thread_count * run->tag_bytes);
    allocate_rows(run);
    for (int slot = 0; slot < plan->slot_count; slot++) allocate_slot(run, slot);
    run->arenas_offset = reserve_bytes(used_bytes, thread_count * run->arena_bytes);
    run->windows_offset = reserve_bytes(used_bytes, thread_count * run->window_bytes);
    reserve_bytes(used_bytes, WORKSPACE_SLACK);
}

/* Computes every size and offset. `layouts` has room for each tensor of the plan. */
static void prepare_run(struct run *run, const struct plan_header *plan,
                        const struct run_args *args, struct tensor_layout *layouts) {
    *run = (struct run){.plan = plan, .args = args, .layouts = layouts, .converted_tensor = -1};
    run->tensors = (const struct tensor *)(plan + 1);
    run->ops = (const struct op *)(run->tensors + plan->tensor_count);
    run->reads = (const struct row_access *)(run->ops + plan->op_count);
    run->thread_count = clamp_i64(args->thread_count, 1, MAX_THREADS);
    run->is_enlarged = eadnet_is_enlarged(args);
    for (int axis = 0; axis < 2; axis++)
        run->is_resized |= args->image_hw[axis] != resolve_extent(args, EXTENT_UNPADDED, axis);
    for (int index = 0; index < plan->tensor_count; index++) {
        measure_tensor(run, index);
        if (is_root(run, index)) add_to_stage(run, index);
    }
    if (args->strip_rows) compute_streaming_capacities(run);
    allocate_workspace(run);
}

/* Points each layout at the workspace or at the caller's buffer. */
static void attach_memory(struct run *run, uint8_t *workspace) {
    run->workspace = workspace;
    for (int index = 0; index < run->plan->tensor_count; index++) {
        struct tensor_layout *layout = run->layouts + index;
        layout->base = run->tensors[index].ring_rows ? NULL : workspace;
        if (get_bound_buffer(run, index) && index != run->converted_tensor) {
            layout->base = get_bound_buffer(run, index);
            layout->offset = 0;
            layout->capacity = layout->height;
        }
        layout->capacity_reciprocal = UINT64_MAX / max_i64(layout->capacity, 1) + 1;
    }
}

static void fill_padding_row(const struct run *run, int index) {
    const struct tensor *tensor = run->tensors + index;
    const struct tensor_layout *layout = run->layouts + index;
    const uint8_t *padding_pixels = (const uint8_t *)run->plan + tensor->padding_offset;
    int64_t pixel_bytes = tensor->pixel_bytes;
    int64_t row_bytes = (layout->width + 2 * tensor->halo) * pixel_bytes;
    uint8_t *row = run->workspace + layout->padding_row_offset - tensor->halo * pixel_bytes;
    for (int plane = 0; plane < tensor->plane_count; plane++, row += layout->pitch) {
        memcpy(row, padding_pixels + plane * pixel_bytes, pixel_bytes);
        for (int64_t filled = pixel_bytes; filled < row_bytes; filled *= 2)
            memcpy(row + filled, row, min_i64(filled, row_bytes - filled));
    }
}
