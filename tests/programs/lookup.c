/* Finds the verbs at run time, as NCCL does: `lookup LIBRARY`. It links with neither library. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include <infiniband/verbs.h>

int main(int argc, char **argv)
{
	void *library = dlopen(argv[argc - 1], RTLD_NOW);
	if (!library)
		return 1;
	if (strstr(argv[argc - 1], "rdmacm")) {
		struct ibv_context **(*contexts)(int *) = dlvsym(library, "rdma_get_devices", "RDMACM_1.0");
		return puts(contexts(NULL)[0]->device->name) < 0;
	}
	struct ibv_device **(*list)(int *) = dlvsym(library, "ibv_get_device_list", "IBVERBS_1.1");
	struct ibv_context *(*open_device)(struct ibv_device *) = dlsym(library, "ibv_open_device");
	return puts(open_device(list(NULL)[0])->device->name) < 0;
}
