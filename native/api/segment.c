/* Segments an image: validates the arguments, computes the geometry, and calls the runner. */

#include <string.h>

#include "segmenter.h"

enum { OUTPUT_COUNT = 3 };

/* One of the caller's outputs. */
struct output {
    int binding;
    uint8_t *data;
    int64_t stride, value_bytes;
};

/* Along one axis, the image's pixels that the network processes, and their working size. */
struct axis_window {
    int64_t start, size, working_size;
};

static int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

static int64_t round_up(int64_t a, int64_t multiple) { return divide_up(a, multiple) * multiple; }

/* These three functions follow those of the same names in src/eadnet/model/geometry.py. */

static double get_working_scale(const struct model_header *model, double height, double width) {
    if (model->tile_side) return (double)model->short_side / model->tile_side;
    double max_scale = model->short_side * __builtin_sqrt(MAX_ASPECT / (height * width));
    double scale = model->short_side / (height < width ? height : width);
    if (max_scale < 1) max_scale = 1;
    return scale < max_scale ? scale : max_scale;
}

static int64_t round_side(double side) {
    int64_t multiple_count = ((int64_t)(side + 0.5) + SIZE_MULTIPLE / 2) / SIZE_MULTIPLE;
    return (multiple_count ? multiple_count : 1) * SIZE_MULTIPLE;
}

static struct axis_window get_axis_window(int64_t start, int64_t size, int64_t side,
                                          int64_t working_side) {
    int64_t working_start = start * working_side / side - ROI_MARGIN;
    working_start = working_start < 0 ? 0 : working_start / SIZE_MULTIPLE * SIZE_MULTIPLE;
    int64_t working_stop = divide_up((start + size) * working_side, side) + ROI_MARGIN;
    working_stop = round_up(working_stop, SIZE_MULTIPLE);
    if (working_stop > working_side) working_stop = working_side;
    int64_t image_start = working_start * side / working_side;
    int64_t image_stop = divide_up(working_stop * side, working_side);
    return (struct axis_window){image_start, image_stop - image_start, working_stop - working_start};
}

static int is_too_large(int64_t height, int64_t width) {
    return height > MAX_SIDE || width > MAX_SIDE || height * width > MAX_PIXELS;
}

/* Sets the sizes in `args`, and the origin of the window that contains `roi`. */
static enum eadnet_status set_geometry(struct run_args *args, const struct model_header *model,
                                       const struct eadnet_image *image, struct eadnet_box roi) {
    int64_t working_height = image->height, working_width = image->width;
    if (model->short_side) {
        double scale = get_working_scale(model, image->height, image->width);
        working_height = round_side(image->height * scale);
        working_width = round_side(image->width * scale);
    }
    if (is_too_large(working_height, working_width)) return EADNET_TOO_LARGE;
    struct axis_window windows[2] = {
        get_axis_window(roi.y, roi.height, image->height, working_height),
        get_axis_window(roi.x, roi.width, image->width, working_width),
    };
    for (int axis = 0; axis < 2; axis++) {
        args->origin_yx[axis] = windows[axis].start;
        args->image_hw[axis] = args->output_hw[axis] = windows[axis].size;
        args->working_hw[axis] = round_up(windows[axis].working_size, model->stride);
        args->padding_hw[axis] = args->working_hw[axis] - windows[axis].working_size;
    }
    args->strip_rows = eadnet_get_strip_rows(args);
    return EADNET_OK;
}

/* Returns the samples for each pixel in the first plane, or 0 for an unknown format. */
static int get_samples_per_pixel(const struct model_header *model, enum eadnet_order format) {
    switch (format) {
    case EADNET_GRAY: case EADNET_NV12: return 1;
    case EADNET_YUYV: return 2;
    case EADNET_RGB: case EADNET_BGR: return 3;
    case EADNET_RGBA: case EADNET_BGRA: return 4;
    case EADNET_BANDS: return model->band_count;
    }
    return 0;
}

static int is_format_supported(const eadnet_segmenter *segmenter, enum eadnet_order format) {
    const struct model_header *model = segmenter->header;
    if (format == EADNET_BANDS) return 1;
    if (eadnet_get_sample_bytes(segmenter) != 1) return 0;
    if (format == EADNET_GRAY) return model->band_count != 4;
    int is_yuv = format == EADNET_NV12 || format == EADNET_YUYV;
    return model->band_count == 3 && (!is_yuv || model->encoding == ENCODING_PIXELS);
}

/* Returns whether rows do not overlap, and every value is aligned to its size. */
static int is_plane_valid(const void *data, int64_t stride, int64_t value_count, int value_bytes) {
    int64_t row_bytes = value_count * value_bytes;
    return (stride >= row_bytes || stride <= -row_bytes) && stride % value_bytes == 0 &&
           (uintptr_t)data % value_bytes == 0;
}

static enum eadnet_status check_image(const eadnet_segmenter *segmenter,
                                      const struct eadnet_image *image) {
    int64_t samples_per_pixel = get_samples_per_pixel(segmenter->header, image->format);
    if (!image->pixels || image->width < 1 || image->height < 1 || !samples_per_pixel)
        return EADNET_BAD_ARGUMENT;
    if (!is_format_supported(segmenter, image->format)) return EADNET_WRONG_FORMAT;
    if (!is_plane_valid(image->pixels, image->stride, image->width * samples_per_pixel,
                        eadnet_get_sample_bytes(segmenter)))
        return EADNET_BAD_ARGUMENT;
    if (image->format == EADNET_YUYV && image->width % 2) return EADNET_BAD_ARGUMENT;
    if (image->format == EADNET_NV12) {
        int64_t chroma_stride = image->chroma_stride ? image->chroma_stride : image->stride;
        if (image->width % 2 || image->height % 2 || (!image->chroma && image->stride < 0) ||
            !is_plane_valid(image->chroma, chroma_stride, image->width, 1))
            return EADNET_BAD_ARGUMENT;
    }
    int is_stride_too_large = image->stride > INT32_MAX || image->stride < -INT32_MAX;
    return is_stride_too_large || is_too_large(image->height, image->width) ? EADNET_TOO_LARGE
                                                                            : EADNET_OK;
}

static int is_box_inside(struct eadnet_box box, const struct eadnet_image *image) {
    return box.x >= 0 && box.y >= 0 && box.width >= 1 && box.height >= 1 &&
           box.width <= image->width - box.x && box.height <= image->height - box.y;
}

/* Sets the band scaling in the image's channel order, because it precedes the swap of BGR. */
static void set_band_scaling(struct run_args *args, const struct model_header *model) {
    for (int channel = 0; channel < MAX_BANDS; channel++) {
        int band = args->bgr && channel < 3 ? 2 - channel : channel;
        args->band_offsets[channel] = model->band_offsets[band];
        args->band_gains[channel] = model->band_gains[band];
    }
}

/* Binds the image to `args`, whose geometry is already set. */
static void bind_image(struct run_args *args, const struct model_header *model,
                       const struct eadnet_image *image) {
    const uint8_t *pixels = image->pixels;
    int channel_count = model->band_count == 4 ? 4 : 3;
    args->samples_per_pixel = get_samples_per_pixel(model, image->format);
    args->bgr = image->format == EADNET_BGR || image->format == EADNET_BGRA;
    args->encoding = model->encoding;
    set_band_scaling(args, model);
    if (image->format == EADNET_NV12) {
        const void *chroma = image->chroma ? image->chroma : pixels + image->height * image->stride;
        args->encoding = ENCODING_NV12;
        args->buffers[BINDING_CHROMA] = (void *)chroma;
        args->pitches[BINDING_CHROMA] = image->chroma_stride ? image->chroma_stride : image->stride;
    } else if (image->format == EADNET_YUYV) {
        args->encoding = ENCODING_YUYV;
    } else if (model->encoding == ENCODING_PIXELS && args->samples_per_pixel == channel_count) {
        args->encoding = ENCODING_DIRECT;
        pixels += args->origin_yx[0] * image->stride + args->origin_yx[1] * channel_count;
    }
    args->buffers[BINDING_IMAGE] = (void *)pixels;
    args->pitches[BINDING_IMAGE] = image->stride;
}

/* Fills `list` with the outputs that are not NULL. Returns their count, or 0 if one is invalid. */
static int list_outputs(const struct eadnet_outputs *outputs, int width, struct output *list) {
    const struct output all[OUTPUT_COUNT] = {
        {BINDING_LABELS, outputs->labels, outputs->label_stride, 1},
        {BINDING_CONFIDENCE, (uint8_t *)outputs->confidence, outputs->confidence_stride, 4},
        {BINDING_PROBABILITY, (uint8_t *)outputs->probability, outputs->probability_stride, 4},
    };
    int count = 0;
    for (int i = 0; i < OUTPUT_COUNT; i++) {
        struct output output = all[i];
        if (!output.data) continue;
        if (!output.stride) output.stride = width * output.value_bytes;
        if (!is_plane_valid(output.data, output.stride, width, output.value_bytes)) return 0;
        list[count++] = output;
    }
    return count;
}

static enum eadnet_status run_plan(eadnet_segmenter *segmenter, const struct run_args *args) {
    if (!reserve_buffer(&segmenter->workspace, eadnet_get_workspace_bytes(segmenter->plan, args)))
        return EADNET_NO_MEMORY;
    eadnet_run(segmenter->kernels, segmenter->plan, args, segmenter->workspace.data);
    return EADNET_OK;
}

/* Computes the outputs of the whole window, which includes context, and copies `roi` from them. */
static enum eadnet_status run_and_crop(eadnet_segmenter *segmenter, struct run_args *args,
                                       struct eadnet_box roi, const struct output *outputs,
                                       int output_count) {
    int64_t height = args->output_hw[0], width = args->output_hw[1], offsets[OUTPUT_COUNT + 1] = {0};
    for (int i = 0; i < output_count; i++)
        offsets[i + 1] = offsets[i] + round_up(height * width * outputs[i].value_bytes, ALIGNMENT);
    if (!reserve_buffer(&segmenter->window_outputs, offsets[output_count])) return EADNET_NO_MEMORY;
    for (int i = 0; i < output_count; i++) {
        args->buffers[outputs[i].binding] = segmenter->window_outputs.data + offsets[i];
        args->pitches[outputs[i].binding] = width * outputs[i].value_bytes;
    }
    enum eadnet_status status = run_plan(segmenter, args);
    if (status != EADNET_OK) return status;

    int64_t first_pixel = (roi.y - args->origin_yx[0]) * width + roi.x - args->origin_yx[1];
    for (const struct output *output = outputs; output < outputs + output_count; output++) {
        const uint8_t *window = args->buffers[output->binding];
        for (int64_t y = 0; y < roi.height; y++)
            memcpy(output->data + y * output->stride,
                   window + (first_pixel + y * width) * output->value_bytes,
                   roi.width * output->value_bytes);
    }
    return EADNET_OK;
}

enum eadnet_status eadnet_segment_image(eadnet_segmenter *segmenter,
                                        const struct eadnet_image *image,
                                        const struct eadnet_box *roi,
                                        const struct eadnet_outputs *outputs) {
    if (!segmenter || !image || !outputs) return EADNET_BAD_ARGUMENT;
    enum eadnet_status status = check_image(segmenter, image);
    if (status != EADNET_OK) return status;
    struct eadnet_box box = roi ? *roi : (struct eadnet_box){0, 0, image->width, image->height};
    struct output list[OUTPUT_COUNT];
    int output_count = list_outputs(outputs, box.width, list);
    if (!is_box_inside(box, image) || !output_count) return EADNET_BAD_ARGUMENT;
    if (outputs->probability && !eadnet_get_class_name(segmenter, outputs->class_index))
        return EADNET_BAD_ARGUMENT;

    struct run_args args = {.thread_count = segmenter->thread_count,
                            .class_index = outputs->class_index};
    status = set_geometry(&args, segmenter->header, image, box);
    if (status != EADNET_OK) return status;
    bind_image(&args, segmenter->header, image);
    if (args.output_hw[0] != box.height || args.output_hw[1] != box.width)
        return run_and_crop(segmenter, &args, box, list, output_count);
    for (int i = 0; i < output_count; i++) {
        args.buffers[list[i].binding] = list[i].data;
        args.pitches[list[i].binding] = list[i].stride;
    }
    return run_plan(segmenter, &args);
}

enum eadnet_status eadnet_segment(eadnet_segmenter *segmenter, const uint8_t *pixels, int width,
                                  int height, ptrdiff_t stride, enum eadnet_order format,
                                  uint8_t *labels, ptrdiff_t label_stride) {
    struct eadnet_image image = {
        .pixels = pixels, .width = width, .height = height, .stride = stride, .format = format};
    struct eadnet_outputs outputs = {.labels = labels, .label_stride = label_stride};
    return eadnet_segment_image(segmenter, &image, NULL, &outputs);
}
