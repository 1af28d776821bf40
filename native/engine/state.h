/* The state of one run. */

enum {
    MAX_THREADS = 256,
    MAX_STAGES = 260,
    WORKSPACE_SLACK = 1 << 17,  /* Kernels read, and discard, values past the last row. */
    STREAMING_PIXELS = 9 << 20, /* A 4K frame is below this, so its tensors are kept whole. */
    STRIP_ROWS = 128,
    MIN_ENLARGEMENT = 2, /* See eadnet_is_enlarged. */
};

/* Where a tensor is stored in this run. Row y is at index y % capacity. */
struct tensor_layout {
    uint8_t *base; /* What `offset` counts from, or NULL for each thread's arena. */
    int64_t offset;
    int64_t pitch;               /* From one plane of a row to the next. */
    int64_t row_pitch;           /* From one row to the next. */
    int64_t padding_row_offset;  /* In the workspace. */
    uint64_t capacity_reciprocal;
    int32_t width, height, capacity;
};

/* The rows of a stage that one thread has yet to compute. */
struct row_chunk {
    int32_t next, end;
};

/* Tensors of one height whose rows are computed together, with no barrier between them. */
struct stage {
    int32_t first_tensor, last_tensor;
    int32_t height;
    int32_t begin, end; /* The rows of the current strip. */
    atomic_int unfinished_rows;
    atomic_flag lock;
};

struct run {
    const eadnet_kernel *kernels;
    const struct plan_header *plan;
    const struct tensor *tensors;
    const struct op *ops;
    const struct row_access *reads;
    const struct run_args *args;
    uint8_t *workspace;
    struct tensor_layout *layouts;
    struct stage stages[MAX_STAGES];
    int64_t chunks_offset, tags_offset, arenas_offset, windows_offset; /* In the workspace. */
    int64_t tag_bytes, arena_bytes, window_bytes;                      /* For each thread. */
    int64_t workspace_bytes;
    int thread_count, is_resized, is_enlarged;
    int converted_tensor; /* The image's index if its rows must be converted, or -1. */
};

struct worker {
    struct run *run;
    int index;
    thread_handle thread;
    uint8_t *arena; /* The ring buffers. */
    int32_t *tags;  /* The row that each entry of each ring buffer holds. */
    int32_t window_begin, window_end; /* The image rows that are converted. */
};

static int64_t min_i64(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t max_i64(int64_t a, int64_t b) { return a > b ? a : b; }

static int64_t clamp_i64(int64_t value, int64_t low, int64_t high) {
    return min_i64(max_i64(value, low), high);
}

static int64_t align_up(int64_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

/* Returns the caller's buffer for a tensor, or NULL. */
static uint8_t *get_bound_buffer(const struct run *run, int index) {
    int binding = run->tensors[index].binding;
    return binding < 0 ? NULL : run->args->buffers[binding];
}

static const struct op *get_op(const struct run *run, int index) {
    const struct tensor *tensor = run->tensors + index;
    int is_resized = tensor->height_extent == EXTENT_OUTPUT ? run->is_enlarged : run->is_resized;
    return run->ops + (is_resized ? tensor->op_if_resized : tensor->op);
}

/* Returns whether the tensor's stage computes every row of it in this run. */
static int is_root(const struct run *run, int index) {
    const struct tensor *tensor = run->tensors + index;
    if (tensor->op < 0 || tensor->ring_rows) return 0;
    if (tensor->slot < 0) return get_bound_buffer(run, index) != NULL;
    return run->args->buffers[BINDING_IMAGE] != NULL;
}

/* Returns the source row of `read` for row y of tensor `index`. Only MAPPING_PADDED can give a row
   outside the source. MAPPING_SCALED also sets `fraction`, the weight of the lower row. */
static int32_t get_source_row(const struct run *run, const struct row_access *read, int index,
                              int32_t y, float *fraction) {
    int64_t height = run->layouts[index].height;
    int64_t source_height = run->layouts[read->tensor].height;
    int64_t row = (int64_t)y * read->stride;
    if (read->mapping == MAPPING_SCALED) {
        if (run->tensors[index].height_extent == EXTENT_OUTPUT) height += run->args->padding_hw[0];
        int64_t center = max_i64((2 * y + 1) * source_height - height, 0);
        row = center / (2 * height);
        *fraction = (float)(center % (2 * height)) / (float)(2 * height);
    }
    row += read->offset;
    return read->mapping == MAPPING_PADDED ? row : clamp_i64(row, 0, source_height - 1);
}
