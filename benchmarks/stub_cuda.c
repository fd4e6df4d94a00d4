/* A libcuda.so.1 that accepts every kernel and runs none: just what Triton's launcher calls. */

#include <stddef.h>

/* Called at each launch, if set. */
void (*on_launch)(void *config, void *function, void **parameters) = NULL;

static size_t handles = 0;

int cuCtxGetCurrent(size_t *context) { *context = 1; return 0; }
int cuModuleLoadData(size_t *module, const void *code) { *module = ++handles; return 0; }
int cuModuleGetFunction(size_t *function, size_t module, const char *name) { *function = module; return 0; }
int cuModuleUnload(size_t module) { return 0; }
int cuFuncGetAttribute(int *value, int attribute, size_t function) { *value = 1024; return 0; }
int cuDeviceGet(int *device, int number) { *device = number; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 48 * 1024; return 0; }
int cuPointerGetAttribute(size_t *value, int attribute, size_t pointer) { *value = pointer; return 0; }

int cuLaunchKernelEx(void *config, void *function, void **parameters, void **extra) {
    if (on_launch) on_launch(config, function, parameters);
    return 0;
}
