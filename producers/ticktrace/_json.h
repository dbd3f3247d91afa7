/* Plain values as JSON, byte for byte as in _text.py. Included by _native.c, after Python.h.
 * Each put function returns 0 for what it cannot write, which is then left to Python. */
#include <math.h>
#include <stdint.h>
#include <string.h>

enum { CACHED_STRINGS = 256 };

typedef struct { size_t size; char bytes[512]; } Json;

static inline int put(Json *json, const char *bytes, size_t size)
{
    if (size > sizeof json->bytes - json->size)
        return 0;
    memcpy(json->bytes + json->size, bytes, size);
    json->size += size;
    return 1;
}

/* The UTF-8 of a string that needs no escapes, or NULL. Borrowed from a cache, since keywords and
 * most values are the same objects at every call. */
static PyObject *plain_utf8(PyObject *string)
{
    static struct { PyObject *string, *utf8; } cache[CACHED_STRINGS];
    size_t line = ((uintptr_t)string >> 4) % CACHED_STRINGS;
    if (cache[line].string == string)
        return cache[line].utf8;
    if (!PyUnicode_CheckExact(string) || PyUnicode_GetLength(string) > (Py_ssize_t)sizeof(Json))
        return NULL;
    PyObject *utf8 = PyUnicode_AsUTF8String(string);
    if (!utf8) {
        PyErr_Clear();
        return NULL;
    }
    const uint8_t *bytes = (const uint8_t *)PyBytes_AsString(utf8);
    for (Py_ssize_t i = 0, size = PyBytes_Size(utf8); i < size; i++)
        if (bytes[i] < ' ' || bytes[i] == '"' || bytes[i] == '\\') {
            Py_DECREF(utf8);
            return NULL;
        }
    Py_INCREF(string);
    Py_XDECREF(cache[line].string);
    Py_XDECREF(cache[line].utf8);
    cache[line].string = string;
    return cache[line].utf8 = utf8;
}

static int put_string(Json *json, PyObject *string)
{
    PyObject *utf8 = plain_utf8(string);
    return utf8 && put(json, "\"", 1) && put(json, PyBytes_AsString(utf8), PyBytes_Size(utf8)) &&
           put(json, "\"", 1);
}

static int put_value(Json *json, PyObject *value)
{
    if (PyLong_CheckExact(value)) {
        int overflow;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
        unsigned long long rest = number < 0 ? -(unsigned long long)number : (unsigned long long)number;
        char digits[21], *first = digits + sizeof digits;
        do
            *--first = '0' + rest % 10;
        while (rest /= 10);
        if (number < 0)
            *--first = '-';
        return !overflow && put(json, first, digits + sizeof digits - first);
    }
    if (PyFloat_CheckExact(value) && isfinite(PyFloat_AsDouble(value))) {
        char *digits = PyOS_double_to_string(PyFloat_AsDouble(value), 'r', 0, Py_DTSF_ADD_DOT_0, NULL);
        int done = digits && put(json, digits, strlen(digits));
        PyMem_Free(digits);
        PyErr_Clear();
        return done;
    }
    if (PyUnicode_CheckExact(value))
        return put_string(json, value);
    const char *word = value == Py_None ? "null" : value == Py_True ? "true" : value == Py_False ? "false" : NULL;
    return word && put(json, word, strlen(word));
}
