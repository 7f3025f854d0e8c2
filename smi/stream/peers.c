#include "stream/peers.h"

#include "host/bell.h"
#include "host/life.h"
#include "net/net.h"

smi_status peer_watch(struct world *world, int rank)
{
    if (peer_is_far(world, rank))
        return net_reach(world->hub.net, rank);
    peer_life(world, rank);
    return SMI_OK;
}

struct board_life *peer_life(struct world *world, int rank)
{
    /* A rank has left once it exits, but not for those of its own threads that still wait. */
    static struct board_life own_life = {.state = RANK_PRESENT};
    struct hub *hub = &world->hub;
    if (rank == world->comm.rank && !peer_is_far(world, rank))
        return &own_life;
    if (peer_is_far(world, rank))
        return net_life(hub->net, rank);
    life_depend(hub->board, hub->rank, hub_place(hub, rank));
    return &hub->board->lives[hub_place(hub, rank)];
}

void peer_send_note(struct world *world, int rank, const void *body, size_t bytes)
{
    struct hub *hub = &world->hub;
    if (peer_is_far(world, rank) && rank != world->comm.rank)
        net_send_note(hub->net, rank, body, bytes);
    else
        bell_send_note(hub->board, hub->socket, hub_place(hub, rank), world->comm.rank, body,
                       bytes);
}

enum distance peer_distance(const struct world *world, int rank)
{
    const struct hub *hub = &world->hub;
    if (peer_is_far(world, rank))
        return DISTANCE_NETWORK;
    return world->tunings.profile ? profile_distance(world->tunings.profile, hub->slot->cpu,
                                                     hub->board->slots[hub_place(hub, rank)].cpu)
                                  : DISTANCE_HOST;
}

const char *peer_fate(struct world *world, int rank)
{
    struct hub *hub = &world->hub;
    int place = hub_place(hub, rank);
    struct board_life *life = place < 0 ? NULL : &hub->board->lives[place];
    const char *fate = hub->net ? net_fate(hub->net, rank) : NULL;
    /* One that was cut off may have left because of that. */
    if (life && life_ended(life) && (!fate || LOAD_RELAXED(&life->state) != RANK_LEFT))
        return life_fate(hub->board, place);
    return fate ? fate : "was lost";
}

int peer_last_loss(struct world *world, int rank)
{
    int place = hub_place(&world->hub, rank);
    int lost =
        place < 0 ? net_last_loss(world->hub.net, rank) : life_last_loss(world->hub.board, place);
    return lost < world->comm.size ? lost : -1;
}

uint64_t peer_last_mismatch(struct world *world, int rank)
{
    int place = hub_place(&world->hub, rank);
    return place < 0 ? net_last_mismatch(world->hub.net, rank)
                     : atomic_load(&world->hub.board->slots[place].last_mismatch);
}
