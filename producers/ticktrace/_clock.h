/* The hardware counter and the system's clocks. Included by _native.c, after Python.h. */
#include <stdint.h>
#include <time.h>

static inline uint64_t clock_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
}

static inline uint64_t syscnt(void)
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

/* The tightest of several tries, since any one of them may be preempted. */
static PyObject *anchor(PyObject *module, PyObject *unused)
{
    unsigned long long best = UINT64_MAX, ticks = 0, monotonic = 0, wall = 0;
    for (int try = 0; try < 5; try++) {
        uint64_t before = clock_ns(CLOCK_MONOTONIC), counter = syscnt();
        uint64_t real = clock_ns(CLOCK_REALTIME), width = clock_ns(CLOCK_MONOTONIC) - before;
        if (width < best)
            best = width, ticks = counter, monotonic = before + width / 2, wall = real;
    }
    return Py_BuildValue("KKK", ticks, monotonic, wall);
}
