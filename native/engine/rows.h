/* Computes one row of a tensor, after the rows that it reads from this thread's ring buffers. */

enum {
    SCALAR_COUNT = sizeof(struct kernel_scalars) / sizeof(int32_t),
    CONSTANT_BUFFER_COUNT = 3, /* The matrix and two tables, which precede the source rows. */
    MAX_BUFFERS = CONSTANT_BUFFER_COUNT + MAX_READS + 1,
    CLASS_INDEX_CONSTANT = 2, /* Of the `probability` kernel. */
};

static void compute_row(struct worker *worker, int index, int32_t y);

/* Returns y % capacity. A division would be the largest cost of a short row's call. */
static uint32_t get_ring_index(const struct tensor_layout *layout, uint32_t y) {
    return (unsigned __int128)(layout->capacity_reciprocal * y) * (uint32_t)layout->capacity >> 64;
}

static uint8_t *get_row_address(const struct worker *worker, const struct tensor_layout *layout,
                                uint32_t ring_index) {
    uint8_t *base = layout->base ? layout->base : worker->arena;
    return base + layout->offset + ring_index * layout->row_pitch;
}

/* Returns row y of a tensor, and computes it first if it is missing from a ring buffer. */
static inline uint8_t *fetch_row(struct worker *worker, int index, int32_t y) {
    const struct tensor_layout *layout = worker->run->layouts + index;
    if (y < 0 || y >= layout->height) return worker->run->workspace + layout->padding_row_offset;
    uint32_t ring_index = get_ring_index(layout, y);
    int32_t *tag = worker->tags + index * MAX_RING + ring_index % MAX_RING;
    if (!layout->base && *tag != y) {
        *tag = y;
        compute_row(worker, index, y);
    }
    return get_row_address(worker, layout, ring_index);
}

/* Returns the address that `read` passes to the kernel for row y of tensor `index`. */
static inline uintptr_t resolve_read(struct worker *worker, const struct row_access *read,
                                     int index, int32_t y, float *fraction) {
    const struct run *run = worker->run;
    int32_t row = get_source_row(run, read, index, y, fraction);
    int64_t pitch = run->layouts[read->tensor].pitch;
    if (read->tensor == run->converted_tensor) {
        if (read->mapping == MAPPING_FILTERED) return convert_filtered_rows(worker, y);
        return convert_rows(worker, row, row + 1) + row * pitch;
    }
    int64_t offset = read->plane * pitch + read->column * run->tensors[read->tensor].pixel_bytes;
    return (uintptr_t)fetch_row(worker, read->tensor, row) + offset;
}

/* Calls a tensor's kernel. The last of `pointers` is the output row. */
static void call_kernel(const struct run *run, int index, struct kernel_scalars *scalars,
                        const void **pointers, int pointer_count) {
    const struct tensor *tensor = run->tensors + index;
    int value_shift = __builtin_ctz(tensor->value_bytes);
    halide_dimension_t source_shape[2] = {[1].stride = scalars->source_pitch};
    halide_dimension_t output_shape[3] = {[1].stride = tensor->pixel_bytes >> value_shift,
                                          [2].stride = run->layouts[index].pitch >> value_shift};
    halide_buffer_t buffers[MAX_BUFFERS];
    void *arguments[SCALAR_COUNT + MAX_BUFFERS];
    for (int i = 0; i < SCALAR_COUNT; i++) arguments[i] = (int32_t *)scalars + i;
    for (int i = 0; i < pointer_count; i++) {
        buffers[i].host = pointers[i];
        buffers[i].dim = i < pointer_count - 1 ? source_shape : output_shape;
        arguments[SCALAR_COUNT + i] = buffers + i;
    }
    run->kernels[get_op(run, index)->kernel](arguments);
}

/* Sets the constant buffers, which are the first of a kernel's `pointers`. */
static void select_tables(const struct run *run, const struct op *op, int edge,
                          const void **pointers) {
    const uint8_t *plan = (const uint8_t *)run->plan;
    pointers[0] = plan + op->matrix_offset;
    pointers[1] = plan + op->table_offset + edge * op->table_stride;
    pointers[2] = plan + op->depthwise_table_offset + edge * op->depthwise_table_stride;
}

/* Calls a kernel that has a table for each edge. The first pixel takes a call of its own, which
   comes first because a kernel writes whole tiles. */
static void call_kernel_with_edges(const struct run *run, int index, struct kernel_scalars *scalars,
                                   const void **pointers, int pointer_count, uint8_t *row) {
    int edge = scalars->y ? EDGE_NONE : EDGE_TOP;
    struct kernel_scalars first_scalars = *scalars;
    first_scalars.width = 1;
    select_tables(run, get_op(run, index), edge | EDGE_LEFT, pointers);
    call_kernel(run, index, &first_scalars, pointers, pointer_count);
    uint8_t first_pixel[run->tensors[index].pixel_bytes];
    memcpy(first_pixel, row, sizeof first_pixel);

    select_tables(run, get_op(run, index), edge, pointers);
    call_kernel(run, index, scalars, pointers, pointer_count);
    memcpy(row, first_pixel, sizeof first_pixel);
}

/* Writes padding on both sides of each plane, so that the row's readers have no edge cases. */
static void fill_halo(const struct run *run, int index, uint8_t *row) {
    const struct tensor *tensor = run->tensors + index;
    const struct tensor_layout *layout = run->layouts + index;
    int64_t halo_bytes = tensor->halo * tensor->pixel_bytes;
    for (int plane = 0; plane < tensor->plane_count; plane++, row += layout->pitch) {
        const uint8_t *padding = run->workspace + layout->padding_row_offset + plane * layout->pitch;
        memcpy(row - halo_bytes, padding, halo_bytes);
        memcpy(row + (int64_t)layout->width * tensor->pixel_bytes, padding, halo_bytes);
    }
}

static void compute_row(struct worker *worker, int index, int32_t y) {
    const struct run *run = worker->run;
    const struct tensor *tensor = run->tensors + index;
    const struct op *op = get_op(run, index);
    const struct row_access *reads = run->reads + op->first_read;
    const struct tensor_layout *layout = run->layouts + index;
    const struct tensor_layout *source = run->layouts + reads[0].tensor;

    struct kernel_scalars scalars = {
        .y = y,
        .width = layout->width,
        .height = layout->height,
        .source_width = source->width,
        .source_height = source->height,
        .source_pitch = source->pitch,
        .bgr = run->args->bgr,
        .padding = run->args->padding_hw[1],
    };
    memcpy(scalars.constants, op->constants, sizeof op->constants);
    if (op->constants[CLASS_INDEX_CONSTANT] == CLASS_INDEX_PLACEHOLDER)
        scalars.constants[CLASS_INDEX_CONSTANT] = run->args->class_index;

    const void *pointers[MAX_BUFFERS];
    select_tables(run, op, EDGE_NONE, pointers);
    int pointer_count = CONSTANT_BUFFER_COUNT;
    for (int i = 0; i < op->read_count; i++) {
        uintptr_t address = resolve_read(worker, reads + i, index, y, &scalars.fraction);
        pointers[pointer_count++] = (const void *)(address - LEAD_BYTES);
    }
    uint8_t *row = get_row_address(worker, layout, get_ring_index(layout, y));
    pointers[pointer_count++] = row;

    if (op->table_stride || op->depthwise_table_stride)
        call_kernel_with_edges(run, index, &scalars, pointers, pointer_count, row);
    else
        call_kernel(run, index, &scalars, pointers, pointer_count);
    if (tensor->halo) fill_halo(run, index, row);
}
