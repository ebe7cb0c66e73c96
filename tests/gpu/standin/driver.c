/* A stand-in for the CUDA driver and runtime, for tests. Built as libcuda.so.1 and preloaded.
 *
 * It defines the runtime's public functions too, so the real libcudart never starts and never asks for the driver's
 * private tables. Device addresses are unreadable, as on a GPU; their bytes live in a host arena of the same size.
 * Launches go to a hook (launches.py). With no hook they do nothing. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <elf.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define DEVICE_BASE 0x500000000000ull
#define ARENA (16ull << 30)
#define OK(name) int name() { return 0; }
#define HANDLE(name) int name(void **out) { *out = calloc(1, 16); return 0; }

enum { INVALID = 1, NO_MEMORY = 2, NOT_STARTED = 3, BAD_DEVICE = 101, BAD_IMAGE = 200, NO_BINARY = 209, NO_FILE = 301,
       BAD_HANDLE = 400, LAUNCH_FAILED = 719, UNSUPPORTED = 801, SPOILT_CAPTURE = 901, CAPTURED_EVENT = 907 };
enum { LOAD, LAUNCH, NATIVE, COPY, SET, BEGIN_CAPTURE, END_CAPTURE, GRAPH_LAUNCH };

typedef struct { char *image; size_t size; int device; } Module;
typedef struct { Module *module; char *name; int shared_limit; } Function;
typedef struct { unsigned x, y, z; } Dim;
typedef struct {
    uint64_t kind, device, stream;
    const char *name;
    const void *data;
    uint64_t size, target, dims[6], shared, attributes;
    void **params;
} Event;

int (*standin_hook)(Event *);
double standin_clock; /* Milliseconds. The hook advances it, and so decides who wins an autotuning. */
char *standin_arena;
static uint64_t used;
static __thread int current;
static void *capturing;
static uint64_t captures;
static int is_spoilt;
static pid_t owner;

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
static int capability(void) { return setting("STANDIN_CC", 90); }
static int devices(void) { return setting("STANDIN_DEVICES", 1); }
static int tell(Event event) { event.device = current; return standin_hook ? standin_hook(&event) : 0; }
static int on_device(const void *p) { return (uint64_t)p - DEVICE_BASE < ARENA; }
static void *host(const void *p) { return on_device(p) ? standin_arena + ((uint64_t)p - DEVICE_BASE) : (void *)p; }

__attribute__((constructor)) static void start(void) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    mmap((void *)DEVICE_BASE, ARENA, PROT_NONE, flags | MAP_FIXED_NOREPLACE, -1, 0);
    standin_arena = mmap(0, ARENA, PROT_READ | PROT_WRITE, flags, -1, 0);
}

/* Devices */

static int attribute(int which) {
    switch (which) {
    case cudaDevAttrMaxThreadsPerBlock: case cudaDevAttrMaxBlockDimX: case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock: case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrMultiProcessorCount: return setting("STANDIN_SMS", 132);
    case cudaDevAttrL2CacheSize: return 1 << 20; /* Small, since a benchmark clears this much a hundred times. */
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrComputeCapabilityMajor: return capability() / 10;
    case cudaDevAttrComputeCapabilityMinor: return capability() % 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 233472;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 232448;
    default: return 0;
    }
}

int cudaGetDeviceProperties(struct cudaDeviceProp *p, int device) {
    if (device < 0 || device >= devices()) return BAD_DEVICE;
    *p = (struct cudaDeviceProp){
        .totalGlobalMem = ARENA, .major = capability() / 10, .minor = capability() % 10, .warpSize = 32,
        .multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount), .maxBlocksPerMultiProcessor = 32,
        .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {2147483647, 65535, 65535}, .regsPerBlock = 65536, .regsPerMultiprocessor = 65536,
        .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 232448, .sharedMemPerMultiprocessor = 233472,
        .l2CacheSize = attribute(cudaDevAttrL2CacheSize), .memoryBusWidth = 5120, .unifiedAddressing = 1,
        .cooperativeLaunch = 1, .pciBusID = device};
    snprintf(p->name, sizeof p->name, "%s", getenv("STANDIN_NAME") ?: "Stand-in H100");
    return 0;
}
int cudaDeviceGetAttribute(int *out, int which, int device) { *out = attribute(which); return 0; }
int cuDeviceGetAttribute(int *out, int which, int device) { *out = attribute(which); return 0; }
int cudaGetDeviceCount(int *out) { *out = devices(); return 0; }
int cuDeviceGetCount(int *out) { *out = devices(); return 0; }
int cudaGetDevice(int *out) { *out = current; return 0; }
int cuCtxGetDevice(int *out) { *out = current; return 0; }
int cudaSetDevice(int device) { if (device < 0 || device >= devices()) return BAD_DEVICE; current = device; return 0; }
int cuDeviceGet(int *out, int device) { *out = device; return 0; }
int cuDriverGetVersion(int *out) { *out = setting("STANDIN_DRIVER", 13020); return 0; }
int cudaDriverGetVersion(int *out) { return cuDriverGetVersion(out); }
int cudaRuntimeGetVersion(int *out) { *out = 13000; return 0; }
int cuCtxGetCurrent(uint64_t *out) { *out = 1 + current; return 0; }
int cuCtxSetCurrent(uint64_t context) { if (context) current = context - 1; return 0; }
int cuDevicePrimaryCtxRetain(uint64_t *out, int device) { *out = 1 + device; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0; *active = 1; return 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0; *most = -5; return 0; }
int cudaDeviceCanAccessPeer(int *out) { *out = 1; return 0; }
const char *cudaGetErrorString(int code) { static __thread char text[40]; sprintf(text, "stand-in error %d", code); return text; }
const char *cudaGetErrorName(int code) { return cudaGetErrorString(code); }
int cuGetErrorString(int code, const char **out) { *out = cudaGetErrorString(code); return 0; }
OK(cuInit) OK(cudaGetLastError) OK(cudaPeekAtLastError) OK(cudaDeviceSynchronize) OK(cudaDeviceEnablePeerAccess)
OK(cuCtxGetLimit) OK(cuCtxSetLimit) OK(cuLogsRegisterCallback) OK(cuLogsUnregisterCallback)

static int unsupported() { return UNSUPPORTED; }
int cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version, uint64_t flags, int *status) {
    *out = dlsym(RTLD_DEFAULT, name) ?: (void *)unsupported;
    if (status) *status = 0;
    return 0;
}

/* Memory. Addresses are never used twice. */

int cudaMalloc(void **out, size_t size) {
    size = (size + (2 << 20) - 1) & -(2ull << 20);
    uint64_t at = __atomic_fetch_add(&used, size, __ATOMIC_RELAXED);
    if (at + size > ARENA) return NO_MEMORY;
    *out = (void *)(DEVICE_BASE + at);
    return 0;
}
int cudaMemGetInfo(size_t *left, size_t *total) { *left = ARENA - used; *total = ARENA; return 0; }
int cudaHostAlloc(void **out, size_t size) { return posix_memalign(out, 4096, size) ? NO_MEMORY : 0; }
int cudaFreeHost(void *p) { free(p); return 0; }
int cudaMemcpy(void *to, const void *from, size_t size) { memmove(host(to), host(from), size); return 0; }
int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind, void *stream) {
    if (capturing) return tell((Event){COPY, .data = host(from), .target = (uint64_t)host(to), .size = size});
    return cudaMemcpy(to, from, size);
}
int cudaMemset(void *to, int value, size_t size) { memset(host(to), value, size); return 0; }
int cudaMemsetAsync(void *to, int value, size_t size, void *stream) {
    if (capturing) return tell((Event){SET, .target = (uint64_t)host(to), .size = size, .shared = value});
    return cudaMemset(to, value, size);
}
int cudaPointerGetAttributes(struct cudaPointerAttributes *out, void *p) {
    *out = (struct cudaPointerAttributes){.type = on_device(p) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered};
    return 0;
}
int cuPointerGetAttribute(uint64_t *out, int which, void *p) {
    if (which != 3 /* the device pointer */ || !on_device(p)) return INVALID;
    *out = (uint64_t)p;
    return 0;
}
OK(cudaFree) OK(cudaHostRegister) OK(cudaHostUnregister)

/* Streams, events and graphs. All work is done at once, in the order of the calls. */

HANDLE(cudaStreamCreate) HANDLE(cudaStreamCreateWithFlags) HANDLE(cudaStreamCreateWithPriority)
HANDLE(cudaEventCreate) HANDLE(cudaEventCreateWithFlags) HANDLE(cudaUserObjectCreate)
OK(cudaStreamDestroy) OK(cudaStreamSynchronize) OK(cudaStreamQuery) OK(cudaStreamWaitEvent)
OK(cudaEventQuery) OK(cudaThreadExchangeStreamCaptureMode)
OK(cudaGraphDestroy) OK(cudaGraphExecDestroy) OK(cudaGraphRetainUserObject) OK(cudaUserObjectRelease)
/* An event is of no use in a forked child, and has no time if it was recorded into a graph. */
static int is_child(void) { return (owner = owner ?: getpid()) != getpid(); }
static int refuse(int code) { fprintf(stderr, "stand-in: an event was misused (%d)\n", code); return code; }
int cudaEventDestroy(void *event) { if (is_child()) return refuse(NOT_STARTED); free(event); return 0; }
int cudaEventRecord(double *event, void *stream) {
    if (is_child()) return refuse(NOT_STARTED);
    *event = capturing && stream == capturing ? NAN : (standin_clock += 0.001);
    return 0;
}
int cudaEventRecordWithFlags(double *event, void *stream) { return cudaEventRecord(event, stream); }
int cudaEventSynchronize(double *event) {
    if (capturing) return is_spoilt = 1, refuse(SPOILT_CAPTURE);
    return isnan(*event) ? refuse(CAPTURED_EVENT) : 0;
}
int cudaEventElapsedTime(float *out, double *from, double *to) { return isnan(*out = *to - *from) ? refuse(CAPTURED_EVENT) : 0; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = capturing && stream == capturing; return 0; }
int cuStreamIsCapturing(void *stream, int *status) { return cudaStreamIsCapturing(stream, status); }
int cudaStreamGetCaptureInfo(void *stream, int *status, uint64_t *id, uint64_t *graph, void **nodes, void **edges, size_t *count) {
    if (id) *id = captures;
    if (graph) *graph = captures;
    if (count) *count = 0;
    return cudaStreamIsCapturing(stream, status);
}
int cudaStreamBeginCapture(void *stream) { capturing = stream, is_spoilt = 0; return tell((Event){BEGIN_CAPTURE, .target = ++captures}); }
int cudaStreamEndCapture(void *stream, uint64_t *graph) {
    capturing = 0;
    return tell((Event){END_CAPTURE, .target = *graph = captures}) ?: is_spoilt ? SPOILT_CAPTURE : 0;
}
int cudaGraphGetNodes(void *graph, void **nodes, size_t *count) { *count = !nodes; return 0; }
int cudaGraphInstantiate(void **out, void *graph) { *out = graph; return 0; }
int cudaGraphInstantiateWithFlags(void **out, void *graph) { *out = graph; return 0; }
int cudaGraphLaunch(uint64_t graph, void *stream) { return tell((Event){GRAPH_LAUNCH, .target = graph}); }

/* Cubins */

static Elf64_Shdr *section(const char *image, const char *name) {
    Elf64_Ehdr *head = (Elf64_Ehdr *)image;
    Elf64_Shdr *all = (Elf64_Shdr *)(image + head->e_shoff);
    for (int i = 0; i < head->e_shnum; i++)
        if (!strcmp(image + all[head->e_shstrndx].sh_offset + all[i].sh_name, name)) return all + i;
    return 0;
}

int cuModuleLoadData(Module **out, const char *image) {
    Elf64_Ehdr *head = (Elf64_Ehdr *)image;
    if (memcmp(image, ELFMAG, SELFMAG)) return BAD_IMAGE;
    int built_for = (head->e_ident[EI_ABIVERSION] >= 8 ? head->e_flags >> 8 : head->e_flags) & 255;
    if (built_for / 10 != capability() / 10 || built_for > capability()) return NO_BINARY;
    size_t sections = head->e_shoff + head->e_shnum * head->e_shentsize;
    size_t segments = head->e_phoff + head->e_phnum * head->e_phentsize;
    size_t size = sections > segments ? sections : segments;
    *out = malloc(sizeof **out);
    **out = (Module){memcpy(malloc(size), image, size), size, current};
    return tell((Event){LOAD, .data = (*out)->image, .size = size});
}
int cuModuleLoad(Module **out, const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) return NO_FILE;
    fseek(file, 0, SEEK_END);
    size_t size = ftell(file);
    char *image = calloc(1, size + sizeof(Elf64_Ehdr));
    rewind(file);
    int result = fread(image, 1, size, file) == size ? cuModuleLoadData(out, image) : BAD_IMAGE;
    fclose(file);
    free(image);
    return result;
}
int cuModuleUnload(Module *module) { module->device = -1; return 0; }
int cuModuleGetFunction(Function **out, Module *module, const char *name) {
    char text[4096];
    snprintf(text, sizeof text, ".text.%s", name);
    if (!section(module->image, text)) return 500;
    *out = malloc(sizeof **out);
    **out = (Function){module, strdup(name), 49152};
    return 0;
}
/* Inductor adds candidates to its autotuning by this number, so it is the real one. */
static int registers(Module *module) {
    Elf64_Shdr *info = section(module->image, ".nv.info");
    unsigned char *at = (unsigned char *)module->image + info->sh_offset, *end = at + info->sh_size;
    for (; at < end; at += 4 + (at[0] == 4 ? *(uint16_t *)(at + 2) : 0))
        if (at[1] == 0x2f) return *(int *)(at + 8);
    return 32;
}
int cuFuncGetAttribute(int *out, int which, Function *f) { *out = which == 0 ? 1024 : which == 4 ? registers(f->module) : 0; return 0; }
int cuFuncSetAttribute(Function *f, int which, int value) { if (which == 8) f->shared_limit = value; return 0; }
OK(cuFuncSetCacheConfig)
int cuOccupancyMaxActiveClusters(int *out) { *out = 1; return 0; }
int cuTensorMapEncodeTiled(void *map) { memset(map, 0, 128); return 0; }

static int launch(Function *f, const unsigned *d, unsigned shared, void *stream, void **params, uint64_t attributes) {
    if (f->module->device != current) return BAD_HANDLE;
    if (shared > f->shared_limit || !d[0] || !d[1] || !d[2] || d[1] > 65535 || d[2] > 65535) return INVALID;
    return tell((Event){LAUNCH, 0, (uint64_t)stream, f->name, f->module->image, f->module->size, 0,
                        {d[0], d[1], d[2], d[3], d[4], d[5]}, shared, attributes, params});
}
int cuLaunchKernel(Function *f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, void *stream, void **params, void **extra) {
    return launch(f, (unsigned[]){gx, gy, gz, bx, by, bz}, shared, stream, params, 0);
}
typedef struct { int id, pad, value[16]; } Attribute;
typedef struct { unsigned dims[6], shared; void *stream; Attribute *attributes; unsigned count; } Config;
int cuLaunchKernelEx(Config *c, Function *f, void **params, void **extra) {
    uint64_t set = 0;
    for (unsigned i = 0; i < c->count; i++) set |= (uint64_t)(c->attributes[i].value[0] != 0) << c->attributes[i].id;
    return launch(f, c->dims, c->shared, c->stream, params, set);
}

/* Kernels that are built into torch. They are named to the hook, and cannot be run. */

static struct { const void *stub; const char *name; } *natives;
static size_t native_count;
static __thread struct { Dim grid, block; size_t shared; void *stream; } pushed;

void **__cudaRegisterFatBinary() { static void *handle; return &handle; }
void __cudaRegisterFunction(void **binary, const void *stub, char *unused, const char *name) {
    if (native_count % 4096 == 0) natives = realloc(natives, (native_count + 4096) * sizeof *natives);
    natives[native_count].stub = stub;
    natives[native_count++].name = name;
}
OK(__cudaRegisterFatBinaryEnd) OK(__cudaUnregisterFatBinary) OK(__cudaRegisterVar) OK(cudaFuncSetAttribute)
int __cudaPushCallConfiguration(Dim grid, Dim block, size_t shared, void *stream) {
    pushed.grid = grid, pushed.block = block, pushed.shared = shared, pushed.stream = stream;
    return 0;
}
int __cudaPopCallConfiguration(Dim *grid, Dim *block, size_t *shared, void **stream) {
    *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *stream = pushed.stream;
    return 0;
}
int __cudaGetKernel(const void **out, const void *stub) { *out = stub; return 0; }
int cudaLaunchKernel(const void *stub) {
    for (size_t i = 0; i < native_count; i++)
        if (natives[i].stub == stub) return tell((Event){NATIVE, .name = natives[i].name});
    return BAD_HANDLE;
}
int __cudaLaunchKernel(const void *stub) { return cudaLaunchKernel(stub); }
int cudaLaunchKernelExC(void *config, const void *stub) { return cudaLaunchKernel(stub); }
int cudaFuncGetAttributes(struct cudaFuncAttributes *out) {
    *out = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = capability(), .binaryVersion = capability()};
    return 0;
}
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *out) { *out = 2; return 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *out) { *out = 2; return 0; }
