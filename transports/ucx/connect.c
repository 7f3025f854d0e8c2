#include "ucx/connect.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <time.h>

#define SYN_RETRIES 2 /* before starting afresh, since the kernel's pauses double */
#define MOST_PAUSE_NS 250000000

struct attempt {
    struct attempt *next;
    int socket;
    struct sockaddr_storage address;
    socklen_t address_bytes;
    uint64_t start_ns, due_ns;
    int epoll; /* where UCX believes the socket to be, and for what */
    struct epoll_event event;
};

static uint64_t clock_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static bool may_pass(int error)
{
    switch (error) {
    case EINPROGRESS:
    case EALREADY:
    case EINTR:
    case ETIMEDOUT:
    case EHOSTUNREACH:
    case EHOSTDOWN:
    case ENETUNREACH:
    case ENETDOWN:
    case ENONET:
    case EADDRNOTAVAIL:
    case EAGAIN:
    case ENOBUFS:
    case ENOMEM: return true;
    default: return false;
    }
}

static int hook_connect(int socket, const struct sockaddr *address, socklen_t bytes)
{
    struct ucx *ucx = calling;
    if (ucx)
        sockets_claim(&ucx->sockets, socket);
    bool ours = ucx && (address->sa_family == AF_INET || address->sa_family == AF_INET6) &&
                bytes <= sizeof(struct sockaddr_storage) && fcntl(socket, F_GETFL) & O_NONBLOCK;
    int result = connect(socket, address, bytes);
    struct attempt *attempt =
        ours && result != 0 && may_pass(errno) ? ucx->host->reserve_malloc(sizeof *attempt) : NULL;
    if (!attempt)
        return result;
    *attempt = (struct attempt){.next = ucx->attempts,
                                .socket = socket,
                                .address_bytes = bytes,
                                .start_ns = clock_ns(),
                                .epoll = -1};
    memcpy(&attempt->address, address, bytes);
    ucx->attempts = attempt;
    setsockopt(socket, IPPROTO_TCP, TCP_SYNCNT, &(int){SYN_RETRIES}, sizeof(int));
    errno = EINPROGRESS;
    return -1;
}

static void remove_attempt(struct ucx *ucx, struct attempt **link)
{
    struct attempt *attempt = *link;
    *link = attempt->next;
    ucx->host->reserve_free(attempt);
}

/* UCX adds a socket as soon as it is connecting, and deletes it before closing it. */
static int hook_epoll_ctl(int epoll, int operation, int socket, struct epoll_event *event)
{
    struct ucx *ucx = calling;
    struct attempt **link = ucx ? &ucx->attempts : NULL;
    while (link && *link && (*link)->socket != socket)
        link = &(*link)->next;
    if (!link || !*link)
        return epoll_ctl(epoll, operation, socket, event);
    if (operation == EPOLL_CTL_DEL) {
        remove_attempt(ucx, link);
        return 0;
    }
    (*link)->epoll = epoll;
    (*link)->event = *event;
    return 0;
}

/* Gives true once UCX has the socket. Connecting again tells how the last try has fared, and after
 * a failure it starts the next. */
static bool pursue(struct attempt *attempt, uint64_t now_ns)
{
    uint64_t pause_ns = (now_ns - attempt->start_ns) / 8;
    attempt->due_ns = now_ns + (pause_ns < MOST_PAUSE_NS ? pause_ns : MOST_PAUSE_NS);
    if (connect(attempt->socket, (struct sockaddr *)&attempt->address, attempt->address_bytes) !=
            0 &&
        may_pass(errno))
        return false;
    return epoll_ctl(attempt->epoll, EPOLL_CTL_ADD, attempt->socket, &attempt->event) == 0;
}

void attempts_pursue(struct ucx *ucx)
{
    uint64_t now_ns = clock_ns();
    for (struct attempt **link = &ucx->attempts; *link;)
        if (now_ns >= (*link)->due_ns && pursue(*link, now_ns))
            remove_attempt(ucx, link);
        else
            link = &(*link)->next;
}

const struct hook connect_hooks[] = {
    HOOK("connect", hook_connect), HOOK("epoll_ctl", hook_epoll_ctl), {0}};
