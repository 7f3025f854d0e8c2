#include "collective/group.h"

#include "channel/call.h"
#include "collective/engine.h"

#include <stdlib.h>

#define RETRIES 16 /* of communicators that were freed before, each time that one is */

static struct group *group_of(struct list *node)
{
    return CONTAINER_OF(node, struct group, node);
}

/* `size` seats are the caller's to fill, unless it is a world. */
static struct group *create(struct groups *all, struct world *world, uint32_t context, int rank,
                            int size)
{
    struct group *group =
        calloc(1, sizeof *group + (context ? (size_t)size : 0) * sizeof(struct seat));
    if (!group)
        return NULL;
    for (uint32_t lane = 0; lane < COUNT_OF(group->lanes); lane++)
        group->lanes[lane] = (struct smi_comm){.world = world,
                                               .context = context | lane,
                                               .rank = rank,
                                               .size = size,
                                               .seats = context ? group->seats : NULL,
                                               .group = group};
    group->kernels = best_fold_kernels();
    group->all = all;
    group->knows_hosts = context != 0;
    list_init(&group->engine_list);
    return group;
}

static void destroy(struct group *group)
{
    engines_retire(group);
    list_remove(&group->node);
    hosts_destroy(&group->hosts);
    free(group);
}

smi_status groups_init(struct groups *groups, struct world *world)
{
    list_init(&groups->list);
    list_init(&groups->freed);
    list_init(&groups->spare_engines);
    world->comm.group = create(groups, world, 0, world->comm.rank, world->comm.size);
    if (!world->comm.group)
        return fail(SMI_ERR_NO_MEMORY, "out of memory");
    list_append(&groups->list, &world->comm.group->node);
    return SMI_OK;
}

struct resident {
    uint64_t host;
    int rank;
};

static int by_host(const void *a, const void *b)
{
    uint64_t one = ((const struct resident *)a)->host;
    uint64_t other = ((const struct resident *)b)->host;
    return (one > other) - (one < other);
}

static smi_status ask_for_hosts(struct world *world, struct hosts *hosts)
{
    int size = world->comm.size;
    struct resident *all = calloc((size_t)size, sizeof *all);
    int *names = calloc((size_t)size, sizeof *names);
    smi_status status = SMI_OK;
    for (int rank = 0; all && rank < size && !status; rank++) {
        all[rank].rank = rank;
        status = world->directory.host_of(world->directory.context, rank, &all[rank].host);
    }
    if (all && names) {
        qsort(all, (size_t)size, sizeof *all, by_host);
        for (int i = 1; i < size; i++)
            names[all[i].rank] = names[all[i - 1].rank] + (all[i].host != all[i - 1].host);
    }
    if (!status && !(all && names && hosts_init(hosts, names, size, world->comm.rank, size)))
        status = fail(SMI_ERR_NO_MEMORY, "out of memory");
    free(names);
    free(all);
    return status;
}

smi_status group_learn_hosts(struct group *group)
{
    struct world *world = group->lanes->world;
    DEFER_CANCELLATION;
    struct hosts hosts = {0};
    smi_status status = world->hub.locals ? ask_for_hosts(world, &hosts) : SMI_OK;
    pthread_mutex_lock(&world->hub.mutex);
    if (status || atomic_load(&group->knows_hosts)) {
        hosts_destroy(&hosts);
    }
    else {
        group->hosts = hosts;
        atomic_store(&group->knows_hosts, true);
    }
    pthread_mutex_unlock(&world->hub.mutex);
    return status;
}

void groups_destroy(struct groups *groups)
{
    LIST_EACH (node, &groups->list)
        destroy(group_of(node));
    engines_destroy(&groups->spare_engines);
}

/* ---- Splitting and freeing ---- */

struct candidate {
    int32_t color, key, rank;
    struct seat seat;
};

static int by_key(const void *a, const void *b)
{
    const struct candidate *one = a;
    const struct candidate *other = b;
    if (one->key != other->key)
        return one->key < other->key ? -1 : 1;
    return one->rank - other->rank;
}

static bool find_hosts(struct group *group, const struct hosts *parents,
                       const struct candidate *members)
{
    const struct smi_comm *comm = group->lanes;
    if (parents->count <= 1)
        return true;
    int *names = calloc((size_t)comm->size, sizeof *names);
    for (int rank = 0; names && rank < comm->size; rank++)
        names[rank] = parents->of_rank[members[rank].rank];
    bool found = names && hosts_init(&group->hosts, names, parents->count, comm->rank, comm->size);
    free(names);
    return found;
}

static smi_status form(smi_comm *parent, struct candidate mine, struct candidate *all,
                       smi_comm **part)
{
    struct hub *hub = &parent->world->hub;
    int size = 0;
    int rank = 0;
    for (int i = 0; i < parent->size; i++) {
        if (all[i].color == mine.color) {
            rank += by_key(&all[i], &mine) < 0;
            all[size++] = all[i];
        }
    }
    qsort(all, (size_t)size, sizeof *all, by_key);
    struct group *group = create(parent->group->all, parent->world, mine.seat.context, rank, size);
    if (!group || !find_hosts(group, &parent->group->hosts, all)) {
        free(group);
        return fail(SMI_ERR_NO_MEMORY, "out of memory");
    }
    for (int i = 0; i < size; i++)
        group->seats[i] = all[i].seat;
    pthread_mutex_lock(&hub->mutex);
    list_append(&group->all->list, &group->node);
    pthread_mutex_unlock(&hub->mutex);
    *part = group->lanes;
    return SMI_OK;
}

/* 0 if there are none left. They are never used again, so a late link cannot reach a stranger. */
static uint32_t take_context(smi_comm *comm)
{
    struct groups *all = comm->group->all;
    pthread_mutex_lock(&comm->world->hub.mutex);
    bool left = all->contexts_given + 1 < 1U << (CONTEXT_BITS - LANE_BITS);
    uint32_t context = left ? ++all->contexts_given << LANE_BITS : 0;
    pthread_mutex_unlock(&comm->world->hub.mutex);
    return context;
}

smi_status smi_comm_split(smi_comm *comm, int color, int key, smi_comm **part)
{
    smi_status status = check_comm(comm);
    if (status || !part)
        return status ? status : refuse_null("the pointer for the communicator");
    if (color < SMI_NO_COLOR)
        return fail(SMI_ERR_INVALID, "a color is 0 or more, or SMI_NO_COLOR, not %d", color);
    struct candidate mine = {color, key, comm->rank, {comm->world->comm.rank, take_context(comm)}};
    if (!mine.seat.context)
        return fail(SMI_ERR_NO_MEMORY, "this rank has made all the %u communicators that it can",
                    comm->group->all->contexts_given);
    struct candidate *all = calloc((size_t)comm->size, sizeof *all);
    if (!all)
        return fail(SMI_ERR_NO_MEMORY, "out of memory");
    status = smi_allgather(comm, SMI_RECORD(sizeof mine), &mine, all, 1);
    if (!status && color == SMI_NO_COLOR)
        *part = NULL;
    else if (!status)
        status = form(comm, mine, all, part);
    free(all);
    return status;
}

smi_status smi_comm_dup(smi_comm *comm, smi_comm **copy)
{
    return smi_comm_split(comm, 0, 0, copy);
}

/* It goes if nothing depends on it, or else waits for its next turn. With the hub's mutex held. */
static void reap(struct group *group)
{
    if (!atomic_load(&group->lanes->holds) && engines_idle(group)) {
        table_forget(group->lanes->world, group->lanes->context);
        destroy(group);
    }
    else {
        list_append(&group->all->freed, &group->among_freed);
    }
}

smi_status smi_comm_free(smi_comm *comm)
{
    smi_status status = comm ? check_comm(comm) : SMI_OK;
    if (!comm || status)
        return status;
    if (!comm->seats)
        return fail(SMI_ERR_INVALID, "a world is not freed, but finalized");
    struct world *world = comm->world;
    struct groups *all = comm->group->all;
    pthread_mutex_lock(&world->hub.mutex);
    struct list *node;
    for (int turn = 0; turn < RETRIES && (node = list_take(&all->freed)); turn++)
        reap(CONTAINER_OF(node, struct group, among_freed));
    reap(comm->group);
    pthread_mutex_unlock(&world->hub.mutex);
    return SMI_OK;
}
