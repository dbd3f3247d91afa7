/* Samples this process, its threads and its descendants, from /proc. Included by
 * _native_resources.h. Only the sampling thread calls these functions. */
#ifndef TICKTRACE_TASKS_H
#define TICKTRACE_TASKS_H

#include <dirent.h>
#include <sys/resource.h>

#include "_native_clock.h"
#include "_native_sample.h"

enum {
    MAX_THREADS = 1024,
    MAX_WORKERS = 128,
    BLOCK_BYTES = 512,
    /* Most of a trainer's threads sleep for good. Once one has not run for IDLE_SAMPLES, it is
     * read only once in that many, and nothing is lost: the kernel's counters run on. */
    IDLE_SAMPLES = 4,
};

/* What is needed of a `stat` file. */
typedef struct {
    char state;
    int64_t session;
    int64_t major_faults; /* with those of the children that it has waited for */
    int64_t cpu_ns;       /* the same */
    int64_t threads;
    int64_t resident_bytes;
} TaskStat;

/* A thread of this process, or the main thread of a descendant. */
typedef struct {
    int id;
    int idle_samples; /* since it has last run */
    int64_t run_ns;
    int64_t wait_ns;
    KernelFile schedstat_file;
    KernelFile children_file;

    /* Only a descendant has these. */
    TaskStat stat;
    int64_t read_bytes;
    int has_children;
    KernelFile stat_file;
    KernelFile io_file;
} Task;

static struct {
    uint64_t sample_count;
    int has_disk_counts;
    int has_scheduler_counts;
    int step_thread_id;
    KernelFile step_thread_file;
    TaskStat step_thread;
    Sample totals; /* as of the last sample */

    int thread_count;
    int64_t listed_thread_count; /* how many the process had when they were listed */
    Task threads[MAX_THREADS];
    int worker_count;
    Task workers[MAX_WORKERS];
    int64_t reaped_cpu_ns;
} tasks;

static int parse_stat(const char *text, TaskStat *stat)
{
    /* The task's name, which may hold anything, ends the first two fields. */
    text = skip_words(text ? strrchr(text, ')') : NULL, 1);
    if (!text)
        return 0;
    stat->state = *text;
    int64_t fields[25]; /* by their numbers in proc(5) */
    for (int number = 4; number < 25; number++) {
        text = skip_words(text, 1);
        fields[number] = number_at(text);
    }
    int64_t ticks = fields[14] + fields[15] + fields[16] + fields[17];
    stat->session = fields[6];
    stat->major_faults = fields[12] + fields[13];
    stat->cpu_ns = ticks * (NS_PER_SECOND / sysconf(_SC_CLK_TCK));
    stat->threads = fields[20];
    stat->resident_bytes = fields[24] * sysconf(_SC_PAGESIZE);
    return 1;
}

/* Takes the text of a task's `schedstat`, and returns for how long it has waited since the last. */
static int64_t note_schedule(Task *task, const char *text)
{
    int has_run = growth(&task->run_ns, number_at(text)) > 0;
    task->idle_samples = has_run ? 0 : task->idle_samples + 1;
    return growth(&task->wait_ns, number_at(skip_words(text, 1)));
}

static int is_turn_of(const Task *task)
{
    return (tasks.sample_count + task->id) % IDLE_SAMPLES == 0;
}

static void add_task(Task *list, int *count, int capacity, int id)
{
    for (int i = 0; i < *count; i++) {
        if (list[i].id == id)
            return;
    }
    if (id > 0 && *count < capacity)
        list[(*count)++] = (Task){.id = id};
}

static void remove_task(Task *list, int *count, int index)
{
    Task *task = &list[index];
    close_file(&task->schedstat_file);
    close_file(&task->children_file);
    close_file(&task->stat_file);
    close_file(&task->io_file);
    *task = list[--*count];
}

/* Takes the text of a `children` file. */
static void add_workers(const char *text)
{
    for (; text && *text; text = skip_words(text, 1))
        add_task(tasks.workers, &tasks.worker_count, MAX_WORKERS, number_at(text));
}

/* ---- Threads ---- */

static void list_threads(void)
{
    tasks.listed_thread_count = tasks.step_thread.threads;
    DIR *folder = opendir("/proc/self/task");
    if (!folder)
        return;
    add_task(tasks.threads, &tasks.thread_count, MAX_THREADS, tasks.step_thread_id);
    for (struct dirent *entry; (entry = readdir(folder));)
        add_task(tasks.threads, &tasks.thread_count, MAX_THREADS, number_at(entry->d_name));
    closedir(folder);
}

static void sample_threads(Sample *sample)
{
    if (tasks.listed_thread_count != tasks.step_thread.threads)
        list_threads();
    for (int i = tasks.thread_count - 1; i >= 0; i--) {
        Task *thread = &tasks.threads[i];
        int id = thread->id;
        int runs_steps = id == tasks.step_thread_id;
        if (!runs_steps && thread->idle_samples >= IDLE_SAMPLES && !is_turn_of(thread))
            continue;
        const char *text = read_file(&thread->schedstat_file, "/proc/self/task/%d/schedstat", id);
        int64_t wait_ns = note_schedule(thread, text);
        sample->threads_cpu_wait_ns += wait_ns;
        if (runs_steps)
            sample->cpu_wait_ns = wait_ns;
        tasks.has_scheduler_counts |= thread->run_ns > 0;
        if (runs_steps || (!thread->idle_samples && is_turn_of(thread)))
            add_workers(read_file(&thread->children_file, "/proc/self/task/%d/children", id));
        if (!text && !runs_steps) {
            remove_task(tasks.threads, &tasks.thread_count, i);
            if (tasks.has_scheduler_counts)
                tasks.listed_thread_count = 0; /* Another may have taken its place. */
        }
    }
}

/* ---- Descendants ---- */

/* A daemon, such as a shipper, is the child of a trainer that is its container's first process. */
static int is_daemon(const Task *worker)
{
    return worker->stat.state && worker->stat.session != tasks.step_thread.session;
}

/* Returns 0 if it has gone. `is_full` also reads one that has not run. */
static int read_worker(Task *worker, Sample *sample, int is_full)
{
    int id = worker->id;
    int is_new = !worker->stat.state;
    const char *text = read_file(&worker->schedstat_file, "/proc/%d/schedstat", id);
    int64_t wait_ns = note_schedule(worker, text);
    if (text && !is_new && worker->idle_samples && !is_full && !is_turn_of(worker))
        return 1;
    if (!parse_stat(read_file(&worker->stat_file, "/proc/%d/stat", id), &worker->stat))
        return 0;
    if (is_daemon(worker))
        return 1;
    sample->workers_cpu_wait_ns += wait_ns;
    text = read_file(&worker->io_file, "/proc/%d/io", id);
    if (text) /* That of a process which has ended is refused. */
        worker->read_bytes = number_after(text, "read_bytes:");
    /* A loader's workers may be the children of a fork server. */
    if (is_new || is_full || is_turn_of(worker) || worker->has_children) {
        text = read_file(&worker->children_file, "/proc/%d/task/%d/children", id, id);
        worker->has_children = text && *text;
        add_workers(text);
    }
    return worker->stat.state != 'X';
}

/* Returns whether any has gone. */
static int read_workers(Sample *sample, int is_full)
{
    int has_lost_one = 0;
    for (int i = 0; i < tasks.worker_count; i++) {
        if (!read_worker(&tasks.workers[i], sample, is_full)) {
            remove_task(tasks.workers, &tasks.worker_count, i--);
            has_lost_one = 1;
        }
    }
    return has_lost_one;
}

static int64_t cpu_ns_of(const struct rusage *usage)
{
    int64_t seconds = usage->ru_utime.tv_sec + usage->ru_stime.tv_sec;
    return seconds * NS_PER_SECOND + (usage->ru_utime.tv_usec + usage->ru_stime.tv_usec) * 1000;
}

/* What a process has used passes to its parent when that waits for it. So the sum over those
 * that live and this one's share has even the workers that came and went between two samples.
 * That holds if none is waited for while the sum is made, so they are read until none is. */
static void sample_workers(Sample *sample)
{
    struct rusage reaped;
    int is_settled = 0;
    for (int round = 0; round < 3 && !is_settled; round++) {
        int has_lost_one = read_workers(sample, round > 0);
        getrusage(RUSAGE_CHILDREN, &reaped);
        is_settled = !growth(&tasks.reaped_cpu_ns, cpu_ns_of(&reaped)) && !has_lost_one;
    }
    int64_t cpu_ns = cpu_ns_of(&reaped);
    int64_t major_faults = reaped.ru_majflt;
    int64_t read_bytes = (int64_t)reaped.ru_inblock * BLOCK_BYTES;
    for (int i = 0; i < tasks.worker_count; i++) {
        Task *worker = &tasks.workers[i];
        if (is_daemon(worker))
            continue;
        cpu_ns += worker->stat.cpu_ns;
        major_faults += worker->stat.major_faults;
        read_bytes += worker->read_bytes;
        sample->workers_resident_bytes += worker->stat.resident_bytes;
        sample->workers_disk_wait_ns += worker->stat.state == 'D' ? sample->sampled_ns : 0;
    }
    if (is_settled || !tasks.sample_count) {
        sample->workers_cpu_ns = growth(&tasks.totals.workers_cpu_ns, cpu_ns);
        sample->workers_major_faults = growth(&tasks.totals.workers_major_faults, major_faults);
        sample->workers_disk_read_bytes = growth(&tasks.totals.workers_disk_read_bytes, read_bytes);
    }
}

/* ---- The process ---- */

/* Fills in what has grown since the last call. The sample has its `sampled_ns`. */
static void sample_tasks(Sample *sample, int step_thread_id)
{
    if (!tasks.sample_count)
        tasks.has_disk_counts = access("/proc/self/io", F_OK) == 0;
    if (step_thread_id != tasks.step_thread_id) {
        close_file(&tasks.step_thread_file);
        tasks.step_thread_id = step_thread_id;
        tasks.listed_thread_count = 0;
    }
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    Sample *totals = &tasks.totals;
    sample->cpu_ns = growth(&totals->cpu_ns, cpu_ns_of(&usage));
    sample->major_faults = growth(&totals->major_faults, usage.ru_majflt);
    sample->disk_read_bytes =
        growth(&totals->disk_read_bytes, (int64_t)usage.ru_inblock * BLOCK_BYTES);
    sample->sources |= tasks.has_disk_counts ? SOURCE_DISK : 0;

    KernelFile *file = &tasks.step_thread_file;
    const char *text = read_file(file, "/proc/self/task/%d/stat", step_thread_id);
    if (!text) /* That thread has ended. Any other has the figures of the process too. */
        text = read_file(file, "/proc/self/stat");
    if (parse_stat(text, &tasks.step_thread)) {
        sample->sources |= SOURCE_PROCESS;
        sample->threads = tasks.step_thread.threads;
        sample->resident_bytes = tasks.step_thread.resident_bytes;
        /* The kernel counts this time only if told to. On average, this is the same. */
        sample->disk_wait_ns = tasks.step_thread.state == 'D' ? sample->sampled_ns : 0;
    }
    sample_threads(sample);
    sample_workers(sample);
    sample->sources |= tasks.has_scheduler_counts ? SOURCE_SCHEDULER : 0;
    tasks.sample_count++;
}

#endif
