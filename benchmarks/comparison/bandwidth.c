/* Print the rate in GB/s at which THREADS threads read memory, with the best access pattern. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define BYTES ((size_t)512 << 20) /* far more than a cache holds */

typedef uint64_t line __attribute__((vector_size(64)));
struct share { const line *start; size_t lines, streams; volatile uint64_t sum; };

static void *read_share(void *argument) {
    struct share *share = argument;
    size_t streams = share->streams, length = share->lines / streams;
    line sum = {0};
    for (size_t at = 0; at < length; at++)
        for (size_t stream = 0; stream < streams; stream++)
            sum += share->start[stream * length + at];
    for (int lane = 0; lane < 8; lane++) share->sum += sum[lane];
    return NULL;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(int count, char **arguments) {
    int threads = count == 2 ? atoi(arguments[1]) : 0;
    line *memory = aligned_alloc(1 << 21, BYTES);
    if (threads < 1 || !memory) return 2;
    madvise(memory, BYTES, MADV_HUGEPAGE);
    memset(memory, 1, BYTES);
    double best = 0;
    for (size_t streams = 1; streams <= 8; streams *= 2) {
        pthread_t running[threads];
        struct share shares[threads];
        size_t lines = BYTES / sizeof(line) / threads;
        double start = now();
        for (int n = 0; n < threads; n++) {
            shares[n] = (struct share){memory + n * lines, lines, streams, 0};
            pthread_create(&running[n], NULL, read_share, &shares[n]);
        }
        for (int n = 0; n < threads; n++) pthread_join(running[n], NULL);
        double rate = BYTES / (now() - start) / 1e9;
        if (rate > best) best = rate;
    }
    printf("%f\n", best);
}
