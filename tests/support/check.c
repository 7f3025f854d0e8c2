#include "check.h"

#include <dirent.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

void fail_at(const char *file, int line, const char *format, ...)
{
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s:%d: rank %d of %d: %s\n", file, line, rank, ranks, text);
    _exit(1);
}

void await_stderr_at(const char *file, int line, const char *words)
{
    for (int naps = 0; !strstr(job_stderr(), words); nap(10 * MS))
        if (++naps == 6000)
            fail_at(file, line, "nothing on stderr said so");
}

uint64_t word_at(uint64_t seed, uint64_t index)
{
    uint64_t word = (seed * 0x632be59bd9b4e019 + index + 1) * 0x9e3779b97f4a7c15;
    word = (word ^ word >> 32) * 0xd6e8feb86659fd93;
    return word ^ word >> 32;
}

void fill(void *buffer, size_t bytes, uint64_t seed, uint64_t offset)
{
    for (size_t done = 0; done < bytes;) {
        uint64_t word = word_at(seed, (offset + done) / 8);
        size_t skip = (offset + done) % 8;
        size_t piece = bytes - done < 8 - skip ? bytes - done : 8 - skip;
        if (piece == 8)
            memcpy((char *)buffer + done, &word, 8);
        else
            memcpy((char *)buffer + done, (char *)&word + skip, piece);
        done += piece;
    }
}

void verify_at(const char *file, int line, const void *buffer, size_t bytes, uint64_t seed,
               uint64_t offset)
{
    unsigned char wanted[4096];
    for (size_t done = 0; done < bytes; done += sizeof wanted) {
        size_t piece = bytes - done < sizeof wanted ? bytes - done : sizeof wanted;
        fill(wanted, piece, seed, offset + done);
        if (memcmp(wanted, (const char *)buffer + done, piece) != 0)
            fail_at(file, line, "wrong bytes among the %zu at %llu", piece,
                    (unsigned long long)offset + done);
    }
}

void *poisoned(size_t bytes)
{
    void *buffer = malloc(bytes + 1);
    CHECK(buffer);
    return memset(buffer, 0xa5, bytes + 1);
}

void *payload(size_t bytes, uint64_t seed)
{
    void *buffer = poisoned(bytes);
    fill(buffer, bytes, seed, 0);
    return buffer;
}

uint64_t random_below(uint64_t *state, uint64_t bound)
{
    return word_at(7, (*state)++) % bound;
}

uint64_t test_seed(void)
{
    const char *text = getenv("TEST_SEED");
    return text ? strtoull(text, NULL, 10) : 1;
}

uint64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000 * MS + (uint64_t)now.tv_nsec;
}

void nap(uint64_t duration_ns)
{
    nanosleep(
        &(struct timespec){(time_t)(duration_ns / (1000 * MS)), (long)(duration_ns % (1000 * MS))},
        NULL);
}

smi_tx *open_send(smi_comm *comm, int dest, int port, smi_type type, uint64_t count)
{
    smi_tx *tx;
    OK(smi_open_send(comm, dest, port, type, count, NULL, &tx));
    return tx;
}

smi_rx *open_recv(smi_comm *comm, int source, int port, smi_type type, uint64_t count)
{
    smi_rx *rx;
    OK(smi_open_recv(comm, source, port, type, count, NULL, &rx));
    return rx;
}

smi_options options_of(uint64_t capacity, uint64_t timeout_ns)
{
    smi_options options = SMI_OPTIONS_INIT;
    options.capacity = capacity;
    options.timeout_ns = timeout_ns;
    return options;
}

void push_words(smi_tx *tx, uint64_t seed, uint64_t from, uint64_t to)
{
    for (uint64_t i = from; i < to; i++) {
        uint64_t word = word_at(seed, i);
        OK(smi_push(tx, &word));
    }
}

void pop_words(smi_rx *rx, uint64_t seed, uint64_t from, uint64_t to)
{
    for (uint64_t i = from; i < to; i++) {
        uint64_t word = 0;
        OK(smi_pop(rx, &word));
        EQUAL(word, word_at(seed, i));
    }
}

void send_word(smi_comm *comm, int dest, int port, uint64_t word)
{
    OK(smi_send(comm, dest, port, SMI_UINT64, &word, 1));
}

uint64_t recv_word(smi_comm *comm, int source, int port)
{
    uint64_t word = 0xa5a5a5a5a5a5a5a5;
    OK(smi_recv(comm, source, port, SMI_UINT64, &word, 1, NULL));
    return word;
}

void send_payload(smi_comm *comm, int dest, int port, size_t bytes, uint64_t seed)
{
    void *buffer = payload(bytes, seed);
    OK(smi_send(comm, dest, port, SMI_UINT8, buffer, bytes));
    free(buffer);
}

void recv_payload(smi_comm *comm, int source, int port, size_t bytes, uint64_t seed)
{
    unsigned char *buffer = poisoned(bytes);
    smi_envelope got;
    OK(smi_recv(comm, source, port, SMI_UINT8, buffer, bytes, &got));
    EQUAL(got.count, bytes);
    EQUAL(got.source, source);
    VERIFY(buffer, bytes, seed, 0);
    EQUAL(buffer[bytes], 0xa5);
    free(buffer);
}

smi_stats *all_stats(smi_comm *comm, size_t *count)
{
    size_t room;
    OK(smi_get_stats(comm, NULL, 0, 0, &room));
    smi_stats *records = poisoned((room + 1) * sizeof *records);
    OK(smi_get_stats(comm, records, sizeof *records, room, count));
    *count = *count < room ? *count : room;
    return records;
}

smi_stats stats_of(smi_comm *comm, int peer, int port, bool sending)
{
    size_t count;
    smi_stats found = {.port = -1};
    smi_stats *records = all_stats(comm, &count);
    for (size_t i = 0; i < count; i++)
        if (records[i].peer == peer && records[i].port == port && records[i].sending == sending)
            found = records[i];
    free(records);
    EQUAL(found.port, port);
    return found;
}

uint64_t proc_number(const char *file, const char *label)
{
    char line[256];
    snprintf(line, sizeof line, "/proc/self/%s", file);
    FILE *text = fopen(line, "re");
    CHECK(text);
    do
        CHECK(fgets(line, sizeof line, text));
    while (strncmp(line, label, strlen(label)) != 0);
    fclose(text);
    return strtoull(line + strlen(label), NULL, 10);
}

int entries_in(const char *directory)
{
    int count = 0;
    DIR *list = opendir(directory);
    CHECK(list);
    for (struct dirent *entry; (entry = readdir(list));)
        count += entry->d_name[0] != '.';
    closedir(list);
    return count;
}
