/* Samples what this process uses and waits for, and records that as counters of its steps.
 * _native.pyi describes the two functions. Included by _native.c, after Python.h.
 *
 * The sampling thread never takes the GIL, so it cannot write to the ring. It keeps running totals
 * in `sampler.shared`, and the thread that trains records their growth as a step ends. Neither
 * waits for the other. It is not the watcher's thread, whose pulse a slow file must not stop. */
#ifndef TICKTRACE_RESOURCES_H
#define TICKTRACE_RESOURCES_H

#include "_native_hooks.h"
#include "_native_limits.h"
#include "_native_posts.h"
#include "_native_sample.h"
#include "_native_sockets.h"
#include "_native_tasks.h"
#include "_native_watch.h"

enum {
    KIND_COUNTER = 3,
    MIN_SAMPLE_NS = 500000000,
    MAX_SAMPLE_NS = 2000000000,
    /* Beyond its first FREE_CPU_NS, the thread rests so many times as long as it has worked. */
    REST_PER_WORK = 5000,
    FREE_CPU_NS = 10000000,
};

static struct {
    int is_running; /* It stays set if the thread cannot be started. */
    Limits *limits; /* the thread's, while that runs */
    /* The thread that trains, as /proc and as this process number it. */
    int step_thread_in_proc;
    int step_thread_id;

    uint64_t version; /* of `shared`. It is odd while that changes. */
    Sample shared;    /* the totals of the amounts, and the last levels */
    uint64_t recorded_version;
    Sample recorded; /* `shared` as of that version */
} sampler;

#define AS_TEXT(name) #name,
static const char *const resource_names[] = {RESOURCE_NAMES(AS_TEXT)};
static Label resource_labels[RESOURCE_COUNT];

static int make_resource_labels(void)
{
    for (int i = 0; i < RESOURCE_COUNT; i++) {
        Label *label = &resource_labels[i];
        label->name = PyUnicode_InternFromString(resource_names[i]);
        label->category = PyUnicode_InternFromString("resources");
        if (!label->name || !label->category)
            return -1;
    }
    return 0;
}

/* A child has no such thread, and what that was reading is not of the child. */
static void stop_sampling_after_fork(void)
{
    memset(&sampler, 0, sizeof sampler);
    memset(&connections, 0, sizeof connections);
}

/* ---- The sampling thread ---- */

static void share_sample(const Sample *sample)
{
    __atomic_store_n(&sampler.version, sampler.version + 1, __ATOMIC_RELAXED);
    __atomic_thread_fence(__ATOMIC_RELEASE);
    for (int i = 0; i < FIRST_STEP_COUNT; i++) {
        int64_t value = sample->values[i] + (i < FIRST_LEVEL ? sampler.shared.values[i] : 0);
        __atomic_store_n(&sampler.shared.values[i], value, __ATOMIC_RELAXED);
    }
    __atomic_store_n(&sampler.version, sampler.version + 1, __ATOMIC_RELEASE);
}

static int count_allowed_cpus(void)
{
#ifdef __linux__
    int thread_id = __atomic_load_n(&sampler.step_thread_id, __ATOMIC_RELAXED);
    cpu_set_t allowed[8];
    if (sched_getaffinity(thread_id, sizeof allowed, allowed) == 0)
        return CPU_COUNT_S(sizeof allowed, allowed);
#endif
    return 0;
}

/* A process with very many threads or workers is sampled less often, and costs no more. */
static void rest_after_sample(int64_t *worked_ns)
{
    int64_t work_ns = growth(worked_ns, clock_ns(CLOCK_THREAD_CPUTIME_ID));
    int64_t rest_ns = *worked_ns > FREE_CPU_NS ? work_ns * REST_PER_WORK : 0;
    rest_ns = Py_MIN(Py_MAX(rest_ns, MIN_SAMPLE_NS), MAX_SAMPLE_NS);
    nanosleep(&(struct timespec){rest_ns / NS_PER_SECOND, rest_ns % NS_PER_SECOND}, NULL);
}

static void *take_resource_samples(void *unused)
{
    Limits *limits = sampler.limits;
#ifdef __linux__
    pthread_setname_np(pthread_self(), "ticktrace-usage");
#endif
    make_descriptors_private();
    memset(&tasks, 0, sizeof tasks);
    PostReader post_reader = {0};
    int64_t last_ns = 0;
    int64_t worked_ns = 0;
    do {
        int is_first = !last_ns; /* It only sets the base for what grows. */
        Sample sample = {.sampled_ns = growth(&last_ns, clock_ns(CLOCK_MONOTONIC))};
        sample_tasks(&sample, __atomic_load_n(&sampler.step_thread_in_proc, __ATOMIC_RELAXED));
        sample_limits(limits, &sample);
        sample_posts(&post_reader, &sample);
        sample.cpus = count_allowed_cpus();
        sample.round_trip_ns = __atomic_load_n(&connections.least_round_trip_ns, __ATOMIC_RELAXED);
        if (!is_first)
            share_sample(&sample);
        rest_after_sample(&worked_ns);
    } while (!has_changed_cgroups(limits));
    /* Any file that is still open is in the thread's own table, which ends with it. */
    free(limits);
    __atomic_store_n(&sampler.is_running, 0, __ATOMIC_RELEASE);
    return NULL;
}

static int copy_hierarchy(PyObject *folders, Hierarchy *hierarchy)
{
    hierarchy->count = Py_MIN(PyList_Size(folders), MAX_CGROUPS);
    for (int i = 0; i < hierarchy->count; i++) {
        const char *folder = PyBytes_AsString(PyList_GetItem(folders, i));
        if (!folder)
            return 0;
        snprintf(hierarchy->groups[i].folder, PATH_MAX, "%s", folder);
    }
    return 1;
}

static int parse_limits(PyObject *args, Limits *limits)
{
    const char *membership;
    const char *pressure[PRESSURE_FILES];
    PyObject *cpu;
    PyObject *memory;
    if (!PyArg_ParseTuple(args, "y(pO!)(pO!)(yyy)", &membership, &limits->cpu.is_unified,
                          &PyList_Type, &cpu, &limits->memory.is_unified, &PyList_Type, &memory,
                          &pressure[0], &pressure[1], &pressure[2]))
        return 0;
    snprintf(limits->membership, sizeof limits->membership, "%s", membership);
    for (int i = 0; i < PRESSURE_FILES; i++)
        snprintf(limits->pressure[i].path, PATH_MAX, "%s", pressure[i]);
    return copy_hierarchy(cpu, &limits->cpu) && copy_hierarchy(memory, &limits->memory);
}

static PyObject *module_sample_resources(PyObject *module, PyObject *args)
{
    if (__atomic_load_n(&sampler.is_running, __ATOMIC_ACQUIRE))
        Py_RETURN_NONE;
    Limits *limits = calloc(1, sizeof *limits);
    if (!limits)
        return PyErr_NoMemory();
    if (!parse_limits(args, limits)) {
        free(limits);
        return NULL;
    }
    sampler.limits = limits;
    sampler.is_running = 1;
    watch.at_each_look = look_at_connections;
    start_thread(take_resource_samples);
    Py_RETURN_NONE;
}

/* ---- The thread that trains ---- */

/* /proc may be that of another process namespace, in which the thread has another number. */
static void note_step_thread(void)
{
#ifdef __linux__
    static __thread int noted_id;
    if (noted_id && noted_id == sampler.step_thread_id)
        return;
    noted_id = syscall(SYS_gettid);
    char link[64] = "";
    int has_link = readlink("/proc/thread-self", link, sizeof link - 1) > 0 && strchr(link, '/');
    int id_in_proc = has_link ? atoi(strrchr(link, '/') + 1) : noted_id;
    __atomic_store_n(&sampler.step_thread_in_proc, id_in_proc, __ATOMIC_RELAXED);
    __atomic_store_n(&sampler.step_thread_id, noted_id, __ATOMIC_RELAXED);
#endif
}

/* Makes the steady levels the arguments of `sampled_ns`. Returns -1 with an exception. */
static int describe_steady_levels(const Sample *sample)
{
    char text[512];
    int size = 0;
    for (int i = FIRST_STEADY_LEVEL; i < FIRST_STEP_COUNT; i++) {
        if (sample->values[i])
            size += snprintf(text + size, sizeof text - size, "%c\"%s\":%lld", size ? ',' : '{',
                             resource_names[i], (long long)sample->values[i]);
    }
    PyObject *args = size ? PyBytes_FromFormat("%s}", text) : NULL;
    if (size && !args)
        return -1;
    Label *label = &resource_labels[INDEX_OF(sampled_ns)];
    Py_XDECREF(label->args);
    label->args = args;
    return 0;
}

/* Fills in what has been sampled since the last call. It leaves a sample that is just being shared
 * for the next. Returns -1 with an exception. */
static int take_new_samples(Sample *fresh)
{
    uint64_t version = __atomic_load_n(&sampler.version, __ATOMIC_ACQUIRE);
    if (version == sampler.recorded_version || version % 2)
        return 0;
    Sample now = {0};
    for (int i = 0; i < FIRST_STEP_COUNT; i++)
        now.values[i] = __atomic_load_n(&sampler.shared.values[i], __ATOMIC_RELAXED);
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    if (__atomic_load_n(&sampler.version, __ATOMIC_RELAXED) != version)
        return 0;

    size_t steady_size = (FIRST_STEP_COUNT - FIRST_STEADY_LEVEL) * sizeof(int64_t);
    if (memcmp(now.values + FIRST_STEADY_LEVEL, sampler.recorded.values + FIRST_STEADY_LEVEL,
               steady_size) != 0 && describe_steady_levels(&now) < 0)
        return -1;
    for (int i = 0; i < FIRST_STEADY_LEVEL; i++)
        fresh->values[i] = now.values[i] - (i < FIRST_LEVEL ? sampler.recorded.values[i] : 0);
    sampler.recorded = now;
    sampler.recorded_version = version;
    return 0;
}

static int record_counter(const Label *label, double value, int64_t step, uint64_t tick)
{
    Event event;
    PyObject *text;
    int status = prepare_event(label, &event, &text);
    if (status > 0) {
        event.kind = KIND_COUNTER;
        event.step = step;
        event.start = tick;
        memcpy(&event.payload, &value, sizeof value);
        publish(&event, text, NULL);
        Py_XDECREF(text);
    }
    return status;
}

static PyObject *module_record_resources(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    if (count != 2 + RESOURCE_COUNT - FIRST_STEP_COUNT)
        return PyErr_Format(PyExc_TypeError, "expected a step, a tick, and the step's counts");
    int64_t step = PyLong_AsLongLong(args[0]);
    uint64_t tick = PyLong_AsUnsignedLongLongMask(args[1]);
    Sample fresh = {0};
    for (int i = FIRST_STEP_COUNT; i < RESOURCE_COUNT; i++) {
        int overflows; /* An expanded tensor may have any size. It then counts as -1. */
        fresh.values[i] = PyLong_AsLongLongAndOverflow(args[2 + i - FIRST_STEP_COUNT], &overflows);
    }
    if (PyErr_Occurred() || take_new_samples(&fresh) < 0)
        return NULL;
    note_step_thread();
    for (int i = 0; i < RESOURCE_COUNT; i++) {
        int64_t value = fresh.values[i];
        if (value > 0 && record_counter(&resource_labels[i], value, step, tick) < 0)
            return NULL;
    }
    return PyBool_FromLong(!__atomic_load_n(&sampler.is_running, __ATOMIC_ACQUIRE));
}

#endif
