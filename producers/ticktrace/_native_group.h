/* PyTorch's functions that launch collectives and wait for them, as _native.pyi describes them.
 * Included by _native.c, after Python.h.
 *
 * A job may make thousands of collectives in a step. So the commonest kind, that of one plain
 * tensor which the host's clock times, is recorded without any Python. Every other call goes to
 * the hook in Python, which also decides which groups may come this way.
 *
 * The original functions release the GIL, so nothing static is trusted across a call of one. */
#ifndef TICKTRACE_GROUP_H
#define TICKTRACE_GROUP_H

#include "_native_awaited.h"
#include "_native_span.h"

/* A call of such a type's instance takes the place of binding it. Not in the limited headers. */
#define METHOD_DESCRIPTOR_FLAG (1UL << 17)
#define ASYNC_MEMBER ",\"async\":true"

enum { GROUP_OFFSET, SEQ_COUNTER, SCRIPTS_COLLECTIVES, PLAIN_GROUP_FIELDS };

typedef struct {
    PyObject_HEAD
    PyObject *original;
    PyObject *hooked;
    /* Of a launch. */
    PyObject *name;
    PyObject *wait_name;
    /* Of a group's method. */
    PyObject *owner;
    Py_ssize_t tensors_index;
} FastPath;

static PyObject *plain_groups;
static uint64_t plain_groups_generation;
static PyObject *dtype_arguments; /* by dtype. None is ever taken out. */
static PyObject *method_type;
static struct {
    PyObject *collective, *wait, *asyncOp, *nbytes, *dtype, *is_cpu, *untyped_storage;
} strings;

/* ---- Whether a call comes this way. On "no", each of these may leave an exception. ---- */

/* Returns a new reference to the entry in `plain_groups` of a group or its name, or NULL. */
static inline PyObject *find_plain_group(PyObject *group)
{
    if (plain_groups_generation != ring.generation) { /* Their counters are another stream's. */
        plain_groups_generation = ring.generation;
        PyDict_Clear(plain_groups);
    }
    PyObject *id = PyUnicode_CheckExact(group) ? NULL : PyLong_FromVoidPtr(group);
    PyObject *entry = PyDict_GetItem(plain_groups, id ? id : group);
    Py_XDECREF(id);
    if (!entry || !PyTuple_Check(entry) || PyTuple_Size(entry) != PLAIN_GROUP_FIELDS ||
        PySet_Size(PyTuple_GetItem(entry, SCRIPTS_COLLECTIVES)) != 0 || !torch.end_with_future)
        return NULL;
    Py_INCREF(entry);
    return entry;
}

static inline int is_plain_tensor(PyObject *object)
{
    return object && (PyObject *)Py_TYPE(object) == torch.tensor_type;
}

typedef struct {
    long long size_bytes; /* -1 if it is not one plain tensor */
    PyObject *dtype;      /* borrowed from `dtype_arguments` */
} Payload;

/* Returns a borrowed reference to what `dtype_argument` in operations.py does, or NULL. */
static inline PyObject *dtype_argument(PyObject *tensor)
{
    PyObject *dtype = torch.dtype_argument ? PyObject_GetAttr(tensor, strings.dtype) : NULL;
    PyObject *argument = dtype ? PyDict_GetItem(dtype_arguments, dtype) : NULL;
    if (dtype && !argument) {
        PyObject *made = PyObject_CallFunctionObjArgs(torch.dtype_argument, dtype, Py_False, NULL);
        if (made && PyBytes_Check(made) && PyDict_SetItem(dtype_arguments, dtype, made) == 0)
            argument = made;
        Py_XDECREF(made);
    }
    Py_XDECREF(dtype);
    return argument;
}

/* Takes a plain tensor, or a list of one. */
static inline Payload measure(PyObject *tensors)
{
    if (PyList_CheckExact(tensors) && PyList_Size(tensors) == 1)
        tensors = PyList_GetItem(tensors, 0);
    PyObject *size = is_plain_tensor(tensors) ? PyObject_GetAttr(tensors, strings.nbytes) : NULL;
    PyObject *dtype = size ? dtype_argument(tensors) : NULL;
    Payload payload = {dtype ? PyLong_AsLongLong(size) : -1, dtype};
    Py_XDECREF(size);
    return payload;
}

/* Releases a value, which may be NULL, and returns 1 if it was true, 0 if false, or else -1. */
static inline int take_truth(PyObject *value)
{
    int truth = value ? PyObject_IsTrue(value) : -1;
    Py_XDECREF(value);
    return truth;
}

/* As `_reaches_backend` in functional.py. */
static inline int reaches_backend(PyObject *tensor)
{
    return is_plain_tensor(tensor) && take_truth(PyObject_GetAttr(tensor, strings.is_cpu)) == 1 &&
           take_truth(PyObject_CallObject(torch.count_dispatch_modes, NULL)) == 0 &&
           take_truth(PyObject_CallObject(torch.has_function_mode, NULL)) == 0;
}

/* Options may lack an attribute, a sparse tensor has no size, and one of `torch.func` no storage.
 * Any other exception is the job's. */
static inline int is_own_error(void)
{
    return PyErr_ExceptionMatches(PyExc_AttributeError) ||
           PyErr_ExceptionMatches(PyExc_RuntimeError);
}

static inline PyObject *call_hook_instead(FastPath *self, PyObject *args, PyObject *kwargs)
{
    if (PyErr_Occurred() && !is_own_error())
        return NULL;
    PyErr_Clear();
    return PyObject_Call(self->hooked, args, kwargs);
}

/* ---- The launch ---- */

/* Returns a collective's text, or NULL with an exception. `dtype` is a JSON member, as bytes. */
static inline PyObject *collective_text(const Collective *numbers, PyObject *dtype, int is_async)
{
    Py_ssize_t dtype_size = PyBytes_Size(dtype);
    Py_ssize_t async_size = is_async ? sizeof ASYNC_MEMBER - 1 : 0;
    PyObject *text = PyBytes_FromStringAndSize(NULL, sizeof *numbers + dtype_size + async_size);
    if (!text)
        return NULL;
    char *bytes = PyBytes_AsString(text);
    memcpy(bytes, numbers, sizeof *numbers);
    memcpy(bytes + sizeof *numbers, PyBytes_AsString(dtype), dtype_size);
    memcpy(bytes + sizeof *numbers + dtype_size, ASYNC_MEMBER, async_size);
    return text;
}

/* Returns the span of the group's next collective, or NULL with an exception. */
static inline Span *number_collective(FastPath *self, PyObject *group, Payload payload, Span **wait)
{
    PyObject *seq = PyIter_Next(PyTuple_GetItem(group, SEQ_COUNTER)); /* It never ends. */
    if (!seq)
        return NULL;
    Collective numbers = {
        .mark = COLLECTIVE_MARK,
        .group = PyLong_AsUnsignedLongMask(PyTuple_GetItem(group, GROUP_OFFSET)),
        .seq = PyLong_AsLongLong(seq),
        .size_bytes = payload.size_bytes,
    };
    Py_DECREF(seq);
    if (PyErr_Occurred())
        return NULL;

    if (wait) {
        PyObject *wait_args = collective_text(&numbers, payload.dtype, /* is_async */ 0);
        *wait = wait_args ? new_span(self->wait_name, strings.wait, wait_args) : NULL;
        Py_XDECREF(wait_args);
        if (!*wait)
            return NULL;
    }
    PyObject *args = collective_text(&numbers, payload.dtype, wait != NULL);
    Span *span = args ? new_span(self->name, strings.collective, args) : NULL;
    Py_XDECREF(args);
    return span;
}

/* Opens the span of an entry, and calls the original. The entry is ended if that gives nothing. */
static inline PyObject *launch(FastPath *self, PyObject *args, PyObject *group, Payload payload,
                               int is_async, Awaited *entry)
{
    entry->span = number_collective(self, group, payload, is_async ? &entry->wait : NULL);
    if (!entry->span) {
        release_awaited(entry);
        return NULL;
    }
    PyObject *entered = enter_span(entry->span, is_async ? FLAG_RANGE : 0);
    PyObject *result = entered ? PyObject_Call(self->original, args, NULL) : NULL;
    Py_XDECREF(entered);
    if (!result || result == Py_None)
        end_awaited(entry);
    return result;
}

/* Returns -1 with an exception. */
static inline int prepare_for_late_wait(Awaited *entry, PyObject *work)
{
    int is_in_backward = watch_backward_pass();
    int has_future = 0;
    entry->habit = &habits[awaited_count];
    if (is_in_backward >= 0 && !expects_prompt_wait(entry->habit))
        has_future = take_truth(
            PyObject_CallFunctionObjArgs(torch.end_with_future, work, entry->span, NULL));
    entry->is_in_backward = is_in_backward == 1;
    entry->has_future = has_future == 1;
    entry->launch_ns = clock_ns(CLOCK_MONOTONIC);
    return is_in_backward < 0 || has_future < 0 ? -1 : 0;
}

/* The arguments are the group, then the method's own, of which the options are the last. */
static PyObject *group_method_call(FastPath *self, PyObject *args, PyObject *kwargs)
{
    Py_ssize_t last = PyTuple_Size(args) - 1;
    if (last < 0 || (PyObject *)Py_TYPE(PyTuple_GetItem(args, 0)) != self->owner)
        return PyObject_Call(self->original, args, kwargs);
    if (kwargs || last <= self->tensors_index + 1)
        return call_hook_instead(self, args, kwargs);
    int is_async = take_truth(PyObject_GetAttr(PyTuple_GetItem(args, last), strings.asyncOp));
    PyObject *tensors = PyTuple_GetItem(args, self->tensors_index + 1);
    Payload payload = is_async >= 0 ? measure(tensors) : (Payload){-1, NULL};
    PyObject *group = payload.size_bytes >= 0 ? find_plain_group(PyTuple_GetItem(args, 0)) : NULL;
    if (!group)
        return call_hook_instead(self, args, kwargs);

    Awaited entry = {NULL};
    PyObject *work = launch(self, args, group, payload, is_async, &entry);
    Py_DECREF(group);
    if (!work || work == Py_None)
        return work;
    if (is_async && prepare_for_late_wait(&entry, work) < 0) {
        end_awaited(&entry);
        Py_DECREF(work);
        return NULL;
    }
    follow(entry, work);
    return work;
}

/* PyTorch knows a functional collective's result by its storage. Returns NULL if it has none. */
static inline PyObject *storage_of(PyObject *tensor)
{
    return PyObject_CallMethodObjArgs(tensor, strings.untyped_storage, NULL);
}

/* The first argument is this rank's part, and the last is the group or its name. */
static PyObject *functional_call(FastPath *self, PyObject *args, PyObject *kwargs)
{
    Py_ssize_t last = PyTuple_Size(args) - 1;
    int has_kwargs = kwargs && PyDict_Size(kwargs);
    if (has_kwargs || last < 1 || !reaches_backend(PyTuple_GetItem(args, 0)))
        return call_hook_instead(self, args, kwargs);
    Payload payload = measure(PyTuple_GetItem(args, 0));
    PyObject *group =
        payload.size_bytes >= 0 ? find_plain_group(PyTuple_GetItem(args, last)) : NULL;
    if (!group)
        return call_hook_instead(self, args, kwargs);

    Awaited entry = {NULL};
    PyObject *result = launch(self, args, group, payload, /* is_async */ 1, &entry);
    Py_DECREF(group);
    if (!result || result == Py_None)
        return result;
    PyObject *storage = storage_of(result);
    if (!storage) {
        end_awaited(&entry);
        if (is_own_error()) {
            PyErr_Clear();
            return result;
        }
        Py_DECREF(result);
        return NULL;
    }
    follow(entry, storage);
    Py_DECREF(storage);
    return result;
}

/* ---- The wait ---- */

static PyObject *wait_method_call(FastPath *self, PyObject *args, PyObject *kwargs)
{
    int index = PyTuple_Size(args) ? find_awaited(PyTuple_GetItem(args, 0)) : -1;
    if (index < 0)
        return call_hook_instead(self, args, kwargs);
    return wait_for(index, self->original, args, kwargs);
}

static PyObject *functional_wait_call(FastPath *self, PyObject *args, PyObject *kwargs)
{
    PyObject *tensor = awaited_count && PyTuple_Size(args) ? PyTuple_GetItem(args, 0) : NULL;
    PyObject *storage = is_plain_tensor(tensor) ? storage_of(tensor) : NULL;
    int index = storage ? find_awaited(storage) : -1;
    PyObject *result = index < 0 ? call_hook_instead(self, args, kwargs)
                                 : wait_for(index, self->original, args, kwargs);
    Py_XDECREF(storage);
    return result;
}

/* ---- The types. Their instances replace functions for good, so they are never released. ---- */

static PyObject *fast_path_get(FastPath *self, PyObject *instance, PyObject *type)
{
    if (self->owner && (!instance || (PyObject *)Py_TYPE(instance) != self->owner))
        return PyObject_CallMethod(self->original, "__get__", "OO", instance ? instance : Py_None,
                                   type ? type : Py_None);
    if (instance)
        return PyObject_CallFunctionObjArgs(method_type, self, instance, NULL);
    Py_INCREF((PyObject *)self);
    return (PyObject *)self;
}

static PyObject *fast_path_getattr(FastPath *self, PyObject *name)
{
    PyObject *own = PyObject_GenericGetAttr((PyObject *)self, name);
    if (own || !PyErr_ExceptionMatches(PyExc_AttributeError))
        return own;
    PyErr_Clear();
    return PyObject_GetAttr(self->original, name);
}

static PyObject *fast_path_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    FastPath fields = {.name = strings.collective};
    if (!PyArg_ParseTuple(args, "OO|UOn", &fields.original, &fields.hooked, &fields.name,
                          &fields.owner, &fields.tensors_index))
        return NULL;
    if (fields.tensors_index < 0)
        return PyErr_Format(PyExc_ValueError, "the index of the tensors is negative");
    fields.wait_name = PyUnicode_FromFormat("wait %U", fields.name);
    FastPath *self = fields.wait_name ? (FastPath *)PyType_GenericAlloc(type, 0) : NULL;
    if (!self)
        return NULL;
    fields.ob_base = self->ob_base;
    *self = fields;
    Py_INCREF(args); /* It holds the other fields. */
    return (PyObject *)self;
}

static int add_fast_path_type(PyObject *module, const char *name, void *call)
{
    PyType_Slot slots[] = {
        {Py_tp_new, fast_path_new},
        {Py_tp_descr_get, fast_path_get},
        {Py_tp_getattro, fast_path_getattr},
        {Py_tp_call, call},
        {0, NULL},
    };
    unsigned int flags = Py_TPFLAGS_DEFAULT | METHOD_DESCRIPTOR_FLAG;
    PyType_Spec spec = {name, sizeof(FastPath), 0, flags, slots};
    PyObject *type = PyType_FromSpec(&spec);
    int status = type ? PyObject_SetAttrString(module, strrchr(name, '.') + 1, type) : -1;
    Py_XDECREF(type);
    return status;
}

/* Leaves `plain_groups` NULL on failure. */
static void make_group_statics(void)
{
    PyObject *types = PyImport_ImportModule("types");
    method_type = types ? PyObject_GetAttrString(types, "MethodType") : NULL;
    Py_XDECREF(types);
    if (method_type && (strings.collective = PyUnicode_InternFromString("collective")) &&
        (strings.wait = PyUnicode_InternFromString("wait")) &&
        (strings.asyncOp = PyUnicode_InternFromString("asyncOp")) &&
        (strings.nbytes = PyUnicode_InternFromString("nbytes")) &&
        (strings.dtype = PyUnicode_InternFromString("dtype")) && (dtype_arguments = PyDict_New()) &&
        (strings.is_cpu = PyUnicode_InternFromString("is_cpu")) &&
        (strings.untyped_storage = PyUnicode_InternFromString("untyped_storage")))
        plain_groups = PyDict_New();
}

static int add_group_types(PyObject *module)
{
    if (!plain_groups)
        make_group_statics();
    if (!plain_groups || PyObject_SetAttrString(module, "plain_groups", plain_groups) < 0 ||
        add_fast_path_type(module, "ticktrace._native.GroupMethod", group_method_call) < 0 ||
        add_fast_path_type(module, "ticktrace._native.WaitMethod", wait_method_call) < 0 ||
        add_fast_path_type(module, "ticktrace._native.FunctionalLaunch", functional_call) < 0)
        return -1;
    return add_fast_path_type(module, "ticktrace._native.FunctionalWait", functional_wait_call);
}

#endif
