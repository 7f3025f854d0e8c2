/* The three ways into a world: the environment, a name, and another library's allgather. */
#include "base/error.h"
#include "base/settings.h"
#include "world/join.h"
#include "world/spread.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static smi_status check_place(int rank, int size, int most, smi_comm *const *world)
{
    if (!world)
        return fail(SMI_ERR_INVALID, "the pointer for the world is NULL");
    if (size < 1 || size > most)
        return fail(SMI_ERR_INVALID, "a world has from 1 to %d ranks, not %d", most, size);
    if (rank < 0 || rank >= size)
        return fail(SMI_ERR_INVALID, "there is no rank %d; ranks are from 0 to %d", rank, size - 1);
    return SMI_OK;
}

static smi_status conclude(struct instance *instance, smi_status status, smi_comm **world)
{
    if (!status)
        *world = instance_admit(instance);
    else if (instance)
        instance_destroy(instance);
    return status;
}

smi_status smi_join(const char *name, int rank, int size, uint64_t timeout_ns, smi_comm **world)
{
    DEFER_CANCELLATION;
    char trimmed[JOB_NAME_MAX + 1];
    struct word word = word_of(name);
    struct instance *instance = NULL;
    if (!word.length || word.length > JOB_NAME_MAX)
        return fail(SMI_ERR_INVALID, "a job's name has from 1 to %d bytes, not %zu", JOB_NAME_MAX,
                    word.length);
    snprintf(trimmed, sizeof trimmed, "%.*s", (int)word.length, word.text);
    smi_status status = check_place(rank, size, SMI_MAX_HOST_RANKS, world);
    if (!status && !(status = instance_create(rank, size, &instance)))
        status = size > 1 && transports_joiner(&instance->world.transports)
                     ? join_by_muster(instance, trimmed, timeout_ns)
                     : join_by_name(instance, trimmed, timeout_ns);
    return conclude(instance, status, world);
}

/* ---- From the environment ---- */

static smi_status refuse_foreign_launcher(void)
{
    static const struct {
        const char *name;
        uint64_t alone; /* its value in a job of one */
    } signs[] = {{"OMPI_COMM_WORLD_SIZE", 1}, {"PMI_SIZE", 1},      {"MV2_COMM_WORLD_SIZE", 1},
                 {"SLURM_STEP_NUM_TASKS", 1}, {"FLUX_JOB_SIZE", 1}, {"PALS_LOCAL_SIZE", 1},
                 {"WORLD_SIZE", 1},           {"PMIX_RANK", 0},     {"PMI_RANK", 0},
                 {"PALS_RANKID", 0}};
    for (size_t i = 0; i < COUNT_OF(signs); i++) {
        uint64_t value;
        if (parse_number(getenv(signs[i].name), &value) && value > signs[i].alone)
            return fail(SMI_ERR_UNSUPPORTED,
                        "%s=%" PRIu64 " says that another launcher started this process as one of "
                        "several; use PMIx (srun --mpi=pmix), smirun or smi_init_mpi, or set "
                        "SMI_JOB, SMI_RANK and SMI_SIZE",
                        signs[i].name, value);
    }
    return SMI_OK;
}

smi_status smi_init(smi_comm **world)
{
    DEFER_CANCELLATION;
    const struct smi_setting *set = NULL;
    const struct smi_setting *unset = NULL;
    struct instance *instance = NULL;
    for (enum core_setting which = SETTING_JOB; which <= SETTING_SIZE; which++)
        *(setting_is_set(&core_settings[which]) ? &set : &unset) = &core_settings[which];
    smi_status status = settings_check(core_settings);
    if (status)
        return status;
    if (set && unset)
        return fail(SMI_ERR_INVALID,
                    "%s is set but %s is not; a job needs SMI_JOB, SMI_RANK and SMI_SIZE",
                    set->name, unset->name);
    if (set)
        return smi_join(setting_text(&core_settings[SETTING_JOB]), (int)core_setting(SETTING_RANK),
                        (int)core_setting(SETTING_SIZE), 0, world);
    if ((status = check_place(0, 1, 1, world)))
        return status;
    if (getenv("PMIX_NAMESPACE") && getenv("PMIX_RANK"))
        status = join_by_launcher(&instance);
    else if (!(status = refuse_foreign_launcher()) && !(status = instance_create(0, 1, &instance)))
        status = join_alone(instance, "");
    return conclude(instance, status, world);
}

smi_status smi_init_with(int rank, int size, smi_allgather_fn *allgather, void *context,
                         smi_comm **world)
{
    DEFER_CANCELLATION;
    struct instance *instance = NULL;
    smi_status status = check_place(rank, size, SMI_MAX_RANKS, world);
    if (status || !allgather)
        return status ? status : fail(SMI_ERR_INVALID, "the allgather is NULL");
    status = join_by_allgather(rank, size, allgather, context, &instance);
    return conclude(instance, status, world);
}
