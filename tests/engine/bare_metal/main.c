/* Runs the engine with no operating system, and prints its results through Bochs's debug port. */

#include <stddef.h>

#include "job.h" /* PLAN, IMAGE, KERNELS, ISA, and the sizes */
#include "runner.h"

static uint8_t labels[HEIGHT][WIDTH];
static float confidence[HEIGHT][WIDTH];

static void send(int port, const char *text) {
    for (; *text; text++) __asm__ volatile("outb %0, %1" : : "a"(*text), "d"((uint16_t)port));
}

static void send_hex(const void *data, size_t count) {
    send(0xe9, "<<");
    for (const uint8_t *byte = data; count--; byte++)
        send(0xe9, (char[]){"0123456789abcdef"[*byte >> 4], "0123456789abcdef"[*byte & 15], 0});
    send(0xe9, ">>\n");
}

__attribute__((section(".start"))) void _start(void) {
    if (eadnet_cpu_supports(ISA)) {
        struct run_args args = {
            .buffers = {[BINDING_IMAGE] = (void *)IMAGE,
                        [BINDING_LABELS] = labels,
                        [BINDING_CONFIDENCE] = confidence},
            .pitches = {[BINDING_IMAGE] = 3 * WIDTH,
                        [BINDING_LABELS] = WIDTH,
                        [BINDING_CONFIDENCE] = 4 * WIDTH},
            .image_hw = {HEIGHT, WIDTH},
            .working_hw = {WORKING_HEIGHT, WORKING_WIDTH},
            .output_hw = {HEIGHT, WIDTH},
            .thread_count = 1,
        };
        eadnet_run(KERNELS, PLAN, &args, (void *)0x1000000);
        send_hex(labels, sizeof labels);
        send_hex(confidence, sizeof confidence);
    }
    send(0xe9, "finished\n");
    send(0x8900, "Shutdown");
}

/* What the runner needs of libc. */
void *memcpy(void *to, const void *from, size_t count) {
    void *start = to;
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(count) : : "memory");
    return start;
}
void *memset(void *to, int byte, size_t count) {
    void *start = to;
    __asm__ volatile("rep stosb" : "+D"(to), "+c"(count) : "a"(byte) : "memory");
    return start;
}
#define FAILS(name) int name(void) { return 1; } /* there are no threads here */
FAILS(pthread_create) FAILS(pthread_join) FAILS(pthread_setaffinity_np)
FAILS(pthread_attr_init) FAILS(pthread_attr_setaffinity_np) FAILS(pthread_attr_destroy)
FAILS(sched_getaffinity) FAILS(sched_getcpu) FAILS(__sched_cpucount)
int sched_yield(void) { return 0; }
int strcmp(const char *a, const char *b) { return *a == *b && *a ? strcmp(a + 1, b + 1) : *a - *b; }
