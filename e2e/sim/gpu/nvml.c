/* A stand-in libnvidia-ml.so.1 over the state folder that memory.py describes. */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIB (1024ULL * 1024)
/* Keep in step with memory.py. */
#define TOTAL (81920 * MIB)
#define RESERVED (512 * MIB)
#define IDLE (3 * MIB)

#define MAX_DEVICES 256
#define MEMORY_V2 0x02000028
#define NO_MIG_INSTANCE 0xFFFFFFFF

typedef enum {
    SUCCESS = 0,
    UNINITIALIZED = 1,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7,
    DRIVER_NOT_LOADED = 9,
    GPU_IS_LOST = 15,
    ARGUMENT_VERSION_MISMATCH = 25,
} Result;

typedef struct { char uuid[NAME_MAX + 1]; } Device;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } MemoryV2;
typedef struct { unsigned pid; unsigned long long used; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned long long used; unsigned processes; } Usage;

static char devices_dir[PATH_MAX];
static Device devices[MAX_DEVICES];
static unsigned device_count;
static unsigned open_sessions;

static int is_device(const struct dirent *entry) { return strncmp(entry->d_name, "GPU-", 4) == 0; }

static Result copy_text(const char *text, char *out, unsigned size) {
    if (!open_sessions) return UNINITIALIZED;
    if (strlen(text) >= size) return INSUFFICIENT_SIZE;
    strcpy(out, text);
    return SUCCESS;
}

/* Whether a live process holds the allocation. Its pid is 0 if outside our pid namespace. */
static int is_held(DIR *folder, const char *allocation, pid_t *holder) {
    struct flock lock = {.l_type = F_RDLCK, .l_whence = SEEK_SET};
    int file = openat(dirfd(folder), allocation, O_RDONLY | O_CLOEXEC);
    if (file < 0) return 0;
    int held = fcntl(file, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
    close(file);
    *holder = lock.l_pid;
    return held;
}

/* Add up a device's allocations, and list the first `room` holders that the caller can see. */
static Result measure(const Device *device, Usage *usage, Process *listed, unsigned room) {
    if (!open_sessions) return UNINITIALIZED;
    char path[sizeof devices_dir + sizeof device->uuid];
    snprintf(path, sizeof path, "%s/%s", devices_dir, device->uuid);
    DIR *folder = opendir(path);
    if (!folder) return GPU_IS_LOST;

    *usage = (Usage){.used = IDLE};
    for (struct dirent *entry; (entry = readdir(folder));) {
        unsigned long long bytes = strtoull(entry->d_name, NULL, 10) * MIB;
        pid_t holder;
        if (!bytes || !is_held(folder, entry->d_name, &holder)) continue;
        usage->used += bytes;
        if (holder <= 0) continue;
        if (usage->processes < room)
            listed[usage->processes] = (Process){holder, bytes, NO_MIG_INSTANCE, NO_MIG_INSTANCE};
        usage->processes++;
    }
    closedir(folder);
    return SUCCESS;
}

static Result list_nothing(unsigned *count) {
    *count = 0;
    return open_sessions ? SUCCESS : UNINITIALIZED;
}

static Result find_devices(void) {
    const char *state = getenv("SIM_GPU_DIR");
    snprintf(devices_dir, sizeof devices_dir, "%s/devices", state ? state : "/run/sim-gpu");
    struct dirent **entries;
    int found = scandir(devices_dir, &entries, is_device, alphasort);
    if (found < 0) return DRIVER_NOT_LOADED;
    device_count = 0;
    for (int i = 0; i < found; i++) {
        if (device_count < MAX_DEVICES) strcpy(devices[device_count++].uuid, entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return SUCCESS;
}

Result nvmlInitWithFlags(unsigned flags) {
    Result result = open_sessions ? SUCCESS : find_devices();
    if (result == SUCCESS) open_sessions++;
    return result;
}

Result nvmlShutdown(void) {
    if (!open_sessions) return UNINITIALIZED;
    open_sessions--;
    return SUCCESS;
}

const char *nvmlErrorString(Result result) {
    switch (result) {
    case SUCCESS: return "Success";
    case UNINITIALIZED: return "Uninitialized";
    case INVALID_ARGUMENT: return "Invalid Argument";
    case NOT_SUPPORTED: return "Not Supported";
    case NOT_FOUND: return "Not Found";
    case INSUFFICIENT_SIZE: return "Insufficient Size";
    case DRIVER_NOT_LOADED: return "Driver Not Loaded";
    case GPU_IS_LOST: return "GPU is lost";
    case ARGUMENT_VERSION_MISMATCH: return "Argument version mismatch";
    default: return "Unknown Error";
    }
}

Result nvmlDeviceGetCount_v2(unsigned *count) {
    if (!open_sessions) return UNINITIALIZED;
    *count = device_count;
    return SUCCESS;
}

Result nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **device) {
    if (!open_sessions) return UNINITIALIZED;
    if (index >= device_count) return INVALID_ARGUMENT;
    *device = &devices[index];
    return SUCCESS;
}

Result nvmlDeviceGetHandleByUUID(const char *uuid, Device **device) {
    if (!open_sessions) return UNINITIALIZED;
    for (unsigned i = 0; i < device_count; i++)
        if (strcmp(devices[i].uuid, uuid) == 0) return nvmlDeviceGetHandleByIndex_v2(i, device);
    return NOT_FOUND;
}

Result nvmlDeviceGetUUID(Device *device, char *uuid, unsigned size) {
    return copy_text(device->uuid, uuid, size);
}

Result nvmlDeviceGetMinorNumber(Device *device, unsigned *minor) {
    *minor = device_count - 1 - (device - devices);
    return SUCCESS;
}

Result nvmlDeviceGetName(Device *device, char *name, unsigned size) {
    return copy_text("Simulated GPU 80GB", name, size);
}

Result nvmlDeviceGetMigMode(Device *device, unsigned *current, unsigned *pending) {
    return NOT_SUPPORTED;
}

Result nvmlDeviceGetMemoryInfo(Device *device, Memory *memory) {
    Usage usage;
    Result result = measure(device, &usage, NULL, 0);
    if (result == SUCCESS)
        *memory = (Memory){TOTAL, TOTAL - RESERVED - usage.used, RESERVED + usage.used};
    return result;
}

Result nvmlDeviceGetMemoryInfo_v2(Device *device, MemoryV2 *memory) {
    if (memory->version != MEMORY_V2) return ARGUMENT_VERSION_MISMATCH;
    Memory v1;
    Result result = nvmlDeviceGetMemoryInfo(device, &v1);
    if (result == SUCCESS)
        *memory = (MemoryV2){MEMORY_V2, TOTAL, RESERVED, v1.free, v1.used - RESERVED};
    return result;
}

Result nvmlDeviceGetComputeRunningProcesses_v3(Device *device, unsigned *count, Process *listed) {
    unsigned room = listed ? *count : 0;
    Usage usage;
    Result result = measure(device, &usage, listed, room);
    if (result != SUCCESS) return result;
    *count = usage.processes;
    return usage.processes > room ? INSUFFICIENT_SIZE : SUCCESS;
}

Result nvmlDeviceGetGraphicsRunningProcesses_v3(Device *device, unsigned *count, Process *listed) {
    return list_nothing(count);
}

Result nvmlDeviceGetMPSComputeRunningProcesses_v3(Device *device, unsigned *count, Process *listed) {
    return list_nothing(count);
}
