/* Converts image rows to pixels as they are read. Each thread keeps a sliding window of contiguous
   converted rows, because the resize kernel reads several rows from one address and pitch. */

enum {
    FILTER_MARGIN = 1,      /* Covers the difference between the kernel's rounding and ours. */
    SPARE_WINDOW_ROWS = 16, /* So that the window's rows are moved only occasionally. */
};

/* Returns the rows under the resize filter, as in kernels/eadnet_kernels/inference/resize.py. */
static int64_t get_filter_tap_count(const struct run_args *args) {
    int64_t source_height = args->image_hw[0], height = args->working_hw[0] - args->padding_hw[0];
    return clamp_i64((2 * source_height + height - 1) / height, 2, source_height);
}

static int32_t get_window_capacity(const struct run *run) {
    if (!run->is_resized) return 1;
    int64_t span = get_filter_tap_count(run->args) + 2 * FILTER_MARGIN;
    return min_i64(span + max_i64(span, SPARE_WINDOW_ROWS), run->args->image_hw[0]);
}

/* Converts image rows [begin, end) unless the window has them. Returns the address that row 0
   would have, as an integer because it can be outside the workspace. */
static uintptr_t convert_rows(struct worker *worker, int32_t begin, int32_t end) {
    const struct run *run = worker->run;
    const struct tensor_layout *layout = run->layouts + run->converted_tensor;
    int64_t pitch = layout->pitch;
    uint8_t *window = run->workspace + run->windows_offset + worker->index * run->window_bytes;

    if (begin < worker->window_begin || begin >= worker->window_end)
        worker->window_begin = worker->window_end = begin;
    if (end - worker->window_begin > layout->capacity) {
        for (int32_t y = begin; y < worker->window_end; y++)
            memcpy(window + (y - begin) * pitch, window + (y - worker->window_begin) * pitch, pitch);
        worker->window_begin = begin;
    }
    int channel_count = run->tensors[run->converted_tensor].pixel_bytes;
    for (; worker->window_end < end; worker->window_end++) {
        uint8_t *pixels = window + (worker->window_end - worker->window_begin) * pitch;
        eadnet_convert_row(run->args, worker->window_end, channel_count, pixels);
    }
    return (uintptr_t)window - worker->window_begin * pitch;
}

/* Converts the image rows that row y of the resized image depends on. Returns row 0's address. */
static uintptr_t convert_filtered_rows(struct worker *worker, int32_t y) {
    const struct run_args *args = worker->run->args;
    int64_t source_height = args->image_hw[0], tap_count = get_filter_tap_count(args);
    double scale = (double)source_height / (args->working_hw[0] - args->padding_hw[0]);
    double center = (y + 0.5) * scale - 0.5, radius = scale > 1 ? scale : 1;
    int64_t first = clamp_i64(center - radius + 1, 0, source_height - tap_count);
    return convert_rows(worker, max_i64(first - FILTER_MARGIN, 0),
                        min_i64(first + tap_count + FILTER_MARGIN, source_height));
}
