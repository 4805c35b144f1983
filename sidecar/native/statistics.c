/* The Python side of the statistics: takes arrays through the buffer protocol, and checks them.
 *
 * It uses only the stable ABI, and links to neither torch nor numpy, so one build serves them all.
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "rows.h"

/* In values. Getting the GIL back from a busy thread takes longer than a block of this size. */
#define WORTH_RELEASING_THE_GIL (1 << 14)

/* The buffers of one call, which are released together. */
typedef struct {
    Py_buffer views[5];
    int count;
} Buffers;

static AddFloats *best_add_floats = add_floats_baseline;

/* Sets a ValueError, and returns 0 like every check here that fails. */
static int refuse(const char *name, const char *requirement) {
    PyErr_Format(PyExc_ValueError, "%s must %s", name, requirement);
    return 0;
}

static Py_buffer *hold(Buffers *buffers, PyObject *object, int flags) {
    Py_buffer *view = &buffers->views[buffers->count];
    if (PyObject_GetBuffer(object, view, flags) < 0) return NULL;
    buffers->count++;
    return view;
}

/* Describes `object` in `array`, unless it is None. It must have one of `types`, and `steps`. */
static int take(Buffers *buffers, PyObject *object, const char *name, const char *types, int axes,
                ptrdiff_t steps, Array *array) {
    if (object == Py_None) return 1;
    Py_buffer *view = hold(buffers, object, PyBUF_RECORDS_RO);
    if (!view) return 0;
    if (strlen(view->format) != 1 || !strchr(types, view->format[0])) {
        return refuse(name, types[0] == '?' ? "be boolean" : "be aligned float32 or float64");
    }
    if (view->ndim != axes) return refuse(name, axes == 2 ? "have 2 axes" : "have 3 axes");
    if (view->shape[0] != steps) return refuse(name, "have one timestep for each row");
    *array = (Array){view->buf ? view->buf : "", view->format[0], {1, 1, 1}, {0, 0, 0}};
    for (int axis = 0; axis < axes; axis++) {
        array->shape[axis] = view->shape[axis];
        array->strides[axis] = view->strides[axis];
    }
    return 1;
}

/* Checks the arguments and writes the rows. The caller releases `buffers`. */
static int write_rows(Buffers *buffers, PyObject *args) {
    PyObject *out, *values, *mask, *changed, *state;
    Block block = {0};
    int baseline = 0;
    if (!PyArg_ParseTuple(args, "OOOOOndp|p", &out, &values, &mask, &changed, &state, &block.batch,
                          &block.scale, &block.is_share, &baseline)) {
        return 0;
    }
    block.add_floats = baseline ? add_floats_baseline : best_add_floats;
    Py_buffer *rows = hold(buffers, out, PyBUF_WRITABLE | PyBUF_FORMAT | PyBUF_C_CONTIGUOUS);
    if (!rows) return 0;
    if (strcmp(rows->format, "d") || rows->ndim != 2 || rows->shape[1] != COLUMNS) {
        return refuse("rows", "be float64, with one column for each statistic");
    }
    ptrdiff_t steps = rows->shape[0];
    if (values == Py_None) return refuse("values", "be an array");
    if (!take(buffers, values, "values", "fd", 3, steps, &block.values) ||
        !take(buffers, mask, "mask", "?", 2, steps, &block.mask) ||
        !take(buffers, changed, "changed", "?", 3, steps, &block.changed) ||
        !take(buffers, state, "state", "fd", 3, steps, &block.state)) {
        return 0;
    }
    const ptrdiff_t *shape = block.values.shape;
    if (block.mask.data && !block.is_share && block.mask.shape[1] != shape[1]) {
        return refuse("mask", "have the samples of the values");
    }

    PyThreadState *thread = NULL;
    if (steps * shape[1] * shape[2] >= WORTH_RELEASING_THE_GIL) thread = PyEval_SaveThread();
    double *row = rows->buf;
    for (ptrdiff_t t = 0; t < steps; t++) write_row(&block, t, row + t * COLUMNS);
    if (thread) PyEval_RestoreThread(thread);
    return 1;
}

static PyObject *summarize(PyObject *module, PyObject *args) {
    Buffers buffers = {.count = 0};
    int succeeded = write_rows(&buffers, args);
    for (int k = 0; k < buffers.count; k++) PyBuffer_Release(&buffers.views[k]);
    return succeeded ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef methods[] = {
    {"summarize", summarize, METH_VARARGS,
     "summarize(rows, values, mask, changed, state, batch, scale, is_share, baseline=False, /)\n"
     "--\n\n"
     "Writes the statistics of each timestep of `values` into `rows`.\n\n"
     "`values`, `changed` and `state` are [steps, samples, features], and `mask` is\n"
     "[steps, samples]. All but the first may be None. `baseline` leaves AVX2 unused."},
    {NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_statistics", "The statistics of gradients, in one pass.", -1, methods,
};

PyMODINIT_FUNC PyInit__statistics(void) {
    const char *instructions = "baseline";
#ifdef MAY_HAVE_AVX2
    if (has_avx2()) {
        best_add_floats = add_floats_avx2;
        instructions = "AVX2";
    }
#endif
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddStringConstant(module, "INSTRUCTIONS", instructions) < 0) {
        Py_CLEAR(module);
    }
    return module;
}
