/* A stand-in for libnvidia-ml.so.1 and libcuda.so.1 that reports the simulated cards in $STAND_IN_CARDS.
 *
 * Beside a card's own files: `name`, `reserved` (bytes), `error` (an NVML code for its readings),
 * `handle_error` (one for its handle), `no_figures` (sizes are unavailable, as on WSL).
 * A card with `mig` is split: its instances are the cards in <card>/<slot>/, each with a `gpu_instance`.
 * Beside the cards: `init_error`, `old` (no v2 memory info), `fastest` (CUDA's first card, from 1). */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15, VERSION_MISMATCH = 25 };
enum { MOST = 256, HOST = 0, SLOTS = 7, PER_SLOT = 100 };
typedef unsigned long long bytes;
typedef long card; /* its index + 1, since a handle is never null; an instance adds PER_SLOT * (slot + 1) */
typedef struct { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; } process;

static void path_of(card c, const char *file, char *path) {
    if (c == HOST) sprintf(path, "%s/%s", getenv("STAND_IN_CARDS"), file);
    else if (c > PER_SLOT) sprintf(path, "%s/%ld/%ld/%s", getenv("STAND_IN_CARDS"), c % PER_SLOT - 1, c / PER_SLOT - 1, file);
    else sprintf(path, "%s/%ld/%s", getenv("STAND_IN_CARDS"), c - 1, file);
}

static int first_line(const char *path, char *line, int size) {
    FILE *f = fopen(path, "r");
    int found = f && fgets(line, size, f);
    if (f) fclose(f);
    return found;
}

static int text(card c, const char *file, char *line, int size) {
    char path[4096];
    path_of(c, file, path);
    return first_line(path, line, size);
}

static long long number(card c, const char *file) {
    char line[32];
    return text(c, file, line, sizeof line) ? atoll(line) : 0;
}

static int is_set(card c, const char *file) {
    char line[8];
    return text(c, file, line, sizeof line);
}

static int fault(card c) { return is_set(c, "fault") ? GPU_IS_LOST : number(c, "error"); }

static int alive(unsigned pid) {
    char line[512];
    sprintf(line, "/proc/%u/stat", pid);
    return first_line(line, line, sizeof line) && strrchr(line, ')')[2] != 'Z';
}

/* Sums a card's allocations by live process, and returns how many processes there are. */
static unsigned users(card c, process *out) {
    char path[4096];
    unsigned n = 0, pid;
    bytes size;
    path_of(c, "memory", path);
    DIR *dir = opendir(path);
    for (struct dirent *e; dir && n < MOST && (e = readdir(dir));) {
        if (sscanf(e->d_name, "%u.%*[^.].%llu", &pid, &size) != 2 || !alive(pid)) continue;
        unsigned i = 0;
        while (i < n && out[i].pid != pid) i++;
        if (i == n) out[n++] = (process){pid, 0, ~0u, ~0u};
        out[i].used += size;
    }
    if (dir) closedir(dir);
    return n;
}

int nvmlInitWithFlags(unsigned flags) { return number(HOST, "init_error"); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "stand-in driver error"; }
int nvmlDeviceGetCount_v2(unsigned *n) { for (*n = 0; number(*n + 1, "total"); ++*n); return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned i, card *c) { return number(*c = i + 1, "handle_error"); }
int nvmlDeviceGetGraphicsRunningProcesses_v3(card c, unsigned *n, process *out) { return NOT_SUPPORTED; }

/* gpu, memory */
int nvmlDeviceGetUtilizationRates(card c, unsigned *rates) {
    rates[0] = number(c, "utilization"), rates[1] = 0;
    return fault(c);
}

int nvmlDeviceGetName(card c, char *name, unsigned size) {
    if (!text(c, "name", name, size)) snprintf(name, size, "Stand-in GPU");
    return OK;
}

int nvmlDeviceGetCudaComputeCapability(card c, int *major, int *minor) {
    char line[16];
    return text(c, "capability", line, sizeof line) && sscanf(line, "%d.%d", major, minor) ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetUUID(card c, char *uuid, unsigned size) {
    return text(c, "uuid", uuid, size) ? OK : NOT_FOUND;
}

int nvmlDeviceGetHandleByUUID(const char *wanted, card *c) {
    char uuid[96];
    for (card whole = 1; is_set(whole, "uuid"); whole++)
        for (*c = whole; *c <= whole + SLOTS * PER_SLOT; *c += PER_SLOT)
            if (text(*c, "uuid", uuid, sizeof uuid) && !strcmp(uuid, wanted)) return number(*c, "handle_error");
    return NOT_FOUND;
}

int nvmlDeviceGetComputeMode(card c, int *mode) { *mode = 3 * is_set(c, "one_process"); return OK; }
int nvmlDeviceGetMigMode(card c, unsigned *now, unsigned *next) { return (*now = *next = is_set(c, "mig")) ? OK : NOT_SUPPORTED; }
int nvmlDeviceGetMaxMigDeviceCount(card c, unsigned *n) { *n = SLOTS; return OK; }
int nvmlDeviceGetGpuInstanceId(card c, unsigned *id) { *id = number(c, "gpu_instance"); return OK; }

int nvmlDeviceGetMigDeviceHandleByIndex(card c, unsigned slot, card *instance) {
    return is_set(*instance = c + PER_SLOT * (slot + 1), "uuid") ? OK : NOT_FOUND;
}

/* total, free, used; the driver's reserve counts as used */
int nvmlDeviceGetMemoryInfo(card c, bytes *m) {
    process all[MOST];
    m[0] = number(c, "total");
    m[2] = number(c, "reserved");
    for (unsigned n = users(c, all); n--;) m[2] += all[n].used;
    m[1] = m[0] - m[2];
    return fault(c);
}

/* version, total, reserved, free, used */
int nvmlDeviceGetMemoryInfo_v2(card c, bytes *m) {
    bytes v1[3];
    if (is_set(HOST, "old")) return VERSION_MISMATCH;
    int status = nvmlDeviceGetMemoryInfo(c, v1);
    m[1] = v1[0], m[2] = number(c, "reserved"), m[3] = v1[1], m[4] = v1[2] - m[2];
    return status;
}

int nvmlDeviceGetComputeRunningProcesses_v3(card c, unsigned *n, process *out) {
    process all[MOST];
    unsigned room = *n;
    if (fault(c)) return fault(c);
    *n = is_set(c, "hide_processes") ? 0 : users(c, all);
    if (*n > room) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *n; i++) {
        out[i] = all[i];
        if (is_set(c, "no_figures")) out[i].used = ~0ull;
    }
    return OK;
}

int cuInit(unsigned flags) { return number(HOST, "fastest") ? OK : 999; }
int cuDeviceGetCount(int *n) { return nvmlDeviceGetCount_v2((unsigned *)n); }

int cuDeviceGet(int *device, int ordinal) {
    int fastest = number(HOST, "fastest");
    *device = ordinal == 0 ? fastest : ordinal < fastest ? ordinal : ordinal + 1;
    return OK;
}

int cuDeviceGetUuid(unsigned char *out, int device) {
    char uuid[96], *next = uuid + strlen("GPU-");
    nvmlDeviceGetUUID(device, uuid, sizeof uuid);
    for (int i = 0; i < 16; i++, next += 2) {
        next += *next == '-';
        sscanf(next, "%2hhx", out + i);
    }
    return OK;
}
