/* A stand-in for libcuda.so.1, with the calls that tests/hardware/load.py makes. It computes nothing.
 * It reports to tests/support/cuda.py, on the socket CUDA_STANDIN_SOCKET, which keeps the NVML stand-in in step.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

typedef unsigned long long u64;
enum { OK = 0, BAD_VALUE = 1, NO_MEMORY = 2, NOT_STARTED = 3, NO_DEVICE = 100, BAD_DEVICE = 101,
       NO_CONTEXT = 201, BAD_HANDLE = 400 };

static FILE *replies;
static unsigned char uuids[16][16];
static int server, count, context, module, function, current;
static u64 queued_ns;

static int reply(void) {
    int number;
    return fscanf(replies, "%d", &number) == 1 ? number : NOT_STARTED;
}

int cuInit(unsigned flags) {
    struct sockaddr_un address = { .sun_family = AF_UNIX };
    const char *path = getenv("CUDA_STANDIN_SOCKET"), *mask = getenv("CUDA_VISIBLE_DEVICES");
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path ? path : "");
    server = socket(AF_UNIX, SOCK_STREAM, 0);
    if (flags || connect(server, (struct sockaddr *)&address, sizeof address)) return BAD_VALUE;
    replies = fdopen(server, "r");
    dprintf(server, "init %s\n", mask ? mask : "all");
    count = reply();
    for (int n = 0; n < 16 * count; n++) uuids[n / 16][n % 16] = reply();
    return count ? OK : NO_DEVICE;
}

int cuDeviceGetCount(int *out) { *out = count; return count ? OK : NOT_STARTED; }
int cuDeviceGet(int *out, int ordinal) { *out = ordinal; return ordinal < count ? OK : BAD_DEVICE; }
int cuDeviceGetUuid(void *out, int device) { memcpy(out, uuids[device], 16); return OK; }

int cuDevicePrimaryCtxRetain(void **out, int device) {
    *out = &context;
    dprintf(server, "open %d\n", device);
    return reply();
}

int cuCtxSetCurrent(void *chosen) { return (current = chosen == &context) ? OK : NO_CONTEXT; }

int cuMemAlloc_v2(u64 *out, size_t bytes) {
    if (!current) return NO_CONTEXT;
    *out = 1;
    dprintf(server, "allocate %zu\n", bytes);
    return reply();
}

int cuModuleLoadData(void **out, const void *image) {
    *out = &module;
    return !current ? NO_CONTEXT : strstr(image, ".entry") ? OK : BAD_VALUE;
}

int cuModuleGetFunction(void **out, void *from, const char *name) {
    *out = &function;
    return from == &module && *name ? OK : BAD_HANDLE;
}

/* A kernel's first parameter is taken for the nanoseconds that it runs. */
int cuLaunchKernel(void *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, void *stream, void **parameters, void **extra) {
    if (kernel != &function || stream) return BAD_HANDLE;
    if (!(gx && gy && gz && bx && by && bz) || shared || extra) return BAD_VALUE;
    queued_ns += *(u64 *)parameters[0] + 100000;
    return OK;
}

int cuCtxSynchronize(void) {
    dprintf(server, "run %llu\n", queued_ns);
    usleep(queued_ns / 1000);
    queued_ns = 0;
    return reply();
}
