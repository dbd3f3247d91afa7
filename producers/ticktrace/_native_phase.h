/* The Phases type, which _native.pyi describes: the phase that a training loop is in.
 * Included by _native.c, after Python.h. _fallback.py has the same in Python. */
#ifndef TICKTRACE_PHASE_H
#define TICKTRACE_PHASE_H

#include <structmember.h>

#include "_native_call.h"
#include "_native_span.h"

typedef struct {
    PyObject_HEAD
    char is_open;
    char is_held;
    unsigned long long start_tick;
    unsigned long long last_end_tick;
    PyObject *last_name;
    PyObject *held;
    PyObject *on_held_raise;
    Span *span;    /* of the open phase, or of the last */
    PyObject *end; /* the bound method, which is what a hook calls afterwards */
} Phases;

static inline void replace(PyObject **field, PyObject *value)
{
    PyObject *old = *field;
    Py_XINCREF(value);
    *field = value;
    Py_XDECREF(old);
}

static PyObject *phases_end(Phases *self, PyObject *const *args, Py_ssize_t count)
{
    Span *span = self->span;
    if (!self->is_open)
        Py_RETURN_NONE;
    self->is_open = 0;
    int was_shown = is_open(span);
    close_entry(span, /* keep */ !self->is_held);
    self->last_end_tick = read_tick();
    replace(&self->last_name, span->label.name);
    if (self->is_held && was_shown) {
        PyObject *phase = Py_BuildValue("OKK", span, self->start_tick, self->last_end_tick);
        int status = phase ? PyList_Append(self->held, phase) : -1;
        Py_XDECREF(phase);
        if (status < 0)
            return NULL;
    }
    if (self->is_held && count == 1 && args[0] == raised)
        return PyObject_CallObject(self->on_held_raise, NULL);
    Py_RETURN_NONE;
}

static PyObject *phases_begin(Phases *self, PyObject *const *args, Py_ssize_t count)
{
    if (count != 2 || Py_TYPE(args[0]) != span_type)
        return PyErr_Format(PyExc_TypeError, "expected a span, and whether to hold it");
    Span *span = (Span *)args[0];
    /* The name's offset is known only once the event is prepared, which may run Python. */
    Event event;
    PyObject *text;
    int status = prepare_event(&span->label, &event, &text);
    if (status < 0)
        return NULL;
    Py_XDECREF(text);
    if (status > 0 && (event.name == INLINE_NAME || !has_open_span(event.name))) {
        PyObject *entered = enter_span(span, 0);
        if (!entered)
            return NULL;
        Py_DECREF(entered);
    }
    replace((PyObject **)&self->span, (PyObject *)span);
    self->is_open = 1;
    self->is_held = args[1] == Py_True;
    self->start_tick = read_tick();
    add_undo(self->end);
    Py_INCREF(self->end);
    return self->end;
}

static PyMethodDef phases_methods[] = {
    METHOD("end", phases_end, METH_FASTCALL, NULL),
    METHOD("begin", phases_begin, METH_FASTCALL, NULL),
    {NULL},
};

static PyMemberDef phases_members[] = {
    {"is_open", T_BOOL, offsetof(Phases, is_open), READONLY},
    {"last_end_tick", T_ULONGLONG, offsetof(Phases, last_end_tick), READONLY},
    {"last_name", T_OBJECT, offsetof(Phases, last_name), READONLY},
    {"held", T_OBJECT, offsetof(Phases, held), READONLY},
    {NULL},
};

/* Its bound method refers to it, so it is never released. A process makes one for each stream. */
static PyObject *phases_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    PyObject *on_held_raise;
    if (!PyArg_ParseTuple(args, "O", &on_held_raise))
        return NULL;
    Phases *self = (Phases *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    replace(&self->on_held_raise, on_held_raise);
    self->held = PyList_New(0);
    self->end = PyCFunction_NewEx(&phases_methods[0], (PyObject *)self, NULL);
    return self->held && self->end ? (PyObject *)self : NULL;
}

static int add_phases_type(PyObject *module)
{
    PyType_Slot slots[] = {
        {Py_tp_new, phases_new},
        {Py_tp_methods, phases_methods},
        {Py_tp_members, phases_members},
        {0, NULL},
    };
    PyType_Spec spec = {"ticktrace._native.Phases", sizeof(Phases), 0, Py_TPFLAGS_DEFAULT, slots};
    PyObject *type = PyType_FromSpec(&spec);
    int status = type ? PyObject_SetAttrString(module, "Phases", type) : -1;
    Py_XDECREF(type);
    return status;
}

#endif
