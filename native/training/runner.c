/* Runs a pass: a list of training kernels, called in turn on each row chunk of each image.
 * eadnet.training.fused encodes the pass as int64 words.
 *
 * A chunk goes through all the kernels while it is in the cache. Threads claim shards, which are
 * ranges of chunks. Each shard has its own partial sums, and these are added in order at the end,
 * so the results do not depend on timing. */

#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "cpu.h"
#include "halide.h"
#include "kernels.h"

enum { MAX_ARGUMENTS = 16, ALIGNMENT = 64, SHARDS_PER_THREAD = 4 };
/* A longer burst of prefetches would fill the core's miss buffers, and stall the product. */
enum { TERMS_PER_PREFETCHED_LINE = 6, MAX_PREFETCHED_LINES = 24 };

/* The words are a pass_header, a flat_array for each sum, the features to prefetch, and the calls.
 * Each call is a call_header, then its features, its weights (flat_array), its integers, its
 * outputs (features) and the length of each of its sums. */
struct pass_header { int64_t image_count, chunk_count, thread_count, sum_count, prefetch_count; };
struct call_header {
    int64_t kernel, feature_count, weight_count, integer_count, output_count, sum_count;
    int64_t is_product; /* It sees a chunk as one row, prefetches, and has packed sums. */
};
struct features {
    int64_t address, item_size;
    int64_t is_scratch; /* The first axis is then the worker, and holds only its current chunk. */
    int64_t height, width, channels, strides[3];
};
struct flat_array { int64_t address, length; };

/* The entry points of the OpenMP runtime that PyTorch has loaded. Either or both may be NULL. */
struct kmp_location { int32_t reserved, flags, unused[2]; const char *source; };
struct openmp {
    void (*gomp_parallel)(void (*work)(void *), void *job, unsigned thread_count, unsigned flags);
    void (*kmpc_fork_call)(struct kmp_location *location, int32_t argument_count,
                           void (*work)(int32_t *, int32_t *, void *), ...);
};

struct job {
    const int64_t *calls, *end;
    const struct features *prefetched, *prefetched_end;
    int image_count, chunk_count, shard_count, thread_count;
    int64_t sums_length; /* for each shard */
    float *partial_sums;
    atomic_int next_shard, next_worker;
};

struct task { int32_t image, chunk, chunk_count, worker; };

/* The remainder of the next task's memory: [address, end), then that of each of `features`. */
struct prefetcher {
    const struct features *features, *features_end;
    struct task task;
    const char *address, *end;
};

enum region { WHOLE_IMAGE, CHUNK, CHUNK_AS_ROW };

/* Reads one `type` at `cursor`, and advances `cursor`. */
#define READ(type) (cursor += sizeof(type) / sizeof *cursor, (const type *)cursor - 1)

void *halide_malloc(void *context, size_t size) {
    char *block = malloc(size + 2 * ALIGNMENT);
    if (!block) abort();
    void **aligned = (void **)(((uintptr_t)block + ALIGNMENT) & -(uintptr_t)ALIGNMENT);
    aligned[-1] = block;
    return aligned;
}

void halide_free(void *context, void *aligned) { free(((void **)aligned)[-1]); }

static void bind_features(halide_buffer_t *buffer, const struct features *features,
                          const struct task *task, enum region region) {
    const int64_t *strides = features->strides;
    int first_row = features->height * task->chunk / task->chunk_count;
    int row_count = features->height * (task->chunk + 1) / task->chunk_count - first_row;
    int64_t origin = features->is_scratch ? task->worker * strides[0] - first_row * strides[1]
                                          : task->image * strides[0];
    if (region == WHOLE_IMAGE) {
        first_row = 0;
        row_count = features->height;
    }
    int64_t offset = (origin + first_row * strides[1]) * features->item_size;
    buffer->host = (void *)(features->address + offset);
    buffer->dim[0] = (halide_dimension_t){0, features->channels, 1};
    if (region == CHUNK_AS_ROW) {
        buffer->dim[1] = (halide_dimension_t){0, features->width * row_count, strides[2]};
        buffer->dim[2] = (halide_dimension_t){0, 1};
    } else {
        buffer->dim[1] = (halide_dimension_t){0, features->width, strides[2]};
        buffer->dim[2] = (halide_dimension_t){first_row, row_count, strides[1]};
    }
}

/* The matrix products call this before each tile of `term_count` terms. It outputs zero. */
int eadnet_prefetch(struct prefetcher *prefetcher, int32_t term_count, halide_buffer_t *output) {
    if (!output->host) return 0; /* Halide's bounds query */
    *(float *)output->host = 0;
    if (prefetcher->address >= prefetcher->end) {
        if (prefetcher->features == prefetcher->features_end) return 0;
        const struct features *features = prefetcher->features++;
        halide_dimension_t dimensions[3];
        halide_buffer_t rows = {.dim = dimensions};
        bind_features(&rows, features, &prefetcher->task, CHUNK);
        prefetcher->address = rows.host;
        prefetcher->end = prefetcher->address +
                          dimensions[2].extent * features->strides[1] * features->item_size;
    }
    int line_count = term_count / TERMS_PER_PREFETCHED_LINE;
    if (line_count > MAX_PREFETCHED_LINES) line_count = MAX_PREFETCHED_LINES;
    const char *address = prefetcher->address;
    for (; line_count--; address += ALIGNMENT) __builtin_prefetch(address, 0, 2);
    prefetcher->address = address;
    return 0;
}

static void bind_flat(halide_buffer_t *buffer, const void *address, int64_t length) {
    buffer->host = address;
    buffer->dim[0] = (halide_dimension_t){0, length, 1};
}

/* Binds the packed weight gradient of a product with `depth` inputs. */
static void bind_packed(halide_buffer_t *buffer, const void *address, int64_t length, int depth) {
    int panel_length = CHANNEL_GROUP * depth;
    bind_flat(buffer, address, CHANNEL_GROUP);
    buffer->dim[1] = (halide_dimension_t){0, depth, CHANNEL_GROUP};
    buffer->dim[2] = (halide_dimension_t){0, length / panel_length, panel_length};
}

static void run_task(const struct job *job, struct task task, float *sums,
                     struct prefetcher *prefetcher) {
    halide_dimension_t dimensions[MAX_ARGUMENTS][3];
    halide_buffer_t buffers[MAX_ARGUMENTS];
    for (const int64_t *cursor = job->calls; cursor < job->end;) {
        const struct call_header *call = READ(struct call_header);
        void *arguments[2 + MAX_ARGUMENTS] = {&task.chunk, &task.chunk_count};
        for (int i = 0; i < MAX_ARGUMENTS; i++) {
            buffers[i].dim = dimensions[i];
            arguments[2 + i] = &buffers[i];
        }
        enum region input_region = call->is_product ? CHUNK_AS_ROW : WHOLE_IMAGE;
        enum region output_region = call->is_product ? CHUNK_AS_ROW : CHUNK;
        int index = 0;
        for (int i = 0; i < call->feature_count; i++)
            bind_features(&buffers[index++], READ(struct features), &task, input_region);
        for (int i = 0; i < call->weight_count; i++) {
            const struct flat_array *weights = READ(struct flat_array);
            bind_flat(&buffers[index++], (void *)weights->address, weights->length);
        }
        for (int i = 0; i < call->integer_count; i++)
            arguments[2 + index++] = (void *)READ(int64_t); /* The kernel reads its low half. */
        if (call->is_product) arguments[2 + index++] = &prefetcher;
        for (int i = 0; i < call->output_count; i++)
            bind_features(&buffers[index++], READ(struct features), &task, output_region);
        for (int i = 0; i < call->sum_count; i++) {
            int64_t length = *READ(int64_t);
            if (call->is_product)
                bind_packed(&buffers[index++], sums, length, dimensions[1][0].extent);
            else
                bind_flat(&buffers[index++], sums, length);
            sums += length;
        }
        ((eadnet_kernel)call->kernel)(arguments);
    }
}

static struct task get_task(const struct job *job, int index, int worker) {
    int chunk_count = job->chunk_count;
    return (struct task){index / chunk_count, index % chunk_count, chunk_count, worker};
}

static void run_worker(void *argument) {
    struct job *job = argument;
    int worker = atomic_fetch_add(&job->next_worker, 1);
    if (worker >= job->thread_count) return; /* It has no scratch memory. */
    int task_count = job->image_count * job->chunk_count;
    for (int shard; (shard = atomic_fetch_add(&job->next_shard, 1)) < job->shard_count;) {
        float *sums = job->partial_sums + shard * job->sums_length;
        memset(sums, 0, job->sums_length * sizeof *sums);
        int end = task_count * (shard + 1) / job->shard_count;
        for (int index = task_count * shard / job->shard_count; index < end; index++) {
            struct task next_task = get_task(job, (index + 1) % task_count, worker);
            struct prefetcher prefetcher = {job->prefetched, job->prefetched_end, next_task};
            run_task(job, get_task(job, index, worker), sums, &prefetcher);
        }
    }
}

static void run_kmp_worker(int32_t *thread_id, int32_t *bound_id, void *job) { run_worker(job); }

static void run_workers(struct job *job, const struct openmp *openmp) {
    static struct kmp_location location = {.flags = 2, .source = ";unknown;unknown;0;0;;"};
    if (job->thread_count > 1 && openmp->gomp_parallel)
        openmp->gomp_parallel(run_worker, job, job->thread_count, 0);
    else if (job->thread_count > 1 && openmp->kmpc_fork_call)
        openmp->kmpc_fork_call(&location, 1, run_kmp_worker, job);
    else
        run_worker(job);
}

static void reduce_partial_sums(const struct job *job, const struct flat_array *outputs) {
    const float *end = job->partial_sums + job->sums_length;
    for (const float *partial = job->partial_sums; partial < end; outputs++) {
        float *restrict sum = (float *)outputs->address;
        memcpy(sum, partial, outputs->length * sizeof *sum);
        for (int shard = 1; shard < job->shard_count; shard++)
            for (int64_t i = 0; i < outputs->length; i++)
                sum[i] += partial[shard * job->sums_length + i];
        partial += outputs->length;
    }
}

EADNET_EXPORT void eadnet_run_pass(const int64_t *words, int64_t word_count,
                                   const struct openmp *openmp) {
    const int64_t *cursor = words;
    const struct pass_header *pass = READ(struct pass_header);
    const struct flat_array *sum_outputs = (const struct flat_array *)cursor;
    struct job job = {
        .end = words + word_count,
        .image_count = pass->image_count,
        .chunk_count = pass->chunk_count,
        .shard_count = pass->thread_count > 1 ? SHARDS_PER_THREAD * pass->thread_count : 1,
        .thread_count = pass->thread_count,
    };
    for (int i = 0; i < pass->sum_count; i++) job.sums_length += READ(struct flat_array)->length;
    job.prefetched = (const struct features *)cursor;
    job.prefetched_end = job.prefetched + pass->prefetch_count;
    job.calls = (const int64_t *)job.prefetched_end;
    int task_count = job.image_count * job.chunk_count;
    if (job.shard_count > task_count) job.shard_count = task_count;

    job.partial_sums = halide_malloc(NULL, job.shard_count * job.sums_length * sizeof(float));
    run_workers(&job, openmp);
    reduce_partial_sums(&job, sum_outputs);
    halide_free(NULL, job.partial_sums);
}
