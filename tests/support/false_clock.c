/* Preloaded, it shifts the wall clock by the seconds in the file that FALSE_CLOCK names. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

static int (*real)(clockid_t, struct timespec *);
static volatile long *shift;

__attribute__((constructor)) static void load(void)
{
    real = dlsym(RTLD_NEXT, "clock_gettime");
    shift = mmap(NULL, sizeof *shift, PROT_READ, MAP_SHARED, open(getenv("FALSE_CLOCK"), O_RDONLY), 0);
}

int clock_gettime(clockid_t clock, struct timespec *now)
{
    int result = real(clock, now);
    if (clock == CLOCK_REALTIME)
        now->tv_sec += *shift;
    return result;
}
