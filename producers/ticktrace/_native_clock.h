/* The hardware counter and the system's clocks. Included by _native.c, after Python.h. */
#ifndef TICKTRACE_CLOCK_H
#define TICKTRACE_CLOCK_H

#include <stdint.h>
#include <time.h>

enum { NS_PER_SECOND = 1000000000, ANCHOR_TRIES = 5 };

static inline uint64_t clock_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * NS_PER_SECOND + (uint64_t)now.tv_nsec;
}

static inline uint64_t read_hardware_counter(void)
{
#if defined(__x86_64__)
    return __builtin_ia32_rdtsc();
#elif defined(__aarch64__)
    uint64_t ticks;
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
    return ticks;
#else
    return clock_ns(CLOCK_MONOTONIC);
#endif
}

/* Returns one instant as (hardware tick, monotonic ns, wall ns). Any one reading may be preempted,
 * so the quickest of several is used. */
static PyObject *module_anchor(PyObject *module, PyObject *unused)
{
    unsigned long long best_duration_ns = UINT64_MAX;
    unsigned long long best_tick = 0;
    unsigned long long best_monotonic_ns = 0;
    unsigned long long best_wall_ns = 0;
    for (int i = 0; i < ANCHOR_TRIES; i++) {
        uint64_t before_ns = clock_ns(CLOCK_MONOTONIC);
        uint64_t tick = read_hardware_counter();
        uint64_t wall_ns = clock_ns(CLOCK_REALTIME);
        uint64_t duration_ns = clock_ns(CLOCK_MONOTONIC) - before_ns;
        if (duration_ns < best_duration_ns) {
            best_duration_ns = duration_ns;
            best_tick = tick;
            best_monotonic_ns = before_ns + duration_ns / 2;
            best_wall_ns = wall_ns;
        }
    }
    return Py_BuildValue("KKK", best_tick, best_monotonic_ns, best_wall_ns);
}

#endif
