/* The methods of PyTorch's ProcessGroup and Work, as descriptors that _native.pyi describes.
 * Included by _native.c, after Python.h.
 *
 * A job may make thousands of collectives in a step. So the commonest kind, a synchronous one that
 * the host's clock times, is recorded here from its call to the end of its wait. Every other call
 * goes to the hook in Python, which also decides which groups may come this way.
 *
 * The original methods release the GIL, so nothing static is trusted across a call of one. */
#ifndef TICKTRACE_GROUP_H
#define TICKTRACE_GROUP_H

#include "_native_json.h"
#include "_native_span.h"

enum { ARGS_HEAD, ARGS_TAIL, SEQ_COUNTER, SCRIPTS_COLLECTIVES, PLAIN_GROUP_FIELDS };
enum { MAX_AWAITED = 8 };

typedef struct {
    PyObject_HEAD
    PyObject *original; /* the descriptors of the two methods */
    PyObject *hooked;
    /* A WaitMethod has none of the rest. */
    PyObject *owner;
    PyObject *name;
    PyObject *tensor_type;
    Py_ssize_t tensors_index;
} Method;

static PyObject *plain_groups;
static uint64_t plain_groups_generation;
static PyObject *collective_category;
static PyObject *async_attribute;
static PyObject *nbytes_attribute;

/* Collectives whose Work has not been waited for. An entry is free unless its span is open. */
static struct {
    PyObject *work;      /* only ever compared: its death closes the span */
    PyObject *reference; /* the weak one that does so */
    Span *span;
} awaited[MAX_AWAITED];

static inline int is_awaited(int entry)
{
    return awaited[entry].span && is_open(awaited[entry].span);
}

static inline PyObject *bind(PyObject *descriptor, PyObject *instance, PyObject *type)
{
    descrgetfunc get = (descrgetfunc)PyType_GetSlot(Py_TYPE(descriptor), Py_tp_descr_get);
    if (get)
        return get(descriptor, instance, type);
    Py_INCREF(descriptor);
    return descriptor;
}

static inline PyObject *call_method(PyObject *descriptor, PyObject *instance, PyObject *args,
                                    PyObject *kwargs)
{
    PyObject *bound = bind(descriptor, instance, (PyObject *)Py_TYPE(instance));
    if (!bound)
        return NULL;
    PyObject *result = PyObject_Call(bound, args, kwargs);
    Py_DECREF(bound);
    return result;
}

/* Returns a function whose `self` is the pair of a Method and an instance. */
static inline PyObject *bind_pair(PyMethodDef *function, Method *method, PyObject *instance)
{
    PyObject *pair = PyTuple_Pack(2, method, instance);
    if (!pair)
        return NULL;
    PyObject *bound = PyCFunction_NewEx(function, pair, NULL);
    Py_DECREF(pair);
    return bound;
}

/* ---- The launch ---- */

/* Returns a new reference to the group's entry in `plain_groups`, or NULL with no exception. */
static inline PyObject *find_plain_group(PyObject *group)
{
    if (plain_groups_generation != ring.generation) { /* Their counters are another stream's. */
        plain_groups_generation = ring.generation;
        PyDict_Clear(plain_groups);
    }
    PyObject *id = PyLong_FromVoidPtr(group);
    PyObject *entry = id ? PyDict_GetItem(plain_groups, id) : NULL;
    Py_XDECREF(id);
    if (!entry || !PyTuple_Check(entry) || PyTuple_Size(entry) != PLAIN_GROUP_FIELDS ||
        PySet_Size(PyTuple_GetItem(entry, SCRIPTS_COLLECTIVES)) != 0) {
        PyErr_Clear();
        return NULL;
    }
    Py_INCREF(entry);
    return entry;
}

/* Returns the bytes of a plain tensor or of a list of one, or else -1, perhaps with an exception. */
static inline long long count_bytes(Method *method, PyObject *tensors)
{
    if (PyList_CheckExact(tensors) && PyList_Size(tensors) == 1)
        tensors = PyList_GetItem(tensors, 0);
    if ((PyObject *)Py_TYPE(tensors) != method->tensor_type)
        return -1;
    PyObject *size = PyObject_GetAttr(tensors, nbytes_attribute);
    long long size_bytes = size ? PyLong_AsLongLong(size) : -1;
    Py_XDECREF(size);
    return size_bytes;
}

/* Returns the bytes of a synchronous call, or -1 for any other, perhaps with an exception. */
static inline long long measure_call(Method *method, PyObject *args)
{
    Py_ssize_t last = PyTuple_Size(args) - 1;
    if (last <= method->tensors_index)
        return -1;
    PyObject *is_async = PyObject_GetAttr(PyTuple_GetItem(args, last), async_attribute);
    int is_synchronous = is_async == Py_False;
    Py_XDECREF(is_async);
    return is_synchronous ? count_bytes(method, PyTuple_GetItem(args, method->tensors_index)) : -1;
}

/* Returns the span of the group's next collective, or NULL with an exception. */
static inline Span *number_collective(Method *method, PyObject *group, long long size_bytes)
{
    PyObject *seq = PyIter_Next(PyTuple_GetItem(group, SEQ_COUNTER)); /* It never ends. */
    if (!seq)
        return NULL;
    JsonBuffer json;
    json.size = 0;
    json_put_integer(&json, seq);
    json_put(&json, ",\"bytes\":", sizeof ",\"bytes\":" - 1);
    json_put_number(&json, size_bytes);
    Py_DECREF(seq);

    char *head, *tail;
    Py_ssize_t head_size, tail_size;
    if (PyBytes_AsStringAndSize(PyTuple_GetItem(group, ARGS_HEAD), &head, &head_size) < 0 ||
        PyBytes_AsStringAndSize(PyTuple_GetItem(group, ARGS_TAIL), &tail, &tail_size) < 0)
        return NULL;
    PyObject *args = PyBytes_FromStringAndSize(NULL, head_size + json.size + tail_size);
    if (!args)
        return NULL;
    char *text = PyBytes_AsString(args);
    memcpy(text, head, head_size);
    memcpy(text + head_size, json.bytes, json.size);
    memcpy(text + head_size + json.size, tail, tail_size);
    Span *span = new_span(method->name, collective_category, args);
    Py_DECREF(args);
    return span;
}

/* Keeps a span open until its Work is waited for or dropped. Returns 0 if it cannot. */
static inline int await_work(PyObject *work, Span *span)
{
    PyObject *close = PyCFunction_NewEx(&span_methods[EXIT_METHOD], (PyObject *)span, NULL);
    PyObject *reference = close ? PyWeakref_NewRef(work, close) : NULL;
    Py_XDECREF(close);
    if (!reference) {
        PyErr_Clear();
        return 0;
    }
    for (int entry = 0; entry < MAX_AWAITED; entry++) {
        if (!is_awaited(entry)) { /* Releasing a span and its reference runs no Python. */
            Py_XDECREF(awaited[entry].reference);
            Py_XDECREF((PyObject *)awaited[entry].span);
            Py_INCREF((PyObject *)span);
            awaited[entry].work = work;
            awaited[entry].reference = reference;
            awaited[entry].span = span;
            return 1;
        }
    }
    Py_DECREF(reference);
    return 0;
}

static PyObject *launch(PyObject *pair, PyObject *args, PyObject *kwargs)
{
    Method *method = (Method *)PyTuple_GetItem(pair, 0);
    PyObject *instance = PyTuple_GetItem(pair, 1);
    PyObject *group = kwargs ? NULL : find_plain_group(instance);
    long long size_bytes = group ? measure_call(method, args) : -1;
    if (size_bytes < 0) {
        Py_XDECREF(group);
        /* Options may lack the attribute, and a sparse tensor has no size. Others are the job's. */
        if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_AttributeError) &&
            !PyErr_ExceptionMatches(PyExc_RuntimeError))
            return NULL;
        PyErr_Clear();
        return call_method(method->hooked, instance, args, kwargs);
    }
    Span *span = number_collective(method, group, size_bytes);
    Py_DECREF(group);
    PyObject *entered = span ? enter_span(span, 0) : NULL;
    PyObject *work = NULL;
    if (entered) {
        Py_DECREF(entered);
        work = call_method(method->original, instance, args, NULL);
        if (!work || work == Py_None || !await_work(work, span))
            close_entry(span, /* keep */ 1);
    }
    Py_XDECREF((PyObject *)span);
    return work;
}

static PyMethodDef launch_function = METHOD("launch", launch, METH_VARARGS | METH_KEYWORDS, NULL);

static PyObject *group_method_get(Method *self, PyObject *instance, PyObject *type)
{
    if (!instance || (PyObject *)Py_TYPE(instance) != self->owner)
        return bind(self->original, instance, type);
    return bind_pair(&launch_function, self, instance);
}

/* ---- The wait ---- */

static PyObject *wait_for(PyObject *pair, PyObject *args, PyObject *kwargs)
{
    Method *method = (Method *)PyTuple_GetItem(pair, 0);
    PyObject *work = PyTuple_GetItem(pair, 1);
    for (int entry = 0; entry < MAX_AWAITED; entry++) {
        if (awaited[entry].work == work && is_awaited(entry)) {
            Span *span = awaited[entry].span;
            Py_INCREF((PyObject *)span);
            PyObject *result = call_method(method->original, work, args, kwargs);
            close_entry(span, /* keep */ 1);
            Py_DECREF((PyObject *)span);
            return result;
        }
    }
    return call_method(method->hooked, work, args, kwargs);
}

static PyMethodDef wait_function = METHOD("wait", wait_for, METH_VARARGS | METH_KEYWORDS, NULL);

static PyObject *wait_method_get(Method *self, PyObject *instance, PyObject *type)
{
    if (!instance)
        return bind(self->hooked, NULL, type);
    return bind_pair(&wait_function, self, instance);
}

/* ---- The types. Their instances replace methods for good, so they are never released. ---- */

static PyObject *new_method(PyTypeObject *type, Method fields)
{
    Method *self = (Method *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    fields.ob_base = self->ob_base;
    *self = fields;
    Py_INCREF(self->original);
    Py_INCREF(self->hooked);
    Py_XINCREF(self->owner);
    Py_XINCREF(self->name);
    Py_XINCREF(self->tensor_type);
    return (PyObject *)self;
}

static PyObject *group_method_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    Method fields = {.owner = NULL};
    if (!PyArg_ParseTuple(args, "OOOUnO", &fields.owner, &fields.original, &fields.hooked,
                          &fields.name, &fields.tensors_index, &fields.tensor_type))
        return NULL;
    if (fields.tensors_index < 0)
        return PyErr_Format(PyExc_ValueError, "the index of the tensors is negative");
    return new_method(type, fields);
}

static PyObject *wait_method_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    Method fields = {.owner = NULL};
    if (!PyArg_ParseTuple(args, "OO", &fields.original, &fields.hooked))
        return NULL;
    return new_method(type, fields);
}

static int add_method_type(PyObject *module, const char *name, void *new, void *get)
{
    PyType_Slot slots[] = {{Py_tp_new, new}, {Py_tp_descr_get, get}, {0, NULL}};
    PyType_Spec spec = {name, sizeof(Method), 0, Py_TPFLAGS_DEFAULT, slots};
    PyObject *type = PyType_FromSpec(&spec);
    int status = type ? PyObject_SetAttrString(module, strrchr(name, '.') + 1, type) : -1;
    Py_XDECREF(type);
    return status;
}

static int add_group_types(PyObject *module)
{
    if (!plain_groups) {
        collective_category = PyUnicode_InternFromString("collective");
        async_attribute = PyUnicode_InternFromString("asyncOp");
        nbytes_attribute = PyUnicode_InternFromString("nbytes");
        if (collective_category && async_attribute && nbytes_attribute)
            plain_groups = PyDict_New();
    }
    if (!plain_groups || PyObject_SetAttrString(module, "plain_groups", plain_groups) < 0 ||
        add_method_type(module, "ticktrace._native.GroupMethod", group_method_new,
                        group_method_get) < 0)
        return -1;
    return add_method_type(module, "ticktrace._native.WaitMethod", wait_method_new,
                           wait_method_get);
}

#endif
