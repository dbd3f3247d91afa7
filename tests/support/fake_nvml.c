/* A `libnvidia-ml.so.1` with one GPU, as NVML's reference describes its calls.
 *
 * Each figure is the number in a file of that name in $FAKE_NVML. Without the file, the GPU does
 * not support it. A reading fails while there is a file `lost`, and waits while there is `stuck`.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED };
enum { NOT_FOUND = 6, TIMEOUT = 10, GPU_IS_LOST = 15 };
enum { CLOCK_SM = 1, TEMPERATURE_GPU = 0, VOLATILE_ECC = 0, XID_CRITICAL_ERROR = 8 };

typedef unsigned long long Number;

static int is_initialized, gpu, mig_instance, event_set;
static Number registered_events;

static const char *path_of(const char *name)
{
    static char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAKE_NVML"), name);
    return path;
}

static int read_figure(void *device, const char *name, Number *value)
{
    if (device != &gpu)
        return INVALID_ARGUMENT;
    while (access(path_of("stuck"), F_OK) == 0)
        usleep(10000);
    if (access(path_of("lost"), F_OK) == 0)
        return GPU_IS_LOST;
    FILE *file = fopen(path_of(name), "r");
    int is_read = file && fscanf(file, "%llu", value) == 1;
    if (file)
        fclose(file);
    return is_read ? SUCCESS : NOT_SUPPORTED;
}

static int read_small_figure(void *device, int is_valid, const char *name, unsigned *value)
{
    Number number = 0;
    int status = is_valid ? read_figure(device, name, &number) : INVALID_ARGUMENT;
    *value = number;
    return status;
}

int nvmlInitWithFlags(unsigned flags)
{
    is_initialized = 1;
    return SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, void **device)
{
    if (!is_initialized)
        return UNINITIALIZED;
    *device = !strcmp(uuid, "GPU-whole") ? &gpu : !strcmp(uuid, "MIG-part") ? &mig_instance : NULL;
    return *device ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(void *instance, void **device)
{
    *device = &gpu;
    return instance == &mig_instance ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetClockInfo(void *device, unsigned type, unsigned *mhz)
{
    return read_small_figure(device, type == CLOCK_SM, "clock", mhz);
}

int nvmlDeviceGetMaxClockInfo(void *device, unsigned type, unsigned *mhz)
{
    return read_small_figure(device, type == CLOCK_SM, "max_clock", mhz);
}

int nvmlDeviceGetTemperature(void *device, unsigned sensor, unsigned *celsius)
{
    return read_small_figure(device, sensor == TEMPERATURE_GPU, "temperature", celsius);
}

int nvmlDeviceGetCurrentClocksThrottleReasons(void *device, Number *reasons)
{
    return read_figure(device, "reasons", reasons);
}

/* An instance of MIG has half of the memory. */
int nvmlDeviceGetMemoryInfo(void *device, Number memory[3])
{
    memory[0] = (device == &mig_instance ? 40ULL : 80ULL) << 30;
    int status = read_figure(device == &mig_instance ? &gpu : device, "used", &memory[2]);
    memory[1] = memory[0] - memory[2];
    return status;
}

int nvmlDeviceGetTotalEccErrors(void *device, unsigned type, unsigned counter, Number *count)
{
    if (counter != VOLATILE_ECC)
        return INVALID_ARGUMENT;
    return read_figure(device, type ? "uncorrected" : "corrected", count);
}

int nvmlEventSetCreate(void **set)
{
    *set = &event_set;
    return SUCCESS;
}

int nvmlDeviceRegisterEvents(void *device, Number types, void *set)
{
    registered_events = types;
    return device == &gpu && set == &event_set ? SUCCESS : INVALID_ARGUMENT;
}

/* The file `xid` is one event. */
int nvmlEventSetWait_v2(void *set, struct { void *device; Number type, data; } *event, unsigned ms)
{
    FILE *file = registered_events & XID_CRITICAL_ERROR ? fopen(path_of("xid"), "r") : NULL;
    if (!file)
        return TIMEOUT;
    event->device = &gpu;
    event->type = XID_CRITICAL_ERROR;
    int is_read = fscanf(file, "%llu", &event->data) == 1;
    fclose(file);
    unlink(path_of("xid"));
    return is_read ? SUCCESS : TIMEOUT;
}
