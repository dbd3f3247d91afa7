/* Plain values as JSON, byte for byte as _shared/text.py writes them. Included by _native.c, after
 * Python.h.
 *
 * Each json_put function returns 0, with no exception set, for what it cannot write. That is then
 * left to Python. Only exact types are taken, so no Python code runs in here. */
#ifndef TICKTRACE_JSON_H
#define TICKTRACE_JSON_H

#include <math.h>
#include <stdint.h>
#include <string.h>

enum { CACHED_STRINGS = 256, MAX_INTEGER_CHARACTERS = 21 };

typedef struct {
    size_t size;
    char bytes[512];
} JsonBuffer;

/* Picks a cache's line by an object's address, whose lowest four bits are always 0. */
static inline size_t cache_line(PyObject *object, size_t line_count)
{
    return ((uintptr_t)object >> 4) % line_count;
}

static inline int json_put(JsonBuffer *json, const char *bytes, size_t size)
{
    if (size > sizeof json->bytes - json->size)
        return 0;
    memcpy(json->bytes + json->size, bytes, size);
    json->size += size;
    return 1;
}

/* Returns the UTF-8 of a string that needs no escapes, or NULL. It is borrowed from a cache, since
 * keywords and most values are the same objects at every call, and is valid until the next call.
 * The cache holds each string, so that no other object can take its address. */
static PyObject *plain_utf8(PyObject *string)
{
    static struct {
        PyObject *string;
        PyObject *utf8;
    } cache[CACHED_STRINGS];

    size_t line = cache_line(string, CACHED_STRINGS);
    if (cache[line].string == string)
        return cache[line].utf8;
    if (!PyUnicode_CheckExact(string) ||
        PyUnicode_GetLength(string) > (Py_ssize_t)sizeof(JsonBuffer))
        return NULL;
    PyObject *utf8 = PyUnicode_AsUTF8String(string);
    if (!utf8) { /* It has a lone surrogate. */
        PyErr_Clear();
        return NULL;
    }
    const uint8_t *bytes = (const uint8_t *)PyBytes_AsString(utf8);
    Py_ssize_t size = PyBytes_Size(utf8);
    for (Py_ssize_t i = 0; i < size; i++) {
        if (bytes[i] < ' ' || bytes[i] == '"' || bytes[i] == '\\') {
            Py_DECREF(utf8);
            return NULL;
        }
    }
    Py_INCREF(string);
    Py_XDECREF(cache[line].string);
    Py_XDECREF(cache[line].utf8);
    cache[line].string = string;
    cache[line].utf8 = utf8;
    return utf8;
}

static int json_put_string(JsonBuffer *json, PyObject *string)
{
    PyObject *utf8 = plain_utf8(string);
    return utf8 && json_put(json, "\"", 1) &&
           json_put(json, PyBytes_AsString(utf8), PyBytes_Size(utf8)) && json_put(json, "\"", 1);
}

static inline int json_put_integer(JsonBuffer *json, PyObject *value)
{
    int overflow;
    long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow)
        return 0;
    /* It is negated as unsigned, since the lowest number has no signed opposite. */
    unsigned long long rest = (unsigned long long)number;
    if (number < 0)
        rest = -rest;
    char digits[MAX_INTEGER_CHARACTERS];
    char *end = digits + sizeof digits;
    char *start = end;
    do {
        *--start = '0' + rest % 10;
        rest /= 10;
    } while (rest);
    if (number < 0)
        *--start = '-';
    return json_put(json, start, end - start);
}

static inline int json_put_float(JsonBuffer *json, PyObject *value)
{
    double number = PyFloat_AsDouble(value);
    if (!isfinite(number))
        return 0;
    char *digits = PyOS_double_to_string(number, 'r', 0, Py_DTSF_ADD_DOT_0, NULL);
    int is_written = digits && json_put(json, digits, strlen(digits));
    PyMem_Free(digits);
    PyErr_Clear();
    return is_written;
}

static int json_put_value(JsonBuffer *json, PyObject *value)
{
    if (PyLong_CheckExact(value))
        return json_put_integer(json, value);
    if (PyFloat_CheckExact(value))
        return json_put_float(json, value);
    if (PyUnicode_CheckExact(value))
        return json_put_string(json, value);
    if (value == Py_None)
        return json_put(json, "null", 4);
    if (value == Py_True)
        return json_put(json, "true", 4);
    if (value == Py_False)
        return json_put(json, "false", 5);
    return 0;
}

/* Adds a member to an object, which the first one opens. The caller closes it. */
static inline int json_put_member(JsonBuffer *json, PyObject *key, PyObject *value)
{
    return json_put(json, json->size ? "," : "{", 1) && json_put_string(json, key) &&
           json_put(json, ":", 1) && json_put_value(json, value);
}

#endif
