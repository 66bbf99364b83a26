/* Print the rate in GB/s at which THREADS threads read memory, with the best access pattern. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define BYTES ((size_t)512 << 20) /* far more than a cache holds */
#define LINE 64

/* As wide as a register: a compiler keeps a wider one in memory. */
typedef uint64_t vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
struct share { const char *start; size_t bytes, streams, ahead; volatile uint64_t sum; };

static void *read_share(void *argument) {
    struct share *share = argument;
    size_t streams = share->streams, ahead = share->ahead, length = share->bytes / streams / LINE * LINE;
    vector sum = {0};
    for (size_t at = 0; at < length; at += LINE)
        for (size_t stream = 0; stream < streams; stream++) {
            const char *line = share->start + stream * length + at;
            if (ahead) __builtin_prefetch(line + ahead, 0, 2);
            for (size_t n = 0; n < LINE / sizeof sum; n++) sum += ((const vector *)line)[n];
        }
    for (size_t lane = 0; lane < sizeof sum / 8; lane++) share->sum += sum[lane];
    return NULL;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(int count, char **arguments) {
    int threads = count == 2 ? atoi(arguments[1]) : 0;
    char *memory = aligned_alloc(1 << 21, BYTES);
    if (threads < 1 || !memory) return 2;
    madvise(memory, BYTES, MADV_HUGEPAGE);
    memset(memory, 1, BYTES);
    double best = 0;
    for (size_t pattern = 0; pattern < 8; pattern++) {
        size_t streams = 1 << pattern / 2, ahead = pattern % 2 * 4096 / streams;
        pthread_t running[threads];
        struct share shares[threads];
        size_t bytes = BYTES / LINE / threads * LINE;
        double start = now();
        for (int n = 0; n < threads; n++) {
            shares[n] = (struct share){memory + n * bytes, bytes, streams, ahead, 0};
            pthread_create(&running[n], NULL, read_share, &shares[n]);
        }
        for (int n = 0; n < threads; n++) pthread_join(running[n], NULL);
        double rate = BYTES / (now() - start) / 1e9;
        if (rate > best) best = rate;
    }
    printf("%f\n", best);
}
