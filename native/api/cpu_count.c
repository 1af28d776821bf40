/* Counts the CPUs that this process can use, as src/eadnet/native/threads.py does. */

#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>

#include "segmenter.h"

#if defined(_WIN32)
#include <windows.h>

int eadnet_get_cpu_count(void) { return GetActiveProcessorCount(ALL_PROCESSOR_GROUPS); }

#elif !defined(__linux__)
#include <unistd.h>

int eadnet_get_cpu_count(void) { return sysconf(_SC_NPROCESSORS_ONLN); }

#else
#include <sched.h>
#include <unistd.h>

#ifndef ROOT_DIRECTORY /* Tests define it, to supply their own /proc and /sys. */
#define ROOT_DIRECTORY ""
#endif

enum { PATH_SIZE = 4096 };

/* Reads up to two integers from a cgroup's file. Those that are missing, or "max", stay 0. */
static void read_limits(const char *group, const char *name, long limits[2]) {
    char path[PATH_SIZE];
    snprintf(path, sizeof path, ROOT_DIRECTORY "/sys/fs/cgroup%s/%s", group, name);
    FILE *file = fopen(path, "r");
    if (!file) return;
    if (fscanf(file, "%ld %ld", limits, limits + 1) < 1) limits[0] = 0;
    fclose(file);
}

static int apply_quota(int cpu_count, long quota, long period) {
    if (quota <= 0 || period <= 0) return cpu_count;
    long allowed_count = (quota - 1) / period + 1;
    return allowed_count < cpu_count ? allowed_count : cpu_count;
}

/* Writes this process's version 2 cgroup, such as "/a/b", to `group`, or leaves it unchanged. */
static void read_own_group(char group[PATH_SIZE]) {
    FILE *file = fopen(ROOT_DIRECTORY "/proc/self/cgroup", "r");
    if (!file) return;
    for (char line[PATH_SIZE]; fgets(line, sizeof line, file);)
        if (sscanf(line, "0::%[^\n]", group) == 1) break;
    fclose(file);
}

int eadnet_get_cpu_count(void) {
    cpu_set_t cpus;
    int has_mask = !sched_getaffinity(0, sizeof cpus, &cpus);
    int cpu_count = has_mask ? CPU_COUNT(&cpus) : sysconf(_SC_NPROCESSORS_ONLN);

    char group[PATH_SIZE] = "";
    read_own_group(group);
    for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
        *end = 0; /* The group itself, and then each ancestor. */
        long limits[2] = {0};
        read_limits(group, "cpu.max", limits);
        cpu_count = apply_quota(cpu_count, limits[0], limits[1]);
    }

    long quota[2] = {0}, period[2] = {0}; /* Version 1. */
    read_limits("/cpu", "cpu.cfs_quota_us", quota);
    read_limits("/cpu", "cpu.cfs_period_us", period);
    return apply_quota(cpu_count, quota[0], period[0]);
}
#endif
