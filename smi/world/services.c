#include "world/services.h"

#include "base/error.h"
#include "base/reserve.h"
#include "base/settings.h"
#include "host/bell.h"
#include "host/life.h"
#include "host/region.h"
#include "stream/stream.h"

static const struct hub *hub_of(const struct smi_host *host)
{
    return &((const struct world *)(const void *)((const char *)host -
                                                  offsetof(struct world, host)))
                ->hub;
}

static bool chosen(const struct smi_host *host, const char *transport)
{
    (void)host;
    return transport_chosen(transport);
}

static bool gone(const struct smi_host *host, int rank)
{
    return life_ended(&hub_of(host)->board->lives[hub_place(hub_of(host), rank)]);
}

static bool in_this_process(const struct smi_host *host, int rank)
{
    const struct hub *hub = hub_of(host);
    const struct board_slot *slot = &hub->board->slots[hub_place(hub, rank)];
    return slot->pid == hub->slot->pid && slot->pid_namespace == hub->slot->pid_namespace;
}

static void wake(const struct smi_host *host, int rank, uint32_t ticket)
{
    bell_ring(hub_of(host)->board, hub_of(host)->socket, hub_place(hub_of(host), rank), ticket);
}

static smi_status create_region(const struct smi_host *host, int reader, size_t head_bytes,
                                size_t body_bytes, struct smi_region *region)
{
    return region_create(hub_of(host)->board, hub_place(hub_of(host), reader), head_bytes,
                         body_bytes, region);
}

static smi_status attach_region(const struct smi_host *host, uint64_t handle,
                                struct smi_region *region)
{
    return region_attach(hub_of(host)->board, handle, region);
}

static void detach_region(const struct smi_host *host, int peer, struct smi_region *region)
{
    region_detach(hub_of(host)->board, gone(host, peer), region);
}

struct smi_host host_services(int rank, int size)
{
    return (struct smi_host){.rank = rank,
                             .size = size,
                             .fail = fail,
                             .setting = setting_value,
                             .setting_text = setting_text,
                             .chosen = chosen,
                             .gone = gone,
                             .in_this_process = in_this_process,
                             .wake = wake,
                             .create_region = create_region,
                             .attach_region = attach_region,
                             .detach_region = detach_region,
                             .reserve_malloc = reserve_malloc,
                             .reserve_free = reserve_free};
}
