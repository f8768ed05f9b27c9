// Makes calls that Rust's library would retry or hide. The first argument names the case.

#define _GNU_SOURCE

#include <arpa/inet.h>
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <net/if.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

static struct sockaddr_in address;
static volatile sig_atomic_t signals;

static int open_listener(int flags) {
    int listener = socket(AF_INET, SOCK_STREAM | flags, 0);
    socklen_t length = sizeof address;
    address.sin_family = AF_INET;
    address.sin_port = 0;
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    assert(bind(listener, (struct sockaddr *)&address, length) == 0);
    assert(listen(listener, 8) == 0);
    assert(getsockname(listener, (struct sockaddr *)&address, &length) == 0);
    return listener;
}

static void dial(void) {
    int client = socket(AF_INET, SOCK_STREAM, 0);
    assert(connect(client, (struct sockaddr *)&address, sizeof address) == 0);
}

static void dial_at_third_signal(int signal) {
    (void)signal;
    if (++signals == 3) {
        dial();
    }
}

static int accept_amid_signals(int flags) {
    int listener = open_listener(0);
    struct sigaction action = {.sa_handler = dial_at_third_signal, .sa_flags = flags};
    struct itimerval timer = {.it_interval.tv_usec = 200000, .it_value.tv_usec = 200000};
    assert(sigaction(SIGALRM, &action, NULL) == 0);
    assert(setitimer(ITIMER_REAL, &timer, NULL) == 0);
    return accept(listener, NULL, NULL);
}

static void accept_with_no_free_descriptor(void) {
    int listener = open_listener(SOCK_NONBLOCK);
    struct pollfd readable = {.fd = listener, .events = POLLIN};
    struct rlimit few = {32, 32};
    dial();
    assert(poll(&readable, 1, 10000) == 1);
    assert(setrlimit(RLIMIT_NOFILE, &few) == 0);
    while (dup(listener) >= 0) {
    }
    assert(accept(listener, NULL, NULL) == -1 && errno == EMFILE);

    // An event loop accepts again only if it is told that a caller waits.
    assert(close(20) == 0);
    assert(poll(&readable, 1, 0) == 1);
    assert(accept(listener, NULL, NULL) == 20);
}

static void accept_into_the_last_free_descriptor(void) {
    int listener = open_listener(SOCK_NONBLOCK);
    struct pollfd readable = {.fd = listener, .events = POLLIN};
    struct rlimit few = {256, 256};
    dial();
    dial();
    assert(poll(&readable, 1, 10000) == 1);
    assert(setrlimit(RLIMIT_NOFILE, &few) == 0);
    while (dup(listener) >= 0) {
    }
    assert(close(10) == 0);
    assert(accept(listener, NULL, NULL) == 10);
    assert(accept(listener, NULL, NULL) == -1 && errno == EMFILE);

    assert(close(20) == 0);
    assert(poll(&readable, 1, 0) == 1);
    assert(accept(listener, NULL, NULL) == 20);
}

static void kill_a_worker_as_it_accepts(void) {
    int listener = open_listener(0);
    pid_t worker = fork();
    assert(worker >= 0);
    if (worker == 0) {
        accept(listener, NULL, NULL);
        sleep(30);
        _exit(0);
    }
    // The launcher waits for the proxy to name a caller from this source.
    struct sockaddr_in source = {.sin_family = AF_INET, .sin_addr.s_addr = inet_addr("127.0.0.6")};
    int client = socket(AF_INET, SOCK_STREAM, 0);
    assert(bind(client, (struct sockaddr *)&source, sizeof source) == 0);
    assert(connect(client, (struct sockaddr *)&address, sizeof address) == 0);
    do {
        usleep(10000);
    } while (poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, 0) == 1);
    assert(kill(worker, SIGKILL) == 0 && wait(NULL) == worker);

    // Nothing will tell the app of this connection, so it must end.
    assert(poll(&(struct pollfd){.fd = client, .events = POLLIN}, 1, 10000) == 1);
}

static void accept_by_a_number_that_is_used_again(void) {
    int first = open_listener(SOCK_NONBLOCK);
    dial();
    assert(poll(&(struct pollfd){.fd = first, .events = POLLIN}, 1, 10000) == 1);
    assert(accept(first, NULL, NULL) >= 0);

    // The first listener stays open and has a caller, but the number now means another.
    dial();
    assert(dup(first) >= 0);
    assert(dup2(open_listener(SOCK_NONBLOCK), first) == first);
    assert(accept(first, NULL, NULL) == -1 && errno == EAGAIN);
}

static void accept_into_a_short_buffer(void) {
    int listener = open_listener(0);
    unsigned char buffer[sizeof address];
    socklen_t length = 4;
    memset(buffer, 0xff, sizeof buffer);
    dial();
    assert(accept(listener, (struct sockaddr *)buffer, &length) >= 0);
    assert(length == sizeof address && buffer[0] == AF_INET && buffer[4] == 0xff);
}

static void say_user_and_limits(void) {
    struct rlimit files;
    assert(getrlimit(RLIMIT_NOFILE, &files) == 0);
    printf("%u %lu %lu\n", geteuid(), files.rlim_cur, files.rlim_max);
}

static void say_device(int tied) {
    char name[IFNAMSIZ] = "none";
    socklen_t length = sizeof name;
    assert(getsockopt(tied, SOL_SOCKET, SO_BINDTODEVICE, name, &length) == 0);
    printf("%s ", name);
}

// Ties two listeners and a dial to the device `near`, and says where each is tied in the end.
static void tie_to_a_device(void) {
    int index = if_nametoindex("near");
    int by_name = socket(AF_INET, SOCK_STREAM, 0);
    int by_index = socket(AF_INET, SOCK_STREAM, 0);
    int client = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    assert(setsockopt(by_name, SOL_SOCKET, SO_BINDTODEVICE, "gone", 4) == -1 && errno == ENODEV);
    assert(setsockopt(by_name, SOL_SOCKET, SO_BINDTODEVICE, "near", 4) == 0);
    assert(setsockopt(by_index, SOL_SOCKET, SO_BINDTOIFINDEX, &index, sizeof index) == 0);
    assert(setsockopt(client, SOL_SOCKET, SO_BINDTODEVICE, "near", 5) == 0);
    assert(listen(by_name, 8) == 0 && listen(by_index, 8) == 0);
    close(open_listener(0));
    connect(client, (struct sockaddr *)&address, sizeof address);
    say_device(by_name);
    say_device(by_index);
    say_device(client);
}

int main(int count, char **words) {
    char *helper[] = {"calls", "limits", NULL};
    assert(count == 2);
    if (strcmp(words[1], "interrupted") == 0) {
        assert(accept_amid_signals(0) == -1 && errno == EINTR && signals > 0);
    } else if (strcmp(words[1], "restarted") == 0) {
        assert(accept_amid_signals(SA_RESTART) >= 0 && signals >= 3);
    } else if (strcmp(words[1], "full") == 0) {
        accept_with_no_free_descriptor();
    } else if (strcmp(words[1], "refilled") == 0) {
        accept_into_the_last_free_descriptor();
    } else if (strcmp(words[1], "killed") == 0) {
        kill_a_worker_as_it_accepts();
    } else if (strcmp(words[1], "renumbered") == 0) {
        accept_by_a_number_that_is_used_again();
    } else if (strcmp(words[1], "short") == 0) {
        accept_into_a_short_buffer();
    } else if (strcmp(words[1], "tied") == 0) {
        tie_to_a_device();
    } else if (strcmp(words[1], "hide") == 0) {
        assert(prctl(PR_SET_DUMPABLE, 0) == 0);
        return execl("./unreadable", "unreadable", "short", NULL);
    } else if (strcmp(words[1], "helper-by-descriptor") == 0) {
        return fexecve(open("calls", O_RDONLY | O_CLOEXEC), helper, environ);
    } else if (strcmp(words[1], "helper-in-folder") == 0) {
        int folder = open(".", O_PATH);
        assert(chdir("/") == 0);
        return syscall(SYS_execveat, folder, "calls", helper, environ, 0);
    } else if (strcmp(words[1], "helper-by-link") == 0) {
        int flags = AT_SYMLINK_NOFOLLOW;
        assert(syscall(SYS_execveat, AT_FDCWD, "link", helper, environ, flags) == -1);
        assert(errno == ELOOP);
        return syscall(SYS_execveat, AT_FDCWD, "link", helper, environ, 0);
    } else {
        assert(strcmp(words[1], "limits") == 0);
        say_user_and_limits();
    }
}
