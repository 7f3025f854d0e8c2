#include "progress/service.h"

#include "base/error.h"
#include "base/os.h"
#include "host/life.h"

#include <errno.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum pace { PACE_ASLEEP, PACE_TICKING, PACE_REQUESTED };

static struct {
    pthread_mutex_t lifetime; /* guards `users`, and is taken before `mutex` */
    unsigned users;
    pthread_t thread;
    _Atomic uint32_t started;
    int epoll, wake;

    pthread_mutex_t mutex; /* guards the rest */
    struct list sources, clients;
    uint64_t removals; /* events from before a removal may point to freed memory */
    bool stopping;

    _Atomic int pace;
} service = {.lifetime = PTHREAD_MUTEX_INITIALIZER,
             .mutex = PTHREAD_MUTEX_INITIALIZER,
             .epoll = -1,
             .wake = -1,
             .sources = {&service.sources, &service.sources},
             .clients = {&service.clients, &service.clients}};

void service_lock(void)
{
    pthread_mutex_lock(&service.mutex);
}

void service_unlock(void)
{
    pthread_mutex_unlock(&service.mutex);
}

void service_request_tick(void)
{
    /* [requested] Pairs with the exchange in run_clients(), which then sees the caller's work. */
    if (atomic_exchange(&service.pace, PACE_REQUESTED) == PACE_ASLEEP)
        event_signal(service.wake);
}

/* Gives epoll's timeout. */
static int run_clients(void)
{
    bool requested = atomic_exchange(&service.pace, PACE_TICKING) == PACE_REQUESTED;
    uint64_t now = clock_ns();
    /* One more tick after a request spares a busy caller the next system call. */
    uint64_t due = requested ? now + SERVICE_TICK_NS : UINT64_MAX;
    LIST_EACH (node, &service.clients) {
        struct service_client *client = CONTAINER_OF(node, struct service_client, node);
        due = min_u64(due, client->run(client, now));
    }
    now = clock_ns();
    if (due <= now + SERVICE_TICK_NS)
        return due > now;
    if (!atomic_compare_exchange_strong(&service.pace, &(int){PACE_TICKING}, PACE_ASLEEP))
        return 1;
    return due == UINT64_MAX ? -1 : (int)((due - now) / MILLISECOND_NS + 1);
}

static void *serve(void *unused)
{
    struct epoll_event events[16];
    pthread_setname_np(pthread_self(), "smi-service");
    service_lock();
    life_bind_thread();
    atomic_store(&service.started, 1);
    futex_wake(&service.started, FUTEX_EVERYONE);
    while (!service.stopping) {
        int timeout_ms = run_clients();
        uint64_t removals = service.removals;
        service_unlock();
        int count = epoll_wait(service.epoll, events, COUNT_OF(events), timeout_ms);
        service_lock();
        for (int i = 0; i < count && removals == service.removals; i++) {
            struct service_source *source = events[i].data.ptr;
            if (source)
                source->ready(source);
            else
                event_clear(service.wake);
        }
    }
    service_unlock();
    return unused;
}

static void close_descriptors(void)
{
    close_descriptor(&service.wake);
    close_descriptor(&service.epoll);
}

static smi_status start(void)
{
    service.stopping = false;
    atomic_store(&service.started, 0);
    service.epoll = above_stdio(epoll_create1(EPOLL_CLOEXEC));
    service.wake = service.epoll < 0 ? -1 : above_stdio(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (service.wake >= 0 && epoll_ctl(service.epoll, EPOLL_CTL_ADD, service.wake,
                                       &(struct epoll_event){.events = EPOLLIN}) == 0) {
        int result = start_thread(&service.thread, serve, NULL);
        while (result == 0 && !atomic_load(&service.started))
            futex_wait(&service.started, 0, FUTEX_EVERYONE, UINT64_MAX);
        if (result == 0)
            return SMI_OK;
        errno = result;
    }
    smi_status status = fail_errno("cannot start the service thread");
    close_descriptors();
    return status;
}

smi_status service_acquire(void)
{
    pthread_mutex_lock(&service.lifetime);
    smi_status status = service.users ? SMI_OK : start();
    service.users += status == SMI_OK;
    pthread_mutex_unlock(&service.lifetime);
    return status;
}

void service_release(void)
{
    pthread_mutex_lock(&service.lifetime);
    if (--service.users == 0) {
        service_lock();
        service.stopping = true;
        service_unlock();
        event_signal(service.wake);
        pthread_join(service.thread, NULL);
        close_descriptors();
    }
    pthread_mutex_unlock(&service.lifetime);
}

smi_status service_add_source(struct service_source *source, int descriptor)
{
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = source};
    if (epoll_ctl(service.epoll, EPOLL_CTL_ADD, descriptor, &event) != 0) {
        smi_status status = fail_errno("cannot watch a descriptor");
        close(descriptor);
        return status;
    }
    source->descriptor = descriptor;
    list_append(&service.sources, &source->node);
    return SMI_OK;
}

void service_remove_source(struct service_source *source)
{
    if (!list_remove(&source->node))
        return;
    epoll_ctl(service.epoll, EPOLL_CTL_DEL, source->descriptor, NULL);
    close_descriptor(&source->descriptor);
    service.removals++;
}

void service_watch(struct service_source *source)
{
    epoll_ctl(service.epoll, EPOLL_CTL_ADD, source->descriptor,
              &(struct epoll_event){.events = EPOLLIN, .data.ptr = source});
}

void service_unwatch(struct service_source *source)
{
    epoll_ctl(service.epoll, EPOLL_CTL_DEL, source->descriptor, NULL);
}

void service_add_client(struct service_client *client)
{
    list_append(&service.clients, &client->node);
}

void service_before_fork(void)
{
    pthread_mutex_lock(&service.lifetime);
    service_lock();
}

void service_after_fork(bool child)
{
    if (child) {
        LIST_EACH (node, &service.sources)
            close_descriptor(&CONTAINER_OF(node, struct service_source, node)->descriptor);
        LIST_EACH (node, &service.clients)
            list_remove(node);
        list_init(&service.sources);
        close_descriptors();
        service.users = 0;
    }
    service_unlock();
    pthread_mutex_unlock(&service.lifetime);
}
