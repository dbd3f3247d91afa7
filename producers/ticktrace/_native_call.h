/* The call of a framework's function between a hook's two halves, as _native.pyi describes it.
 * Included by _native.c, after Python.h.
 *
 * A step's own work leaves the processor's caches cold, so each line of Python in a hook costs about
 * a microsecond. That is why this is here, and why _fallback_hooks.py has the same in Python. */
#ifndef TICKTRACE_CALL_H
#define TICKTRACE_CALL_H

enum { MAX_UNDOS = 128 };

/* What to undo for the hooked calls that this thread is in, outermost first. */
static __thread struct {
    int depth; /* of hooked calls */
    int count;
    PyObject *calls[MAX_UNDOS];
} undos;

static PyObject *raised; /* in the place of the result of a call that has raised */

static inline void add_undo(PyObject *undo)
{
    if (undos.depth && undos.count < MAX_UNDOS) {
        Py_INCREF(undo);
        undos.calls[undos.count++] = undo;
    }
}

static PyObject *module_undo_if_interrupted(PyObject *module, PyObject *undo)
{
    add_undo(undo);
    Py_RETURN_NONE;
}

static inline void forget_undos(int outer_count)
{
    while (undos.count > outer_count) {
        PyObject *undo = undos.calls[--undos.count];
        Py_DECREF(undo);
    }
}

/* Takes the exception that a hook's own code has raised, and passes it on to the hook's `recover`
 * with this call's undos. Returns -1 if that has raised it again, as it does with the job's own. */
static int recover(PyObject *hook, int outer_count)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback)
        PyException_SetTraceback(error, traceback);
    PyObject *calls = PyList_New(0);
    for (int i = outer_count; calls && i < undos.count; i++) {
        if (PyList_Append(calls, undos.calls[i]) < 0)
            Py_CLEAR(calls);
    }
    forget_undos(outer_count);
    PyObject *result = calls ? PyObject_CallMethod(hook, "recover", "OO", error, calls) : NULL;
    Py_XDECREF(calls);
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
    if (!result)
        return -1;
    Py_DECREF(result);
    return 0;
}

/* Calls `after` with a result, which is NULL with an exception. Returns that, unless it raises. */
static inline PyObject *finish_call(PyObject *hook, PyObject *after, PyObject *result,
                                    int outer_count)
{
    PyObject *type = NULL, *error = NULL, *traceback = NULL;
    if (!result)
        PyErr_Fetch(&type, &error, &traceback);
    PyObject *ignored = PyObject_CallFunctionObjArgs(after, result ? result : raised, NULL);
    if (!ignored && recover(hook, outer_count) < 0) {
        Py_XDECREF(result);
        Py_XDECREF(type);
        Py_XDECREF(error);
        Py_XDECREF(traceback);
        return NULL;
    }
    Py_XDECREF(ignored);
    if (!result)
        PyErr_Restore(type, error, traceback);
    return result;
}

static PyObject *module_call_hooked(PyObject *module, PyObject *const *arguments, Py_ssize_t count)
{
    if (count != 5 || !PyTuple_Check(arguments[3]) || !PyDict_Check(arguments[4]))
        return PyErr_Format(PyExc_TypeError, "expected a hook, two functions, a tuple and a dict");
    PyObject *hook = arguments[0];
    PyObject *before = arguments[1];
    PyObject *original = arguments[2];
    PyObject *args = arguments[3];
    PyObject *kwargs = PyDict_Size(arguments[4]) ? arguments[4] : NULL;

    int outer_count = undos.count; /* These belong to the calls around this one. */
    undos.depth++;
    PyObject *result = NULL;
    PyObject *after = PyObject_Call(before, args, kwargs);
    if (after || recover(hook, outer_count) == 0) {
        result = PyObject_Call(original, args, kwargs);
        if (after && after != Py_None)
            result = finish_call(hook, after, result, outer_count);
    }
    Py_XDECREF(after);
    forget_undos(outer_count);
    undos.depth--;
    return result;
}

static int add_raised(PyObject *module)
{
    if (!raised)
        raised = PyObject_CallObject((PyObject *)&PyBaseObject_Type, NULL);
    return raised ? PyObject_SetAttrString(module, "RAISED", raised) : -1;
}

#endif
