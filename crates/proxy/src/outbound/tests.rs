//! What routes, fallbacks and topology do to the app's requests in each version of HTTP, in memory and on a paused clock.

mod connections;
mod failover;
mod filters;
mod kept;
mod mirrors;
mod shop;
mod timeouts;

#[test]
fn a_dial_that_fails_for_lack_of_descriptors_does_not_count_against_the_far_pod() {
    use rustix::io::Errno;

    let errors = [Errno::MFILE, Errno::CONNREFUSED].map(std::io::Error::from);
    assert_eq!(errors.each_ref().map(super::connector::is_unanswered), [false, true]);
}
