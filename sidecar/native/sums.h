/* The inner loops: sums over adjacent float32 values, for any processor and for AVX2.
 *
 * They add in double, which holds the square of every float32, denormal or huge. Sizes are
 * compared as integers: without its sign, a float's bits sort as it does, with infinity and NaN
 * on top. So the peak also tells whether every value was finite.
 */
#include <stdint.h>
#include <string.h>

#define SIZE_BITS 0x7fffffff
#define INFINITY_BITS 0x7f800000

typedef struct {
    double sum, squares;
    int64_t zeros;
    int32_t peak_bits;
} Sums;

/* Adds `n` values to `sums`. */
typedef void AddFloats(Sums *sums, const float *values, int n);

static inline int32_t size_bits(const float *value) {
    int32_t bits;
    memcpy(&bits, value, sizeof bits);
    return bits & SIZE_BITS;
}

static int count_nonfinite_floats(const float *values, int n) {
    int count = 0;
    for (int k = 0; k < n; k++) count += size_bits(values + k) >= INFINITY_BITS;
    return count;
}

static void add_floats_baseline(Sums *sums, const float *values, int n) {
    int32_t peak = sums->peak_bits, zeros = 0;
    for (int k = 0; k < n; k++) {
        int32_t bits = size_bits(values + k);
        peak = bits > peak ? bits : peak;
        zeros += bits == 0;
    }
    sums->peak_bits = peak;
    sums->zeros += zeros;

    /* A compiler may not reorder one sum of doubles, but it can vectorize several. */
    enum { LANES = 8 };
    double sum[LANES] = {0}, squares[LANES] = {0};
    int k = 0;
    for (; k + LANES <= n; k += LANES) {
        for (int lane = 0; lane < LANES; lane++) {
            double value = values[k + lane];
            sum[lane] += value;
            squares[lane] += value * value;
        }
    }
    for (; k < n; k++) {
        double value = values[k];
        sums->sum += value;
        sums->squares += value * value;
    }
    for (int lane = 0; lane < LANES; lane++) {
        sums->sum += sum[lane];
        sums->squares += squares[lane];
    }
}

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define MAY_HAVE_AVX2
#define AVX2 __attribute__((target("avx2,fma")))

static int has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

AVX2 static inline double total_of(const __m256d parts[4]) {
    __m256d total = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    return (total[0] + total[2]) + (total[1] + total[3]);
}

AVX2 static void add_floats_avx2(Sums *sums, const float *values, int n) {
    const __m256i zero = _mm256_setzero_si256(), size = _mm256_set1_epi32(SIZE_BITS);
    __m256i peaks = zero, zeros = zero;
    __m256d sum[4] = {{0}}, squares[4] = {{0}};
    int k = 0;
    for (; k + 16 <= n; k += 16) {
        for (int part = 0; part < 2; part++) {
            __m256i bits = _mm256_loadu_si256((const __m256i *)(values + k + 8 * part)) & size;
            peaks = _mm256_max_epi32(peaks, bits);
            zeros = _mm256_sub_epi32(zeros, _mm256_cmpeq_epi32(bits, zero)); /* true is -1 */
        }
        for (int part = 0; part < 4; part++) {
            __m256d wide = _mm256_cvtps_pd(_mm_loadu_ps(values + k + 4 * part));
            sum[part] += wide;
            squares[part] = _mm256_fmadd_pd(wide, wide, squares[part]);
        }
    }
    sums->sum += total_of(sum);
    sums->squares += total_of(squares);
    int32_t peak_lanes[8], zero_lanes[8], peak = sums->peak_bits, zero_count = 0;
    _mm256_storeu_si256((__m256i *)peak_lanes, peaks);
    _mm256_storeu_si256((__m256i *)zero_lanes, zeros);
    for (int lane = 0; lane < 8; lane++) {
        peak = peak_lanes[lane] > peak ? peak_lanes[lane] : peak;
        zero_count += zero_lanes[lane];
    }
    sums->peak_bits = peak;
    sums->zeros += zero_count;
    if (k < n) {
        _mm256_zeroupper(); /* older processors stall on SSE code after AVX code */
        add_floats_baseline(sums, values + k, n - k);
    }
}
#endif
