/* Adds to a sample what others have posted in the ring's header: the GPU's reader, and the shipper.
 * Included by _native_resources.h. _shared/posts.py has the same words for Python. */
#ifndef TICKTRACE_POSTS_H
#define TICKTRACE_POSTS_H

#include "_native_sample.h"
#include "_native_watch.h"

typedef struct {
    int64_t device_pulse;
    int64_t device_ecc_corrected;
    int64_t device_ecc_uncorrected;
    int64_t device_xids;
    int64_t device_last_xid;
    int64_t device_memory_bytes;
    int64_t device_memory_limit_bytes;
    int64_t device_clock_mhz;
    int64_t device_max_clock_mhz;
    int64_t device_temperature_celsius;
    int64_t device_throttle_reasons;
    int64_t device_allocated_bytes;
    int64_t link_pulse;
    int64_t link_errors;
    int64_t link_congestion;
    int64_t link_sent_bytes;
    int64_t link_received_bytes;
} Posts;

enum { POSTS_AT = 32 * sizeof(int64_t) };
enum { PULSE_UNREADABLE = -1, PULSE_ABSENT = 0, PULSE_FIRST_READING = 2 };
enum { MAX_SAMPLES_WITHOUT_PULSE = 30 }; /* after which a reader is taken to be stuck, or dead */

_Static_assert(sizeof(Header) <= POSTS_AT, "the posts follow the header's own fields");

typedef struct {
    Posts last;
    int device_silent_samples;
    int link_silent_samples;
} PostReader;

/* Returns the one of the two bits of `sources` that holds, or 0. */
static int read_pulse(int64_t pulse, int64_t *last, int *silent_samples, int read, int unread)
{
    *silent_samples = pulse == *last ? Py_MIN(*silent_samples + 1, MAX_SAMPLES_WITHOUT_PULSE) : 0;
    *last = pulse;
    if (pulse == PULSE_ABSENT)
        return 0;
    if (pulse == PULSE_UNREADABLE || *silent_samples == MAX_SAMPLES_WITHOUT_PULSE)
        return unread;
    return pulse >= PULSE_FIRST_READING ? read : 0;
}

static void sample_posts(PostReader *reader, Sample *sample)
{
    if (!watch.header)
        return;
    const volatile Posts *posts = (const volatile Posts *)((char *)watch.header + POSTS_AT);
    Posts *last = &reader->last;
    sample->sources |=
        read_pulse(posts->device_pulse, &last->device_pulse, &reader->device_silent_samples,
                   SOURCE_DEVICE, SOURCE_UNREAD_DEVICE);
    sample->sources |=
        read_pulse(posts->link_pulse, &last->link_pulse, &reader->link_silent_samples,
                   SOURCE_INFINIBAND, SOURCE_UNREAD_INFINIBAND);
#define TAKE_AMOUNT(name) sample->name = growth(&last->name, posts->name)
    TAKE_AMOUNT(device_ecc_corrected);
    TAKE_AMOUNT(device_ecc_uncorrected);
    TAKE_AMOUNT(device_xids);
    TAKE_AMOUNT(link_errors);
    TAKE_AMOUNT(link_congestion);
    TAKE_AMOUNT(link_sent_bytes);
    TAKE_AMOUNT(link_received_bytes);
    sample->device_last_xid = posts->device_last_xid;
    sample->device_allocated_bytes = posts->device_allocated_bytes;
    if (sample->sources & SOURCE_DEVICE) {
        sample->device_memory_bytes = posts->device_memory_bytes;
        sample->device_memory_limit_bytes = posts->device_memory_limit_bytes;
        sample->device_clock_mhz = posts->device_clock_mhz;
        sample->device_max_clock_mhz = posts->device_max_clock_mhz;
        sample->device_temperature_celsius = posts->device_temperature_celsius;
        sample->device_throttle_reasons = posts->device_throttle_reasons;
    }
}

#endif
