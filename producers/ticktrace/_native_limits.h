/* Samples what surrounds this process: its CPU quota, its room in memory, and the pressure.
 * Included by _native_resources.h. _cgroups.py finds the files. */
#ifndef TICKTRACE_LIMITS_H
#define TICKTRACE_LIMITS_H

#include "_native_sample.h"

enum { MAX_CGROUPS = 12, PRESSURE_FILES = 3 };

/* The process's group, or one of its ancestors. */
typedef struct {
    char folder[PATH_MAX];
    KernelFile limit_file;
    KernelFile stat_file;
    KernelFile other_file; /* the period of a quota of version 1; the use of memory */
    int64_t throttled_ns;
    int64_t throttled_periods;
    int64_t quota_periods;
    int64_t refaults;
} Cgroup;

typedef struct {
    int is_unified; /* of version 2 */
    int count;
    Cgroup groups[MAX_CGROUPS];
} Hierarchy;

typedef struct {
    char membership[sizeof kernel_files.text];
    KernelFile membership_file;
    Hierarchy cpu;
    Hierarchy memory;
    KernelFile meminfo_file;
    struct {
        char path[PATH_MAX];
        KernelFile file;
        int64_t total_us;
    } pressure[PRESSURE_FILES];
    int has_sampled;
    int sees_cpu_cgroup;
} Limits;

static int has_changed_cgroups(Limits *limits)
{
    const char *text = read_file(&limits->membership_file, "/proc/self/cgroup");
    return text && strcmp(text, limits->membership) != 0;
}

/* ---- CPU ---- */

/* Returns 0 for a group without a quota. */
static int64_t read_millicores(Cgroup *group, int is_unified)
{
    const char *name = is_unified ? "cpu.max" : "cpu.cfs_quota_us";
    const char *text = read_file(&group->limit_file, "%s/%s", group->folder, name);
    int64_t quota_us = number_at(text);
    if (!quota_us)
        return 0;
    text = is_unified ? skip_words(text, 1)
                      : read_file(&group->other_file, "%s/cpu.cfs_period_us", group->folder);
    int64_t period_us = number_at(text);
    return period_us ? quota_us * 1000 / period_us : 0;
}

/* A pod and its container may each have a quota. The one that has throttled the longest counts. */
static void sample_quota(Limits *limits, Sample *sample)
{
    int is_unified = limits->cpu.is_unified;
    for (int i = 0; i < limits->cpu.count; i++) {
        Cgroup *group = &limits->cpu.groups[i];
        int64_t millicores = read_millicores(group, is_unified);
        if (!millicores && limits->has_sampled)
            continue;
        const char *text = read_file(&group->stat_file, "%s/cpu.stat", group->folder);
        if (!text)
            continue;
        limits->sees_cpu_cgroup = 1;
        int64_t total_ns = is_unified ? number_after(text, "throttled_usec ") * 1000
                                      : number_after(text, "throttled_time ");
        int64_t throttled_ns = growth(&group->throttled_ns, total_ns);
        int64_t throttled = growth(&group->throttled_periods, number_after(text, "nr_throttled "));
        int64_t periods = growth(&group->quota_periods, number_after(text, "nr_periods "));
        int64_t tightest = sample->cpu_quota_millicores;
        int is_tightest = millicores && (!tightest || millicores < tightest);
        if (is_tightest)
            sample->cpu_quota_millicores = millicores;
        if (throttled_ns > sample->throttled_ns || (is_tightest && !sample->throttled_ns)) {
            sample->throttled_ns = throttled_ns;
            sample->throttled_periods = throttled;
            sample->quota_periods = periods;
        }
    }
    sample->sources |= limits->sees_cpu_cgroup ? SOURCE_CGROUP_CPU : 0;
}

/* ---- Memory ---- */

/* Without the cache of files, which the kernel gives up before it kills. */
static int64_t unreclaimable_bytes(int64_t used, const char *stat, int is_unified)
{
    used -= number_after(stat, is_unified ? "active_file " : "total_active_file ");
    used -= number_after(stat, is_unified ? "inactive_file " : "total_inactive_file ");
    used -= is_unified ? number_after(stat, "slab_reclaimable ") : 0;
    return Py_MAX(used, 0);
}

/* The pages that were taken from the group, and that it has had to read again. */
static int64_t count_refaults(const char *stat, int is_unified)
{
    const char *of_files = "total_workingset_refault_file ";
    const char *of_swap = "total_workingset_refault_anon ";
    size_t skipped = is_unified ? strlen("total_") : 0;
    return number_after(stat, of_files + skipped) + number_after(stat, of_swap + skipped);
}

static void sample_memory(Limits *limits, Sample *sample)
{
    const char *text = read_file(&limits->meminfo_file, "/proc/meminfo");
    int64_t host_bytes = number_after(text, "MemTotal:") << 10;
    int64_t least_room = text ? number_after(text, "MemAvailable:") << 10 : INT64_MAX;
    sample->memory_limit_bytes = host_bytes;
    sample->memory_used_bytes = Py_MAX(host_bytes - least_room, 0);

    int is_unified = limits->memory.is_unified;
    for (int i = 0; i < limits->memory.count; i++) {
        Cgroup *group = &limits->memory.groups[i];
        const char *name = is_unified ? "memory.max" : "memory.limit_in_bytes";
        int64_t limit = number_at(read_file(&group->limit_file, "%s/%s", group->folder, name));
        if (!limit || limit >= host_bytes)
            continue;
        name = is_unified ? "memory.current" : "memory.usage_in_bytes";
        int64_t used = number_at(read_file(&group->other_file, "%s/%s", group->folder, name));
        text = read_file(&group->stat_file, "%s/memory.stat", group->folder);
        used = unreclaimable_bytes(used, text, is_unified);
        int64_t refaults = growth(&group->refaults, count_refaults(text, is_unified));
        sample->refaults = Py_MAX(sample->refaults, refaults);
        if (limit - used < least_room) {
            least_room = limit - used;
            sample->memory_limit_bytes = limit;
            sample->memory_used_bytes = used;
        }
    }
}

/* ---- All of it ---- */

static void sample_pressure(Limits *limits, Sample *sample)
{
    for (int i = 0; i < PRESSURE_FILES; i++) {
        const char *text = read_file(&limits->pressure[i].file, "%s", limits->pressure[i].path);
        if (!text)
            continue;
        /* The line "some" comes first. */
        int64_t stalled_us = growth(&limits->pressure[i].total_us, number_after(text, "total="));
        sample->values[INDEX_OF(cpu_pressure_ns) + i] = stalled_us * 1000;
        sample->sources |= SOURCE_PRESSURE;
    }
}

/* Fills in the levels, and what has grown since the last call. */
static void sample_limits(Limits *limits, Sample *sample)
{
    sample_quota(limits, sample);
    sample_memory(limits, sample);
    sample_pressure(limits, sample);
    limits->has_sampled = 1;
}

#endif
