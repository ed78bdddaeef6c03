/* A job that prints the time of its first act and of its last. */
#include <stdio.h>
#include <time.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(void) {
    printf("%.6f ", now());
    printf("%.6f\n", now());
    return 0;
}
