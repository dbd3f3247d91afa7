/* Prepares an event, calling Python for what is slow: starting a stream, naming a thread, and
 * adding a name to the table. Included by _native.c, after Python.h.
 *
 * While a hook runs, so can other threads, signal handlers and finalizers. They may record events,
 * replace the ring or fork. So nothing that is read of the ring before a hook is trusted after it,
 * and nothing is stored in the ring until the last hook has returned.
 *
 * The hooks keep their faults to themselves. An exception that comes out of one is the program's
 * own, such as KeyboardInterrupt, and is passed on. */
#ifndef TICKTRACE_HOOKS_H
#define TICKTRACE_HOOKS_H

#include "_native_json.h"
#include "_native_ring.h"

enum { CACHED_NAMES = 256, EVENTS_PER_CLOCK_READING = 16 };

static PyObject *hooks; /* `process` in _stream.py */

/* It holds its name, so that no other object can take that address. */
typedef struct {
    PyObject *name;
    uint64_t generation;
    uint32_t ref;
} CachedName;

/* Each line has two, the newer first: names that shared a place would evict each other in turn. */
static CachedName name_cache[CACHED_NAMES][2];

static __thread struct {
    uint64_t generation; /* of the ring whose table has this thread's name */
    uint32_t tid;
} this_thread;

static int call_hook(const char *name)
{
    PyObject *result = PyObject_CallMethod(hooks, name, NULL);
    if (!result)
        return -1;
    Py_DECREF(result);
    return 0;
}

/* Appends bytes to *text, which may be NULL. Steals `more`. On failure, *text becomes NULL. */
static int append_text(PyObject **text, PyObject *more)
{
    if (*text)
        PyBytes_ConcatAndDel(text, more);
    else
        *text = more;
    return *text ? 0 : -1;
}

/* Sets *ref to a name's offset in the table. If that is full, appends the name to *text. */
static inline int look_up_name(PyObject *name, uint32_t *ref, PyObject **text)
{
    CachedName *line = name_cache[cache_line(name, CACHED_NAMES)];
    /* Read before the hook: if that replaces the ring, its answer is cached as already stale. */
    uint64_t generation = ring.generation;
    for (int way = 0; way < 2; way++) {
        if (line[way].name == name && line[way].generation == generation) {
            *ref = line[way].ref;
            return 0;
        }
    }
    PyObject *offset_or_bytes = PyObject_CallMethod(hooks, "intern", "(O)", name);
    if (!offset_or_bytes)
        return -1;
    if (PyBytes_Check(offset_or_bytes)) {
        *ref = INLINE_NAME;
        return append_text(text, offset_or_bytes);
    }
    *ref = PyLong_AsUnsignedLongMask(offset_or_bytes);
    Py_DECREF(offset_or_bytes);
    Py_INCREF(name);
    Py_XDECREF(line[1].name);
    line[1] = line[0];
    line[0] = (CachedName){name, generation, *ref};
    return 0;
}

/* No thread runs Python in a healthy job, so events lend a moment each second to look after the shipper. */
static int check_shipper_if_due(void)
{
    static uint64_t due_ns;
    uint64_t now_ns = clock_ns(CLOCK_MONOTONIC);
    if (ring.state != RING_ON || now_ns < due_ns)
        return 0;
    due_ns = now_ns + NS_PER_SECOND;
    return call_hook("check_shipper");
}

static int register_thread(uint64_t generation)
{
    PyObject *tid = PyObject_CallMethod(hooks, "register_thread", NULL);
    if (!tid)
        return -1;
    this_thread.tid = PyLong_AsUnsignedLongMask(tid);
    this_thread.generation = generation;
    Py_DECREF(tid);
    return 0;
}

/* What a span says of itself. The strings are exact, so releasing them runs no Python. */
typedef struct {
    PyObject *name;
    PyObject *category;
    PyObject *args; /* JSON as bytes, or NULL */
} Label;

/* Fills all of an event but its kind and its times, and sets *text to a new reference or NULL.
 * Returns 1, or 0 if there is no ring, or -1 with an exception. After 1, the event is good for the
 * current ring for as long as the caller runs no Python. */
static inline int prepare_event(const Label *label, Event *event, PyObject **text)
{
    static uint32_t event_count;

    *text = NULL;
    if (++event_count % EVENTS_PER_CLOCK_READING == 0 && check_shipper_if_due() < 0)
        return -1;
    if (ring.state == RING_NOT_STARTED && call_hook("start") < 0)
        return -1;
    while (ring.state == RING_ON) {
        uint64_t generation = ring.generation;
        if (this_thread.generation != generation && register_thread(generation) < 0)
            return -1;
        *event = (Event){.tid = this_thread.tid};
        if (look_up_name(label->name, &event->name, text) < 0 ||
            look_up_name(label->category, &event->category, text) < 0) {
            Py_CLEAR(*text);
            return -1;
        }
        if (generation != ring.generation) { /* The offsets are those of a ring that is gone. */
            Py_CLEAR(*text);
            continue;
        }
        if (label->args) {
            Py_INCREF(label->args);
            if (append_text(text, label->args) < 0)
                return -1;
        }
        event->text_size = *text ? PyBytes_Size(*text) : 0;
        event->step = ring.header->step;
        return 1;
    }
    return 0;
}

#endif
