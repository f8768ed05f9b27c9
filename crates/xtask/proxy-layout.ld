/*
 * Moves the code that few proxies ever run away from the rest.
 *
 * Most of an idle proxy's memory is its code. The kernel maps 64 KiB around each page that is used, so
 * unused code counts as long as it lies among the used. A pattern that matches too much or nothing only
 * costs some of that memory.
 */
SECTIONS {
  .text.rare : {
    /* Backtraces, and the text of errors. */
    *(.text.*gimli4read* .text.*9addr2line4line* .text.*9addr2line4unit* .text.*9addr2line8function*)
    *(.text.*14rustc_demangle2v0* .text.*11miniz_oxide7inflate* .text.*12backtrace_rs*)
    *(.text.*fmt..Debug* .text.*3fmt5Debug*)

    /* The sorting of long lists, which each element type has a copy of. */
    *(.text.*4sort*quicksort* .text.*4sort*heapsort* .text.*4sort*pivot* .text.*4sort*_stable*)

    /* Features that many pods do without. Each is kept together, so that one does not bring in another. */
    *(.text.*borough_http2* .text._ZN13borough_proxy5http2*)
    *(.text.*5hyper5proto2h1* .text.*hyper..proto..h1* .text.*hyper*http1* .text.*borough_proxy*variables*)
    *(.text.*serde_json* .text.*serde_core* .text.*access_log*)
    *(.text.*regex_lite*)
    *(.text.*borough_proxy*workers*threads* .text.*borough_proxy*workers*scaling* .text.*keep_measuring*)
    *(.text.*3ppp2v2* .text.*ppp..v2* .text.*proxy_protocol*)
    *(.text.*borough_proxy*egress*direct*)
    *(.text.*span_export* .text.*borough_proxy*trace* .text.*pipeline4span* .text.*pipeline..span*)
    *(.text.*opentelemetry* .text.*tls9collector* .text.*rustls*webpki*server_verifier*)
    *(.text.*workload_api* .text.*7control5svids* .text.*control..svids* .text.*borough_api*spiffe*)
    *(.text.*borough_pki*jwt* .text.*app_svid* .text.*prost_types*)
    *(.text.*idna* .text.*icu_*)

    /* Algorithms that Borough's own certificates do not use, or that only some processors need. */
    *(.text.*4ring3rsa* .text.*p384*)
    *-mont*.o(.text*)
    *-sha512*.o(.text*)
    *-chacha*.o(.text*)
    *-aes_nohw.o(.text*)

    /* The C library's string functions for one kind of processor, of which it picks one when it starts. */
    *libc.a:*-sse2.o(.text*)
    *libc.a:*-sse4_*.o(.text*)
    *libc.a:*-ssse3*.o(.text*)
    *libc.a:*-rtm.o(.text*)
    *libc.a:*-evex*.o(.text*)
    *libc.a:*-avx512*.o(.text*)

    /* Its locales, wide characters, formatting and floating point. */
    *libc.a:gconv*.o(.text*)
    *libc.a:*locale*.o(.text*)
    *libc.a:*gettext*.o(.text*)
    *libc.a:w*ops.o(.text*)
    *libc.a:*printf*.o(.text*)
    *libc.a:strto[df]*.o(.text*)
    *libc.a:strtold*.o(.text*)
  }
} INSERT AFTER .text;
