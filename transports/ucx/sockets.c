#include "ucx/files.h"
#include "ucx/worker.h"

#include <errno.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define MOST_DESCRIPTORS (1 << 20) /* the kernel's default limit */
#define ACCEPT_PAUSE_NS 5000000

/* ---- Owners ---- */

/* By descriptor, or 0. There is no lock, since UCX's thread writes here and a forked child reads.
 * Pages cost nothing until they are used. */
static _Atomic uint32_t owners[MOST_DESCRIPTORS];
static _Atomic int owners_end;

static uint32_t owner_of(int descriptor)
{
    return descriptor >= 0 && descriptor < owners_end ? owners[descriptor] : 0;
}

static int own(int descriptor, uint32_t owner)
{
    if (descriptor < 0 || descriptor >= MOST_DESCRIPTORS)
        return descriptor;
    owners[descriptor] = owner;
    for (int end = owners_end; end <= descriptor;)
        atomic_compare_exchange_weak(&owners_end, &end, descriptor + 1);
    return descriptor;
}

void sockets_init(struct sockets *sockets)
{
    static _Atomic uint32_t last_owner;
    *sockets = (struct sockets){.owner = ++last_owner, .lent = -1};
}

void sockets_close(struct sockets *sockets)
{
    for (int descriptor = 0; descriptor < owners_end; descriptor++)
        if (owners[descriptor] == sockets->owner)
            close(own(descriptor, 0));
    sockets->spare_count = 0;
}

void sockets_claim(struct sockets *sockets, int socket)
{
    own(socket, sockets->owner);
    if (socket == sockets->lent)
        sockets->lent = -1;
}

static int hook_listen(int socket, int backlog)
{
    if (calling)
        sockets_claim(&calling->sockets, socket);
    return listen(socket, backlog);
}

/* ---- Spares ---- */

static int make_socket(int family, int type, int protocol)
{
    unsigned plugs = stdio_plug();
    return stdio_unplug(plugs, socket(family, type | SOCK_CLOEXEC, protocol));
}

static bool is_shortage(int error)
{
    return error == EMFILE || error == ENFILE || error == ENOBUFS || error == ENOMEM;
}

bool sockets_restock(struct sockets *sockets)
{
    while (sockets->spare_count < SPARE_SOCKETS) {
        int spare = make_socket(AF_INET, SOCK_STREAM, 0);
        if (spare < 0)
            return !is_shortage(errno);
        sockets->spares[sockets->spare_count++] = own(spare, sockets->owner);
    }
    return true;
}

bool sockets_suffice(struct sockets *sockets)
{
    bool suffice = sockets_restock(sockets);
    int trials[2];
    for (int i = 0; i < 2; i++)
        if ((trials[i] = make_socket(AF_INET, SOCK_STREAM, 0)) < 0 && is_shortage(errno))
            suffice = false;
    for (int i = 0; i < 2; i++)
        if (trials[i] >= 0)
            close(trials[i]);
    return suffice;
}

static int hook_socket(int family, int type, int protocol)
{
    int descriptor = make_socket(family, type, protocol);
    if (!calling)
        return descriptor;
    struct sockets *sockets = &calling->sockets;
    while (descriptor < 0 && is_shortage(errno) && sockets->spare_count) {
        int spare = sockets->spares[--sockets->spare_count];
        if (family == AF_INET && type == SOCK_STREAM)
            return sockets->lent = spare;
        close(own(spare, 0));
        descriptor = make_socket(family, type, protocol);
    }
    return descriptor;
}

/* Most of UCX's sockets serve one ioctl. */
static int hook_close(int descriptor)
{
    struct sockets *sockets = calling ? &calling->sockets : NULL;
    if (sockets && descriptor >= 0 && descriptor == sockets->lent) {
        sockets->lent = -1;
        if (sockets->spare_count < SPARE_SOCKETS) {
            sockets->spares[sockets->spare_count++] = descriptor;
            return 0;
        }
    }
    return close(owner_of(descriptor) ? own(descriptor, 0) : descriptor);
}

/* libc's own makes a socket, and UCX takes its failure for a peer that cannot be reached. */
static unsigned hook_if_nametoindex(const char *name)
{
    struct ifreq request = {0};
    unsigned index = if_nametoindex(name);
    if (index || !calling || !calling->sockets.spare_count)
        return index;
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    return ioctl(calling->sockets.spares[0], SIOCGIFINDEX, &request) == 0
               ? (unsigned)request.ifr_ifindex
               : 0;
}

/* ---- Accepting, on UCX's own thread ---- */

static _Thread_local bool accept_failed;

/* UCX closes its listener after any error but EAGAIN. This way the connection stays queued. */
static int hook_accept(int listener, struct sockaddr *address, socklen_t *length)
{
    unsigned plugs = stdio_plug();
    int descriptor = stdio_unplug(plugs, accept4(listener, address, length, SOCK_CLOEXEC));
    if (descriptor < 0) {
        accept_failed = errno != EAGAIN;
        errno = EAGAIN;
    }
    return own(descriptor, owner_of(listener));
}

/* The listener then stays readable. The thread pauses here, where it holds no lock. */
static int hook_epoll_wait(int epoll, struct epoll_event *events, int most, int timeout_ms)
{
    if (timeout_ms && accept_failed) {
        accept_failed = false;
        nanosleep(&(struct timespec){.tv_nsec = ACCEPT_PAUSE_NS}, NULL);
    }
    return epoll_wait(epoll, events, most, timeout_ms);
}

const struct hook socket_hooks[] = {HOOK("listen", hook_listen),
                                    HOOK("socket", hook_socket),
                                    HOOK("close", hook_close),
                                    HOOK("if_nametoindex", hook_if_nametoindex),
                                    HOOK("accept", hook_accept),
                                    HOOK("epoll_wait", hook_epoll_wait),
                                    {0}};

/* ---- Stuck connections ---- */

static void shut_if_stuck(int socket, uint64_t stuck_ns)
{
    struct tcp_info info = {0};
    socklen_t length = sizeof info;
    int queued = 0;
    if (getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &length) != 0 ||
        ioctl(socket, SIOCOUTQ, &queued) != 0 || !queued)
        return;
    /* Either nothing is acknowledged, or the peer's window stays shut. */
    uint64_t idle_ms = info.tcpi_unacked ? info.tcpi_last_ack_recv : info.tcpi_last_data_sent;
    if (idle_ms * 1000000 >= stuck_ns)
        shutdown(socket, SHUT_RDWR);
}

void sockets_shut_stuck(const struct sockets *sockets, uint64_t stuck_ns)
{
    for (int descriptor = 0; descriptor < owners_end; descriptor++)
        if (owners[descriptor] == sockets->owner)
            shut_if_stuck(descriptor, stuck_ns);
}
