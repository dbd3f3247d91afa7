/* The mapping of the ring file, and every store into it. Included after Python.h by _native.c,
 * which describes the format.
 *
 * Nothing here runs Python code or releases the GIL, so each function is atomic as far as other
 * threads and signal handlers can tell. The shipper, in another process, reads at any moment. */
#ifndef TICKTRACE_RING_H
#define TICKTRACE_RING_H

#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#include "_native_clock.h"

typedef struct {
    /* Set when the ring is made. */
    uint64_t magic;
    uint64_t version;
    uint64_t clock; /* 0 for CLOCK_MONOTONIC, or else the hardware counter */
    uint64_t checksummed;
    uint64_t capacity;      /* in events */
    uint64_t text_capacity; /* in bytes */
    uint64_t reserved[2];

    /* The writer's cache line. */
    uint64_t head;    /* events published */
    uint64_t dropped; /* events that found no room */
    uint64_t hidden;  /* spans that found no slot, so could not be seen while open */
    int64_t step;     /* the step in progress, or -1 */
    uint64_t role;
    uint64_t state;
    uint64_t names_size;
    uint64_t flush_requested;

    /* The shipper's cache line. */
    uint64_t tail;
    uint64_t text_tail;
    uint64_t flush_done;
    uint64_t alive_tick;
    uint64_t requests; /* changes when the shipper has rewritten this stream's capture requests */
    uint64_t detail;   /* the writer's: which host samples its captures want more often */
    uint64_t slots_reached; /* the writer's: no slot from this one on has been used */
    uint64_t reserved_too;

    /* The writer's, about its start and its end. _shared/layout.py describes them. */
    int64_t provisional;
    uint64_t pulse;
    uint64_t sees_signals;
    uint64_t fatal_signal;
    uint64_t exit_code;
    uint64_t end_tick;
    uint64_t caught_signal;
    uint64_t caught_tick;
} Header;

typedef struct {
    uint64_t start;   /* ticks */
    uint64_t payload; /* span: end tick; counter: a double; flow end: its number among the ends */
    int64_t step;
    uint32_t name; /* an offset in the names table, or INLINE_NAME */
    uint32_t category;
    uint32_t tid;
    uint32_t text_at; /* counts all text ever written, modulo 2^32 */
    uint32_t text_size;
    uint8_t kind;
    uint8_t flags;
    uint16_t checksum; /* used by the pure-Python writer alone */
} Event;

typedef struct {
    uint64_t serial;
    uint64_t published; /* the head that includes this span's event, or 0 */
    Event event;
    char text[192]; /* as much of the text as fits */
} Slot;

/* The beginning of a collective's text. */
typedef struct __attribute__((packed)) {
    uint8_t mark;   /* COLLECTIVE_MARK */
    uint32_t group; /* an offset in the table of groups */
    int64_t seq;
    int64_t size_bytes;
} Collective;

_Static_assert(sizeof(Event) == 48 && sizeof(Slot) == 256 && sizeof(Collective) == 21,
               "the layout is a stored format");

enum {
    HEADER_SIZE = 4096,
    ANCHORS_SIZE = 2048 * 32,
    SLOT_COUNT = 512,
    NAMES_CAPACITY = 256 << 10,
    SLOTS_AT = HEADER_SIZE + ANCHORS_SIZE,
    EVENTS_AT = SLOTS_AT + SLOT_COUNT * sizeof(Slot) + NAMES_CAPACITY,
};
enum { SLOTS_KEPT_FROM_RANGES = 64, NO_SLOT = -1 };
enum { KIND_SPAN = 1, KIND_FLOW_END = 6 };
enum { FLAG_RANGE = 2 };
enum { COLLECTIVE_MARK = 0xFE };
#define INLINE_NAME UINT32_MAX

typedef enum { RING_NOT_STARTED, RING_ON, RING_OFF } RingState;

static struct {
    RingState state;
    /* Rises whenever the ring is dropped or replaced, which voids the open spans, cached names and
     * thread ids that note an earlier one. It is never 0. */
    uint64_t generation;

    size_t size;
    Header *header;
    Slot *slots;
    Event *events;
    char *text;

    /* These are kept outside the file. Whatever else writes to that, our stores stay inside it. */
    uint64_t capacity;
    uint64_t text_capacity;
    uint64_t cursor; /* the index in `events` of the next one */
    uint64_t flow_ends;
    uint64_t serial;
    uint32_t text_head;
    int uses_hardware_counter;
    int slots_reached;
    int free_count;
    uint16_t free_slots[SLOT_COUNT];
} ring = {.generation = 1};

static inline uint64_t read_tick(void)
{
    return ring.uses_hardware_counter ? read_hardware_counter() : clock_ns(CLOCK_MONOTONIC);
}

static void release_ring(RingState next_state)
{
    if (ring.state == RING_ON)
        munmap(ring.header, ring.size);
    ring.state = next_state;
    ring.generation++;
}

/* The mapping is shared, so a child that kept it would write into its parent's ring. */
static void release_ring_after_fork(void)
{
    release_ring(RING_NOT_STARTED);
}

/* Replaces the ring with a new file, whose header is filled. Returns -1 with errno on failure. */
static int map_ring(int fd, size_t size)
{
    char *base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (base == MAP_FAILED)
        return -1;
    release_ring(RING_ON);
    ring.size = size;
    ring.header = (Header *)base;
    ring.capacity = ring.header->capacity;
    ring.text_capacity = ring.header->text_capacity;
    ring.uses_hardware_counter = ring.header->clock != 0;
    ring.slots = (Slot *)(base + SLOTS_AT);
    ring.events = (Event *)(base + EVENTS_AT);
    ring.text = (char *)(ring.events + ring.capacity);
    ring.cursor = 0;
    ring.flow_ends = 0;
    ring.text_head = 0;
    /* The lowest slots are used first, so `has_open_span` and the shipper need not look far. */
    for (int i = 0; i < SLOT_COUNT; i++)
        ring.free_slots[i] = SLOT_COUNT - 1 - i;
    ring.free_count = SLOT_COUNT;
    ring.slots_reached = 0;
    return 0;
}

/* Appends an event and its text, or counts it as dropped. `slot` is the span's, or NULL. */
static inline void publish(Event *event, PyObject *text, Slot *slot)
{
    Header *header = ring.header;
    uint64_t head = header->head;
    uint64_t size = event->text_size;
    /* Acquire: the shipper has finished reading whatever these say may be overwritten. */
    uint32_t text_used = ring.text_head - __atomic_load_n(&header->text_tail, __ATOMIC_ACQUIRE);
    uint64_t events_used = head - __atomic_load_n(&header->tail, __ATOMIC_ACQUIRE);
    if (events_used >= ring.capacity || text_used + size > ring.text_capacity) {
        header->dropped++;
        return;
    }
    event->text_at = ring.text_head;
    if (size) {
        const char *bytes = PyBytes_AsString(text);
        uint64_t offset = ring.text_head & (ring.text_capacity - 1);
        uint64_t room = ring.text_capacity - offset;
        memcpy(ring.text + offset, bytes, Py_MIN(size, room));
        if (size > room)
            memcpy(ring.text, bytes + room, size - room);
        ring.text_head += size;
    }
    if (event->kind == KIND_FLOW_END)
        event->payload = ring.flow_ends++;
    ring.events[ring.cursor] = *event;
    if (++ring.cursor == ring.capacity)
        ring.cursor = 0;
    /* A kill between publishing and freeing the slot must give one event, and not two. */
    if (slot)
        slot->published = head + 1;
    /* Release, and last of all: a kill at any instruction before this leaves no hole. */
    __atomic_store_n(&header->head, head + 1, __ATOMIC_RELEASE);
}

/* Shows an open span in a slot, where it outlasts a kill. Returns the slot's index, or NO_SLOT. */
static inline int take_slot(const Event *event, PyObject *text)
{
    /* Ranges that nobody ends must not crowd out the spans that show where a job stands. */
    int reserved = event->flags & FLAG_RANGE ? SLOTS_KEPT_FROM_RANGES : 0;
    if (ring.free_count <= reserved) {
        ring.header->hidden++;
        return NO_SLOT;
    }
    int index = ring.free_slots[--ring.free_count];
    if (index >= ring.slots_reached)
        ring.header->slots_reached = ring.slots_reached = index + 1;
    Slot *slot = &ring.slots[index];
    slot->published = 0;
    slot->event = *event;
    if (text)
        memcpy(slot->text, PyBytes_AsString(text), Py_MIN(event->text_size, sizeof slot->text));
    /* Release, and last of all: the shipper passes over a slot while its serial is 0. */
    __atomic_store_n(&slot->serial, ++ring.serial, __ATOMIC_RELEASE);
    return index;
}

static inline int has_open_span(uint32_t name)
{
    int unseen = ring.state == RING_ON ? SLOT_COUNT - ring.free_count : 0;
    for (int i = 0; unseen && i < SLOT_COUNT; i++) {
        if (ring.slots[i].serial && ring.slots[i].event.name == name)
            return 1;
        unseen -= ring.slots[i].serial != 0;
    }
    return 0;
}

static inline void free_slot(Slot *slot)
{
    __atomic_store_n(&slot->serial, 0, __ATOMIC_RELEASE);
    /* A shipper that is copying the slot must see the 0 before any of the next span's stores. */
    __atomic_thread_fence(__ATOMIC_RELEASE);
    ring.free_slots[ring.free_count++] = slot - ring.slots;
}

#endif
