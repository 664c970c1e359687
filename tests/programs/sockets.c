/* An ordinary socket program, which knows nothing of RDMA. The server echoes, and the client checks what comes back. */
#include "common.h"

enum { TOTAL = 3 << 20, PIECE = 50001, DATAGRAM = 900, ROUNDS = 200 };

static uint8_t sent[TOTAL], echoed[TOTAL];

static struct sockaddr_in server_address(void)
{
	struct sockaddr_in server = {.sin_family = AF_INET, .sin_port = htons(7471)};
	CHECK(inet_pton(AF_INET, address, &server.sin_addr) == 1);
	return server;
}

static int listen_for_clients(void)
{
	struct sockaddr_in server = server_address();
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	CHECK(!setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
	CHECK(!bind(listener, (struct sockaddr *)&server, sizeof(server)) && !listen(listener, 8));
	return listener;
}

/* Returns the result of `connect`. */
static int dial(int fd)
{
	struct sockaddr_in server = server_address();
	return connect(fd, (struct sockaddr *)&server, sizeof(server));
}

static void write_all(int fd, const uint8_t *bytes, size_t len)
{
	for (ssize_t count; len; bytes += count, len -= count)
		CHECK((count = write(fd, bytes, len)) > 0);
}

static void echo_until_closed(int fd)
{
	ssize_t count;
	while ((count = read(fd, echoed, PIECE)) > 0)
		write_all(fd, echoed, count);
	CHECK(count == 0 && !close(fd));
}

/* Sends each piece, and reads it back before the next. */
static void exchange(int fd)
{
	fill(sent, TOTAL, fd);
	for (size_t at = 0; at < TOTAL; at += PIECE) {
		ssize_t len = TOTAL - at < PIECE ? TOTAL - at : PIECE;
		write_all(fd, sent + at, len);
		CHECK(recv(fd, echoed + at, len, MSG_WAITALL) == len);
	}
	CHECK(holds(echoed, TOTAL, fd));
}

/* Keeps the connection open, for the test to ask `weft stat`. */
static void await_test(void)
{
	puts("all echoed");
	await_file("finish");
}

CASE(blocking)
{
	if (is_server)
		return echo_until_closed(accept(listen_for_clients(), NULL, NULL));

	int fd = socket(AF_INET, SOCK_STREAM, 0);
	CHECK(!dial(fd));
	exchange(fd);
	await_test();
	CHECK(!shutdown(fd, SHUT_WR) && read(fd, echoed, 1) == 0 && !close(fd));
}

/* The client never blocks but in `poll`, and sends while it receives. */
CASE(polled)
{
	if (is_server)
		return echo_until_closed(accept(listen_for_clients(), NULL, NULL));

	int fd = socket(AF_INET, SOCK_STREAM, 0);
	CHECK(!fcntl(fd, F_SETFL, O_NONBLOCK) && (!dial(fd) || errno == EINPROGRESS));
	fill(sent, TOTAL, 0);

	for (size_t out = 0, in = 0; in < TOTAL;) {
		struct pollfd ready = {fd, POLLIN | (out < TOTAL ? POLLOUT : 0), 0};
		CHECK(poll(&ready, 1, -1) == 1 && !(ready.revents & (POLLERR | POLLHUP)));

		ssize_t written = ready.revents & POLLOUT ? write(fd, sent + out, TOTAL - out) : 0;
		CHECK(written >= 0 || errno == EAGAIN);
		out += written > 0 ? written : 0;

		ssize_t got = ready.revents & POLLIN ? read(fd, echoed + in, TOTAL - in) : 0;
		CHECK(got >= 0 || errno == EAGAIN);
		in += got > 0 ? got : 0;
	}
	CHECK(holds(echoed, TOTAL, 0));
	await_test();
	CHECK(!close(fd));
}

/* The server gives each of two connections, one after the other, to a child. */
CASE(forking)
{
	int listener = is_server ? listen_for_clients() : -1;
	for (int round = 0; round < 2; round++) {
		int fd = is_server ? accept(listener, NULL, NULL) : socket(AF_INET, SOCK_STREAM, 0), status;
		if (!is_server) {
			CHECK(!dial(fd));
			exchange(fd);
		} else if (fork()) {
			CHECK(wait(&status) > 0 && status == 0);
		} else {
			echo_until_closed(fd);
			exit(0);
		}
		CHECK(!close(fd));
	}
}

/* The server is not under librspreload, so the client's rsocket is refused and it takes the kernel's TCP. */
CASE(falling_back)
{
	if (is_server)
		return echo_until_closed(accept(listen_for_clients(), NULL, NULL));

	int fd = socket(AF_INET, SOCK_STREAM, 0);
	CHECK(!dial(fd));
	exchange(fd);
	CHECK(!close(fd));
}

/* Sends a datagram, and checks the answer. A first one goes through the kernel, while rsockets finds the queue pair. */
static void bounce(int fd, const struct sockaddr_in *peer, unsigned seed)
{
	fill(sent, DATAGRAM, seed);
	CHECK(sendto(fd, sent, DATAGRAM, 0, (struct sockaddr *)peer, sizeof(*peer)) == DATAGRAM);
	CHECK(recv(fd, echoed, TOTAL, 0) == DATAGRAM && holds(echoed, DATAGRAM, seed));
}

CASE(datagrams)
{
	struct sockaddr_in server = server_address(), peer;
	int fd = socket(AF_INET, SOCK_DGRAM, 0);
	if (!is_server) {
		/* rsockets would give the server port 0 for a socket that has none yet. */
		CHECK(!dial(fd));
		for (unsigned round = 0; round < ROUNDS; round++)
			bounce(fd, &server, round);
		return;
	}

	/* A socket can send to itself. */
	CHECK(!bind(fd, (struct sockaddr *)&server, sizeof(server)));
	bounce(fd, &server, 0);
	puts("listening on a datagram socket");

	for (unsigned round = 0; round < ROUNDS; round++) {
		socklen_t len = sizeof(peer);
		CHECK(recvfrom(fd, echoed, TOTAL, 0, (struct sockaddr *)&peer, &len) == DATAGRAM);
		CHECK(sendto(fd, echoed, DATAGRAM, 0, (struct sockaddr *)&peer, len) == DATAGRAM);
	}
	CHECK(!close(fd));
}
