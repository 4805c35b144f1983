/* Adds up an LSTM's state gradients from the parts that its kernel left, in one pass.
 *
 * Like the statistics, it uses only the stable ABI, and takes arrays through the buffer protocol.
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <string.h>

/* In values. Getting the GIL back from a busy thread takes longer than a block of this size. */
#define WORTH_RELEASING_THE_GIL (1 << 14)

/* The arguments, in order. The first two are written. */
enum { DH, DC, H, OUTPUT_GATE, H_FROM_OUTPUT, H_FROM_NEXT, C_FROM_NEXT, ARRAYS };

static void add_row(Py_ssize_t n, float *restrict dh, float *restrict dc, const float *h,
                    const float *o, const float *h_from_output, const float *h_from_next,
                    const float *c_from_next) {
    for (Py_ssize_t k = 0; k < n; k++) {
        float total = h_from_output[k] + h_from_next[k];
        float tanh_c = h[k] / (o[k] + (o[k] == 0)); /* h is 0 where the gate is shut */
        dh[k] = total;
        dc[k] = c_from_next[k] + total * (o[k] * (1 - tanh_c * tanh_c));
    }
}

static void add_rows(const Py_buffer *views) {
    const Py_ssize_t *shape = views[DH].shape;
    for (Py_ssize_t t = 0; t < shape[0]; t++) {
        for (Py_ssize_t sample = 0; sample < shape[1]; sample++) {
            float *rows[ARRAYS];
            for (int k = 0; k < ARRAYS; k++) {
                const Py_ssize_t *strides = views[k].strides;
                rows[k] = (float *)((char *)views[k].buf + t * strides[0] + sample * strides[1]);
            }
            add_row(shape[2], rows[DH], rows[DC], rows[H], rows[OUTPUT_GATE], rows[H_FROM_OUTPUT],
                    rows[H_FROM_NEXT], rows[C_FROM_NEXT]);
        }
    }
}

/* Whether a buffer is float32, has the three axes of `like`, and has its features side by side. */
static int fits(const Py_buffer *view, const Py_buffer *like) {
    return !strcmp(view->format, "f") && view->ndim == 3 &&
           !memcmp(view->shape, like->shape, 3 * sizeof *view->shape) &&
           (view->shape[2] < 2 || view->strides[2] == sizeof(float));
}

static PyObject *add_up(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != ARRAYS) return PyErr_Format(PyExc_TypeError, "add_up takes %d arrays", ARRAYS);
    Py_buffer views[ARRAYS];
    int held = 0, succeeded = 1;
    while (succeeded && held < ARRAYS) {
        int flags = held <= DC ? PyBUF_RECORDS : PyBUF_RECORDS_RO;
        succeeded = PyObject_GetBuffer(args[held], &views[held], flags) == 0;
        if (succeeded && !fits(&views[held++], &views[DH])) {
            PyErr_SetString(PyExc_ValueError, "the arrays must be float32 rows of one shape");
            succeeded = 0;
        }
    }
    if (succeeded) {
        PyThreadState *thread = NULL;
        if (views[DH].len / views[DH].itemsize >= WORTH_RELEASING_THE_GIL) {
            thread = PyEval_SaveThread();
        }
        add_rows(views);
        if (thread) PyEval_RestoreThread(thread);
    }
    while (held) PyBuffer_Release(&views[--held]);
    return succeeded ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef methods[] = {
    {"add_up", (PyCFunction)(void (*)(void))add_up, METH_FASTCALL,
     "add_up(dh, dc, h, output_gate, h_from_output, h_from_next, c_from_next, /)\n"
     "--\n\n"
     "Writes the total gradients into `dh` and `dc`. All are [steps, samples, features]."},
    {NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_lstm", "An LSTM's state gradients, in one pass.", -1, methods,
};

PyMODINIT_FUNC PyInit__lstm(void) { return PyModule_Create(&definition); }
