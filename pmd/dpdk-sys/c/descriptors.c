/* Every descriptor that DPDK opens is closed by exec. Its sockets and devices are also noted, so that a forked child
 * can close them: a copy there would hide the parent's death from a peer, and keep the device busy. */
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/if_packet.h>
#include <stdarg.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "shim.h"

int __real_socket(int family, int type, int protocol);
int __real_open64(const char *path, int flags, ...);
int __real_close(int fd);
int __real_eventfd(unsigned count, int flags);
int __real_memfd_create(const char *name, unsigned flags);
int __real_timerfd_create(int clock, int flags);
__attribute__((weak)) int __real_xsk_socket__fd(const void *socket);

#define MAX_NOTED (1 << 20)

/* For each descriptor: 0, HELD, or for a queue's a number that grows with each one opened. */
static uint16_t noted[MAX_NOTED];
static int highest;
static uint16_t next_queue;
enum { HELD = 1 };

static int note(int fd, bool queue)
{
	if (fd < 0 || fd >= MAX_NOTED)
		return fd;
	noted[fd] = queue ? HELD + ++next_queue : HELD;
	for (int seen = highest; fd > seen;)
		if (__atomic_compare_exchange_n(&highest, &seen, fd, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
			break;
	return fd;
}

size_t weft_take_queue_descriptors(int *out, size_t capacity)
{
	size_t count = 0;

	for (unsigned turn = 1; turn <= next_queue; turn++)
		for (int fd = 0; fd <= highest; fd++)
			if (noted[fd] == HELD + turn) {
				noted[fd] = HELD;
				if (count < capacity)
					out[count++] = fd;
			}
	next_queue = 0;
	return count;
}

int __wrap_close(int fd)
{
	if (fd >= 0 && fd < MAX_NOTED)
		noted[fd] = 0;
	return __real_close(fd);
}

void weft_close_descriptors(void)
{
	for (int fd = 0; fd <= highest; fd++)
		if (noted[fd])
			__wrap_close(fd);
}

/* af_packet would hear every interface until it binds, and then also what the host sends. */
static int packet_socket(int type)
{
	struct sock_filter incoming_only[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, SKF_AD_OFF + SKF_AD_PKTTYPE),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, PACKET_OUTGOING, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, 0),
		BPF_STMT(BPF_RET | BPF_K, UINT32_MAX),
	};
	struct sock_fprog filter = {RTE_DIM(incoming_only), incoming_only};
	int fd = __real_socket(AF_PACKET, type, 0);

	if (fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof(filter)) != 0) {
		__real_close(fd);
		return -1;
	}
	return note(fd, true);
}

int __wrap_socket(int family, int type, int protocol)
{
	type |= SOCK_CLOEXEC;
	return family == AF_PACKET ? packet_socket(type) : note(__real_socket(family, type, protocol), false);
}

int __wrap_accept(int fd, struct sockaddr *address, socklen_t *len)
{
	return note(accept4(fd, address, len, SOCK_CLOEXEC), false);
}

int __wrap_open64(const char *path, int flags, ...)
{
	va_list arguments;

	va_start(arguments, flags);
	mode_t mode = flags & O_CREAT ? va_arg(arguments, mode_t) : 0;
	va_end(arguments);

	int fd = __real_open64(path, flags | O_CLOEXEC, mode);
	bool tap = strcmp(path, "/dev/net/tun") == 0;

	return tap || strncmp(path, "/dev/vfio/", strlen("/dev/vfio/")) == 0 ? note(fd, tap) : fd;
}

/* libxdp opens this socket itself. */
int __wrap_xsk_socket__fd(const void *socket)
{
	int fd = __real_xsk_socket__fd(socket);

	if (fd >= 0 && fd < MAX_NOTED && !noted[fd])
		fcntl(note(fd, true), F_SETFD, FD_CLOEXEC);
	return fd;
}

int __wrap_pipe(int fds[2])
{
	return pipe2(fds, O_CLOEXEC);
}

int __wrap_dup(int fd)
{
	return note(fcntl(fd, F_DUPFD_CLOEXEC, 0), false);
}

int __wrap_epoll_create(void)
{
	return epoll_create1(EPOLL_CLOEXEC);
}

int __wrap_eventfd(unsigned count, int flags)
{
	return __real_eventfd(count, flags | EFD_CLOEXEC);
}

int __wrap_memfd_create(const char *name, unsigned flags)
{
	return __real_memfd_create(name, flags | MFD_CLOEXEC);
}

int __wrap_timerfd_create(int clock, int flags)
{
	return __real_timerfd_create(clock, flags | TFD_CLOEXEC);
}
