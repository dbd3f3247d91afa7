/* Reads the round trips of this process's TCP connections to other hosts. Included by
 * _native_resources.h. The watcher's thread calls this, since the sampling thread does not share
 * the job's descriptors. It only asks the kernel about them, so the job may close them meanwhile. */
#ifndef TICKTRACE_SOCKETS_H
#define TICKTRACE_SOCKETS_H

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdint.h>
#include <string.h>
#include <sys/socket.h>

enum {
    MAX_DESCRIPTORS = 1024,
    LOOKS_PER_SEARCH = 16, /* Each look tries this part of the descriptors for new connections. */
    IN_USE_MS = 1000,      /* since it has last sent. The kernel's figure for an idle one is old. */
    NO_CONNECTION = -1,
};

static struct {
    uint64_t look_count;
    char is_followed[MAX_DESCRIPTORS];
    /* A slow link slows all of its host's connections. Any other host has some that are quick. */
    int64_t least_round_trip_ns;
} connections;

/* The smoothed round trip of a connection, or 0 if it is idle. */
static int64_t round_trip_ns(int fd)
{
#ifdef __linux__
    struct tcp_info info = {0};
    socklen_t size = sizeof info;
    if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) == 0 &&
        info.tcpi_state == TCP_ESTABLISHED)
        return info.tcpi_last_data_sent < IN_USE_MS ? info.tcpi_rtt * 1000LL : 0;
#endif
    return NO_CONNECTION;
}

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} Address;

/* Whether it is in 127.0.0.0/8, as a socket of IPv4 or of IPv6 shows that. */
static int is_loopback(const Address *address)
{
    if (address->any.sa_family == AF_INET)
        return ntohl(address->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    const struct in6_addr *v6 = &address->v6.sin6_addr;
    return IN6_IS_ADDR_V4MAPPED(v6) && v6->s6_addr[12] == IN_LOOPBACKNET;
}

/* A connection within a host has a loopback address at one end, or the same address at both. */
static int leaves_host(int fd)
{
    Address own, peer;
    if (getsockname(fd, &own.any, &(socklen_t){sizeof own}) < 0 ||
        getpeername(fd, &peer.any, &(socklen_t){sizeof peer}) < 0 || is_loopback(&own) ||
        is_loopback(&peer))
        return 0;
    if (own.any.sa_family == AF_INET)
        return own.v4.sin_addr.s_addr != peer.v4.sin_addr.s_addr;
    return memcmp(&own.v6.sin6_addr, &peer.v6.sin6_addr, sizeof own.v6.sin6_addr) != 0;
}

/* While no connection is in use, as in the middle of a long step, the last figure stays. */
static void look_at_connections(void)
{
    uint64_t look = connections.look_count++;
    int64_t least_ns = INT64_MAX;
    for (int fd = 0; fd < MAX_DESCRIPTORS; fd++) {
        int is_searched = !look || (look + fd) % LOOKS_PER_SEARCH == 0;
        if (!is_searched && !connections.is_followed[fd])
            continue;
        int64_t trip_ns = round_trip_ns(fd);
        if (trip_ns == NO_CONNECTION || (trip_ns && is_searched))
            connections.is_followed[fd] = trip_ns != NO_CONNECTION && leaves_host(fd);
        if (trip_ns && connections.is_followed[fd])
            least_ns = Py_MIN(least_ns, trip_ns);
    }
    if (least_ns < INT64_MAX)
        __atomic_store_n(&connections.least_round_trip_ns, least_ns, __ATOMIC_RELAXED);
}

#endif
