#include "ucx/bulk.h"
#include "ucx/connect.h"
#include "ucx/files.h"

#include <stdio.h>
#include <stdlib.h>

_Thread_local struct ucx *calling;

/* UCX 1.13 names its devices only in the text that it prints for people. To be freed. */
static char *printed(ucp_context_h context, ucp_ep_h endpoint)
{
    char *text = NULL;
    size_t bytes;
    FILE *memory = open_memstream(&text, &bytes);
    if (!memory)
        return NULL;
    if (endpoint)
        ucp_ep_print_info(endpoint, memory);
    else
        ucp_context_print_info(context, memory);
    fclose(memory);
    return text;
}

/* From lines such as "# resource 1 : md 1 dev 1 flags -- tcp/lo". */
static void list_devices(struct ucx *ucx)
{
    char *text = printed(ucx->context, NULL);
    size_t length = 0;
    for (const char *at = text; at && (at = strstr(at, " resource ")); at++) {
        char device[64];
        if (sscanf(at, " resource %*s : md %*s dev %*s flags %*s %63s", device) == 1 &&
            !strstr(device, "/memory") && !strstr(device, "/cuda") && length < sizeof ucx->devices)
            length += (size_t)snprintf(ucx->devices + length, sizeof ucx->devices - length, "%s%s",
                                       length ? ", " : "", device);
    }
    free(text);
}

/* From a line such as "# lane[0]: 1:tcp/lo.0 md[1] -> md[1]/tcp/sysdev[255] am am_bw#0". */
void describe_route(ucp_ep_h endpoint, char *route, size_t size)
{
    char *text = printed(NULL, endpoint);
    const char *lane = text ? strstr(text, "lane[0]:") : NULL;
    char device[64] = "";
    if (lane && sscanf(lane, "lane[0]: %*[0-9]:%63s", device) == 1 && strrchr(device, '.'))
        *strrchr(device, '.') = '\0';
    snprintf(route, size, "ucx%s%s", *device ? "/" : "", device);
    free(text);
}

/* Unless the user has set it. Versions differ on whether the name keeps the transport's prefix. */
static void prefer(ucp_config_t *config, const char *name, const char *value)
{
    if (getenv(name))
        return;
    ucp_config_modify(config, name + strlen("UCX_"), value);
    if (!strncmp(name, "UCX_TCP_", strlen("UCX_TCP_")))
        ucp_config_modify(config, name + strlen("UCX_TCP_"), value);
}

static ucs_status_t open_context(struct ucx *ucx)
{
    ucp_config_t *config;
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features = UCP_FEATURE_AM | UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP};
    ucs_status_t status = ucp_config_read(NULL, NULL, &config);
    if (status != UCS_OK)
        return status;
    /* Otherwise a host that does not answer holds up the whole worker for minutes. */
    prefer(config, "UCX_TCP_CONN_NB", "y");
    if (!getenv("UCX_TCP_TX_SEG_SIZE") && !getenv("UCX_TCP_RX_SEG_SIZE")) { /* fewer system calls */
        prefer(config, "UCX_TCP_TX_SEG_SIZE", "256K");
        prefer(config, "UCX_TCP_RX_SEG_SIZE", "256K");
    }
    /* The core has a heartbeat. UCX's would start the handshake that ucx.h speaks of. */
    prefer(config, "UCX_KEEPALIVE_INTERVAL", "inf");
    /* TCP's would end a connection that is idle through an outage of half a minute. */
    prefer(config, "UCX_TCP_KEEPIDLE", "inf");
    status = ucp_init(&params, config, &ucx->context);
    ucp_config_release(config);
    return status;
}

static ucs_status_t open_worker(struct ucx *ucx)
{
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    /* Its shared-memory transports cannot report a peer's death. */
    ucp_worker_attr_t attributes = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS |
                                                  UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS,
                                    .address_flags = UCP_WORKER_ADDRESS_FLAG_NET_ONLY};
    ucs_status_t status = ucp_worker_create(ucx->context, &params, &ucx->worker);
    if (status != UCS_OK || (status = ucp_worker_query(ucx->worker, &attributes)) != UCS_OK)
        return status;
    ucx->address = attributes.address;
    ucx->address_bytes = attributes.address_length;
    status = bulk_create_datatype(&ucx->movable_type);
    return status != UCS_OK ? status : ucp_worker_get_efd(ucx->worker, &ucx->descriptor);
}

/* In UCX 1.19 and later. The last argument differs between versions, and all accept 0. */
int ucs_netlink_route_exists(int interface, const struct sockaddr *address, int *prefix_bits)
    __attribute__((weak));

/* UCX reads the routing table once, when it first needs it. If that were in an outage or a
 * shortage, no peer could ever be reached. */
static void load_routes(void)
{
    if (ucs_netlink_route_exists)
        ucs_netlink_route_exists(0, &(struct sockaddr){.sa_family = AF_INET}, NULL);
}

static void prepare_process(void)
{
    log_take_over();
    hooks_install(file_hooks);
    hooks_install(socket_hooks);
    hooks_install(connect_hooks);
}

smi_status worker_open(struct ucx *ucx, char *note, size_t note_size)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, prepare_process);
    sockets_init(&ucx->sockets);
    worker_enter(ucx);
    unsigned plugs = stdio_plug();
    ucs_status_t status = open_context(ucx);
    if (status == UCS_OK)
        list_devices(ucx);
    if (status == UCS_OK)
        status = *ucx->devices ? open_worker(ucx) : UCS_ERR_NO_DEVICE;
    if (status == UCS_OK)
        load_routes();
    stdio_unplug(plugs, -1);
    if (status == UCS_OK) {
        sockets_restock(&ucx->sockets);
        snprintf(note, note_size, "UCX %s over %s", ucp_get_version_string(), ucx->devices);
    }
    else {
        snprintf(note, note_size, "UCX %s has no network: %s", ucp_get_version_string(),
                 cause_of(ucx, status));
        worker_close(ucx);
    }
    worker_leave(ucx);
    return status == UCS_OK ? SMI_OK : SMI_ERR_UNSUPPORTED;
}

void worker_close(struct ucx *ucx)
{
    if (ucx->address)
        ucp_worker_release_address(ucx->worker, ucx->address);
    if (ucx->worker)
        ucp_worker_destroy(ucx->worker);
    if (ucx->movable_type)
        ucp_dt_destroy(ucx->movable_type);
    if (ucx->context)
        ucp_cleanup(ucx->context);
    sockets_close(&ucx->sockets);
}
