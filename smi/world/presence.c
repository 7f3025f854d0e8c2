#include "world/presence.h"

#include "host/placement.h"
#include "host/socket.h"
#include "monitor/monitor.h"
#include "progress/autoflush.h"
#include "progress/interrupt.h"
#include "progress/task.h"
#include "progress/worker.h"
#include "stall/stall.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* ---- The bell ---- */

static void answer_bell(struct service_source *source)
{
    struct presence *presence = CONTAINER_OF(source, struct presence, bell);
    struct world *world = presence->world;
    /* Bounded, since any process may send here. */
    for (int datagrams = 0; datagrams < 16; datagrams++) {
        struct note note = {0};
        if (recv(source->descriptor, &note, sizeof note, 0) < 0)
            break;
        if (presence->client.node.next && note.token == world->hub.board->header->token &&
            (unsigned)note.source < (unsigned)world->comm.size)
            stalls_take_note(world, &note);
    }
    atomic_fetch_add(&world->hub.slot->heartbeat, 1);
    /* The clients run next, and see whatever a ringer did before it found this set. */
    atomic_store(&world->hub.slot->service_kicked, 0);
}

/* ---- The counters ---- */

/* An anonymous file, or -1: the number of paths as a size_t, those, and then the ends' records. */
static int write_stats(struct world *world)
{
    size_t room = 0;
    size_t count = 0;
    size_t paths = 0;
    hub_dispatch(&world->hub);
    smi_get_stats(&world->comm, NULL, 0, 0, &room);
    smi_get_paths(&world->comm, NULL, 0, 0, &paths); /* only this thread changes their number */
    size_t before = sizeof paths + paths * sizeof(smi_path);
    size_t *report = malloc(before + room * sizeof(smi_stats));
    int file = report ? above_stdio(memfd_create("smi-stats", MFD_CLOEXEC)) : -1;
    if (file >= 0) {
        smi_path *first = (smi_path *)(report + 1);
        smi_get_paths(&world->comm, first, sizeof *first, paths, report);
        smi_get_stats(&world->comm, (smi_stats *)(first + paths), sizeof(smi_stats), room, &count);
        size_t bytes = before + min_u64(count, room) * sizeof(smi_stats);
        if (board_reserve(file, 0, bytes) || pwrite(file, report, bytes, 0) != (ssize_t)bytes)
            close_descriptor(&file);
    }
    free(report);
    return file;
}

static void listen_for_stats(struct presence *presence)
{
    struct hub *hub = &presence->world->hub;
    int listener;
    if (!socket_bind(address_of_stats(hub->board->id, hub->rank), SOCK_STREAM, &listener))
        service_add_source(&presence->stats, listener);
}

static void answer_stats(struct service_source *source)
{
    struct presence *presence = CONTAINER_OF(source, struct presence, stats);
    int connection;
    smi_status status = socket_accept(source->descriptor, &connection);
    if (status > SMI_AGAIN) { /* with no descriptor to spare, only this turns the caller away */
        service_remove_source(source);
        listen_for_stats(presence);
    }
    if (status)
        return;
    int files[2] = {write_stats(presence->world), presence->world->hub.board->descriptor};
    if (files[0] >= 0)
        socket_send_descriptors(connection, files, 2);
    close_descriptor(&files[0]);
    close(connection);
}

/* ---- The next rank ---- */

static void bury_successor(struct service_source *source)
{
    struct presence *presence = CONTAINER_OF(source, struct presence, successor);
    struct hub *hub = &presence->world->hub;
    service_remove_source(source);
    /* Every death marks the rank's life first, so a process id that was reused fools nobody. */
    life_sweep(hub->board, hub->socket);
}

static void watch_successor(struct presence *presence)
{
    struct hub *hub = &presence->world->hub;
    presence->gone_seen = atomic_load(&hub->board->header->gone);
    int next = life_neighbour(hub->board, hub->rank, 1);
    if (next == presence->watched)
        return;
    presence->watched = next;
    service_remove_source(&presence->successor);
    if (next < 0)
        return;
    const struct board_slot *slot = &hub->board->slots[next];
    bool visible = slot->pid_namespace == hub->slot->pid_namespace && slot->pid != hub->slot->pid;
    int process = visible ? open_pidfd(slot->pid) : -1;
    if (process >= 0)
        service_add_source(&presence->successor, process);
    if (life_ended(&hub->board->lives[next]))
        life_sweep(hub->board, hub->socket);
}

static uint64_t serve(struct service_client *client, uint64_t now_ns)
{
    struct presence *presence = CONTAINER_OF(client, struct presence, client);
    struct hub *hub = &presence->world->hub;
    uint64_t due_ns =
        min_u64(monitor_serve(presence->world, now_ns), stalls_serve(presence->world, now_ns));
    while (presence->gone_seen != atomic_load(&hub->board->header->gone))
        watch_successor(presence);
    if (!atomic_load(&hub->slot->service_wanted))
        return due_ns;
    if (now_ns >= presence->sweep_ns) {
        presence->sweep_ns = now_ns + SWEEP_INTERVAL_NS;
        life_sweep(hub->board, hub->socket);
        stalls_sweep(presence->world);
    }
    hub_dispatch(hub);
    return min_u64(min_u64(due_ns, presence->sweep_ns), tasks_serve(hub, now_ns));
}

/* ---- Coming and going ---- */

static smi_status take_slot(struct presence *presence, struct world *world)
{
    struct hub *hub = &world->hub;
    struct board_life *life = &hub->board->lives[hub->rank];
    if (atomic_load(&life->state) != RANK_ABSENT || !life_hold(&presence->hold, life))
        return SMI_ERR_BUSY;
    atomic_compare_exchange_strong(&life->state, &(uint32_t){RANK_ABSENT}, RANK_PRESENT);
    presence->world = world;
    hub->slot = &hub->board->slots[hub->rank];
    int bell;
    smi_status status = socket_bind(address_of_bell(hub->board->id, hub->rank), SOCK_DGRAM, &bell);
    if (status || (status = service_add_source(&presence->bell, bell)))
        return status == SMI_ERR_BUSY ? SMI_ERR_SYSTEM : status;
    hub->socket = bell;
    life_note_bell(&presence->hold);
    return SMI_OK;
}

smi_status presence_enter(struct presence *presence, struct world *world)
{
    *presence = (struct presence){.client.run = serve,
                                  .bell.ready = answer_bell,
                                  .stats.ready = answer_stats,
                                  .successor.ready = bury_successor,
                                  .watched = -1};
    service_lock();
    smi_status status = take_slot(presence, world);
    service_unlock();
    if (status)
        return status;
    struct board_slot *slot = world->hub.slot;
    slot->pid = getpid();
    slot->world_rank = world->comm.rank;
    slot->pid_namespace = pid_namespace();
    slot->cpu = sched_getcpu();
    slot->numa_node = placement_wanted_node();
    world->hub.world = &world->comm;
    return interrupt_add_bell(&world->hub);
}

void presence_start_serving(struct presence *presence)
{
    service_lock();
    autoflush_start();
    listen_for_stats(presence);
    service_add_client(&presence->client);
    do
        watch_successor(presence);
    while (presence->gone_seen != atomic_load(&presence->world->hub.board->header->gone));
    service_unlock();
    /* For the monitor's first turn, and for a probe that has come early. */
    if (presence->world->monitor || atomic_load(&presence->world->hub.slot->ball))
        service_request_tick();
}

void presence_stop_serving(struct presence *presence)
{
    workers_stop(&presence->world->hub);
    service_lock();
    list_remove(&presence->client.node);
    service_remove_source(&presence->stats);
    service_remove_source(&presence->successor);
    autoflush_forget(&presence->world->hub);
    service_unlock();
}

void presence_declare_leaving(struct presence *presence)
{
    struct hub *hub = &presence->world->hub;
    life_declare(hub->board, hub->socket, hub->rank, RANK_LEFT);
}

void presence_leave(struct presence *presence)
{
    if (!presence->world)
        return;
    struct hub *hub = &presence->world->hub;
    presence_declare_leaving(presence);
    interrupt_remove_bell(hub);
    service_lock();
    life_release(&presence->hold);
    service_remove_source(&presence->bell);
    service_unlock();
    hub->socket = -1;
    presence->world = NULL;
}
