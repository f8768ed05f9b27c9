// Makes calls that Rust's library would retry or hide. The first argument names the case.

#include <arpa/inet.h>
#include <assert.h>
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/time.h>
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

int main(int count, char **words) {
    assert(count == 2);
    if (strcmp(words[1], "interrupted") == 0) {
        assert(accept_amid_signals(0) == -1 && errno == EINTR && signals > 0);
    } else if (strcmp(words[1], "restarted") == 0) {
        assert(accept_amid_signals(SA_RESTART) >= 0 && signals >= 3);
    } else if (strcmp(words[1], "full") == 0) {
        accept_with_no_free_descriptor();
    } else if (strcmp(words[1], "renumbered") == 0) {
        accept_by_a_number_that_is_used_again();
    } else if (strcmp(words[1], "short") == 0) {
        accept_into_a_short_buffer();
    } else {
        assert(strcmp(words[1], "limits") == 0);
        say_user_and_limits();
    }
}
