#include "base/module.h"

#include "base/error.h"
#include "base/os.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <unistd.h>

/* Otherwise one thread could take another's guest's handlers for the program's. */
static pthread_mutex_t guest_mutex = PTHREAD_MUTEX_INITIALIZER;

void module_folder(char folder[PATH_MAX])
{
    *folder = 0;
    /* By name, since the tools have a copy of this code, and may not even need the library. */
    void *library = dlopen("libsmistream.so.1", RTLD_LAZY);
    if (library) {
        dlinfo(library, RTLD_DI_ORIGIN, folder);
        dlclose(library);
    }
}

smi_status module_find(const char *file, const char *symbol, const void **found)
{
    char folder[PATH_MAX];
    char path[PATH_MAX + 64];
    module_folder(folder);
    snprintf(path, sizeof path, "%s%s%s", folder, *folder ? "/" : "", file);
    void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    *found = module ? dlsym(module, symbol) : NULL;
    return *found ? SMI_OK : fail(SMI_ERR_UNSUPPORTED, "%s", dlerror());
}

void guest_enter(struct guest *guest)
{
    sigset_t all;
    pthread_mutex_lock(&guest_mutex);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &guest->mask);
    for (int signal = 1; signal < (int)COUNT_OF(guest->actions); signal++)
        sigaction(signal, NULL, &guest->actions[signal]);
    sigaltstack(NULL, &guest->stack);
    prctl(PR_GET_NAME, guest->name);
    prctl(PR_SET_NAME, "smi-helper");
    /* Reads and writes fail on these, as on a closed descriptor. */
    for (int i = 0; i <= STDERR_FILENO; i++)
        guest->placeholders[i] = fcntl(i, F_GETFD) < 0 ? open("/", O_PATH | O_CLOEXEC) : -1;
}

void guest_leave(const struct guest *guest)
{
    for (int i = 0; i <= STDERR_FILENO; i++)
        if (guest->placeholders[i] >= 0 && fcntl(guest->placeholders[i], F_GETFL) & O_PATH)
            close(guest->placeholders[i]);
    prctl(PR_SET_NAME, guest->name);
    sigaltstack(&guest->stack, NULL);
    for (int signal = 1; signal < (int)COUNT_OF(guest->actions); signal++) {
        struct sigaction now;
        if (sigaction(signal, NULL, &now) == 0 &&
            now.sa_handler != guest->actions[signal].sa_handler)
            sigaction(signal, &guest->actions[signal], NULL);
    }
    pthread_sigmask(SIG_SETMASK, &guest->mask, NULL);
    pthread_mutex_unlock(&guest_mutex);
}
