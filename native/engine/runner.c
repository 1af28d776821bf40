/* Runs a plan's stages in order. The threads share the rows of each stage. */

#define _GNU_SOURCE
#include "runner.h"

#include <stdatomic.h>
#include <string.h>

#include "convert.h"

/* The parts of this translation unit. Each uses those above it. */
#include "threads.h"
#include "state.h"
#include "streaming.h"
#include "window.h"
#include "layout.h"
#include "rows.h"

static struct row_chunk *get_chunks(const struct run *run, int stage_index) {
    struct row_chunk *chunks = (struct row_chunk *)(run->workspace + run->chunks_offset);
    return chunks + stage_index * run->thread_count;
}

/* Moves the second half of the longest of `chunks` to `own`, which is empty. */
static void steal_rows(struct row_chunk *own, struct row_chunk *chunks, int chunk_count) {
    struct row_chunk *longest = own;
    for (struct row_chunk *chunk = chunks; chunk < chunks + chunk_count; chunk++)
        if (chunk->end - chunk->next > longest->end - longest->next) longest = chunk;
    *own = (struct row_chunk){(longest->next + longest->end) / 2, longest->end};
    longest->end = own->next;
}

/* Returns the next row for this worker, or -1 if every row of the stage is claimed. */
static int32_t claim_row(struct worker *worker, int stage_index) {
    struct run *run = worker->run;
    struct row_chunk *chunks = get_chunks(run, stage_index), *own = chunks + worker->index;
    atomic_flag *lock = &run->stages[stage_index].lock;
    while (atomic_flag_test_and_set(lock)) yield_thread();
    if (own->next == own->end) steal_rows(own, chunks, run->thread_count);
    int32_t y = own->next < own->end ? own->next++ : -1;
    atomic_flag_clear(lock);
    return y;
}

static void run_stage(struct worker *worker, int stage_index) {
    struct stage *stage = worker->run->stages + stage_index;
    for (int32_t y; (y = claim_row(worker, stage_index)) >= 0; stage->unfinished_rows--)
        for (int index = stage->first_tensor; index <= stage->last_tensor; index++)
            if (is_root(worker->run, index)) compute_row(worker, index, y);
    while (stage->unfinished_rows) yield_thread();
}

static THREAD_FUNCTION(run_worker, argument) {
    struct worker *worker = argument;
    const struct run *run = worker->run;
    worker->arena = run->workspace + run->arenas_offset + worker->index * run->arena_bytes;
    worker->tags = (int32_t *)(run->workspace + run->tags_offset + worker->index * run->tag_bytes);
    memset(worker->tags, -1, run->tag_bytes);
    unsigned float_mode = disable_denormals();
    for (int i = 0; i < run->plan->stage_count; i++) run_stage(worker, i);
    restore_float_mode(float_mode);
    return 0;
}

/* Gives each thread an equal chunk of the stage's rows. */
static void divide_rows(struct run *run, int stage_index) {
    struct stage *stage = run->stages + stage_index;
    struct row_chunk *chunks = get_chunks(run, stage_index);
    int64_t row_count = stage->end - stage->begin;
    stage->unfinished_rows = row_count;
    for (int i = 0; i < run->thread_count; i++) {
        chunks[i].next = stage->begin + row_count * i / run->thread_count;
        chunks[i].end = stage->begin + row_count * (i + 1) / run->thread_count;
    }
}

/* The caller is worker 0. If a thread cannot start, the others steal its rows. */
static void run_strip(struct run *run) {
    for (int i = 0; i < run->plan->stage_count; i++) divide_rows(run, i);
    struct worker workers[MAX_THREADS];
    for (int i = 0; i < run->thread_count; i++) workers[i] = (struct worker){.run = run, .index = i};
    int started_count = 1;
    while (started_count < run->thread_count &&
           start_thread(&workers[started_count].thread, run_worker, workers + started_count))
        started_count++;
    run_worker(workers);
    for (int i = 1; i < started_count; i++) join_thread(workers[i].thread);
}

int32_t eadnet_get_strip_rows(const struct run_args *args) {
    int64_t padded_width = args->working_hw[1] + 4 * OVERRUN;
    return padded_width * args->working_hw[0] > STREAMING_PIXELS ? STRIP_ROWS : 0;
}

int eadnet_is_enlarged(const struct run_args *args) {
    for (int axis = 0; axis < 2; axis++)
        if (args->output_hw[axis] < MIN_ENLARGEMENT * args->working_hw[axis] || args->padding_hw[axis])
            return 0;
    return 1;
}

int64_t eadnet_get_workspace_bytes(const void *plan, const struct run_args *args) {
    struct run run;
    struct tensor_layout layouts[((const struct plan_header *)plan)->tensor_count];
    prepare_run(&run, plan, args, layouts);
    return run.workspace_bytes;
}

void eadnet_run(const eadnet_kernel *kernels, const void *plan, const struct run_args *args,
                void *workspace) {
    struct run run;
    prepare_run(&run, plan, args, workspace);
    run.kernels = kernels;
    attach_memory(&run, workspace);
    for (int index = 0; index < run.plan->tensor_count; index++)
        if (args->buffers[BINDING_IMAGE] && run.tensors[index].padding_offset)
            fill_padding_row(&run, index);
    while (advance_strip(&run)) run_strip(&run);
}

void eadnet_locate_tensor(const void *workspace, int32_t tensor_index, int64_t *offset,
                          int64_t *pitch) {
    const struct tensor_layout *layout = (const struct tensor_layout *)workspace + tensor_index;
    *offset = layout->offset;
    *pitch = layout->pitch;
}
