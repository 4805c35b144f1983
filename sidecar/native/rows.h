/* One row of statistics per timestep. Nothing here touches Python, so it runs without the GIL. */
#include <math.h>
#include <stddef.h>

#include "sums.h"

/* `COLUMNS` of sidecar/protocol/record.py. */
enum {
    SAMPLES, COUNT, L2, MEAN, STD, ABS_MAX, ZEROS, NONFINITE, CLIPPED, WORST_SAMPLE,
    FORWARD_NONFINITE, FORWARD_SAMPLE, ENTERING, COLUMNS
};

#define PIECE 2048 /* values given to an inner loop at a time */
#define FLAT 1e-6  /* a variance this small beside the mean's square is lost in their difference */

/* `[steps, samples, features]`, with strides in bytes. */
typedef struct {
    const char *data; /* NULL if the array was not given */
    char type;        /* 'f', 'd' or '?', as in the struct module */
    ptrdiff_t shape[3], strides[3];
} Array;

typedef struct {
    Array values, mask, changed, state;
    ptrdiff_t batch;
    double scale;
    int is_share; /* its values are summed over the samples, so the mask only counts them */
    AddFloats *add_floats;
} Block;

static inline const char *address(const Array *array, ptrdiff_t t, ptrdiff_t sample, ptrdiff_t k) {
    return array->data + t * array->strides[0] + sample * array->strides[1] + k * array->strides[2];
}

static inline double element(const Array *array, ptrdiff_t t, ptrdiff_t sample, ptrdiff_t k) {
    const char *at = address(array, t, sample, k);
    return array->type == 'f' ? *(const float *)at : *(const double *)at;
}

static inline int is_present(const Block *block, ptrdiff_t t, ptrdiff_t sample) {
    return block->is_share || !block->mask.data || *address(&block->mask, t, sample, 0);
}

/* How many features to take from `first` on. */
static inline int piece_size(const Array *array, ptrdiff_t first) {
    ptrdiff_t left = array->shape[2] - first;
    return left < PIECE ? (int)left : PIECE;
}

/* `n` float32 features from `at` on, side by side: where they are, or else copied to `spare`. */
static inline const float *adjacent(const Array *array, const char *at, int n, float *spare) {
    if (array->strides[2] == sizeof(float)) return (const float *)at;
    for (int k = 0; k < n; k++) spare[k] = *(const float *)(at + k * array->strides[2]);
    return spare;
}

/* Measures float32 values in one pass. Returns 0 if any is not finite, or if all are alike. */
static int measure_quickly(const Block *block, ptrdiff_t t, double *row) {
    const Array *values = &block->values;
    float spare[PIECE];
    Sums sums = {0};
    double squares = 0, worst_squares = -1, count = 0;
    for (ptrdiff_t sample = 0; sample < values->shape[1]; sample++) {
        if (!is_present(block, t, sample)) continue;
        sums.squares = 0;
        for (ptrdiff_t first = 0; first < values->shape[2]; first += PIECE) {
            int n = piece_size(values, first);
            const char *at = address(values, t, sample, first);
            block->add_floats(&sums, adjacent(values, at, n, spare), n);
        }
        if (sums.peak_bits >= INFINITY_BITS) return 0;
        if (sums.squares > worst_squares) {
            worst_squares = sums.squares;
            row[WORST_SAMPLE] = sample;
        }
        squares += sums.squares;
        count += values->shape[2];
    }
    double mean = sums.sum / count, variance = squares / count - mean * mean;
    if (count == 0 || variance < FLAT * mean * mean) return 0;
    float peak;
    memcpy(&peak, &sums.peak_bits, sizeof peak);
    row[L2] = sqrt(squares);
    row[MEAN] = mean;
    row[STD] = sqrt(variance);
    row[ABS_MAX] = peak;
    row[ZEROS] = sums.zeros;
    row[NONFINITE] = 0;
    return 1;
}

/* The largest size among the finite values. */
static double finite_peak(const Block *block, ptrdiff_t t) {
    const Array *values = &block->values;
    double peak = 0;
    for (ptrdiff_t sample = 0; sample < values->shape[1]; sample++) {
        if (!is_present(block, t, sample)) continue;
        for (ptrdiff_t k = 0; k < values->shape[2]; k++) {
            double size = fabs(element(values, t, sample, k));
            if (size > peak && isfinite(size)) peak = size;
        }
    }
    return peak;
}

/* The sum of the squared distances of the finite values from `mean`, all in units of `unit`. */
static double spread_around(const Block *block, ptrdiff_t t, double mean, double unit) {
    const Array *values = &block->values;
    double spread = 0;
    for (ptrdiff_t sample = 0; sample < values->shape[1]; sample++) {
        if (!is_present(block, t, sample)) continue;
        for (ptrdiff_t k = 0; k < values->shape[2]; k++) {
            double distance = element(values, t, sample, k) / unit - mean;
            if (isfinite(distance)) spread += distance * distance;
        }
    }
    return spread;
}

/* Measures any values, in three passes. They are divided by their peak, so that squares fit. */
static void measure_carefully(const Block *block, ptrdiff_t t, double *row) {
    const Array *values = &block->values;
    double peak = finite_peak(block, t), unit = peak > 0 ? peak : 1;
    double sum = 0, squares = 0, worst_squares = -1;
    int64_t count = 0, zeros = 0, nonfinite = 0;
    for (ptrdiff_t sample = 0; sample < values->shape[1]; sample++) {
        if (!is_present(block, t, sample)) continue;
        double own_squares = 0;
        int64_t own_nonfinite = 0;
        for (ptrdiff_t k = 0; k < values->shape[2]; k++) {
            double value = element(values, t, sample, k);
            if (!isfinite(value)) {
                own_nonfinite++;
                continue;
            }
            zeros += value == 0;
            value /= unit;
            sum += value;
            own_squares += value * value;
        }
        squares += own_squares;
        nonfinite += own_nonfinite;
        count += values->shape[2] - own_nonfinite;
        if (own_nonfinite) own_squares = INFINITY;
        if (own_squares > worst_squares) {
            worst_squares = own_squares;
            row[WORST_SAMPLE] = sample;
        }
    }
    row[L2] = sqrt(squares) * unit;
    row[ZEROS] = zeros;
    row[NONFINITE] = nonfinite;
    if (count) {
        row[MEAN] = sum / count * unit;
        row[STD] = sqrt(spread_around(block, t, sum / count, unit) / count) * unit;
        row[ABS_MAX] = peak;
    }
}

static int64_t count_true(const Array *flags, ptrdiff_t t) {
    int64_t count = 0;
    for (ptrdiff_t sample = 0; sample < flags->shape[1]; sample++) {
        for (ptrdiff_t k = 0; k < flags->shape[2]; k++) count += *address(flags, t, sample, k) != 0;
    }
    return count;
}

static int64_t count_nonfinite(const Array *state, ptrdiff_t t, ptrdiff_t sample) {
    int64_t count = 0;
    if (state->type == 'd') {
        for (ptrdiff_t k = 0; k < state->shape[2]; k++) {
            count += !isfinite(element(state, t, sample, k));
        }
        return count;
    }
    float spare[PIECE];
    for (ptrdiff_t first = 0; first < state->shape[2]; first += PIECE) {
        int n = piece_size(state, first);
        const char *at = address(state, t, sample, first);
        count += count_nonfinite_floats(adjacent(state, at, n, spare), n);
    }
    return count;
}

/* Counts the forward values that are not finite, and finds the first sample with one. */
static void check_forward(const Array *state, ptrdiff_t t, double *row) {
    int64_t total = 0;
    for (ptrdiff_t sample = 0; sample < state->shape[1]; sample++) {
        int64_t count = count_nonfinite(state, t, sample);
        if (count && !total) row[FORWARD_SAMPLE] = sample;
        total += count;
    }
    row[FORWARD_NONFINITE] = total;
}

/* Writes timestep `t`. A column that does not apply is NaN, and so is ENTERING. */
static void write_row(const Block *block, ptrdiff_t t, double *row) {
    const Array *values = &block->values;
    for (int column = 0; column < COLUMNS; column++) row[column] = NAN;
    row[SAMPLES] = block->mask.data ? count_true(&block->mask, t) : block->batch;
    row[COUNT] = block->is_share ? values->shape[2] : row[SAMPLES] * values->shape[2];
    row[WORST_SAMPLE] = 0;
    if (values->type != 'f' || !measure_quickly(block, t, row)) measure_carefully(block, t, row);
    if (block->is_share || !values->shape[1] || !values->shape[2]) row[WORST_SAMPLE] = NAN;
    for (int column = L2; column <= ABS_MAX; column++) row[column] /= block->scale;
    row[CLIPPED] = block->changed.data ? count_true(&block->changed, t) : 0;
    if (block->state.data) check_forward(&block->state, t, row);
}
