/* The hot path: an event is a few stores into a memory-mapped ring file.
 *
 * Ring file, version 1, in the machine's byte order. _layout.py has the same numbers for Python.
 *
 *   header   4 KiB        Header
 *   anchors  2048 x 32 B  (segment, tick, monotonic ns, wall ns). The writer fills the first and
 *                         the shipper the rest. An entry whose monotonic time is 0 is free.
 *   slots    512 x Slot   the spans that are open now
 *   names    256 KiB      append-only entries: u32 size, u32 tid, UTF-8. The first is the stream's
 *                         identity as JSON. One with a tid names that thread. Events refer to the
 *                         others by offset.
 *   events   capacity x Event, circular: event number n is at n % capacity
 *   text     text_capacity bytes (a power of two), circular: each event's arguments as JSON. When
 *            the names table is full, the name and category go first, each closed by byte 0xFF.
 *
 * Ordering. The writer fills the text and the event, then publishes `head` with a release store,
 * so a kill at any instruction leaves no hole. The shipper frees space by raising `tail`, then
 * `text_tail`. A slot's `serial` is 0 while it is free or being filled, and never repeats: a copy
 * of a slot is good if the serial is the same before and after. A closing span notes its event's
 * number in the slot before publishing, so a kill between publishing and clearing gives one event.
 *
 * Locking. The GIL is the only lock. The hooks run Python, so other threads and signal handlers
 * can run inside them. They are called in resolve() and span() alone, before the ring is touched.
 *
 * Fork. The child drops the mapping and raises `generation`, which voids the open spans, cached
 * names and thread ids that it inherited.
 */
#define Py_LIMITED_API 0x03090000
#include <Python.h>

#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#include "_clock.h"
#include "_json.h"

#ifndef METH_FASTCALL /* The same in every 3.9 build, but in the limited headers only from 3.10. */
#define METH_FASTCALL 0x0080
#endif

/* The headers of 3.12 and later count no reference to None, which older interpreters need. */
#undef Py_RETURN_NONE
#define Py_RETURN_NONE return Py_INCREF(Py_None), Py_None

typedef struct {
    uint64_t magic, version, clock, checksummed, capacity, text_capacity, reserved[2];
    uint64_t head;        /* events published */
    uint64_t dropped;     /* events that found no room */
    uint64_t hidden;      /* spans that found no slot, so could not be seen while open */
    int64_t step;         /* the step in progress, or -1 */
    uint64_t role, state, names_size, flush_asked;
    uint64_t tail, text_tail, flush_done, alive_tick; /* the shipper's cache line */
    uint64_t requests;    /* changes when the shipper has rewritten this stream's capture requests */
    uint64_t detail;      /* the writer's: which host samples its captures want more often */
} Header;

typedef struct {
    uint64_t start;   /* ticks */
    uint64_t payload; /* span: end tick; counter: a double; flow end: its number among the ends */
    int64_t step;
    uint32_t name, category, tid;
    uint32_t text_at, text_size; /* text_at counts all text ever written, modulo 2^32 */
    uint8_t kind, flags;
    uint16_t check; /* used by the pure-Python writer alone */
} Event;

typedef struct {
    uint64_t serial;
    uint64_t published; /* the head that includes this span's event, or 0 */
    Event event;
    char text[192]; /* as much of the text as fits */
} Slot;

_Static_assert(sizeof(Event) == 48 && sizeof(Slot) == 256, "the layout is a stored format");

enum { SLOTS = 512, SLOTS_AT = 4096 + 2048 * 32, EVENTS_AT = SLOTS_AT + SLOTS * 256 + (256 << 10) };
enum { SLOTS_KEPT_FROM_RANGES = 64, CACHED_NAMES = 256, EVENTS_PER_GLANCE = 16 };
enum { KIND_SPAN = 1, KIND_FLOW_END = 6, FLAG_RANGE = 2 };
enum { SHORTEST_COLLECTION_NS = 200000 };
#define INLINE_NAME UINT32_MAX

static struct {
    enum { NOT_STARTED, ON, OFF } state;
    uint64_t generation;
    size_t size;
    Header *header;
    Slot *slots;
    Event *events;
    char *text;
    uint64_t capacity, text_capacity, cursor, flow_ends, serial, tend_at;
    uint32_t text_head, events_begun;
    int hardware_clock, free_count;
    uint16_t free_slots[SLOTS];
} ring = {.generation = 1};

static struct { PyObject *name; uint64_t generation; uint32_t ref; } names[CACHED_NAMES];
static __thread struct { uint64_t generation; uint32_t tid; } thread;
static PyObject *hooks, *default_category, *category_keyword;
static PyTypeObject *span_type;

/* ---- Clock ---- */

static inline uint64_t tick(void)
{
    return ring.hardware_clock ? syscnt() : clock_ns(CLOCK_MONOTONIC);
}

static PyObject *now(PyObject *module, PyObject *unused) { return PyLong_FromUnsignedLongLong(tick()); }

/* For gc.callbacks, with `keep` bound. The collector swallows what a callback raises, so one
 * written in Python would now and then swallow a KeyboardInterrupt. */
static PyObject *time_collection(PyObject *module, PyObject *args)
{
    static unsigned long long start, start_ns;
    PyObject *keep, *phase, *info;
    if (!PyArg_ParseTuple(args, "OUO", &keep, &phase, &info))
        return NULL;
    if (PyUnicode_CompareWithASCIIString(phase, "start") == 0)
        start = tick(), start_ns = clock_ns(CLOCK_MONOTONIC);
    else if (start && clock_ns(CLOCK_MONOTONIC) - start_ns >= SHORTEST_COLLECTION_NS)
        return PyObject_CallFunction(keep, "((KKO))", start, (unsigned long long)tick(), info);
    Py_RETURN_NONE;
}

/* ---- Ring ---- */

static void release_ring(int state)
{
    if (ring.state == ON)
        munmap(ring.header, ring.size);
    ring.state = state;
    ring.generation++;
}

static void after_fork(void) { release_ring(NOT_STARTED); }

static PyObject *detach(PyObject *module, PyObject *for_good)
{
    release_ring(for_good == Py_True ? OFF : NOT_STARTED);
    Py_RETURN_NONE;
}

static PyObject *attach(PyObject *module, PyObject *args)
{
    int fd;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "in", &fd, &size))
        return NULL;
    char *base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (base == MAP_FAILED)
        return PyErr_SetFromErrno(PyExc_OSError);
    release_ring(ON);
    ring.size = size;
    ring.header = (Header *)base;
    /* Sizes are copied: whatever else is written to the file, stores stay inside the mapping. */
    ring.capacity = ring.header->capacity;
    ring.text_capacity = ring.header->text_capacity;
    ring.hardware_clock = ring.header->clock != 0;
    ring.slots = (Slot *)(base + SLOTS_AT);
    ring.events = (Event *)(base + EVENTS_AT);
    ring.text = (char *)(ring.events + ring.capacity);
    ring.cursor = ring.flow_ends = ring.text_head = 0;
    for (ring.free_count = 0; ring.free_count < SLOTS; ring.free_count++)
        ring.free_slots[ring.free_count] = SLOTS - 1 - ring.free_count;
    Py_RETURN_NONE;
}

static PyObject *fence(PyObject *module, PyObject *unused)
{
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    Py_RETURN_NONE;
}

static inline void publish(Event *event, PyObject *text, Slot *slot)
{
    Header *header = ring.header;
    uint64_t head = header->head, size = event->text_size;
    uint32_t text_used = ring.text_head - __atomic_load_n(&header->text_tail, __ATOMIC_ACQUIRE);
    if (head - __atomic_load_n(&header->tail, __ATOMIC_ACQUIRE) >= ring.capacity ||
        text_used + size > ring.text_capacity) {
        header->dropped++;
        return;
    }
    event->text_at = ring.text_head;
    if (size) {
        const char *bytes = PyBytes_AsString(text);
        uint64_t at = ring.text_head & (ring.text_capacity - 1), room = ring.text_capacity - at;
        memcpy(ring.text + at, bytes, size < room ? size : room);
        if (size > room)
            memcpy(ring.text, bytes + room, size - room);
        ring.text_head += size;
    }
    if (event->kind == KIND_FLOW_END)
        event->payload = ring.flow_ends++;
    ring.events[ring.cursor] = *event;
    if (++ring.cursor == ring.capacity)
        ring.cursor = 0;
    if (slot)
        slot->published = head + 1;
    __atomic_store_n(&header->head, head + 1, __ATOMIC_RELEASE);
}

/* ---- Spans ---- */

typedef struct Span {
    PyObject_HEAD
    PyObject *name, *category; /* exact strings, so releasing them runs no Python */
    PyObject *args;            /* JSON, or NULL */
    PyObject *text;            /* while open: inline names, then args */
    struct Span *again;        /* further entries of this same object, newest first */
    void *frame;               /* of a further entry: where it was made. Only ever compared. */
    uint64_t generation;       /* of the ring that it is open in, or 0 */
    PyObject *bound[2];        /* of a pooled span: its __enter__ and __exit__ */
    int slot;
    Event event;
} Span;

static inline Span *new_span(PyObject *name, PyObject *category, PyObject *args)
{
    Span *self = PyObject_New(Span, span_type);
    if (self) {
        Py_INCREF(self->name = name);
        Py_INCREF(self->category = category);
        Py_XINCREF(self->args = args);
        self->text = NULL;
        self->again = NULL;
        self->bound[0] = self->bound[1] = NULL;
        self->generation = 0;
    }
    return self;
}

static void span_dealloc(Span *self)
{
    Py_DECREF(self->name);
    Py_DECREF(self->category);
    Py_XDECREF(self->args);
    Py_XDECREF(self->text);
    for (Span *entry; (entry = self->again);) { /* A loop: recursion could exhaust the stack. */
        self->again = entry->again;
        entry->again = NULL;
        Py_DECREF((PyObject *)entry);
    }
    PyObject_Free(self);
    Py_DECREF((PyObject *)span_type);
}

static int call_hook(const char *name)
{
    PyObject *done = PyObject_CallMethod(hooks, name, NULL);
    Py_XDECREF(done);
    return done ? 0 : -1;
}

/* Steals `more`. */
static int append_text(PyObject **text, PyObject *more)
{
    if (*text)
        PyBytes_ConcatAndDel(text, more);
    else
        *text = more;
    return *text ? 0 : -1;
}

static inline int name_ref(PyObject *name, uint32_t *ref, PyObject **text)
{
    size_t line = ((uintptr_t)name >> 4) % CACHED_NAMES;
    uint64_t generation = ring.generation;
    if (names[line].name == name && names[line].generation == generation) {
        *ref = names[line].ref;
        return 0;
    }
    PyObject *found = PyObject_CallMethod(hooks, "intern", "(O)", name);
    if (!found)
        return -1;
    if (PyBytes_Check(found)) {
        *ref = INLINE_NAME;
        return append_text(text, found);
    }
    *ref = PyLong_AsUnsignedLongMask(found);
    Py_DECREF(found);
    Py_INCREF(name);
    Py_XDECREF(names[line].name);
    names[line].name = name, names[line].generation = generation, names[line].ref = *ref;
    return 0;
}

/* The library has no thread, so events lend it a moment each second to look after the shipper. */
static int tend(void)
{
    uint64_t now = clock_ns(CLOCK_MONOTONIC);
    if (ring.state != ON || now < ring.tend_at)
        return 0;
    ring.tend_at = now + 1000000000u;
    return call_hook("check_shipper");
}

/* Fills all of an event but its times. Returns 1, 0 if there is no ring, or -1 with an exception,
 * which is the program's own (KeyboardInterrupt): the hooks keep their faults to themselves. */
static inline int resolve(Span *self, Event *event, PyObject **text)
{
    *text = NULL;
    if (++ring.events_begun % EVENTS_PER_GLANCE == 0 && tend() < 0)
        return -1;
    if (ring.state == NOT_STARTED && call_hook("start") < 0)
        return -1;
    while (ring.state == ON) {
        uint64_t generation = ring.generation;
        if (thread.generation != generation) {
            PyObject *tid = PyObject_CallMethod(hooks, "register_thread", NULL);
            if (!tid)
                return -1;
            thread.tid = PyLong_AsUnsignedLongMask(tid), thread.generation = generation;
            Py_DECREF(tid);
        }
        *event = (Event){.tid = thread.tid};
        if (name_ref(self->name, &event->name, text) < 0 ||
            name_ref(self->category, &event->category, text) < 0) {
            Py_CLEAR(*text);
            return -1;
        }
        if (generation != ring.generation) { /* init() replaced the ring during a hook */
            Py_CLEAR(*text);
            continue;
        }
        if (self->args) {
            Py_INCREF(self->args);
            if (append_text(text, self->args) < 0)
                return -1;
        }
        event->text_size = *text ? PyBytes_Size(*text) : 0;
        event->step = ring.header->step;
        return 1;
    }
    return 0;
}

static inline PyObject *begin(Span *self, uint8_t flags)
{
    Event event;
    PyObject *text;
    void *frame = NULL;
    int on;
    /* Asking for the frame can start a garbage collection, so it too comes before the ring. */
    while ((on = resolve(self, &event, &text)) > 0 && self->generation == ring.generation && !frame) {
        Py_CLEAR(text);
        if (!(frame = PyEval_GetFrame()))
            frame = self;
    }
    if (on < 0)
        return NULL;
    if (on) {
        Span *entry = self;
        if (self->generation == ring.generation) {
            if (!(entry = new_span(self->name, self->category, NULL))) {
                Py_XDECREF(text);
                return NULL;
            }
            entry->frame = frame;
            entry->again = self->again;
            self->again = entry;
        }
        Py_XDECREF(entry->text);
        entry->text = text;
        entry->generation = ring.generation;
        event.kind = KIND_SPAN, event.flags = flags, event.start = tick();
        entry->event = event;
        /* Ranges that nobody ends must not crowd out the spans that show where a job stands. */
        if (ring.free_count > (flags & FLAG_RANGE ? SLOTS_KEPT_FROM_RANGES : 0)) {
            Slot *slot = &ring.slots[entry->slot = ring.free_slots[--ring.free_count]];
            slot->published = 0;
            slot->event = event;
            if (text)
                memcpy(slot->text, PyBytes_AsString(text), Py_MIN(event.text_size, sizeof slot->text));
            __atomic_store_n(&slot->serial, ++ring.serial, __ATOMIC_RELEASE);
        } else {
            entry->slot = -1;
            ring.header->hidden++;
        }
    }
    Py_INCREF((PyObject *)self);
    return (PyObject *)self;
}

static inline void close_entry(Span *entry, int keep)
{
    if (entry->generation == ring.generation) {
        Slot *slot = entry->slot < 0 ? NULL : &ring.slots[entry->slot];
        if (keep) {
            entry->event.payload = tick();
            publish(&entry->event, entry->text, slot);
        }
        if (slot) {
            __atomic_store_n(&slot->serial, 0, __ATOMIC_RELEASE);
            __atomic_thread_fence(__ATOMIC_RELEASE); /* before the slot is filled again */
            ring.free_slots[ring.free_count++] = entry->slot;
        }
    }
    entry->generation = 0;
}

/* Threads and tasks may be in one object at once. A `with` enters and leaves from the same frame,
 * so that tells the entries apart; the first needs none, which keeps the usual case fast. */
static inline PyObject *end(Span *self, int keep)
{
    void *frame = self->again ? PyEval_GetFrame() : NULL;
    Span **link = &self->again;
    while (*link && (*link)->frame != frame)
        link = &(*link)->again;
    if (!*link && self->generation != ring.generation)
        link = &self->again;
    Span *entry = *link;
    close_entry(entry ? entry : self, keep);
    if (entry) {
        *link = entry->again;
        entry->again = NULL;
        Py_DECREF((PyObject *)entry);
    }
    Py_RETURN_NONE;
}

static PyObject *span_enter(Span *self, PyObject *unused) { return begin(self, 0); }
static PyObject *span_range(Span *self, PyObject *unused) { return begin(self, FLAG_RANGE); }
static PyObject *span_exit(Span *self, PyObject *const *args, Py_ssize_t n) { return end(self, 1); }
static PyObject *span_cancel(Span *self, PyObject *unused) { return end(self, 0); }

static PyObject *span_copy(Span *self, PyObject *unused)
{
    return (PyObject *)new_span(self->name, self->category, self->args);
}

static PyObject *span_parts(Span *self, PyObject *unused)
{
    return self->args ? PyTuple_Pack(3, self->name, self->category, self->args)
                      : Py_BuildValue("OOy", self->name, self->category, "");
}

static PyObject *span_instant(Span *self, PyObject *args)
{
    unsigned char kind, flags;
    double value;
    Event event;
    PyObject *text;
    if (!PyArg_ParseTuple(args, "bbd", &kind, &flags, &value))
        return NULL;
    int on = resolve(self, &event, &text);
    if (on < 0)
        return NULL;
    if (on) {
        event.kind = kind, event.flags = flags, event.start = tick();
        memcpy(&event.payload, &value, sizeof value);
        publish(&event, text, NULL);
        Py_XDECREF(text);
    }
    Py_RETURN_NONE;
}

/* An event whose times are known already. A tid of 0 is the calling thread. */
static PyObject *span_record(Span *self, PyObject *args)
{
    unsigned long long start, end;
    long long step;
    unsigned int tid = 0;
    unsigned char kind = KIND_SPAN, flags = 0;
    Event event;
    PyObject *text;
    if (!PyArg_ParseTuple(args, "KKL|Ibb", &start, &end, &step, &tid, &kind, &flags))
        return NULL;
    int on = resolve(self, &event, &text);
    if (on < 0)
        return NULL;
    if (on) {
        event.kind = kind, event.flags = flags, event.step = step, event.tid = tid ? tid : event.tid;
        event.start = start, event.payload = end;
        publish(&event, text, NULL);
        Py_XDECREF(text);
    }
    Py_RETURN_NONE;
}

static PyObject *span_call(Span *self, PyObject *args, PyObject *kwargs)
{
    PyObject *function;
    if (!PyArg_ParseTuple(args, "O:span", &function))
        return NULL;
    return PyObject_CallMethod(hooks, "decorate", "OO", self, function);
}

static PyObject *span_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    return PyErr_Format(PyExc_TypeError, "spans are made by ticktrace.span()");
}

/* ---- Pool ----
 *
 * `with` would allocate a span and bind two methods, which is a third of its cost. So a few spans
 * are kept for good with their methods bound, and one is used again when only those refer to it. */

enum { POOLED = 8 };
static Span *pool[POOLED];

typedef struct {
    PyObject_HEAD
    PyObject *method; /* the plain descriptor that this stands in for */
    PyMethodDef *definition;
    int which;
} Binder;

static PyObject *bind_method(Binder *self, PyObject *owner, PyObject *type)
{
    PyObject *found = self->method;
    if (owner && Py_TYPE(owner) != span_type)
        return PyErr_Format(PyExc_TypeError, "expected a span");
    if (owner && !(found = ((Span *)owner)->bound[self->which]))
        return PyCFunction_New(self->definition, owner);
    Py_INCREF(found);
    return found;
}

static inline Span *pooled_span(PyObject *name, PyObject *category, PyObject *args)
{
    for (Span **each = pool; each < pool + POOLED; each++) {
        Span *self = *each;
        /* One that was dropped while open stays as it is, as its slot does. */
        if (Py_REFCNT((PyObject *)self) == 2 && Py_REFCNT(self->bound[0]) == 1 &&
            Py_REFCNT(self->bound[1]) == 1 && self->generation != ring.generation && !self->again) {
            Py_INCREF(name), Py_INCREF(category), Py_XINCREF(args);
            Py_DECREF(self->name), Py_DECREF(self->category), Py_XDECREF(self->args);
            self->name = name, self->category = category, self->args = args;
            Py_INCREF((PyObject *)self);
            return self;
        }
    }
    return new_span(name, category, args);
}

/* ---- span() ---- */

/* Anything but strings for names and plain values for arguments goes through Python. */
static PyObject *unusual_span(PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    PyObject *positional = PyTuple_New(count), *named = PyDict_New(), *result = NULL;
    int failed = !positional || !named;
    for (Py_ssize_t i = 0; !failed && i < count; i++) {
        Py_INCREF(args[i]);
        PyTuple_SetItem(positional, i, args[i]);
    }
    for (Py_ssize_t i = 0; !failed && keywords && i < PyTuple_Size(keywords); i++)
        failed = PyDict_SetItem(named, PyTuple_GetItem(keywords, i), args[count + i]) < 0;
    PyObject *hook = failed ? NULL : PyObject_GetAttrString(hooks, "span");
    if (hook)
        result = PyObject_Call(hook, positional, named);
    Py_XDECREF(hook);
    Py_XDECREF(positional);
    Py_XDECREF(named);
    return result;
}

static inline int is_category(PyObject *keyword)
{
    return keyword == category_keyword ||
           (PyUnicode_GetLength(keyword) == 8 && PyUnicode_Compare(keyword, category_keyword) == 0);
}

static PyObject *span(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    if (count < 1 || count > 2)
        return unusual_span(args, count, keywords);
    PyObject *category = count == 2 ? args[1] : default_category, *text = NULL;
    Json json;
    json.size = 0;
    int plain = PyUnicode_CheckExact(args[0]);
    for (Py_ssize_t i = 0, total = keywords ? PyTuple_Size(keywords) : 0; plain && i < total; i++) {
        PyObject *key = PyTuple_GetItem(keywords, i), *value = args[count + i];
        if (is_category(key))
            category = value, plain = count == 1; /* given twice, it is Python's to refuse */
        else if (ring.state != OFF)
            plain = put(&json, json.size ? "," : "{", 1) && put_string(&json, key) &&
                    put(&json, ":", 1) && put_value(&json, value);
    }
    if (!plain || !PyUnicode_CheckExact(category) || (json.size && !put(&json, "}", 1)))
        return unusual_span(args, count, keywords);
    if (json.size && !(text = PyBytes_FromStringAndSize(json.bytes, json.size)))
        return NULL;
    Span *self = pooled_span(args[0], category, text);
    Py_XDECREF(text);
    return (PyObject *)self;
}

static PyObject *make_span(PyObject *module, PyObject *args)
{
    PyObject *name, *category, *text;
    if (!PyArg_ParseTuple(args, "UUS", &name, &category, &text))
        return NULL;
    return (PyObject *)new_span(name, category, PyBytes_Size(text) ? text : NULL);
}

/* ---- Module ---- */

static PyObject *set_hooks(PyObject *module, PyObject *object)
{
    Py_INCREF(hooks = object);
    Py_RETURN_NONE;
}

#define METHOD(name, function, flags, doc) {name, (PyCFunction)(void (*)(void))function, flags, doc}

static PyMethodDef span_methods[] = {
    METHOD("__enter__", span_enter, METH_NOARGS, NULL),
    METHOD("__exit__", span_exit, METH_FASTCALL, NULL),
    METHOD("_range", span_range, METH_NOARGS, NULL),
    METHOD("_cancel", span_cancel, METH_NOARGS, NULL),
    METHOD("_copy", span_copy, METH_NOARGS, NULL),
    METHOD("_parts", span_parts, METH_NOARGS, NULL),
    METHOD("_instant", span_instant, METH_VARARGS, NULL),
    METHOD("_record", span_record, METH_VARARGS, NULL),
    {NULL},
};

static PyType_Slot span_slots[] = {
    {Py_tp_new, span_new},         {Py_tp_dealloc, span_dealloc}, {Py_tp_call, span_call},
    {Py_tp_methods, span_methods}, {0, NULL},
};

static PyType_Spec span_spec = {"ticktrace._native.Span", sizeof(Span), 0, Py_TPFLAGS_DEFAULT, span_slots};

static PyType_Slot binder_slots[] = {{Py_tp_new, span_new}, {Py_tp_descr_get, bind_method}, {0, NULL}};
static PyType_Spec binder_spec = {"ticktrace._native.Binder", sizeof(Binder), 0, Py_TPFLAGS_DEFAULT, binder_slots};

static int make_pool(void)
{
    PyObject *type = PyType_FromSpec(&binder_spec);
    for (int at = 0; at < POOLED; at++)
        if (!type || !(pool[at] = new_span(default_category, default_category, NULL)))
            return -1;
    for (int which = 0; which < 2; which++) {
        const char *name = span_methods[which].ml_name;
        for (int at = 0; at < POOLED; at++)
            if (!(pool[at]->bound[which] = PyObject_GetAttrString((PyObject *)pool[at], name)))
                return -1;
        Binder *binder = PyObject_New(Binder, (PyTypeObject *)type);
        if (!binder || !(binder->method = PyObject_GetAttrString((PyObject *)span_type, name)))
            return -1;
        binder->which = which, binder->definition = &span_methods[which];
        if (PyObject_SetAttrString((PyObject *)span_type, name, (PyObject *)binder) < 0)
            return -1;
    }
    for (int at = 0; at < POOLED; at++)
        Py_DECREF((PyObject *)pool[at]);
    return 0;
}

static PyMethodDef functions[] = {
    METHOD("span", span, METH_FASTCALL | METH_KEYWORDS,
           "span(name, category='user', **args)\n--\n\n"
           "Time a block (`with`) or every call of a function (as a decorator)."),
    METHOD("make_span", make_span, METH_VARARGS, NULL),
    METHOD("set_hooks", set_hooks, METH_O, NULL),
    METHOD("attach", attach, METH_VARARGS, NULL),
    METHOD("detach", detach, METH_O, NULL),
    METHOD("anchor", anchor, METH_NOARGS, NULL),
    METHOD("now", now, METH_NOARGS, NULL),
    METHOD("time_collection", time_collection, METH_VARARGS, NULL),
    METHOD("fence", fence, METH_NOARGS, NULL),
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ticktrace._native", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (!span_type) { /* The file may be loaded again under another name, while spans are alive. */
        default_category = PyUnicode_InternFromString("user");
        category_keyword = PyUnicode_InternFromString("category");
        span_type = (PyTypeObject *)PyType_FromSpec(&span_spec);
        if (!default_category || !category_keyword || !span_type || make_pool() < 0)
            Py_CLEAR(span_type);
    }
    if (!module || !span_type || PyObject_SetAttrString(module, "Span", (PyObject *)span_type) < 0) {
        Py_XDECREF(module);
        return NULL;
    }
    pthread_atfork(NULL, NULL, after_fork);
    return module;
}
