// A stand-in for libcuda.so.1: the calls of the driver API that list GPUs and manage contexts.
//
// CUDA_SIMULATED_GPUS lists the GPUs that the process may open, in PCI order, separated by ";".
// Each is "NUMBER SPEED GPU-uuid", followed by the UUID of each MIG instance. Every new context
// appends "NUMBER INSTANCE" to the file HVDTEST_GPU_LOG, with -1 for a whole GPU.
//
// A library that adds further calls can link this file, and define DEFAULT_GPUS as the list to use
// without the variable.

#define _GNU_SOURCE
#include <ctype.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifndef CUDA_VERSION  // A test includes the real cuda.h first, to compare the declarations.
typedef int CUresult, CUdevice, CUdriverProcAddressQueryResult;
typedef uint64_t cuuint64_t;
typedef struct CUctx_st* CUcontext;
typedef struct CUctxCreateParams_st CUctxCreateParams;
typedef struct {
  char bytes[16];
} CUuuid;
#endif

#ifndef DEFAULT_GPUS
#define DEFAULT_GPUS ""
#endif

#define STATUSES(X)             \
  X(SUCCESS, 0)                 \
  X(ERROR_INVALID_VALUE, 1)     \
  X(ERROR_OUT_OF_MEMORY, 2)     \
  X(ERROR_NOT_INITIALIZED, 3)   \
  X(ERROR_NO_DEVICE, 100)       \
  X(ERROR_INVALID_DEVICE, 101)  \
  X(ERROR_INVALID_CONTEXT, 201) \
  X(ERROR_ILLEGAL_ADDRESS, 700)

#ifdef CUDA_VERSION
#define CHECK_STATUS(name, value) _Static_assert(CUDA_##name == value, #name);
STATUSES(CHECK_STATUS)
#else
#define DEFINE_STATUS(name, value) CUDA_##name = value,
enum { STATUSES(DEFINE_STATUS) };
#endif

enum { kMostGpus = 64, kMostInstances = 7, kMostContexts = 256, kUuidText = 41 };

typedef struct {
  int number, speed, instances;
  char uuid[kUuidText], instance_uuids[kMostInstances][kUuidText];
} Gpu;

typedef struct {
  const Gpu* gpu;
  int instance;  // -1 for the whole GPU
} Device;

struct CUctx_st {
  CUdevice device;
  int references;
};

// Written under `lock`. The first kMostGpus contexts are the primary ones.
static struct {
  pid_t owner;  // the process that called cuInit
  CUresult init_status;
  int gpu_count, device_count;
  Gpu gpus[kMostGpus];
  Device devices[kMostGpus];
  struct CUctx_st contexts[kMostContexts];
} driver;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local CUcontext stack[kMostContexts];
static _Thread_local int depth;

static void read_layout(void) {
  const char* variable = getenv("CUDA_SIMULATED_GPUS");
  char *text = strdup(variable ? variable : DEFAULT_GPUS), *rest = text;
  for (char* entry; driver.gpu_count < kMostGpus && (entry = strsep(&rest, ";"));) {
    Gpu* gpu = &driver.gpus[driver.gpu_count];
    int used = 0;
    if (sscanf(entry, "%d %d %40s%n", &gpu->number, &gpu->speed, gpu->uuid, &used) != 3) break;
    while (gpu->instances < kMostInstances &&
           sscanf(entry += used, "%40s%n", gpu->instance_uuids[gpu->instances], &used) == 1) {
      ++gpu->instances;
    }
    ++driver.gpu_count;
  }
  free(text);
}

static int fastest_first(const void* left, const void* right) {
  const Gpu *a = left, *b = right;
  return a->speed != b->speed ? b->speed - a->speed : a->number - b->number;
}

static Device first_device_of(const Gpu* gpu) { return (Device){gpu, gpu->instances ? 0 : -1}; }

// Case and dashes do not count, nor does anything after a whole UUID. One digit is the least.
static int starts(const char* uuid, const char* prefix) {
  if (strncmp(uuid, prefix, 4) != 0) return 0;
  int digits = 0;
  for (uuid += 4, prefix += 4;; ++uuid, ++prefix, ++digits) {
    uuid += strspn(uuid, "-");
    prefix += strspn(prefix, "-");
    if (!*uuid || !*prefix) return digits > 0;
    if (tolower((unsigned char)*prefix) != *uuid) return 0;
  }
}

// An entry names a device if it starts exactly one UUID.
static Device find_by_uuid(const char* prefix) {
  Device found = {0};
  int matches = 0;
  for (const Gpu* gpu = driver.gpus; gpu < driver.gpus + driver.gpu_count; ++gpu) {
    for (int instance = -1; instance < gpu->instances; ++instance) {
      const char* uuid = instance < 0 ? gpu->uuid : gpu->instance_uuids[instance];
      if (!starts(uuid, prefix)) continue;
      found = instance < 0 ? first_device_of(gpu) : (Device){gpu, instance};
      ++matches;
    }
  }
  return matches == 1 ? found : (Device){0};
}

// Spaces before the number, and anything after it, are ignored.
static Device find_by_index(const char* entry) {
  char* end;
  const long index = strtol(entry, &end, 10);
  const int valid = end != entry && index >= 0 && index < driver.gpu_count;
  return valid ? first_device_of(&driver.gpus[index]) : (Device){0};
}

// The first entry sets the kind of all. An invalid entry ends the list, and a repeat voids it.
static CUresult read_visible(char* rest) {
  const int by_uuid = !strncmp(rest, "GPU-", 4) || !strncmp(rest, "MIG-", 4);
  const char* first = rest;
  for (char* entry; (entry = strsep(&rest, ","));) {
    if (by_uuid && strncmp(entry, first, 4) != 0) break;
    const Device device = by_uuid ? find_by_uuid(entry) : find_by_index(entry);
    if (!device.gpu) break;
    for (const Device* seen = driver.devices; seen < driver.devices + driver.device_count; ++seen) {
      if (seen->gpu == device.gpu && seen->instance == device.instance) {
        return CUDA_ERROR_INVALID_DEVICE;
      }
    }
    if (driver.device_count < kMostGpus) driver.devices[driver.device_count++] = device;
  }
  return CUDA_SUCCESS;
}

static CUresult enumerate(void) {
  read_layout();
  const char *order = getenv("CUDA_DEVICE_ORDER"), *visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!order || !strcmp(order, "FASTEST_FIRST")) {
    qsort(driver.gpus, driver.gpu_count, sizeof(Gpu), fastest_first);
  } else if (strcmp(order, "PCI_BUS_ID") != 0) {
    return CUDA_ERROR_INVALID_DEVICE;
  }
  if (visible) {
    char* copy = strdup(visible);
    const CUresult status = read_visible(copy);
    free(copy);
    if (status) return status;
  } else {
    for (int i = 0; i < driver.gpu_count; ++i) driver.devices[i] = first_device_of(&driver.gpus[i]);
    driver.device_count = driver.gpu_count;
  }
  for (int i = 0; i < driver.device_count; ++i) {
    if (driver.devices[i].instance < 0) continue;
    driver.devices[0] = driver.devices[i];  // a process that sees a MIG instance sees nothing else
    driver.device_count = 1;
  }
  return driver.device_count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

static CUresult check_ready(void) {
  return driver.owner == getpid() && !driver.init_status ? CUDA_SUCCESS
                                                         : CUDA_ERROR_NOT_INITIALIZED;
}

static CUresult check_device(CUdevice device) {
  if (check_ready()) return check_ready();
  return device >= 0 && device < driver.device_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

static CUresult check_context(CUcontext context) {
  if (check_ready()) return check_ready();
  return context && context->references ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

#define TRY(call)                    \
  do {                               \
    const CUresult failure = (call); \
    if (failure) return failure;     \
  } while (0)
#define REQUIRE(argument) TRY((argument) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE)

static CUcontext current(void) { return depth ? stack[depth - 1] : NULL; }

static CUcontext retain(CUcontext context, CUdevice device) {
  const char* path = getenv("HVDTEST_GPU_LOG");
  context->device = device;
  if (context->references++ || !path) return context;
  FILE* log = fopen(path, "ae");
  if (!log) {  // a test must not conclude that nothing was touched
    perror(path);
    abort();
  }
  fprintf(log, "%d %d\n", driver.devices[device].gpu->number, driver.devices[device].instance);
  fclose(log);
  return context;
}

static CUresult release(CUcontext context) {
  pthread_mutex_lock(&lock);
  const CUresult status = check_context(context);
  if (!status) --context->references;
  pthread_mutex_unlock(&lock);
  return status;
}

static void parse_uuid(const char* text, CUuuid* uuid) {
  text += strlen("GPU-");
  for (size_t i = 0; i < sizeof uuid->bytes; ++i, text += 2) {
    text += *text == '-';
    sscanf(text, "%2hhx", (unsigned char*)&uuid->bytes[i]);
  }
}

void hvdtest_reset(void) {
  pthread_mutex_lock(&lock);
  memset(&driver, 0, sizeof driver);
  depth = 0;
  pthread_mutex_unlock(&lock);
}

int hvdtest_initialized(void) { return driver.owner != 0; }

int hvdtest_context_references(void) {
  int total = 0;
  pthread_mutex_lock(&lock);
  for (int i = 0; i < kMostContexts; ++i) total += driver.contexts[i].references;
  pthread_mutex_unlock(&lock);
  return total;
}

// Only the first call reads the variables, and a fork of its caller cannot use CUDA.
CUresult cuInit(unsigned flags) {
  REQUIRE(flags == 0);
  pthread_mutex_lock(&lock);
  if (!driver.owner) {
    driver.init_status = enumerate();
    driver.owner = getpid();
  }
  pthread_mutex_unlock(&lock);
  return driver.owner == getpid() ? driver.init_status : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDriverGetVersion(int* version) {
  REQUIRE(version);
  *version = 13000;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult status, const char** text) {
  REQUIRE(text);
  *text = NULL;
#define NAME_STATUS(name, value) \
  if (status == value) *text = "CUDA_" #name;
  STATUSES(NAME_STATUS)
  return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult status, const char** text) {
  return cuGetErrorName(status, text);
}

CUresult cuDeviceGetCount(int* count) {
  TRY(check_ready());
  REQUIRE(count);
  *count = driver.device_count;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  TRY(check_device(ordinal));
  REQUIRE(device);
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  TRY(check_device(device));
  REQUIRE(name && length > 0);
  snprintf(name, length, "Simulated GPU %d", driver.devices[device].gpu->number);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* id, int length, CUdevice device) {
  TRY(check_device(device));
  REQUIRE(id && length > 0);
  snprintf(id, length, "0000:%02X:00.0", driver.devices[device].gpu->number + 1);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  TRY(check_device(device));
  REQUIRE(uuid);
  parse_uuid(driver.devices[device].gpu->uuid, uuid);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  TRY(cuDeviceGetUuid(uuid, device));
  const Device found = driver.devices[device];
  if (found.instance >= 0) parse_uuid(found.gpu->instance_uuids[found.instance], uuid);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  TRY(check_device(device));
  REQUIRE(context);
  pthread_mutex_lock(&lock);
  *context = retain(&driver.contexts[device], device);
  pthread_mutex_unlock(&lock);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
  TRY(check_device(device));
  return release(&driver.contexts[device]);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  TRY(check_device(device));
  REQUIRE(flags && active);
  *flags = 0;
  *active = driver.contexts[device].references > 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
  TRY(check_context(context));
  if (depth == kMostContexts) return CUDA_ERROR_OUT_OF_MEMORY;
  stack[depth++] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext* context) {
  TRY(check_ready());
  if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
  if (context) *context = current();
  --depth;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  TRY(context ? check_context(context) : check_ready());
  if (depth) --depth;
  return context ? cuCtxPushCurrent_v2(context) : CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  TRY(check_ready());
  REQUIRE(context);
  *context = current();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  TRY(check_context(current()));
  REQUIRE(device);
  *device = current()->device;
  return CUDA_SUCCESS;
}

CUresult cuCtxCreate_v2(CUcontext* context, unsigned flags, CUdevice device) {
  TRY(check_device(device));
  REQUIRE(context);
  *context = NULL;
  pthread_mutex_lock(&lock);
  for (int i = kMostGpus; i < kMostContexts && !*context; ++i) {
    if (!driver.contexts[i].references) *context = retain(&driver.contexts[i], device);
  }
  pthread_mutex_unlock(&lock);
  return *context ? cuCtxPushCurrent_v2(*context) : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuCtxCreate_v4(CUcontext* context, CUctxCreateParams* parameters, unsigned flags,
                        CUdevice device) {
  return cuCtxCreate_v2(context, flags, device);
}

CUresult cuCtxDestroy_v2(CUcontext context) {
  TRY(release(context));
  if (current() == context) --depth;
  return CUDA_SUCCESS;
}

// cuda-bindings finds every function this way. Those that are missing here raise when called.
CUresult cuGetProcAddress_v2(const char* symbol, void** function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* found) {
#define ENTRY(name, suffix, since)    \
  {                                   \
    #name, (void*)name##suffix, since \
  }
  static const struct {
    const char* name;
    void* function;
    int since;  // the last entry that `version` allows wins
  } entries[] = {
      ENTRY(cuInit, , 0),
      ENTRY(cuDriverGetVersion, , 0),
      ENTRY(cuGetProcAddress, _v2, 12000),
      ENTRY(cuGetErrorName, , 0),
      ENTRY(cuGetErrorString, , 0),
      ENTRY(cuDeviceGetCount, , 0),
      ENTRY(cuDeviceGet, , 0),
      ENTRY(cuDeviceGetName, , 0),
      ENTRY(cuDeviceGetPCIBusId, , 0),
      ENTRY(cuDeviceGetUuid, , 0),
      ENTRY(cuDeviceGetUuid, _v2, 11040),
      ENTRY(cuDevicePrimaryCtxRetain, , 0),
      ENTRY(cuDevicePrimaryCtxRelease, _v2, 0),
      ENTRY(cuDevicePrimaryCtxGetState, , 0),
      ENTRY(cuCtxPushCurrent, _v2, 0),
      ENTRY(cuCtxPopCurrent, _v2, 0),
      ENTRY(cuCtxSetCurrent, , 0),
      ENTRY(cuCtxGetCurrent, , 0),
      ENTRY(cuCtxGetDevice, , 0),
      {"cuCtxGetDevice", NULL, 13000},
      ENTRY(cuCtxCreate, _v2, 0),
      {"cuCtxCreate", NULL, 11040},
      ENTRY(cuCtxCreate, _v4, 12050),
      ENTRY(cuCtxDestroy, _v2, 0),
  };
  REQUIRE(symbol && function);
  *function = NULL;
  for (size_t i = 0; i < sizeof entries / sizeof *entries; ++i) {
    if (!strcmp(symbol, entries[i].name) && entries[i].since <= version) {
      *function = entries[i].function;
    }
  }
  if (found) *found = *function == NULL;  // 1 is "symbol not found"
  return CUDA_SUCCESS;
}
