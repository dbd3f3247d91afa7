/* The collectives that _native_group.h has launched, until the job has waited for them.
 * Included by _native.c, after Python.h. integrations/_torch/operations.py and gradients.py do the
 * same for all other collectives, and say why.
 *
 * Any call of Python may change the table, so no pointer into it is kept across one. */
#ifndef TICKTRACE_AWAITED_H
#define TICKTRACE_AWAITED_H

#include "_native_span.h"

enum { MAX_AWAITED = SLOT_COUNT, OUTSIDE_BACKWARD = -1 };

/* What `connect_torch` is given. */
static struct {
    PyObject *tensor_type;
    PyObject *count_dispatch_modes;
    PyObject *has_function_mode;
    PyObject *current_pass;
    PyObject *queue_callback;
    PyObject *end_with_future;
    PyObject *dtype_argument;
} torch;

typedef struct {
    PyObject *handle;    /* what the job waits on, or NULL once that is gone. Only ever compared. */
    PyObject *reference; /* the weak one that notes its going */
    Span *span;
    Span *wait;          /* not entered yet; NULL for a synchronous collective */
    struct Habit *habit; /* NULL unless it could have a future */
    uint64_t launch_ns;
    char has_future;
    char is_in_backward;
    char is_old; /* A step has begun since its launch. */
} Awaited;

static Awaited awaited[MAX_AWAITED]; /* in the order of their launches */
static int awaited_count;

static PyObject *on_dropped;
static PyObject *before_gradient_wait;
static PyObject *after_gradient_wait;

/* ---- Whether a future is worth its cost ----
 *
 * A future's callback tells when a collective ends, and costs more than all the rest of the hook.
 * Where the job waits promptly, the end of its wait tells that too. A job repeats itself, so this
 * is learnt for each number of collectives that are in flight at the launch. */

enum { PROMPT_NS = 5000000 }; /* A callback costs about 0.5% of this. */
enum { MIN_PROMPT_WAITS = 8, MAX_MISTAKES = 7 };

struct Habit {
    uint64_t prompt_waits; /* in a row */
    int mistakes;          /* Each doubles the prompt waits that it takes to go without. */
};

static struct Habit habits[MAX_AWAITED + 1];

static inline int expects_prompt_wait(const struct Habit *habit)
{
    return habit->prompt_waits >= (uint64_t)MIN_PROMPT_WAITS << habit->mistakes;
}

static inline void note_wait(const Awaited *entry, int has_waited)
{
    struct Habit *habit = entry->habit;
    if (!habit)
        return;
    if (has_waited && clock_ns(CLOCK_MONOTONIC) - entry->launch_ns < PROMPT_NS) {
        habit->prompt_waits++;
        return;
    }
    if (expects_prompt_wait(habit) && habit->mistakes < MAX_MISTAKES)
        habit->mistakes++;
    habit->prompt_waits = 0;
}

/* ---- The table ---- */

static inline Awaited take_awaited(int index)
{
    Awaited entry = awaited[index];
    awaited_count--;
    memmove(&awaited[index], &awaited[index + 1], (awaited_count - index) * sizeof(Awaited));
    return entry;
}

/* Releasing these runs no Python. */
static inline void release_awaited(Awaited *entry)
{
    Py_XDECREF(entry->reference);
    Py_XDECREF((PyObject *)entry->span);
    Py_XDECREF((PyObject *)entry->wait);
}

static inline void end_awaited(Awaited *entry)
{
    close_entry(entry->span, /* keep */ 1);
    if (entry->wait)
        close_entry(entry->wait, /* keep */ 1);
    release_awaited(entry);
}

/* Returns the index of the newest entry with this handle, or -1. */
static inline int find_awaited(PyObject *handle)
{
    int index = awaited_count - 1;
    while (index >= 0 && awaited[index].handle != handle)
        index--;
    return index;
}

/* Takes over the entry. What cannot be followed ends at once. */
static inline void follow(Awaited entry, PyObject *handle)
{
    entry.handle = handle;
    entry.reference = PyWeakref_NewRef(handle, on_dropped);
    if (!entry.reference) {
        PyErr_Clear();
        end_awaited(&entry);
        return;
    }
    /* A tensor that is reduced in place has the same handle each time. */
    int replaced = awaited_count == MAX_AWAITED ? 0 : find_awaited(handle);
    if (replaced >= 0) {
        Awaited earlier = take_awaited(replaced);
        end_awaited(&earlier);
    }
    awaited[awaited_count++] = entry;
}

/* Calls the function that blocks on an entry, and ends the entry. */
static inline PyObject *wait_for(int index, PyObject *function, PyObject *args, PyObject *kwargs)
{
    Awaited entry = take_awaited(index);
    note_wait(&entry, /* has_waited */ 1);
    PyObject *entered = entry.wait ? enter_span(entry.wait, 0) : NULL;
    PyObject *result = entered || !entry.wait ? PyObject_Call(function, args, kwargs) : NULL;
    Py_XDECREF(entered);
    end_awaited(&entry);
    return result;
}

static PyObject *module_take_collective(PyObject *module, PyObject *handle)
{
    int index = find_awaited(handle);
    if (index < 0 || !awaited[index].wait)
        Py_RETURN_NONE;
    Awaited entry = take_awaited(index);
    Py_INCREF((PyObject *)entry.span);
    release_awaited(&entry);
    return (PyObject *)entry.span;
}

static PyObject *module_expire_collectives(PyObject *module, PyObject *unused)
{
    for (int index = 0; index < awaited_count; index++) {
        Awaited *entry = &awaited[index];
        if (entry->is_old && entry->wait && !entry->has_future)
            close_entry(entry->span, /* keep */ 1);
        entry->is_old = 1;
    }
    Py_RETURN_NONE;
}

static PyObject *note_dropped(PyObject *unused, PyObject *reference)
{
    int index = awaited_count - 1;
    while (index >= 0 && awaited[index].reference != reference)
        index--;
    if (index >= 0 && awaited[index].is_in_backward) {
        awaited[index].handle = NULL; /* DDP holds the rest of it, and waits in C++. */
    } else if (index >= 0) {
        Awaited entry = take_awaited(index);
        note_wait(&entry, /* has_waited */ 0);
        if (!entry.has_future)
            close_entry(entry.span, /* keep */ 1);
        release_awaited(&entry);
    }
    Py_RETURN_NONE;
}

/* ---- The wait for gradients, at the end of a backward pass ---- */

static long long watched_pass = OUTSIDE_BACKWARD; /* the one that has our callback */
static Span *gradient_wait;                       /* an entry's own, while it is entered */

static inline int call_and_forget(PyObject *function, PyObject *argument)
{
    PyObject *result = PyObject_CallFunctionObjArgs(function, argument, NULL);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static void end_gradients(int keep_wait)
{
    for (int index = 0; index < awaited_count;) {
        if (awaited[index].handle) {
            index++;
            continue;
        }
        Awaited entry = take_awaited(index);
        if (!entry.has_future || entry.wait == gradient_wait)
            close_entry(entry.span, /* keep */ 1);
        close_entry(entry.wait, keep_wait);
        release_awaited(&entry);
    }
    gradient_wait = NULL;
}

static PyObject *begin_gradient_wait(PyObject *module, PyObject *unused)
{
    Span *wait = NULL;
    for (int index = 0; index < awaited_count; index++) {
        awaited[index].is_in_backward = 0; /* What Python still holds is waited for in sight. */
        if (!awaited[index].handle) {
            note_wait(&awaited[index], /* has_waited */ 1);
            wait = awaited[index].wait;
        }
    }
    if (!wait || gradient_wait)
        Py_RETURN_NONE;
    gradient_wait = wait;
    Py_INCREF((PyObject *)wait);
    PyObject *entered = enter_span(wait, 0);
    if (gradient_wait != wait) /* Another thread has ended its entry meanwhile. */
        close_entry(wait, /* keep */ 0);
    Py_DECREF((PyObject *)wait);
    Py_XDECREF(entered);
    if (entered && call_and_forget(torch.queue_callback, after_gradient_wait) == 0)
        Py_RETURN_NONE;
    end_gradients(/* keep_wait */ 0);
    return NULL;
}

static PyObject *end_gradient_wait(PyObject *module, PyObject *unused)
{
    end_gradients(/* keep_wait */ 1);
    Py_RETURN_NONE;
}

/* Returns 1 in a backward pass, whose wait will be seen; or else 0, or -1 with an exception. */
static inline int watch_backward_pass(void)
{
    PyObject *id = PyObject_CallObject(torch.current_pass, NULL);
    long long pass = id ? PyLong_AsLongLong(id) : OUTSIDE_BACKWARD;
    Py_XDECREF(id);
    if (pass == OUTSIDE_BACKWARD)
        return PyErr_Occurred() ? -1 : 0;
    if (pass == watched_pass)
        return 1;
    watched_pass = pass;
    if (gradient_wait) /* Its pass has raised. */
        end_gradients(/* keep_wait */ 0);
    return call_and_forget(torch.queue_callback, before_gradient_wait) < 0 ? -1 : 1;
}

static PyMethodDef awaited_callbacks[] = {
    METHOD("note_dropped", note_dropped, METH_O, NULL),
    METHOD("begin_gradient_wait", begin_gradient_wait, METH_NOARGS, NULL),
    METHOD("end_gradient_wait", end_gradient_wait, METH_NOARGS, NULL),
};

static PyObject *module_connect_torch(PyObject *module, PyObject *args)
{
    on_dropped = PyCFunction_NewEx(&awaited_callbacks[0], NULL, NULL);
    before_gradient_wait = PyCFunction_NewEx(&awaited_callbacks[1], NULL, NULL);
    after_gradient_wait = PyCFunction_NewEx(&awaited_callbacks[2], NULL, NULL);
    if (!on_dropped || !before_gradient_wait || !after_gradient_wait ||
        !PyArg_ParseTuple(args, "OOOOOOO", &torch.tensor_type, &torch.count_dispatch_modes,
                          &torch.has_function_mode, &torch.current_pass, &torch.queue_callback,
                          &torch.end_with_future, &torch.dtype_argument))
        return NULL;
    Py_INCREF(args); /* They are kept for good: one of them may be running. */
    Py_RETURN_NONE;
}

#endif
