/* Opens and validates model files. */

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "segmenter.h"

/* The CRC-32 of zlib. */
static uint32_t compute_crc32(const uint8_t *data, size_t size) {
    uint32_t table[256], crc = UINT32_MAX;
    for (uint32_t i = 0; i < 256; i++) {
        table[i] = i;
        for (int bit = 0; bit < 8; bit++) table[i] = table[i] >> 1 ^ (table[i] & 1 ? 0xedb88320 : 0);
    }
    for (size_t i = 0; i < size; i++) crc = table[(crc ^ data[i]) & 255] ^ crc >> 8;
    return ~crc;
}

static int is_intact(const struct aligned_buffer *file) {
    const struct model_header *header = (const struct model_header *)file->data;
    size_t start = offsetof(struct model_header, file_size);
    return header->magic == MODEL_MAGIC && header->file_size == file->size &&
           header->checksum == compute_crc32(file->data + start, file->size - start);
}

static int is_in_file(const struct model_header *header, uint64_t offset, uint64_t size) {
    return offset + size <= header->file_size;
}

static int is_header_valid(const struct model_header *header) {
    int band_count = header->band_count;
    return header->short_side >= 0 && header->tile_side >= 0 && header->stride >= 1 &&
           header->stride <= SIZE_MULTIPLE &&
           (band_count == 1 || band_count == 3 || band_count == 4) &&
           header->encoding >= ENCODING_PIXELS && header->encoding <= ENCODING_FLOAT32 &&
           header->class_count >= 1 && header->class_count <= MAX_CLASSES &&
           is_in_file(header, header->colors_offset, 3 * header->class_count) &&
           header->variant_count >= 1 &&
           is_in_file(header, sizeof *header, header->variant_count * sizeof(struct model_variant));
}

/* Returns the string at `*offset` and advances past it, or NULL if it does not end in the file. */
static const char *read_string(const struct aligned_buffer *file, size_t *offset) {
    if (*offset >= file->size) return NULL;
    const char *text = (const char *)file->data + *offset;
    const char *terminator = memchr(text, 0, file->size - *offset);
    if (!terminator) return NULL;
    *offset += terminator - text + 1;
    return text;
}

static int read_strings(eadnet_segmenter *segmenter) {
    size_t offset = segmenter->header->strings_offset;
    if (!(segmenter->license = read_string(&segmenter->model_file, &offset))) return 0;
    for (int i = 0; i < segmenter->header->class_count; i++)
        if (!(segmenter->class_names[i] = read_string(&segmenter->model_file, &offset))) return 0;
    return 1;
}

/* Returns the kernels of a variant if the library has them and this CPU can run them. */
static const eadnet_kernel *find_kernels(const struct model_variant *variant) {
    for (const struct kernel_variant *each = eadnet_kernel_variants; each->name; each++)
        if (!strncmp(each->name, variant->name, sizeof variant->name))
            return eadnet_cpu_supports(each->isa) ? each->kernels : NULL;
    return NULL;
}

static enum eadnet_status select_variant(eadnet_segmenter *segmenter) {
    const struct model_header *header = segmenter->header;
    const struct model_variant *variants = (const struct model_variant *)(header + 1);
    for (const struct model_variant *each = variants; each < variants + header->variant_count; each++) {
        if (!(segmenter->kernels = find_kernels(each))) continue;
        if (each->plan_offset % ALIGNMENT || !is_in_file(header, each->plan_offset, each->plan_size))
            return EADNET_BAD_MODEL;
        segmenter->plan = segmenter->model_file.data + each->plan_offset;
        return EADNET_OK;
    }
    return EADNET_INCOMPATIBLE_MODEL;
}

static enum eadnet_status parse_model(eadnet_segmenter *segmenter) {
    segmenter->header = (const struct model_header *)segmenter->model_file.data;
    if (!is_intact(&segmenter->model_file)) return EADNET_BAD_MODEL;
    if (segmenter->header->abi_checksum != ABI_CHECKSUM) return EADNET_INCOMPATIBLE_MODEL;
    if (!is_header_valid(segmenter->header) || !read_strings(segmenter)) return EADNET_BAD_MODEL;
    return select_variant(segmenter);
}

static int is_model_size_valid(size_t size) {
    return size >= sizeof(struct model_header) && size <= MAX_MODEL_BYTES;
}

enum eadnet_status eadnet_open_memory(eadnet_segmenter **output, const void *data, size_t size,
                                      int threads) {
    if (output) *output = NULL;
    if (!output || !data || threads < 0) return EADNET_BAD_ARGUMENT;
    if (!is_model_size_valid(size)) return EADNET_BAD_MODEL;
    eadnet_segmenter *segmenter = calloc(1, sizeof *segmenter);
    enum eadnet_status status = EADNET_NO_MEMORY;
    if (segmenter && reserve_buffer(&segmenter->model_file, size)) {
        memcpy(segmenter->model_file.data, data, size);
        segmenter->thread_count = threads ? threads : eadnet_get_cpu_count();
        status = parse_model(segmenter);
    }
    if (status == EADNET_OK) *output = segmenter;
    else eadnet_destroy(segmenter);
    return status;
}

/* Reads the size that the header states and one more byte, so that a longer file is noticed. */
static enum eadnet_status read_model_file(FILE *file, uint8_t **data, size_t *size) {
    struct model_header header;
    if (fread(&header, sizeof header, 1, file) != 1)
        return ferror(file) ? EADNET_CANNOT_READ : EADNET_BAD_MODEL;
    if (header.magic != MODEL_MAGIC || !is_model_size_valid(header.file_size)) return EADNET_BAD_MODEL;
    if (!(*data = malloc(header.file_size + 1))) return EADNET_NO_MEMORY;
    memcpy(*data, &header, sizeof header);
    *size = sizeof header + fread(*data + sizeof header, 1, header.file_size + 1 - sizeof header, file);
    return ferror(file) ? EADNET_CANNOT_READ : EADNET_OK;
}

enum eadnet_status eadnet_open(eadnet_segmenter **segmenter, const char *path, int threads) {
    if (segmenter) *segmenter = NULL;
    if (!segmenter || !path || threads < 0) return EADNET_BAD_ARGUMENT;
    FILE *file = fopen(path, "rb");
    if (!file) return EADNET_CANNOT_READ;
    uint8_t *data = NULL;
    size_t size = 0;
    enum eadnet_status status = read_model_file(file, &data, &size);
    int read_error = errno;
    if (status == EADNET_OK) status = eadnet_open_memory(segmenter, data, size, threads);
    fclose(file);
    free(data);
    errno = read_error;
    return status;
}

void eadnet_destroy(eadnet_segmenter *segmenter) {
    if (!segmenter) return;
    free(segmenter->model_file.allocation);
    free(segmenter->workspace.allocation);
    free(segmenter->window_outputs.allocation);
    free(segmenter);
}

int eadnet_get_class_count(const eadnet_segmenter *segmenter) {
    return segmenter->header->class_count;
}

const char *eadnet_get_class_name(const eadnet_segmenter *segmenter, int class_index) {
    if (class_index < 0 || class_index >= segmenter->header->class_count) return NULL;
    return segmenter->class_names[class_index];
}

const uint8_t *eadnet_get_class_color(const eadnet_segmenter *segmenter, int class_index) {
    if (class_index < 0 || class_index >= segmenter->header->class_count) return NULL;
    return segmenter->model_file.data + segmenter->header->colors_offset + 3 * class_index;
}

int eadnet_get_band_count(const eadnet_segmenter *segmenter) { return segmenter->header->band_count; }

int eadnet_get_sample_bytes(const eadnet_segmenter *segmenter) {
    int encoding = segmenter->header->encoding;
    return encoding == ENCODING_FLOAT32 ? 4 : encoding == ENCODING_UINT16 ? 2 : 1;
}

const char *eadnet_get_license(const eadnet_segmenter *segmenter) { return segmenter->license; }

const char *eadnet_status_text(enum eadnet_status status) {
    switch (status) {
    case EADNET_OK: return "no error";
    case EADNET_BAD_ARGUMENT:
        return "a pointer is null or misaligned, or a size, stride, box or index is out of range";
    case EADNET_TOO_LARGE: return "the image is too large";
    case EADNET_NO_MEMORY: return "out of memory";
    case EADNET_CANNOT_READ: return "the model file cannot be read";
    case EADNET_BAD_MODEL: return "the model is damaged, or is not a model.eadnet file";
    case EADNET_INCOMPATIBLE_MODEL:
        return "the model was exported for another version of the library; export it again";
    case EADNET_WRONG_FORMAT: return "the model's bands do not match the pixel format";
    }
    return "unknown status";
}
