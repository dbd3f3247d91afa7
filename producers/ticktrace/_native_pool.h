/* Spans that are used again. Included by _native.c, after Python.h.
 *
 * `with` would allocate a span and bind two methods, which is a third of its cost. So a few spans
 * are kept for good with their methods bound, and one is used again when only those refer to it. */
#ifndef TICKTRACE_POOL_H
#define TICKTRACE_POOL_H

#include "_native_span.h"

enum { POOL_SIZE = 8 };

/* The pool owns each span's bound methods, and those alone own the span. */
static Span *pool[POOL_SIZE];

/* The descriptor for Span.__enter__ or Span.__exit__, which gives a pooled span's bound method. */
typedef struct {
    PyObject_HEAD
    PyObject *plain_descriptor; /* the one that this stands in for */
    int method;                 /* ENTER_METHOD or EXIT_METHOD */
} Binder;

static PyObject *binder_get(Binder *self, PyObject *owner, PyObject *type)
{
    if (!owner) {
        Py_INCREF(self->plain_descriptor);
        return self->plain_descriptor;
    }
    if (Py_TYPE(owner) != span_type) /* Python code can call __get__ with anything. */
        return PyErr_Format(PyExc_TypeError, "expected a span");
    PyObject *bound = ((Span *)owner)->bound_methods[self->method];
    if (!bound)
        return PyCFunction_New(&span_methods[self->method], owner);
    Py_INCREF(bound);
    return bound;
}

static PyType_Slot binder_type_slots[] = {
    {Py_tp_new, refuse_new},
    {Py_tp_descr_get, binder_get},
    {0, NULL},
};

static PyType_Spec binder_spec = {
    .name = "ticktrace._native.Binder",
    .basicsize = sizeof(Binder),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = binder_type_slots,
};

/* A `with` holds only the span's __exit__, so the methods' counts matter as much as its own. A span
 * that was dropped while open stays as it is, as its slot does. */
static inline int is_reusable(Span *self)
{
    return Py_REFCNT((PyObject *)self) == WITH_METHODS &&
           Py_REFCNT(self->bound_methods[ENTER_METHOD]) == 1 &&
           Py_REFCNT(self->bound_methods[EXIT_METHOD]) == 1 && !is_open(self) && !self->next_entry;
}

/* Returns a new reference to a span from the pool, or to a new one if all are in use. */
static inline Span *pooled_span(PyObject *name, PyObject *category, PyObject *args)
{
    for (int i = 0; i < POOL_SIZE; i++) {
        Span *self = pool[i];
        if (is_reusable(self)) {
            Py_INCREF(name);
            Py_INCREF(category);
            Py_XINCREF(args);
            Py_DECREF(self->label.name);
            Py_DECREF(self->label.category);
            Py_XDECREF(self->label.args);
            self->label = (Label){name, category, args};
            Py_INCREF((PyObject *)self);
            return self;
        }
    }
    return new_span(name, category, args);
}

/* Binds one method of every pooled span, and only then puts a Binder in the method's place. */
static int bind_pool(PyTypeObject *binder_type, int method)
{
    const char *name = span_methods[method].ml_name;
    for (int i = 0; i < POOL_SIZE; i++) {
        pool[i]->bound_methods[method] = PyObject_GetAttrString((PyObject *)pool[i], name);
        if (!pool[i]->bound_methods[method])
            return -1;
    }
    Binder *binder = PyObject_New(Binder, binder_type);
    if (!binder)
        return -1;
    binder->method = method;
    binder->plain_descriptor = PyObject_GetAttrString((PyObject *)span_type, name);
    if (!binder->plain_descriptor)
        return -1;
    return PyObject_SetAttrString((PyObject *)span_type, name, (PyObject *)binder);
}

/* `placeholder` is any exact string, which names the spans until they are first used. */
static int make_pool(PyObject *placeholder)
{
    PyTypeObject *binder_type = (PyTypeObject *)PyType_FromSpec(&binder_spec);
    if (!binder_type)
        return -1;
    for (int i = 0; i < POOL_SIZE; i++) {
        pool[i] = new_span(placeholder, placeholder, NULL);
        if (!pool[i])
            return -1;
    }
    if (bind_pool(binder_type, ENTER_METHOD) < 0 || bind_pool(binder_type, EXIT_METHOD) < 0)
        return -1;
    for (int i = 0; i < POOL_SIZE; i++)
        Py_DECREF((PyObject *)pool[i]);
    return 0;
}

#endif
