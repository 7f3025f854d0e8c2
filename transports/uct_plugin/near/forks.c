/* A peer learns of a death when a socket closes, so a forked child must not keep a copy. */
#include "uct_plugin/near/parts.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct list guards = {&guards, &guards};

static void lock(void)
{
    pthread_mutex_lock(&mutex);
}

static void unlock(void)
{
    pthread_mutex_unlock(&mutex);
}

static void close_in_child(void)
{
    LIST_EACH (node, &guards)
        close_descriptor(CONTAINER_OF(node, struct fork_guard, node)->socket);
    unlock();
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(lock, unlock, close_in_child);
}

void fork_guard_begin(struct fork_guard *guard, int *socket)
{
    *socket = -1;
    guard->socket = socket;
    lock();
    list_append(&guards, &guard->node);
    unlock();
}

void fork_guard_close(struct fork_guard *guard)
{
    lock();
    close_descriptor(guard->socket);
    list_remove(&guard->node);
    unlock();
}
