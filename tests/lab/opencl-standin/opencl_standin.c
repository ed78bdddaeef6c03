/* An OpenCL driver that lists devices and runs nothing, for what PoCL cannot show: GPUs and PCI addresses. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { GPU = 4, ACCELERATOR = 8, INVALID_VALUE = -30, DEVICES = 4 };

typedef struct {
    void **dispatch;
    const char *name;
    uint64_t type;
    uint32_t vendor_id;
    uint32_t pci[4];
} Object;

static void *dispatch[256];
static Object platform = {dispatch};
static Object devices[DEVICES] = {
    {dispatch, "Radeon seen again", GPU, 0x1002, {0, 9, 0, 0}},
    {dispatch, "Radeon with no address", GPU, 0x1002},
    {dispatch, "FPGA one", ACCELERATOR, 0x10ee, {0, 0xb1, 0, 1}},
    {dispatch, "FPGA two", ACCELERATOR, 0x10ee},
};

static int answer(const void *value, size_t length, size_t room, void *out, size_t *needed) {
    if (needed) *needed = length;
    if (out && room < length) return INVALID_VALUE;
    if (out) memcpy(out, value, length);
    return 0;
}
#define TEXT(text) answer(text, strlen(text) + 1, room, out, needed)
#define VALUE(value) answer(&(value), sizeof(value), room, out, needed)

static int platform_info(Object *self, uint32_t query, size_t room, void *out, size_t *needed) {
    return query == 0x901 ? TEXT("OpenCL 1.1 stand-in") : query == 0x904 ? TEXT("cl_khr_icd") : TEXT("Standin");
}

static int device_ids(Object *self, uint64_t type, uint32_t room, Object **out, uint32_t *count) {
    if (getenv("OPENCL_STANDIN_CRASH")) _Exit(1);
    if (count) *count = DEVICES;
    for (uint32_t i = 0; out && i < room && i < DEVICES; i++) out[i] = &devices[i];
    return 0;
}

static int device_info(Object *self, uint32_t query, size_t room, void *out, size_t *needed) {
    static const uint64_t memory = 8ULL << 30;
    static const Object *owner = &platform;
    switch (query) {
    case 0x1000: return VALUE(self->type);
    case 0x1001: return VALUE(self->vendor_id);
    case 0x101F: return VALUE(memory);
    case 0x102B: return TEXT(self->name);
    case 0x1030: return self->pci[1] ? TEXT("cl_khr_pci_bus_info") : TEXT("");
    case 0x1031: return VALUE(owner);
    case 0x410F: return VALUE(self->pci);
    }
    return INVALID_VALUE;
}

static int platform_ids(uint32_t room, Object **out, uint32_t *count) {
    dispatch[1] = platform_info, dispatch[2] = device_ids, dispatch[3] = device_info;
    if (count) *count = 1;
    if (out && room) *out = &platform;
    return 0;
}

void *clGetExtensionFunctionAddress(const char *name) {
    if (!strcmp(name, "clIcdGetPlatformIDsKHR")) return platform_ids;
    return strcmp(name, "clGetPlatformInfo") ? NULL : platform_info;
}
